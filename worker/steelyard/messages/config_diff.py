"""Semantic differences between two configs. Layout and explicit defaults are ignored."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from steelyard.messages.config import Config

# Dropping one of these can open reserved hosts to everyone, or lift a limit.
_ACCESS_CONTROL_SECTIONS = ("tags", "policies", "pools", "quotas")
# Order breaks ties between policies, and selects the pool charged for instances of unknown pool.
_ORDERED_SECTIONS = ("policies", "pools")
_HOST_LIST_FIELDS = ("members", "hosts")


@dataclass(frozen=True)
class ConfigChange:
    """One difference. `name` identifies a list item; `field` is None if the item is added or dropped."""

    action: Literal["add", "drop", "change", "reorder"]
    section: str
    name: str | None = None
    field: str | None = None
    old: Any = None
    new: Any = None

    @property
    def path(self) -> str:
        return ".".join(filter(None, (self.section, self.name, self.field)))

    @property
    def is_access_control_removal(self) -> bool:
        return self.action == "drop" and self.section in _ACCESS_CONTROL_SECTIONS

    def __str__(self) -> str:
        if self.action == "add":
            return f"+ {self.path}: {format_value(self.new)}"
        if self.action == "drop":
            return f"- {self.path}: {format_value(self.old)}"
        if self.action == "reorder":
            return f"~ {self.path}: the order is now {', '.join(self.new)}"
        if self.field in _HOST_LIST_FIELDS:
            return f"~ {self.path}: {_format_membership_diff(self.old, self.new)}"
        return f"~ {self.path}: {format_value(self.old)} -> {format_value(self.new)}"


def get_name_field(section: str) -> str:
    """Return the field that identifies an item of the config's list `section`."""
    return "project" if section == "quotas" else "name"


def diff_configs(old: Config, new: Config) -> list[ConfigChange]:
    changes: list[ConfigChange] = []
    for section in Config.__struct_fields__:
        before, after = getattr(old, section), getattr(new, section)
        if isinstance(before, tuple):
            changes += _diff_items(section, before, after)
        else:
            changes += _diff_fields(section, None, before, after)
    return changes


def _diff_items(section: str, before: Sequence[Any], after: Sequence[Any]) -> Iterator[ConfigChange]:
    name_field = get_name_field(section)
    old, new = ({getattr(item, name_field): item for item in items} for items in (before, after))
    for name in old | new:
        if name not in new:
            yield ConfigChange("drop", section, name, old=_to_dict(old[name], name_field))
        elif name not in old:
            yield ConfigChange("add", section, name, new=_to_dict(new[name], name_field))
        else:
            yield from _diff_fields(section, name, old[name], new[name])
    is_reordered = [name for name in old if name in new] != [name for name in new if name in old]
    if is_reordered and section in _ORDERED_SECTIONS:
        yield ConfigChange("reorder", section, old=list(old), new=list(new))


def _diff_fields(section: str, name: str | None, before: Any, after: Any) -> Iterator[ConfigChange]:
    for field in before.__struct_fields__:
        old, new = getattr(before, field), getattr(after, field)
        if set(old) != set(new) if field in _HOST_LIST_FIELDS else old != new:
            yield ConfigChange("change", section, name, field, old, new)


def _to_dict(item: Any, omitted_field: str) -> dict[str, Any]:
    return {field: value for field, value in msgspec.to_builtins(item).items() if field != omitted_field}


def _format_membership_diff(old: Sequence[str], new: Sequence[str]) -> str:
    added, removed = sorted({*new} - {*old}), sorted({*old} - {*new})
    return " ".join([*(f"+{name}" for name in added), *(f"-{name}" for name in removed)])


def format_value(value: Any) -> str:
    return "unset" if value is None else json.dumps(msgspec.to_builtins(value), ensure_ascii=False)
