"""Renders config differences, audit entries and warnings."""

from collections.abc import Sequence

from steelyard.cli.output import print_line, print_stderr
from steelyard.cli.views.placements import format_timestamp
from steelyard.formats.text import format_name_list
from steelyard.messages.admin import ConfigAccepted
from steelyard.messages.audit import AuditEntry
from steelyard.messages.config_diff import ConfigChange

_COLORS_BY_SIGN = {"+": "green", "-": "red", "~": "yellow"}


def show_changes(changes: Sequence[ConfigChange]) -> None:
    for line in list(map(str, changes)) or ["No difference."]:
        print_line(line, color=_COLORS_BY_SIGN.get(line[0]))


def show_audit_entry(entry: AuditEntry) -> None:
    user = entry.user or "(unidentified)"
    print_line(f"{format_timestamp(entry.at)}  {user}  {entry.method} {entry.target}", bold=True)
    for line in entry.changes:
        print_line(f"  {line}", color=_COLORS_BY_SIGN.get(line[0]))


def warn_unknown_hosts(accepted: ConfigAccepted) -> None:
    if names := accepted.unknown_hosts:
        print_stderr(f"The config names hosts that the fleet does not have: {format_name_list(names, 20)}")
