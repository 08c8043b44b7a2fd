"""The target of an editing command: the live fleet, or a fleet file."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from steelyard.admin.config_editor import SectionEdit, edit_section
from steelyard.admin.fleet_file_editor import edit_fleet_file
from steelyard.cli.option_groups import expand_dataclass_options
from steelyard.cli.options import AmqpUrlOption, JsonOption, run_with_client
from steelyard.cli.output import print_json, print_line
from steelyard.cli.views.config import show_changes, warn_unknown_hosts
from steelyard.client.base import Client
from steelyard.messages.admin import ConfigAccepted
from steelyard.messages.config_diff import ConfigChange


@dataclass(frozen=True, kw_only=True)
class EditTarget:
    """The options of an editing command, one per field."""

    fleet: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Change this fleet file, not the live fleet.")
    ] = None
    drop_comments: Annotated[
        bool, typer.Option("--drop-comments", help="Save the fleet file even if that loses comments.")
    ] = False
    amqp_url: AmqpUrlOption = None
    as_json: JsonOption = False

    def run_operation[T](self, operation: Callable[[Client], Awaitable[T]]) -> T:
        return run_with_client(operation, self.fleet, self.amqp_url)

    def edit_document(self) -> AbstractContextManager[dict[str, Any]]:
        """Open the fleet file's document for editing. A live fleet gets an empty one that is discarded."""
        if self.fleet is None:
            return nullcontext({})
        return edit_fleet_file(self.fleet, drop_comments=self.drop_comments)


with_target = expand_dataclass_options("target", EditTarget)


def edit_config(item_type: str, edit: SectionEdit, target: EditTarget) -> None:
    with target.edit_document() as document:
        document["config"], changes, accepted = target.run_operation(
            lambda client: edit_section(client, item_type, edit)
        )
    if not target.as_json:
        show_changes(changes)
    report_config_accepted(accepted, changes, target)


def report_config_accepted(
    accepted: ConfigAccepted, changes: Sequence[ConfigChange], target: EditTarget
) -> None:
    if target.as_json:
        return print_json(accepted)
    if target.fleet:
        print_line(f"Saved {target.fleet}.")
    elif changes:
        print_line(f"The config is now at version {accepted.version}.")
    else:
        print_line(f"Nothing changed: the config is at version {accepted.version}.")
    warn_unknown_hosts(accepted)
