"""Reads a spreadsheet with one row per host, or one row per VM."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection
from decimal import Decimal
from typing import Any

from steelyard.formats.amounts import parse_amount, parse_percentage, parse_ratio
from steelyard.formats.columns import (
    EXAMPLE_SIZE_COLUMNS,
    find_amount_columns,
    find_attribute_columns,
    find_similar_headings,
)
from steelyard.formats.table import SUMMARY_LABEL_PATTERN, SUMMARY_NOTE, Row, Table
from steelyard.formats.text import format_name_list
from steelyard.importers.exports import Exports, Host, Server
from steelyard.importers.sources.spreadsheet_columns import ColumnMapping, classify_columns
from steelyard.messages import limits
from steelyard.messages.base import normalize_host_name
from steelyard.messages.errors import InvalidRequest
from steelyard.messages.reports import Device, Inventory

_STATES = {
    **dict.fromkeys(("up", "enabled", "active", "online", "ok", "ready", "connected", "running"), "up"),
    **dict.fromkeys(("in service", "in use", "production", "deployed"), "up"),
    **dict.fromkeys(("disabled", "maintenance", "retired", "spare", "decommissioned"), "disabled"),
    **dict.fromkeys(("down", "offline", "failed", "disconnected"), "down"),
}
_HOST_NAME_PATTERN = re.compile(r"[\w.-]+", re.ASCII)


def read_hosts(table: Table, exports: Exports) -> None:
    columns = classify_columns(table.headings)
    _add_column_notes(table, columns, exports)
    name_key, rows = columns.attributes["name"], []
    for row in table:
        if SUMMARY_LABEL_PATTERN.fullmatch(row.get_text(name_key) or ""):
            table.add_note(SUMMARY_NOTE, row.position)
        else:
            rows.append((row, _build_inventory(row, columns, exports)))
    summary_row = _find_summary_row(table, rows, name_key)
    for row, inventory in rows:
        if row is not summary_row:
            host = _build_host(row, inventory, columns, exports)
            if exports.other_hosts.setdefault(normalize_host_name(host.name), host) != host:
                raise row.build_error(name_key, "is listed twice, with different values")


def is_instance_header(keys: Collection[str]) -> bool:
    return len(find_attribute_columns(keys, ("instance", "name"))) == 2 and bool(find_amount_columns(keys))


def read_instances(table: Table, exports: Exports) -> None:
    """Read a table that has a VM's name, its host and its size in each row."""
    keys = defaultdict(str, find_attribute_columns(table.headings, ("instance", "name", "project", "group")))
    amounts = {
        column.resource: column
        for column in reversed(find_amount_columns(table.headings))
        if column.field == "total" and column.resource in ("VCPU", "MEMORY_MB", "DISK_GB")
    }
    servers: dict[str, Server] = {}
    for row in table:
        server = Server(
            host=row.get_text(keys["name"]),
            resources={name: math.ceil(parse_amount(row, column) or 0) for name, column in amounts.items()},
            project=row.get_text(keys["project"]),
            group=row.get_text(keys["group"]),
        )
        if servers.setdefault(row.require_text(keys["instance"]), server) != server:
            raise row.build_error(keys["instance"], "is listed twice, with different values")
    for name, server in servers.items():
        exports.store_item(exports.servers, name, server)


def _add_column_notes(table: Table, columns: ColumnMapping, exports: Exports) -> None:
    cpu_column = columns.amounts.get(("VCPU", "total"))
    if cpu_column and (columns.other_cpu_columns or "vcpu" not in cpu_column.key):
        exports.notes.add_note("The VCPU total is read from the column", table.headings[cpu_column.key])
    if "sockets" in columns.attributes and "cores_per_socket" not in columns.attributes:
        sockets_heading = table.headings[columns.attributes["sockets"]]
        if cpu_column is None or cpu_column.word in ("cores", "core", "cpucores"):
            exports.notes.add_assumption(
                "Without a column `Cores per socket`, this one is ignored",
                sockets_heading,
                resources=["VCPU"],
            )
    if columns.labels:
        exports.notes.add_note("These columns are imported as labels", *columns.labels)
    if columns.secrets:
        exports.notes.add_note("These columns may contain secrets and are skipped", *columns.secrets)
    label_headings = {key: table.headings[key] for key in columns.labels.values()}
    if not (columns.amounts or "cores_per_socket" in columns.attributes):
        exports.missing_size_errors.append(
            f"{table.path}: no column gives a size; name the columns like {EXAMPLE_SIZE_COLUMNS}"
            + (
                f". Not recognized: {format_name_list(list(label_headings.values()), 20)}"
                if label_headings
                else ""
            )
        )
    for resource in ("VCPU", "MEMORY_MB"):
        if (resource, "total") not in columns.amounts and (
            headings := find_similar_headings(label_headings, resource)
        ):
            exports.notes.add_note(
                f"Not recognized as the {resource} total",
                *headings,
                remedy=f"If one is, rename it like {EXAMPLE_SIZE_COLUMNS}.",
            )


