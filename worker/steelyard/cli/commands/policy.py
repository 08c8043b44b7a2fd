from typing import Annotated

import typer

from steelyard.admin.config_editor import ConfigSection
from steelyard.cli.edit_target import EditTarget, edit_config, with_target
from steelyard.cli.options import (
    AmqpUrlOption,
    DefaultListGroup,
    FleetOption,
    JsonOption,
    fetch_config,
    run_with_client,
)
from steelyard.cli.output import print_json, print_line, print_table
from steelyard.messages.placing import Strategy

app = typer.Typer(
    cls=DefaultListGroup,
    help="""List, add, change or remove policies: each gives a tag a strategy for some requests.

    With no command it runs `list`.

    Examples:
      steelyard policy
      steelyard policy add shop --tag reserved --strategy prefer --when "request.project == 'shop'"
    """,
)

NameArgument = Annotated[str, typer.Argument(help="The policy's name.")]
TAG_OPTION = typer.Option(metavar="NAME", help="The tag that it applies to.")
STRATEGY_OPTION = typer.Option(help="The tag's strategy for matching requests.")
WhenOption = Annotated[
    str | None, typer.Option(metavar="CONDITION", help="The requests that it matches; all if unset or ''.")
]
PriorityOption = Annotated[
    int | None, typer.Option(metavar="N", help="The highest matching policy applies; 0 if unset.")
]
EnabledOption = Annotated[
    bool | None, typer.Option("--enabled/--disabled", help="A disabled policy matches nothing.")
]


@app.command("list")
def list_policies(
    fleet: FleetOption = None, amqp_url: AmqpUrlOption = None, as_json: JsonOption = False
) -> None:
    """List the policies.

    Examples:
      steelyard policy list
    """
    policies = run_with_client(fetch_config, fleet, amqp_url).policies
    if as_json:
        print_json({"policies": policies})
    elif policies:
        print_table(
            ("POLICY", "TAG", "STRATEGY", "PRIORITY", "ENABLED", "WHEN"),
            (
                (policy.name, policy.tag, policy.strategy, policy.priority, policy.enabled, policy.when)
                for policy in policies
            ),
        )
    else:
        print_line("The config has no policies.")


@app.command("add")
@with_target
def add_policy(
    name: NameArgument,
    tag: Annotated[str, TAG_OPTION],
    strategy: Annotated[Strategy, STRATEGY_OPTION],
    when: WhenOption = None,
    priority: PriorityOption = None,
    enabled: EnabledOption = None,
    *,
    target: EditTarget,
) -> None:
    """Add a policy, after the others.

    Examples:
      steelyard policy add shop --tag reserved --strategy prefer --when "request.project == 'shop'"
    """

    def apply_edit(policies: ConfigSection) -> None:
        policies.add_item(name, tag=tag, strategy=strategy, when=when, priority=priority, enabled=enabled)

    edit_config("policy", apply_edit, target)


@app.command("change")
@with_target
def update_policy(
    name: NameArgument,
    tag: Annotated[str | None, TAG_OPTION] = None,
    strategy: Annotated[Strategy | None, STRATEGY_OPTION] = None,
    when: WhenOption = None,
    priority: PriorityOption = None,
    enabled: EnabledOption = None,
    *,
    target: EditTarget,
) -> None:
    """Update the specified fields of a policy.

    Examples:
      steelyard policy change shop --strategy require
    """

    def apply_edit(policies: ConfigSection) -> None:
        policies.update_item(name, tag=tag, strategy=strategy, when=when, priority=priority, enabled=enabled)

    edit_config("policy", apply_edit, target)


@app.command("remove")
@with_target
def remove_policy(name: NameArgument, target: EditTarget) -> None:
    """Remove a policy.

    Examples:
      steelyard policy remove shop
    """
    edit_config("policy", lambda policies: policies.remove_item(name), target)
