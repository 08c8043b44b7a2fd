from typing import Annotated

import typer

from steelyard.admin.config_editor import ConfigSection
from steelyard.cli.edit_target import EditTarget, edit_config, with_target
from steelyard.cli.options import AmqpUrlOption, DefaultListGroup, FleetOption, JsonOption, run_with_client
from steelyard.cli.output import print_json, print_line, print_table
from steelyard.cli.parsers import parse_resources
from steelyard.messages.errors import NotFound

app = typer.Typer(
    cls=DefaultListGroup,
    help="""List, set or remove the projects' quotas.

    With no command it runs `list`.

    Examples:
      steelyard quota
      steelyard quota set shop VCPU=100 instances=20
    """,
)

ProjectArgument = Annotated[str, typer.Argument(help="The project's name.")]


@app.command("list")
def list_quotas(
    fleet: FleetOption = None, amqp_url: AmqpUrlOption = None, as_json: JsonOption = False
) -> None:
    """List each limit with its usage.

    Examples:
      steelyard quota list
    """
    result = run_with_client(lambda client: client.list_quotas(), fleet, amqp_url)
    if as_json:
        print_json(result)
    elif result.quotas:
        rows = (
            (quota.project, key, usage.used, usage.capacity, usage.capacity - usage.used)
            for quota in result.quotas
            for key, usage in quota.usage.items()
        )
        print_table(("PROJECT", "KEY", "USED", "LIMIT", "REMAINING"), rows)
    else:
        print_line("The config has no quotas.")


@app.command("set")
@with_target
def set_quota(
    project: ProjectArgument,
    limits: Annotated[
        list[str],
        typer.Argument(
            metavar="KEY=N...", help="A resource class, instances, preemptible_instances or device_memory_mb."
        ),
    ],
    target: EditTarget,
) -> None:
    """Set limits of a project, and keep its other limits.

    Examples:
      steelyard quota set shop VCPU=100 MEMORY_MB=262144 instances=20
    """
    new_limits = parse_resources(limits, "limits")

    def apply_edit(quotas: ConfigSection) -> None:
        old_limits = quotas.items.get(project, {}).get("limits", {})
        quotas.items[project] = {"project": project, "limits": old_limits | new_limits}

    edit_config("quota", apply_edit, target)


@app.command("remove")
@with_target
def remove_quota(
    project: ProjectArgument,
    keys: Annotated[list[str] | None, typer.Argument(help="The limits to remove; all if omitted.")] = None,
    *,
    target: EditTarget,
) -> None:
    """Remove some limits of a project, or all of them.

    Examples:
      steelyard quota remove shop instances
      steelyard quota remove shop
    """

    def apply_edit(quotas: ConfigSection) -> None:
        limits = dict(quotas.get_item(project)["limits"])
        for key in keys or list(limits):
            if limits.pop(key, None) is None:
                raise NotFound(f"project {project} has no limit on {key}")
        if limits:
            quotas.update_item(project, limits=limits)
        else:
            quotas.remove_item(project)

    edit_config("quota", apply_edit, target)
