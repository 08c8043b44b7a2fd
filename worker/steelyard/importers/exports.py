"""The records parsed from each kind of export, before they are merged."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, NamedTuple

from steelyard.importers.notes import ImportNotes
from steelyard.messages.fleet_file import FleetGroup
from steelyard.messages.reports import Device, DeviceUse, Inventory
from steelyard.openstack.host_cells import HostCell
from steelyard.openstack.oslo_config import NovaConf
from steelyard.openstack.request_spec import Flavor, GuestCell

RATIO_FLAGS = {"VCPU": "--cpu-allocation-ratio", "MEMORY_MB": "--ram-allocation-ratio"}


@dataclass(frozen=True)
class ImportOptions:
    """What the operator states because no export does.

    `allocation_ratios` apply, by resource class, where an export has no ratio. Each glob in
    `shared_disk_globs` selects the hosts of one storage pool. With `has_local_disks`, no pool is inferred.
    """

    allocation_ratios: Mapping[str, float] = field(default_factory=dict)
    shared_disk_globs: Sequence[str] = ()
    has_local_disks: bool = False
    ignore_numa: bool = False


class AssignedGuestCell(GuestCell, frozen=True):
    """A guest's cell on the host cell `id`, with the host CPU of each guest CPU and of the emulator."""

    id: int = 0
    cpu_pinning_raw: dict[str, int] | None = None
    cpuset_reserved: frozenset[int] | None = None


class ProviderResources(NamedTuple):
    name: str
    inventory: dict[str, Inventory]
    traits: frozenset[str]


@dataclass(slots=True)
class Host:
    """A host's fields in the fleet file, and the facts that merging needs.

    Until the servers are added, an inventory's `used` includes them.
    """

    name: str
    inventory: dict[str, Inventory] = field(default_factory=dict)
    zone: str | None = None
    cell: str | None = None
    rack: str | None = None
    up: bool = True
    enabled: bool = True
    reason: str | None = None
    hypervisor_version: int = 0
    traits: list[str] = field(default_factory=list)
    labels: dict[str, str] = field(default_factory=dict)
    devices: list[Device] = field(default_factory=list)
    instances: list[dict[str, Any]] = field(default_factory=list)
    numa_nodes: list[dict[str, Any]] = field(default_factory=list)
    # The fields below are not written to the fleet file.
    numa_cells: tuple[HostCell, ...] = ()
    service_host: str | None = None
    available_disk_gb: int | None = None
    is_nova_host: bool = False
    providers: list[ProviderResources] = field(default_factory=list)


class Provider(NamedTuple):
    name: str
    root: str


class Aggregate(NamedTuple):
    name: str
    zone: str | None
    properties: dict[str, str]
    hosts: list[str]


class Datastore(NamedTuple):
    """Storage that `hosts` share. Its `used` includes the servers on it."""

    hosts: list[str]
    inventory: Inventory


class Server(NamedTuple):
    """A VM. Its size is `resources`, or else `embedded_flavor`, or else that of the flavor `flavor`."""

    host: str | None
    name: str | None = None
    flavor: str | None = None
    embedded_flavor: Flavor | None = None
    resources: dict[str, int] | None = None
    datastore: str | None = None
    is_volume_backed: bool = False
    task_state: str | None = None
    project: str | None = None
    group: str | None = None
    pinned_zone: str | None = None


class ServerGroup(NamedTuple):
    """`has_rules` is False if the export omits `max_server_per_host`."""

    rule: FleetGroup
    members: Sequence[str] = ()
    has_rules: bool = True


class Pod(NamedTuple):
    """`requests` are unrounded, by resource class. `is_movable` is False for DaemonSet and static pods."""

    node: str
    namespace: str
    name: str
    requests: dict[str, Decimal]
    device_uses: list[DeviceUse]
    is_movable: bool
    group: str | None
    pinned_zone: str | None


@dataclass
class Exports:
    """Hosts are keyed by normalized name; providers, servers, groups and pods by id; the rest by name.

    A provider's inventory, usage, traits and aggregates are keyed by the id or name in their file's name.
    """

    options: ImportOptions = field(default_factory=ImportOptions)
    hypervisors: dict[str, Host] = field(default_factory=dict)
    services: dict[str, Host] = field(default_factory=dict)
    nodes: dict[str, Host] = field(default_factory=dict)
    # From spreadsheets, RVTools and Proxmox.
    other_hosts: dict[str, Host] = field(default_factory=dict)
    providers: dict[str, Provider] = field(default_factory=dict)
    inventories: dict[str, dict[str, Inventory]] = field(default_factory=dict)
    provider_usages: dict[str, dict[str, int]] = field(default_factory=dict)
    provider_traits: dict[str, list[str]] = field(default_factory=dict)
    provider_aggregates: dict[str, list[str]] = field(default_factory=dict)
    aggregates: dict[str, Aggregate] = field(default_factory=dict)
    flavors: dict[str, Flavor] = field(default_factory=dict)
    flavor_names_by_id: dict[str, str] = field(default_factory=dict)
    servers: dict[str, Server] = field(default_factory=dict)
    groups: dict[str, ServerGroup] = field(default_factory=dict)
    host_topologies: dict[str, tuple[HostCell, ...]] = field(default_factory=dict)
    instance_topologies: dict[str, tuple[AssignedGuestCell, ...]] = field(default_factory=dict)
    datastores: dict[str, Datastore] = field(default_factory=dict)
    pods: dict[str, Pod] = field(default_factory=dict)
    # (key, whether the effect excludes rather than discourages): node names
    taints: dict[tuple[str, bool], list[str]] = field(default_factory=lambda: defaultdict(list))
    # Dynamic Resource Allocation: devices by node name and id, and device ids by pod id.
    dra_devices: dict[str, dict[str, Device]] = field(default_factory=lambda: defaultdict(dict))
    dra_allocations: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    # The names, by id, of the pods that have resource claims.
    dra_consumers: dict[str, str] = field(default_factory=dict)
    # Whether the last page of each paginated REST collection was read.
    has_last_page: dict[str, bool] = field(default_factory=dict)
    # Errors to raise if no other file gives the size of a host.
    missing_size_errors: list[str] = field(default_factory=list)
    nova_conf: NovaConf | None = None
    notes: ImportNotes = field(default_factory=ImportNotes)

    def store_item[T](self, items: dict[str, T], key: str, item: T) -> None:
        """Set `items[key]`, with a note if another file gave a different value."""
        if items.get(key, item) != item:
            self.notes.add_note("Listed twice with different values, of which the last is used", key)
        items[key] = item

    def build_physical_inventory(self, resource: str, total: int, used: int = 0) -> Inventory:
        """Return the inventory of a hypervisor that sets no allocation ratio, such as ESXi or Proxmox."""
        if resource not in self.options.allocation_ratios:
            self.notes.add_assumption(
                f"The export has no {resource} allocation ratio, so 1.0 is assumed.",
                remedy=f"Import with {RATIO_FLAGS[resource]} to allow overcommit.",
                resources=[resource],
            )
        return Inventory(total, 0, self.options.allocation_ratios.get(resource, 1.0), used)


def to_custom_class(text: str) -> str:
    """Normalize `text` to the name of a custom resource class, as Placement does."""
    name = re.sub(r"[^A-Z0-9]+", "_", text.upper())
    return name if name.startswith("CUSTOM_") else f"CUSTOM_{name}"
