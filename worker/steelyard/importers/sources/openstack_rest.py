"""Converts the response bodies of Nova's and Placement's REST APIs to the rows that the client prints."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from steelyard.formats.table import Table, build_table_from_objects
from steelyard.formats.text import prefix_errors
from steelyard.importers.exports import Exports
from steelyard.importers.sources import openstack, placement
from steelyard.messages.base import Amount
from steelyard.messages.codec import convert_value
from steelyard.messages.errors import InvalidRequest
from steelyard.openstack.request_spec import Flavor

_Object = dict[str, Any]
_RowBuilder = Callable[[Any], list[_Object]]

_HOST_FIELD = "OS-EXT-SRV-ATTR:hypervisor_hostname"


class _ServerFlavor(msgspec.Struct):
    """The flavor in a server's body: its id, or from API version 2.47 a copy made at creation."""

    id: str | None = None
    original_name: str | None = None
    vcpus: Amount = 0
    ram: Amount = 0
    disk: Amount = 0
    ephemeral: Amount = 0
    swap: Amount = 0
    extra_specs: dict[str, str] = {}


def read_rest_body(path: Path, body: _Object, exports: Exports) -> bool:
    """Read `body` into `exports`, and return whether it is a known response. `path` names its provider."""
    for singular_name in body.keys() & {"hypervisor", "flavor", "server", "server_group", "aggregate"}:
        if len(body) == 1:
            body = {f"{singular_name}s": [body[singular_name]]}
    is_provider_body = "resource_provider_generation" in body or any(
        isinstance(item, str)
        for item in (body.get("aggregates") or ())
        if isinstance(body["aggregates"], list)
    )
    readers = _PROVIDER_READERS if is_provider_body else _READERS
    if (collection := next((name for name in readers if name in body), None)) is None:
        return False
    build_rows, read_table = readers[collection]
    with prefix_errors(collection):
        if rows := build_rows(body[collection]):
            read_table(build_table_from_objects(path, rows), exports)
        is_last_page = find_next_page_url(body, collection) is None
    exports.has_last_page[collection] = is_last_page or exports.has_last_page.get(collection, False)
    return True


def find_next_page_url(body: _Object, collection: str) -> str | None:
    links = convert_value(body.get(f"{collection}_links") or [], list[dict[str, str]])
    return next((link.get("href") for link in links if link.get("rel") == "next"), None)


def _rename_fields(**fields_by_column: str) -> _RowBuilder:
    """Return a row builder that copies each field of a list of objects to a column with the client's name."""

    def build_rows(items: Any) -> list[_Object]:
        return [
            item | {column: item[name] for column, name in fields_by_column.items() if name in item}
            for item in convert_value(items, list[_Object])
        ]

    return build_rows


def _build_server_rows(items: Any) -> list[_Object]:
    servers = convert_value(items, list[_Object])
    if servers and not any(_HOST_FIELD in server for server in servers):
        raise InvalidRequest(
            f"no server has {_HOST_FIELD}; request /servers/detail?all_tenants=1 as an admin"
        )
    return list(map(_build_server_row, servers))


def _build_server_row(server: _Object) -> _Object:
    flavor, image = convert_value(server.get("flavor") or {}, _ServerFlavor), server.get("image")
    embedded_flavor = Flavor(
        flavor.vcpus,
        flavor.ram,
        flavor.disk,
        flavor.ephemeral,
        flavor.swap,
        flavor.original_name,
        flavor.extra_specs,
    )
    shared_fields = ("id", "name", "status", "pinned_availability_zone", "scheduler_hints")
    return {name: server[name] for name in shared_fields if name in server} | {
        "host": server.get(_HOST_FIELD),
        "flavor": flavor.original_name or flavor.id,
        "embedded_flavor": embedded_flavor if flavor.vcpus else None,
        "image_id": image.get("id") if isinstance(image, dict) else None,
        "task_state": server.get("OS-EXT-STS:task_state"),
        "project_id": server.get("tenant_id"),
    }


def _build_inventory_rows(inventories: Any) -> list[_Object]:
    return [
        {**amounts, "resource_class": name}
        for name, amounts in convert_value(inventories, dict[str, _Object]).items()
    ]


def _build_usage_rows(usages: Any) -> list[_Object]:
    return [
        {"resource_class": name, "usage": amount} for name, amount in convert_value(usages, _Object).items()
    ]


def _wrap_strings(column: str) -> _RowBuilder:
    return lambda items: [{column: item} for item in convert_value(items, list[str])]


_Readers = dict[str, tuple[_RowBuilder, Callable[[Table, Exports], None]]]
_PROVIDER_READERS: _Readers = {
    "inventories": (_build_inventory_rows, placement.read_inventories),
    "usages": (_build_usage_rows, placement.read_usages),
    "traits": (_wrap_strings("name"), placement.read_traits),
    "aggregates": (_wrap_strings("uuid"), placement.read_provider_aggregates),
}
_READERS: _Readers = {
    "hypervisors": (_rename_fields(), openstack.read_hypervisors),
    "services": (_rename_fields(), openstack.read_services),
    "aggregates": (_rename_fields(properties="metadata"), openstack.read_aggregates),
    "flavors": (
        _rename_fields(ephemeral="OS-FLV-EXT-DATA:ephemeral", properties="extra_specs"),
        openstack.read_flavors,
    ),
    "servers": (_build_server_rows, openstack.read_servers),
    "server_groups": (_rename_fields(), openstack.read_server_groups),
    "resource_providers": (_rename_fields(), placement.read_providers),
}
