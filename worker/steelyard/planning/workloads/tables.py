"""Converts the rows of a workload table to the fields of requests."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from steelyard.formats.amounts import parse_amount, parse_percentage
from steelyard.formats.columns import (
    ATTRIBUTE_ALIASES,
    EXAMPLE_SIZE_COLUMNS,
    AmountColumn,
    find_amount_columns,
    find_attribute_columns,
    find_similar_headings,
)
from steelyard.formats.delimited import parse_table
from steelyard.formats.table import Row, Table
from steelyard.formats.text import format_name_list, read_text
from steelyard.formats.times import SECONDS_BY_UNIT
from steelyard.formats.workbook import WORKBOOK_SUFFIXES, read_workbook
from steelyard.messages.errors import InvalidRequest

_TIME_ATTRIBUTES = ("at", "end", "lifetime")
_TEXT_ATTRIBUTES = ("flavor", "project", "zone", "reservation")
_ATTRIBUTES = (
    *_TEXT_ATTRIBUTES,
    "count",
    "gpus",
    "gpu_model",
    "gpu_cores",
    "gpu_milli",
    "group",
    "group_policy",
    "priority",
    "preemptible",
    "preempt",
    "note",
)
_KNOWN_COLUMNS = (
    f"at, lifetime, end, count, flavor, {EXAMPLE_SIZE_COLUMNS}, gpus, project, zone, group and more"
)
_TIME_UNIT_PATTERN = f"(?:in)?({'|'.join(SECONDS_BY_UNIT)})?(?:utc)?"


def is_flat_record(value: Any) -> bool:
    return isinstance(value, dict) and not any(isinstance(item, dict | list) for item in value.values())


def read_workload_table(path: Path, notes: list[str]) -> Table:
    """Read a CSV file, or the first worksheet that has a size column. Adds to `notes` what it skips."""
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        tables = list(filter(None, read_workbook(path, _is_header).values()))
    else:
        tables = list(filter(None, [parse_table(path, read_text(path), _is_header)]))
    if not tables:
        raise InvalidRequest(f"no header names a size; the columns are {_KNOWN_COLUMNS}")
    if other_titles := [table.title for table in tables[1:]]:
        notes.append(f"Only the sheet {tables[0].title} is read, not {format_name_list(other_titles)}.")
    return tables[0]


def iter_table_entries(table: Table, notes: list[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the location and the request fields of each row. Adds to `notes` what it ignores."""
    keys = find_attribute_columns(table.headings, _ATTRIBUTES)
    time_columns = dict(_iter_time_columns(table.headings))
    amounts = [column for column in find_amount_columns(table.headings) if column.field == "total"]
    used_keys = {
        *keys.values(),
        *(key for key, _ in time_columns.values()),
        *(column.key for column in amounts),
    }
    table.require_unique_columns(used_keys)
    ignored = {key: heading for key, heading in table.headings.items() if key not in used_keys}
    for resource in ("VCPU", "MEMORY_MB"):
        is_missing = "flavor" not in keys and all(column.resource != resource for column in amounts)
        if is_missing and (headings := find_similar_headings(ignored, resource)):
            raise InvalidRequest(
                f"no column gives {resource}, and {headings[0][:60]!r} is not recognized; "
                f"rename it to one of {EXAMPLE_SIZE_COLUMNS}, or delete it"
            )
    if ignored:
        notes.append(
            f"Ignored columns: {format_name_list(list(ignored.values()), 20)}. "
            f"The known ones are {_KNOWN_COLUMNS}."
        )
    for row in table:
        times = {attribute: _get_time(row, key, unit) for attribute, (key, unit) in time_columns.items()}
        yield f"{table.position_name} {row.position}", times | _parse_row(row, keys, amounts)
    notes += table.format_notes()


def _is_header(keys: Collection[str]) -> bool:
    return bool(find_amount_columns(keys) or find_attribute_columns(keys, ("flavor", "gpus")))


