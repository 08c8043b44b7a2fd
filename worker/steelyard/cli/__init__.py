"""The `steelyard` command. A subcommand's module is imported only when it runs, to keep startup fast."""

import gc
import re
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from steelyard.cli.errors import handle_errors
lazy from steelyard.util.version import get_build_type, get_version

# name: (module, one line of help)
COMMANDS = {
    "demo": ("demo", "Run a demo on a synthetic fleet; needs no servers."),
    "place": ("place", "Choose and claim a host for each instance."),
    "explain": ("explain", "Rank the hosts for a request, and claim nothing."),
    "release": ("release", "Release the resources of instances."),
    "finish-move": ("finish_move", "End moves, keeping the source or the destination."),
    "why": ("why", "Show why an instance is where it is."),
    "history": ("history", "List recent decisions."),
    "claims": ("claims", "List the allocations of instances."),
    "hosts": ("hosts", "List, show, enable, disable or remove hosts."),
    "config": ("config", "Show, check, compare, apply or roll back the fleet's config."),
    "tag": ("tag", "List, add, change or remove tags."),
    "policy": ("policy", "List, add, change or remove policies."),
    "quota": ("quota", "List, set or remove the projects' quotas."),
    "reservation": ("reservation", "List, create or delete reservations."),
    "audit": ("audit", "List operators' changes."),
    "import": ("import_files", "Turn OpenStack, Kubernetes or CSV exports into a fleet file."),
    "capacity": ("capacity", "Count how many more instances fit."),
    "drain": ("drain", "Plan the evacuation of hosts."),
    "rebalance": ("rebalance", "Plan moves that balance the load or empty hosts."),
    "apply": ("apply", "Carry out a drain or rebalance plan."),
    "failover": ("failover", "Check that the loss of any host, rack or zone can be absorbed."),
    "forecast": ("forecast", "Forecast when each flavor stops fitting."),
    "export": ("export", "Save the live fleet as a fleet file."),
    "simulate": ("simulate", "Replay a workload under several configs."),
    "top": ("top", "Monitor the fleet."),
    "doctor": ("doctor", "Check the servers and the fleet, and suggest repairs."),
    "backup": ("backup", "Save the fleet's state to a file."),
    "restore": ("restore", "Load a backup into an empty store."),
    "start-afresh": ("start_afresh", "Reinitialize a fleet whose store was lost."),
    "call": ("call", "Call any method with JSON parameters."),
    "worker": ("worker", "Run a scheduler worker."),
    "agent": ("agent", "Report this machine, or synthetic hosts."),
    "nova-scheduler": ("nova_scheduler", "Replace OpenStack's nova-scheduler."),
}


class LazyCommandGroup(TyperGroup):
    """Lists placeholder commands, and imports the real command when one is invoked."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        for name, (_, summary) in COMMANDS.items():
            self.add_command(TyperCommand(name, short_help=summary))

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        name, command, remaining_args = super().resolve_command(ctx, args)
        return name, _load_command(name) if name else command, remaining_args

    def invoke(self, ctx: Any) -> Any:
        with handle_errors(ctx):
            return super().invoke(ctx)


def _load_command(name: str) -> Any:
    module_app: typer.Typer = import_module(f"{__name__}.commands.{COMMANDS[name][0]}").app
    parent_app = typer.Typer(rich_markup_mode=None)
    if module_app.registered_callback or len(module_app.registered_commands) > 1:
        parent_app.add_typer(module_app, name=name)
    else:
        parent_app.registered_commands = module_app.registered_commands
    (command,) = typer.main.get_group(parent_app).commands.values()
    for subcommand in (command, *getattr(command, "commands", {}).values()):
        subcommand.help, subcommand.epilog = (
            _disable_example_wrapping(subcommand.help),
            _disable_example_wrapping(subcommand.epilog),
        )
    return command


def _disable_example_wrapping(text: str | None) -> str | None:
    """Mark paragraphs that are indented or start with `Example`, so that help does not rewrap them."""
    return text and re.sub(r"(\A|\n\n)(?=Example| )", "\\1\b\n", text)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"steelyard {get_version()} ({get_build_type()})")
        raise typer.Exit


app = typer.Typer(
    cls=LazyCommandGroup,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


@app.callback()
def handle_global_options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and build."),
    ] = False,
) -> None:
    """Decides which host a VM or GPU job goes to.

    Commands work on the live fleet at STEELYARD_AMQP_URL, or with --fleet on a file.

    \b
    Examples:
      steelyard demo
      steelyard explain --vcpu 4 --ram 8G --fleet fleet.yaml
    """


def main() -> None:
    # Batches and fleets allocate many objects without reference cycles, so collect garbage less often.
    gc.set_threshold(50_000)
    app(prog_name="steelyard")
