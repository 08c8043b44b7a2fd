from typing import Annotated, Any, Literal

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
from steelyard.formats.text import format_name_list
from steelyard.messages.base import normalize_host_name
from steelyard.messages.errors import NotFound

app = typer.Typer(
    cls=DefaultListGroup,
    help="""List, add, change or remove tags: sets of hosts or pools that requests prefer or avoid.

    With no command it runs `list`.

    Examples:
      steelyard tag
      steelyard tag add reserved --default exclude --member cmp-01
    """,
)

NameArgument = Annotated[str, typer.Argument(help="The tag's name.")]
KindOption = Annotated[
    Literal["host", "storage", "network"] | None, typer.Option(help="The kind of its members; host if unset.")
]
DefaultOption = Annotated[
    Literal["prefer", "avoid", "exclude", "none"] | None,
    typer.Option(help="Its effect where no policy matches; none if unset."),
]
WhenOption = Annotated[
    str | None, typer.Option(metavar="CONDITION", help="Matching hosts also have the tag; '' for none.")
]
OnRequestOption = Annotated[
    bool | None,
    typer.Option("--on-request/--no-on-request", help="A request may override a default of exclude."),
]
EnabledOption = Annotated[
    bool | None, typer.Option("--enabled/--disabled", help="Enable or disable its condition.")
]


@app.command("list")
def list_tags(fleet: FleetOption = None, amqp_url: AmqpUrlOption = None, as_json: JsonOption = False) -> None:
    """List the tags.

    Examples:
      steelyard tag list
    """
    tags = run_with_client(fetch_config, fleet, amqp_url).tags
    if as_json:
        print_json({"tags": tags})
    elif tags:
        print_table(
            ("TAG", "KIND", "DEFAULT", "ON REQUEST", "ENABLED", "MEMBERS", "WHEN"),
            (
                (
                    tag.name,
                    tag.kind,
                    tag.default,
                    tag.on_request,
                    tag.enabled,
                    format_name_list(tag.members),
                    tag.when,
                )
                for tag in tags
            ),
        )
    else:
        print_line("The config has no tags.")


@app.command("add")
@with_target
def add_tag(
    name: NameArgument,
    kind: KindOption = None,
    default: DefaultOption = None,
    member: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A member host or pool. Repeatable.")
    ] = None,
    when: WhenOption = None,
    on_request: OnRequestOption = None,
    enabled: EnabledOption = None,
    *,
    target: EditTarget,
) -> None:
    """Add a tag.

    Examples:
      steelyard tag add reserved --default exclude --member cmp-01 --member cmp-02
      steelyard tag add busy --default avoid --when "host.io_ops > 8"
    """

    def apply_edit(tags: ConfigSection) -> None:
        tags.add_item(
            name,
            kind=kind,
            default=default,
            members=member,
            when=when,
            on_request=on_request,
            enabled=enabled,
        )

    edit_config("tag", apply_edit, target)


@app.command("change")
@with_target
def update_tag(
    name: NameArgument,
    kind: KindOption = None,
    default: DefaultOption = None,
    add_member: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Repeatable.")] = None,
    remove_member: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Repeatable.")] = None,
    when: WhenOption = None,
    on_request: OnRequestOption = None,
    enabled: EnabledOption = None,
    *,
    target: EditTarget,
) -> None:
    """Update the specified fields of a tag.

    Examples:
      steelyard tag change reserved --add-member cmp-03 --remove-member cmp-01
    """

    def apply_edit(tags: ConfigSection) -> None:
        tags.update_item(name, kind=kind, default=default, when=when, on_request=on_request, enabled=enabled)
        if add_member or remove_member:
            tags.update_item(
                name, members=_merge_members(tags.get_item(name), add_member or [], remove_member or [])
            )

    edit_config("tag", apply_edit, target)


@app.command("remove")
@with_target
def remove_tag(name: NameArgument, target: EditTarget) -> None:
    """Remove a tag that no policy uses.

    Examples:
      steelyard tag remove busy
    """
    edit_config("tag", lambda tags: tags.remove_item(name), target)


def _merge_members(tag: dict[str, Any], added: list[str], removed: list[str]) -> list[str]:
    """Return the members of `tag` plus `added` minus `removed`. Only host names are case-insensitive."""
    to_key = normalize_host_name if tag.get("kind", "host") == "host" else str
    members = {to_key(member): member for member in tag.get("members", ())}
    for member in removed:
        if members.pop(to_key(member), None) is None:
            raise NotFound(f"{member} is not a member of {tag['name']}")
    for member in added:
        members.setdefault(to_key(member), member)
    return list(members.values())