def _iter_time_columns(keys: Collection[str]) -> Iterator[tuple[str, tuple[str, str | None]]]:
    """Yield each time attribute with its column's key and its heading's unit, as in `Lifetime (hours)`."""
    for attribute in _TIME_ATTRIBUTES:
        patterns = (re.compile(alias + _TIME_UNIT_PATTERN) for alias in ATTRIBUTE_ALIASES[attribute])
        if match := next(
            filter(None, (pattern.fullmatch(key) for pattern in patterns for key in keys)), None
        ):
            yield attribute, (match[0], match[1])


def _get_time(row: Row, key: str, unit: str | None) -> float | str | None:
    text = row.get_text(key)
    if type(value := row.get_cell(key)) is float:  # A typed number has no thousands separator.
        return value * SECONDS_BY_UNIT[unit or "s"]
    return f"{text}{unit}" if text and unit and re.fullmatch(r"[0-9.,]+", text) else text


def _parse_row(row: Row, keys: dict[str, str], amounts: list[AmountColumn]) -> dict[str, Any]:
    fields: dict[str, Any] = {
        attribute: row.get_text(keys.get(attribute, "")) for attribute in _TEXT_ATTRIBUTES
    }
    resources: Counter[str] = Counter()
    for column in amounts:
        if (amount := parse_amount(row, column)) is not None:
            if column.resource in resources:
                raise row.build_error(column.key, f"gives {column.resource} a second time")
            resources[column.resource] = math.ceil(amount)
    is_missing = (
        column.resource in ("VCPU", "MEMORY_MB") and column.resource not in resources for column in amounts
    )
    if not fields["flavor"] and any(is_missing):
        row.table.add_note("An empty CPU or memory cell requests none", row.position)
    if ephemeral_gb := resources.pop("EPHEMERAL_GB", 0):
        resources["DISK_GB"] += ephemeral_gb
    if device := _parse_device_entry(row, keys, resources.pop("GPU_MEMORY", 0)):
        fields["devices"] = [device]
    group, policy = (row.get_text(keys.get(attribute, "")) for attribute in ("group", "group_policy"))
    if group and policy:
        fields["group"] = {"name": group, "policy": re.sub(r"[\s_]+", "-", policy.lower())}
    elif group or policy:
        raise InvalidRequest(
            f"{row.table.position_name} {row.position}: a group needs both group and group_policy"
        )
    fields |= {name: row.get_boolean(keys.get(name, "")) for name in ("preemptible", "preempt")}
    if priority_text := row.get_text(key := keys.get("priority", "")):
        if not re.fullmatch(r"[+-]?\d{1,11}", priority_text):
            raise row.build_error(key, "is not a whole number")
        fields["priority"] = int(priority_text)
    count_key = keys.get("count", "")
    if row.get_text(count_key) is None and str(row.get_cell(count_key) or "").strip():
        row.table.add_note("A count that is not given is taken as 1", row.position)
    return fields | {"count": row.get_int(count_key, 1), "resources": dict(resources)}


def _parse_device_entry(row: Row, keys: dict[str, str], memory_mb: int) -> dict[str, Any]:
    cores_key = keys.get("gpu_cores", "")
    core_share = parse_percentage(row, cores_key, is_percent_column=True) or 0
    device: dict[str, Any] = {
        "count": row.get_int(keys.get("gpus", ""), 0),
        "memory_mb": memory_mb,
        "cores": math.ceil(core_share * 100),
    }
    if 0 < (milli := row.get_int(keys.get("gpu_milli", ""), 0)) < 1000:
        device |= {"memory_percent": milli / 10, "cores": math.ceil(milli / 10)}
    if any(device.values()) and (models := row.get_text(keys.get("gpu_model", ""))):
        device["models"] = [model.strip() for model in models.split("|")]
    return {name: value for name, value in device.items() if value}
