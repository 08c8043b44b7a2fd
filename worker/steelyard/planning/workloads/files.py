"""Reads workload files: a table with one request per row, or a list of requests in YAML or JSON."""

import re
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from steelyard.formats.columns import find_amount_columns, find_attribute_columns, to_column_key
from steelyard.formats.fleet_file import convert_with_hints, read_document
from steelyard.formats.table import build_table_from_objects
from steelyard.formats.text import format_name_list, prefix_errors
from steelyard.formats.times import SECONDS_BY_UNIT, DateParser, parse_duration
from steelyard.messages import limits
from steelyard.messages.base import Name
from steelyard.messages.config import Flavor
from steelyard.messages.errors import InvalidRequest
from steelyard.messages.placing import Ask
from steelyard.planning.workloads.model import MAX_ARRIVALS, Arrival, Workload
from steelyard.planning.workloads.tables import is_flat_record, iter_table_entries, read_workload_table
from steelyard.util.gc import pause_gc

# Spreadsheets store a date as the days since 1900. These are the years 2009 to 2064.
_SERIAL_DATE_PATTERN = re.compile(r"[45]\d{4}([.,]\d+)?")
# Unix times of the years 2001 to 2096.
_UNIX_MILLISECONDS_PATTERN = re.compile(r"[1-3]\d{12}")
_DURATION_EXAMPLES = "seconds, or a duration such as 90m, 1.5h or 2d"

_Time = Annotated[float, Meta(ge=0, le=4e12)] | str | None


class _WorkloadEntry(Ask, frozen=True, kw_only=True):
    at: _Time = None
    end: _Time = None
    lifetime: _Time = None
    count: Annotated[int, Meta(ge=0, le=limits.INSTANCES_PER_REQUEST)] = 1
    flavor: Name | None = None
    preempt: bool | None = None
    reservation: Name | None = None


class _TimeParser:
    """Parses `at` and `end`. All the times of a file must be dates, or all offsets from the start."""

    def __init__(self, entries: list[_WorkloadEntry]) -> None:
        texts = {
            _format_time(value) for entry in entries for value in (entry.at, entry.end) if value is not None
        }
        if texts and all(map(_SERIAL_DATE_PATTERN.fullmatch, texts)):
            raise InvalidRequest(
                "at looks like dates in a spreadsheet's day numbers; format them as dates, or add the unit s"
            )
        self._unit = "ms" if all(map(_UNIX_MILLISECONDS_PATTERN.fullmatch, texts)) else "s"
        self._date_parser = DateParser(texts)
        self._first_format: str | None = None

    def parse_time(self, field: str, value: float | str | None) -> float:
        time_format, timestamp = "missing", 0.0
        if value is not None:
            text = _format_time(value)
            try:
                if (unix_time := self._date_parser.parse_timestamp(text)) is not None:
                    time_format, timestamp = "a date", unix_time
                else:
                    time_format, timestamp = "an offset", _parse_seconds(value, self._unit)
            except ValueError as error:
                raise InvalidRequest(
                    f"{field} {text[:60]!r} {error}; give {_DURATION_EXAMPLES}, "
                    "or a date such as 2026-03-01T09:30"
                ) from None
        self._first_format = self._first_format or time_format
        if time_format != self._first_format:
            raise InvalidRequest(
                f"{field} is {time_format}, but the first time is {self._first_format}; use one format"
            )
        return timestamp


@pause_gc()
def read_workload(path: Path, flavors: Mapping[str, Flavor]) -> Workload:
    """Read the workload file at `path`, whose entries may name `flavors`."""
    notes: list[str] = []
    is_document = path.suffix.lower() in (".yaml", ".yml", ".json")
    document = read_document(path) if is_document else None
    with prefix_errors(path):
        raw_entries = (
            _iter_document_entries(path, document, notes)
            if is_document
            else iter_table_entries(read_workload_table(path, notes), notes)
        )
        entries = {}
        for location, fields in islice(raw_entries, MAX_ARRIVALS + 1):
            with prefix_errors(location):
                entries[location] = convert_with_hints(fields, _WorkloadEntry)
        time_parser, arrivals = _TimeParser(list(entries.values())), []
        may_preempt = any(entry.preemptible or entry.priority is not None for entry in entries.values())
        for location, entry in entries.items():
            with prefix_errors(location):
                timestamp = time_parser.parse_time("at", entry.at)
                lifetime = _compute_lifetime(entry, timestamp, time_parser)
                if entry.count:
                    ask = _build_ask(entry, flavors)
                    preempt = may_preempt if entry.preempt is None else entry.preempt
                    arrivals.append(
                        Arrival(timestamp, ask, lifetime, entry.count, preempt, entry.reservation)
                    )
        start_time = min((arrival.timestamp for arrival in arrivals), default=0)
        arrivals = [arrival._replace(timestamp=arrival.timestamp - start_time) for arrival in arrivals]
        return Workload(path.name, arrivals, notes=notes)


def _iter_document_entries(path: Path, document: Any, notes: list[str]) -> Iterator[tuple[str, Any]]:
    if not isinstance(document, list):
        raise InvalidRequest("expected a list of requests, such as `- {at: 5m, flavor: m1.small}`")
    if document and all(map(is_flat_record, document)) and _has_table_columns(document):
        return iter_table_entries(build_table_from_objects(path, document), notes)
    return ((f"item {index}", item) for index, item in enumerate(document, 1))


def _has_table_columns(records: list[dict[str, Any]]) -> bool:
    keys = {
        to_column_key(name) for name in set().union(*records).difference(_WorkloadEntry.__struct_fields__)
    }
    return bool(find_amount_columns(keys) or find_attribute_columns(keys, ("at", "end", "gpus")))


def _compute_lifetime(entry: _WorkloadEntry, timestamp: float, time_parser: _TimeParser) -> float | None:
    if entry.end is not None:
        if (lifetime := time_parser.parse_time("end", entry.end) - timestamp) < 0:
            raise InvalidRequest(f"the deletion time {entry.end} is before the creation time {entry.at}")
        return lifetime
    try:
        return None if entry.lifetime is None else _parse_seconds(entry.lifetime, "s")
    except ValueError as error:
        raise InvalidRequest(
            f"lifetime {str(entry.lifetime)[:60]!r} {error}; give {_DURATION_EXAMPLES}"
        ) from None


def _build_ask(entry: _WorkloadEntry, flavors: Mapping[str, Flavor]) -> Ask:
    fields = {name: getattr(entry, name) for name in Ask.__struct_fields__}
    if entry.priority is not None and entry.preemptible is None:
        fields["preemptible"] = True
    if entry.flavor is not None:
        if entry.flavor not in flavors:
            known_names = format_name_list(list(flavors), 20) or "none"
            raise InvalidRequest(f"the config has no flavor {entry.flavor[:60]!r}; it has {known_names}")
        fields = flavors[entry.flavor].apply_defaults(fields)
    ask = Ask(**fields)
    if not (any((ask.resources or {}).values()) or ask.devices or ask.pools):
        raise InvalidRequest("the request has no size; give a flavor or amounts")
    return ask if ask.resources else msgspec.structs.replace(ask, resources={})


def _format_time(value: float | str) -> str:
    return value if isinstance(value, str) else str(value).removesuffix(".0")


def _parse_seconds(value: float | str, unit: str) -> float:
    return parse_duration(value, unit) if isinstance(value, str) else value * SECONDS_BY_UNIT[unit]
