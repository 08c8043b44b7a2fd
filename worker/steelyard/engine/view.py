"""Read-only access to the fleet, for planning."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from steelyard.engine.operations.claims import split_pool_resources
from steelyard.engine.operations.saved_reservations import dump_reservations
from steelyard.engine.resources.devices import compute_stranded_capacity
from steelyard.engine.state.columns import Column, Mask, Rows
from steelyard.engine.state.fleet import Fleet
from steelyard.engine.state.free_capacity import FreeCapacity
from steelyard.engine.state.record_type import TOKEN_LENGTH, encode_json
from steelyard.engine.state.records import (
    GROUP,
    HOST,
    HOST_STATUS,
    INSTANCE,
    LISTING,
    Host,
    HostAllocation,
    Instance,
    build_group_key,
)
from steelyard.messages.base import normalize_host_name
from steelyard.messages.config import Config
from steelyard.messages.fleet_file import FleetReservation
from steelyard.messages.placing import Group, Scope
from steelyard.messages.reports import ListedInstance, PoolUse


class PoolView(NamedTuple):
    """A pool's amounts, by resource class."""

    name: str
    capacity: Mapping[str, int]
    free: Mapping[str, int]


class FleetView:
    """A host is identified by its row, which indexes every column.

    Columns are read-only numpy views. They follow claims, but are stale once a host has been added.
    Records are decoded copies.
    """

    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._hosts = fleet, fleet.hosts
        self._free_capacity: tuple[int, FreeCapacity] | None = None

    @property
    def now(self) -> float:
        return self._fleet.now

    @property
    def config(self) -> Config:
        return self._fleet.config

    @property
    def records(self) -> Mapping[str, str]:
        """The encoded records, from which `Engine.from_records` builds a copy."""
        return self._fleet.records

    @property
    def row_count(self) -> int:
        """The length of every column. Rows outside `known` are unused."""
        return self._hosts.size

    @property
    def host_names(self) -> Sequence[str]:
        return self._hosts.names

    @property
    def known(self) -> Mask:
        return _make_read_only(self._hosts.known)

    @property
    def up(self) -> Mask:
        return _make_read_only(self._hosts.up)

    @property
    def enabled(self) -> Mask:
        return _make_read_only(self._hosts.enabled)

    @property
    def instance_counts(self) -> Column:
        return _make_read_only(self._hosts.instances)

    @property
    def hypervisor_versions(self) -> Column:
        return _make_read_only(self._hosts.hypervisor_version)

    @property
    def has_devices(self) -> Mask:
        return _make_read_only(self._hosts.devices.has_devices)

    @property
    def capacity(self) -> Mapping[str, Column]:
        """The capacity of the hosts' own inventory, by resource class."""
        return {name: _make_read_only(column) for name, column in sorted(self._hosts.capacity.items())}

    @property
    def free(self) -> Mapping[str, Column]:
        """The free amount of the hosts' own inventory, by resource class; negative if overbooked."""
        return {name: _make_read_only(column) for name, column in sorted(self._hosts.free.items())}

    def find_row(self, host_name: str) -> int | None:
        """Return the row of a host, named in any letter case, or None if there is none."""
        return self._hosts.row_by_key.get(normalize_host_name(host_name))

    def get_row(self, host_name: str) -> int:
        """Return the row of a host that exists, such as the `host` of an allocation."""
        return self._hosts.row_by_key[normalize_host_name(host_name)]

    def get_host(self, row: int) -> Host | None:
        return self._fleet.get_record(HOST, self._hosts.keys[row])

    def get_zone(self, row: int) -> str | None:
        return self._hosts.zone[row]

    def get_rack(self, row: int) -> str | None:
        return self._hosts.rack[row]

    def get_cell(self, row: int) -> str | None:
        return self._hosts.cell[row]

    def get_traits(self, row: int) -> frozenset[str]:
        return self._hosts.traits[row]

    def get_labels(self, row: int) -> Mapping[str, str]:
        return self._hosts.labels[row]

    def get_host_class(self, row: int) -> Hashable:
        """Return a value that is equal for hosts with the same zone, cell, traits and pools."""
        hosts = self._hosts
        return (
            hosts.zone.codes.item(row),
            hosts.cell.codes.item(row),
            hosts.traits.codes.item(row),
            self._fleet.pools.pool_set_index_by_host.get(hosts.keys[row]),
        )

    def get_scope_codes(self, scope: Scope) -> Rows:
        """Return a small number for each host's host, rack or zone; -1 if it has no rack or zone."""
        if scope == "host":
            return np.arange(self._hosts.size)
        return (self._hosts.rack if scope == "rack" else self._hosts.zone).codes - 1

    def get_metrics(self, row: int) -> dict[str, float]:
        status = self._fleet.get_record(HOST_STATUS, self._hosts.keys[row])
        return status.metrics if status else {}

    def get_metric_column(self, name: str) -> Column:
        """Return each host's value of a metric; NaN where it is missing."""
        return _make_read_only(self._fleet.get_metric_column(name))

    def get_listing(self, row: int) -> tuple[ListedInstance, ...]:
        """Return the instances of the host's last report."""
        return self._fleet.get_record(LISTING, self._hosts.keys[row]) or ()

    def get_stored_group(self, project: str | None, name: str) -> Group | None:
        """Return the rule of the group's last claim, if one is stored."""
        group = self._fleet.get_record(GROUP, build_group_key(project, name))
        return group if isinstance(group, Group) else None

    def get_group_member_counts(self, project: str | None, name: str) -> Mapping[int, int]:
        """Return the number of the group's members by row."""
        return self._fleet.groups.current_counts.get(build_group_key(project, name), {})

    @property
    def has_groups(self) -> bool:
        return bool(self._fleet.groups.current_counts)

    def dump_reservations(self) -> list[FleetReservation]:
        return dump_reservations(self._fleet)

    def has_blocks(self, row: int) -> bool:
        """Return whether the host holds blocks of any reservation."""
        return bool(self._fleet.admission.reservation_names_by_host.get(self._hosts.keys[row]))

    def list_block_rows(self, reservation: str) -> list[int]:
        return [self._hosts.row_by_key[key] for key in self._fleet.admission.blocks.get(reservation, ())]

    def is_victim(self, instance_id: str) -> bool:
        return instance_id in self._fleet.admission.preemption_id_by_victim

    def compute_free_devices(self) -> tuple[Column, Column]:
        """Return each host's number of unused devices, and the free MiB on its allocatable devices."""
        unused_counts, free_memory = np.zeros(self._hosts.size), np.zeros(self._hosts.size)
        for row in np.flatnonzero(self._hosts.devices.has_devices).tolist():
            for device_usage in self._hosts.devices.get_host_devices(row):
                if device_usage.is_allocatable:
                    unused_counts[row] += not device_usage.used.slots
                    free_memory[row] += device_usage.free.memory_mb
        return unused_counts, free_memory

    def split_pool_resources(self, allocation: HostAllocation) -> tuple[dict[str, int], tuple[PoolUse, ...]]:
        """Return the amounts that an allocation takes from its host, and those that it takes from pools."""
        return split_pool_resources(self._fleet, allocation)

    def get_instance(self, name: str) -> Instance | None:
        """Return the record of an instance. A tombstone has no allocations."""
        return self._fleet.get_record(INSTANCE, name)

    def list_host_instances(self, row: int) -> list[tuple[str, Instance]]:
        """Return the id and record of each instance with an allocation on the host, sorted by id."""
        return self._fleet.list_host_instances(row)

    def count_primary_instances(self, row: int) -> int:
        """Return the number of instances whose first allocation is on the host, without decoding them."""
        records, prefix = self._fleet.records, f"[[[{encode_json(self._hosts.keys[row]).decode()}"
        return sum([records[key].startswith(prefix, TOKEN_LENGTH) for key in self._hosts.instance_keys[row]])

    def iter_instances(self) -> Iterator[tuple[str, Instance]]:
        """Yield the id and record of each instance that has an allocation."""
        for key, text in self._fleet.records.items():
            if key[0] == INSTANCE.prefix and (instance := INSTANCE.decode_record(text)).allocations:
                yield key[1:], instance

    def list_pools(self) -> list[PoolView]:
        return [PoolView(pool.name, pool.capacity, pool.free) for pool in self._fleet.pools.by_index]

    def get_pooled_mask(self, resource_class: str) -> Mask | None:
        """Return the hosts on which pools serve `resource_class`, or None if no pool does."""
        return self._get_free_capacity().get_pooled_mask(resource_class)

    def compute_effective_free(self, resource_class: str) -> Column:
        """Return each host's free amount; where pools serve the class, the largest among them."""
        return self._get_free_capacity().build_free_reader(resource_class)(np.arange(self._hosts.size))

    def compute_device_totals(self) -> tuple[float, float, float]:
        """Return the fleet's device capacity, and how much of it is allocated and stranded."""
        hosts = self._hosts
        if not hosts.devices.host_count:
            return 0, 0, 0
        return compute_stranded_capacity(hosts.devices, hosts.free, hosts.capacity)

    def _get_free_capacity(self) -> FreeCapacity:
        if self._free_capacity is None or self._free_capacity[0] != self._hosts.generation:
            self._free_capacity = self._hosts.generation, FreeCapacity(self._fleet)
        return self._free_capacity[1]


def _make_read_only(column: NDArray[Any]) -> NDArray[Any]:
    view = column.view()
    view.flags.writeable = False
    return view
