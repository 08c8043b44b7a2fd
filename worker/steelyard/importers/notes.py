"""Collects what an import assumed or omitted."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from steelyard.formats.text import format_name_list
from steelyard.messages import limits
from steelyard.messages.fleet_file import Assumption


@dataclass
class _Note:
    text: str
    remedy: str
    names: dict[str, None] = field(default_factory=dict)
    is_assumption: bool = False
    resources: set[str] = field(default_factory=set)
    flavors: set[str] = field(default_factory=set)

    def format_line(self) -> str:
        line = f"{self.text}: {format_name_list(list(self.names))}." if self.names else self.text
        return f"{line} {self.remedy}".rstrip()


class ImportNotes:
    """Notes with the same text are merged into one line, which lists the first few of their names."""

    def __init__(self) -> None:
        self._notes: dict[str, _Note] = {}

    def add_note(self, text: str, *names: str, remedy: str = "") -> None:
        """Record `text` about `names`, for standard error. `remedy` says how to resolve it."""
        if text not in self._notes:
            self._notes[text] = _Note(text, remedy)
        self._notes[text].names.update(dict.fromkeys(names))

    def add_assumption(
        self,
        text: str,
        *names: str,
        remedy: str = "",
        resources: Iterable[str] = (),
        flavors: Iterable[str] = (),
    ) -> None:
        """Record a note that the fleet file also stores, so that plans print it beside their figures.

        It affects the figures that involve `resources` or `flavors`, or all figures if both are empty.
        """
        self.add_note(text, *names, remedy=remedy)
        note = self._notes[text]
        note.is_assumption = True
        note.resources.update(resources)
        note.flavors.update(flavors)

    def format_lines(self) -> list[str]:
        return [note.format_line() for note in self._notes.values()]

    def build_assumptions(self) -> tuple[Assumption, ...]:
        return tuple(
            Assumption(
                note.format_line()[: limits.TEXT_LENGTH],
                tuple(sorted(note.resources)),
                tuple(sorted(note.flavors)),
            )
            for note in self._notes.values()
            if note.is_assumption
        )
