"""The host and request fields of the condition language."""

from difflib import get_close_matches
from enum import StrEnum
from typing import NamedTuple

from steelyard.engine.conditions.syntax import ConditionSyntaxError


class Field(NamedTuple):
    owner: str
    name: str
    key: str | None = None


class ValueType(StrEnum):
    NUMBER = "a number"
    STRING = "a string"
    BOOLEAN = "true or false"
    TRAITS = "a set of traits"


HOST_NAME = Field("host", "name")

_SIMPLE_FIELD_TYPES = {
    "host.name": ValueType.STRING,
    "host.zone": ValueType.STRING,
    "host.cell": ValueType.STRING,
    "host.rack": ValueType.STRING,
    "host.cpu_count": ValueType.NUMBER,
    "host.mem_size": ValueType.NUMBER,
    "host.free_cpu_count": ValueType.NUMBER,
    "host.free_mem_size": ValueType.NUMBER,
    "host.free_disk_gb": ValueType.NUMBER,
    "host.instance_count": ValueType.NUMBER,
    "host.io_ops": ValueType.NUMBER,
    "host.traits": ValueType.TRAITS,
    "request.project": ValueType.STRING,
    "request.zone": ValueType.STRING,
    "request.cpu_count": ValueType.NUMBER,
    "request.mem_size": ValueType.NUMBER,
    "request.disk_gb": ValueType.NUMBER,
    "request.count": ValueType.NUMBER,
}
_KEYED_FIELD_TYPES = {
    "host.labels": ValueType.STRING,
    "host.metrics": ValueType.NUMBER,
    "request.labels": ValueType.STRING,
}
_FIELD_TYPES = _SIMPLE_FIELD_TYPES | _KEYED_FIELD_TYPES


def find_field(path: str, subscript: str | None, offset: int, *, with_host: bool) -> tuple[Field, ValueType]:
    """Return the field `path` or `path['subscript']` and its type, or raise ConditionSyntaxError."""
    owner, _, remainder = path.partition(".")
    name, _, dotted_key = remainder.partition(".")
    base_path = f"{owner}.{name}"
    if owner == "host" and not with_host:
        raise ConditionSyntaxError(
            offset, f"{path[:80]} cannot be used here: a policy reads only request fields"
        )
    if base_path not in _FIELD_TYPES:
        raise ConditionSyntaxError(
            offset, f"unknown field {path[:80]}; {_format_suggestion(base_path, with_host)}"
        )
    keys = [key for key in (dotted_key or None, subscript) if key is not None]
    if base_path in _KEYED_FIELD_TYPES and len(keys) != 1:
        raise ConditionSyntaxError(
            offset, f"{base_path} needs one key, as in {base_path}.KEY or {base_path}['KEY']"
        )
    if base_path in _SIMPLE_FIELD_TYPES and keys:
        raise ConditionSyntaxError(offset, f"{base_path} is {_FIELD_TYPES[base_path]} and has no keys")
    return Field(owner, name, *keys), _FIELD_TYPES[base_path]


def _format_suggestion(base_path: str, with_host: bool) -> str:
    field_names = [name for name in _FIELD_TYPES if with_host or name.startswith("request.")]
    if close_matches := get_close_matches(base_path[:80].lower(), field_names, n=1, cutoff=0.5):
        return f"did you mean {close_matches[0]}?"
    return f"text needs quotes, and the fields are {', '.join(field_names)}"
