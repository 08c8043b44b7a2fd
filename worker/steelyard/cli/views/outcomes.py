"""Renders what a call changed, and what it did not."""

from collections.abc import Sequence

from steelyard.cli.output import print_line
from steelyard.messages.placing import Done


def show_outcome(names: Sequence[str], result: Done, action: str, unchanged_reason: str) -> None:
    """Print `action` before the `names` that changed, and `unchanged_reason` before the others."""
    unchanged_names = set(result.unchanged)
    if changed_names := [name for name in names if name not in unchanged_names]:
        print_line(f"{action} {', '.join(changed_names)}.")
    if unchanged_names:
        prefix = "Skipped" if changed_names else "Nothing changed"
        print_line(f"{prefix}: {unchanged_reason} {', '.join(result.unchanged)}.")