def _find_summary_row(
    table: Table, rows: list[tuple[Row, dict[str, Inventory]]], name_key: str
) -> Row | None:
    """Return the first or last row if it is the sum of the others and its name is unlike theirs."""
    totals: Counter[str] = Counter()
    for _, inventory in rows:
        totals.update({resource: amounts.total for resource, amounts in inventory.items()})
    for row, inventory in (rows[-1], rows[0]) if len(rows) > 2 else ():
        name = row.get_text(name_key) or ""
        # Each row was rounded separately.
        if not inventory or any(
            abs(2 * amounts.total - totals[resource]) > (len(rows) if resource.endswith("B") else 0)
            for resource, amounts in inventory.items()
        ):
            continue
        unnumbered_rows = [
            other for other, _ in rows if not re.search("[0-9]", other.get_text(name_key) or "")
        ]
        if not _HOST_NAME_PATTERN.fullmatch(name) or unnumbered_rows == [row]:
            table.add_note(SUMMARY_NOTE, row.position)
            return row
        if row in unnumbered_rows:
            table.add_note("Read as a host, although it is the sum of the other rows", row.position)
    return None


def _build_host(row: Row, inventory: dict[str, Inventory], columns: ColumnMapping, exports: Exports) -> Host:
    keys = defaultdict(str, columns.attributes)
    states = {row.get_choice(keys["status"], _STATES), row.get_choice(keys["state"], _STATES)}
    is_disabled = row.get_boolean(keys["enabled"]) is False or row.get_boolean(keys["disabled"])
    host = Host(
        row.require_text(keys["name"]),
        inventory=inventory,
        zone=row.get_text(keys["zone"]),
        cell=row.get_text(keys["cell"]),
        rack=row.get_text(keys["rack"]),
        up="down" not in states,
        enabled=not (is_disabled or "disabled" in states),
        reason=row.get_text(keys["reason"]),
        traits=row.get_list(keys["traits"]),
        labels={label: text for label, key in columns.labels.items() if (text := row.get_text(key))},
    )
    gpu_count, gpu_memory = row.get_int(keys["gpus"], 0), inventory.pop("GPU_MEMORY", None)
    if gpu_count > limits.DEVICES_PER_HOST:
        raise row.build_error(keys["gpus"], f"is more than {limits.DEVICES_PER_HOST}")
    if gpu_memory:
        model = row.get_text(keys["gpu_model"]) or ""
        host.devices = [Device(f"gpu{index}", gpu_memory.total, model) for index in range(gpu_count)]
    elif gpu_count:
        inventory["PGPU"] = Inventory(gpu_count)
        exports.notes.add_note("No GPU memory is given, so GPUs are imported as PGPU on", host.name)
    return host


def _build_inventory(row: Row, columns: ColumnMapping, exports: Exports) -> dict[str, Inventory]:
    """Totals are rounded down and other amounts up, so that rounding never adds capacity."""
    totals = {
        resource: parse_amount(row, column)
        for (resource, field), column in columns.amounts.items()
        if field == "total" and resource != "VCPU"
    }
    fields: dict[str, dict[str, Any]] = {
        resource: {
            "total": math.floor(total),
            "allocation_ratio": exports.options.allocation_ratios.get(resource, 1.0),
        }
        for resource, total in ({"VCPU": _count_vcpus(row, columns)} | totals).items()
        if total and total >= 1
    }
    for (resource, field), column in columns.amounts.items():
        if field == "total" or resource not in fields or row.get_text(column.key) is None:
            continue
        if field == "allocation_ratio":
            fields[resource][field] = parse_ratio(row, column)
        elif (share := parse_percentage(row, column.key, column.unit == "percent")) is not None:
            fields[resource][field] = math.ceil(share * fields[resource]["total"])
            exports.notes.add_note("Read as a percentage of the total", row.table.headings[column.key])
        else:
            fields[resource][field] = math.ceil(parse_amount(row, column) or 0)
    return {resource: Inventory(**amounts) for resource, amounts in fields.items()}


def _count_vcpus(row: Row, columns: ColumnMapping) -> Decimal | int | None:
    keys, column = defaultdict(str, columns.attributes), columns.amounts.get(("VCPU", "total"))
    threads_per_core = row.get_int(keys["threads_per_core"], 1)
    if column is None:
        core_count = row.get_int(keys["cores_per_socket"], 0)
        return core_count and core_count * row.get_int(keys["sockets"] or "sockets") * threads_per_core
    count = parse_amount(row, column)
    if count is None:
        return None
    has_instance_count = bool(find_attribute_columns(row.table.headings, ["instance_count"]))
    for other in columns.other_cpu_columns:
        other_text = row.get_text(other.key) or ""
        other_count = int(other_text) if re.fullmatch("[0-9]{1,6}", other_text) else 0
        # Beside a count of VMs, vCPUs that are no multiple of the physical CPUs are probably allocations.
        may_be_allocations = (
            has_instance_count and "vcpu" in column.word and other_count and 2 * count % other_count
        )
        if 4 * count < 3 * other_count or may_be_allocations:
            raise InvalidRequest(
                f"{row.build_error(column.key, 'is ambiguous')} beside {row.table.headings[other.key]} "
                f"{other_text!r}; keep one column of capacity, and name allocations `vCPUs used`"
            )
    return count * threads_per_core if "core" in column.word and "logical" not in column.word else count
