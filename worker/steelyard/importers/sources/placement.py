"""Reads Placement's lists as osc-placement prints them."""

import re
from pathlib import Path

from steelyard.formats.table import Table
from steelyard.importers.exports import Exports, Provider
from steelyard.messages.reports import Inventory

_UUID_PATTERN = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_COLLECTION_NAMES = {"inventory", "inventories", "usage", "usages", "traits", "aggregates"}


def get_provider_key(path: Path) -> str:
    """Return the provider's id or name from `path`: `ID.json`, `ID-traits.json` or `ID/traits.json`."""
    stem = (path.absolute().parent.name if path.stem.lower() in _COLLECTION_NAMES else path.stem).lower()
    return match[0] if (match := _UUID_PATTERN.search(stem)) else stem


def read_providers(table: Table, exports: Exports) -> None:
    for row in table:
        uuid = row.require_text("uuid").lower()
        exports.providers[uuid] = Provider(
            row.require_text("name"), (row.get_text("rootprovideruuid") or uuid).lower()
        )


def read_inventories(table: Table, exports: Exports) -> None:
    table.require_columns(
        "total", "reserved", "allocation_ratio", hint="export all the columns of the inventory"
    )
    inventory, usage = {}, {}
    for row in table:
        resource, total = row.require_text("resourceclass").upper(), row.get_int("total")
        if (ratio := row.get_number("allocationratio")) is None:
            raise row.build_error("allocationratio", "is empty")
        max_unit = row.get_int("maxunit", total)
        inventory[resource] = Inventory(
            total, row.get_int("reserved"), float(ratio), max_unit=None if max_unit == total else max_unit
        )
        usage[resource] = row.get_used_amount("used")
        if max(row.get_int("minunit", 1), row.get_int("stepsize", 1)) > 1:
            exports.notes.add_assumption(
                "min_unit and step_size are ignored for", resource, resources=[resource]
            )
    exports.store_item(exports.inventories, get_provider_key(table.path), inventory)
    if "used" in table.headings:
        exports.store_item(exports.provider_usages, get_provider_key(table.path), usage)


def read_usages(table: Table, exports: Exports) -> None:
    usage = {row.require_text("resourceclass").upper(): row.get_int("usage") for row in table}
    exports.store_item(exports.provider_usages, get_provider_key(table.path), usage)


def read_traits(table: Table, exports: Exports) -> None:
    traits = sorted(row.require_text("name") for row in table)
    exports.store_item(exports.provider_traits, get_provider_key(table.path), traits)


def read_provider_aggregates(table: Table, exports: Exports) -> None:
    uuids = sorted(row.require_text("uuid") for row in table)
    exports.store_item(exports.provider_aggregates, get_provider_key(table.path), uuids)
