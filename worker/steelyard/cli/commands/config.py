import asyncio
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

import steelyard
from steelyard.cli.edit_target import EditTarget, report_config_accepted, with_target
from steelyard.cli.options import AmqpUrlOption, FleetOption, JsonOption, fetch_config, run_with_client
from steelyard.cli.output import escape_control_characters, print_json, print_line
from steelyard.cli.views.config import show_audit_entry, show_changes, warn_unknown_hosts
from steelyard.formats.fleet_file import convert_with_hints, dump_yaml, read_document, read_fleet
from steelyard.formats.text import prefix_errors
from steelyard.messages.admin import ConfigAccepted
from steelyard.messages.codec import convert_value
from steelyard.messages.config import Config
from steelyard.messages.config_diff import ConfigChange, diff_configs
from steelyard.messages.errors import Conflict, InvalidRequest, NotFound

app = typer.Typer(
    no_args_is_help=True,
    help="""Show, check, compare, apply or roll back the fleet's config.

    Examples:
      steelyard config show > config.yaml
      steelyard config apply config.yaml
    """,
)

ConfigFileArgument = Annotated[
    Path, typer.Argument(help="A config in YAML or JSON, or a fleet file that holds one.")
]
YesOption = Annotated[
    bool, typer.Option("--yes", help="Drop tags, policies, pools and quotas without confirmation.")
]


@app.command("show")
def show_config(
    version: Annotated[
        int | None, typer.Option(metavar="N", help="An earlier version; see `config history`.")
    ] = None,
    fleet: FleetOption = None,
    amqp_url: AmqpUrlOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print the config as YAML.

    Examples:
      steelyard config show > config.yaml
    """
    stored_config = run_with_client(lambda client: client.get_config(version=version), fleet, amqp_url)
    if as_json:
        print_json(stored_config)
    else:
        header = "" if fleet else f"# version {stored_config.version}\n"
        typer.echo(header + dump_yaml(stored_config.config), nl=False)


@app.command("check")
def check_config(
    file: ConfigFileArgument,
    fleet: Annotated[
        Path | None, typer.Option("--fleet", metavar="FILE", help="Check host names against this fleet file.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Check a config, with no servers.

    Examples:
      steelyard config check config.yaml
    """
    config, _ = read_config_file(file)

    async def validate_in_memory() -> ConfigAccepted:
        async with steelyard.embedded(read_fleet(fleet) if fleet else None) as client:
            return await client.set_config(config=config)

    accepted = asyncio.run(validate_in_memory())
    if as_json:
        print_json({"unknown_hosts": accepted.unknown_hosts} if fleet else {})
    else:
        print_line(f"{file} is valid.")
        if fleet:
            warn_unknown_hosts(accepted)


@app.command("diff")
def diff_config(
    file: ConfigFileArgument,
    fleet: FleetOption = None,
    amqp_url: AmqpUrlOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show what applying a config would change.

    Examples:
      steelyard config diff config.yaml
    """
    _, new_config = read_config_file(file)
    changes = diff_configs(run_with_client(fetch_config, fleet, amqp_url), new_config)
    if as_json:
        print_json({"changes": changes})
    else:
        show_changes(changes)


@app.command("apply")
@with_target
def apply_config(
    file: ConfigFileArgument,
    yes: YesOption = False,
    if_version: Annotated[
        int | None, typer.Option(metavar="N", help="Only if the config is still at the version you edited.")
    ] = None,
    *,
    target: EditTarget,
) -> None:
    """Show the difference, and replace the whole config.

    It prompts before it drops a tag, policy, pool or quota, since that can open reserved hosts or lift a
    limit. If the config changes after the difference was shown, nothing is applied.

    Examples:
      steelyard config apply config.yaml
      steelyard config apply config.yaml --yes --if-version 12
    """
    _replace_config(read_config_file(file)[0], target, if_version, yes=yes)


@app.command("history")
def list_config_versions(amqp_url: AmqpUrlOption = None, as_json: JsonOption = False) -> None:
    """List the config's recent versions, each with its time, user and difference.

    Examples:
      steelyard config history
    """
    result = run_with_client(lambda client: client.list_config_versions(), None, amqp_url)
    if as_json:
        return print_json(result)
    for config_version in result.versions:
        if config_version.change:
            show_audit_entry(config_version.change)
        else:
            print_line(f"version {config_version.version}, from before the audit log", bold=True)


@app.command("rollback")
def roll_back_config(
    version: Annotated[
        int | None, typer.Argument(help="The version to restore; the previous one if omitted.")
    ] = None,
    yes: YesOption = False,
    amqp_url: AmqpUrlOption = None,
    as_json: JsonOption = False,
) -> None:
    """Apply an earlier version of the config, as a new version.

    Examples:
      steelyard config rollback
      steelyard config rollback 12 --yes
    """
    target = EditTarget(amqp_url=amqp_url, as_json=as_json)
    current_version = target.run_operation(lambda client: client.get_config()).version
    if not current_version:
        raise NotFound("the config has never been set, so it has no earlier version")
    past_version = current_version - 1 if version is None else version
    past_config = target.run_operation(lambda client: client.get_config(version=past_version))
    _replace_config(past_config.config, target, current_version, yes=yes)


def _replace_config(config: dict[str, Any], target: EditTarget, if_version: int | None, *, yes: bool) -> None:
    new_config = convert_value(config, Config)
    with target.edit_document() as document:
        stored_config = target.run_operation(lambda client: client.get_config())
        if if_version not in (None, stored_config.version):
            raise Conflict(f"the config is at version {stored_config.version}, not {if_version}")
        changes = diff_configs(convert_value(stored_config.config, Config), new_config)
        if not target.as_json:
            show_changes(changes)
        if not yes:
            _confirm_removals(changes)
        accepted = target.run_operation(
            lambda client: client.set_config(config=config, if_version=stored_config.version, if_changed=True)
        )
        document["config"] = config
    report_config_accepted(accepted, changes, target)


def read_config_file(file: Path) -> tuple[dict[str, Any], Config]:
    """Return the config in `file`, both raw and validated."""
    document = read_document(file)
    # A fleet file, or the output of `config show --json`.
    if (
        isinstance(document, dict)
        and "config" in document
        and document.keys() <= {"config", "hosts", "version"}
    ):
        document = document["config"]
    with prefix_errors(file):
        if not isinstance(document, dict):
            raise InvalidRequest("expected sections such as `tags:`; an empty config is written {}")
        return document, convert_with_hints(document, Config)


def _confirm_removals(changes: Sequence[ConfigChange]) -> None:
    removed_paths = ", ".join(change.path for change in changes if change.is_access_control_removal)
    if not removed_paths:
        return
    if not sys.stdin.isatty():
        raise InvalidRequest(f"this drops {removed_paths}, and there is no terminal to ask on: give --yes")
    typer.confirm(
        escape_control_characters(f"Drop {removed_paths}? That can open reserved hosts or lift a limit."),
        abort=True,
        err=True,
    )
