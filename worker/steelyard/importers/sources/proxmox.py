"""Reads Proxmox VE's `/cluster/resources`."""

import math
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from steelyard.importers.exports import Datastore, Exports, Host, Server
from steelyard.messages.base import normalize_host_name
from steelyard.messages.errors import InvalidRequest
from steelyard.messages.reports import Inventory

_Quantity = Annotated[float, Meta(ge=0, le=1e18)]
_GUEST_TYPES = ("qemu", "lxc")


class _Resource(Struct):
    """Sizes are in bytes. `mem` and `cpu` are utilizations, and are not read."""

    id: str
    type: str
    node: str = ""
    name: str | None = None
    status: str = ""
    hastate: str = ""
    lock: str | None = None
    pool: str | None = None
    template: int | bool = 0
    maxcpu: _Quantity = 0
    maxmem: _Quantity = 0
    maxdisk: _Quantity = 0
    disk: _Quantity = 0
    storage: str = ""
    content: str = ""
    shared: int | bool = 0


def is_resource_list(items: Any) -> bool:
    return isinstance(items, list) and any(
        isinstance(item, dict)
        and item.get("type") in ("node", *_GUEST_TYPES)
        and str(item.get("id")).startswith(f"{item['type']}/")
        for item in items
    )


def read_resources(items: list[Any], exports: Exports) -> None:
    try:
        # Proxmox is written in Perl, and serializes some numbers as strings.
        resources = msgspec.convert(items, list[_Resource], strict=False)
    except msgspec.ValidationError as error:
        raise InvalidRequest(str(error)) from None
    # Guest ids and storage names are unique only within one cluster, which the export does not name.
    cluster = min((resource.node for resource in resources if resource.type == "node"), default="proxmox")
    for resource in resources:
        if resource.type == "node":
            exports.store_item(
                exports.other_hosts,
                normalize_host_name(resource.node),
                _build_host(resource, cluster, exports),
            )
        elif resource.type in _GUEST_TYPES and not resource.template:
            amounts = {"VCPU": math.ceil(resource.maxcpu), "MEMORY_MB": math.ceil(resource.maxmem / 2**20)}
            server = Server(
                resource.node,
                resource.name,
                resources=amounts,
                task_state=resource.lock,
                project=resource.pool,
            )
            exports.store_item(exports.servers, f"{cluster}/{resource.id}", server)
            if resource.status == "stopped":
                exports.notes.add_note("Powered-off VMs count in full", resource.name or resource.id)
        elif (
            resource.type == "storage"
            and resource.maxdisk
            and {"images", "rootdir"} & set(resource.content.split(","))
        ):
            name = f"{cluster}/{resource.storage}" if resource.shared else resource.id
            inventory = Inventory(int(resource.maxdisk / 2**30), used=math.ceil(resource.disk / 2**30))
            hosts = exports.datastores.setdefault(name, Datastore([], inventory)).hosts
            if resource.node not in hosts:
                hosts.append(resource.node)
    exports.notes.add_assumption(
        "Proxmox's list omits the guests' storage, passthrough devices and HA rules, so plans ignore them."
    )


def _build_host(node: _Resource, cluster: str, exports: Exports) -> Host:
    """An offline node may have no sizes."""
    totals = {"VCPU": int(node.maxcpu), "MEMORY_MB": int(node.maxmem / 2**20)}
    return Host(
        node.node,
        {
            resource: exports.build_physical_inventory(resource, total)
            for resource, total in totals.items()
            if total
        },
        cell=cluster,
        up=node.status == "online",
        enabled=node.hastate != "maintenance",
        reason="maintenance mode" if node.hastate == "maintenance" else None,
    )
