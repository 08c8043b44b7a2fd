"""Lets the ordinary filters and allocators see a reservation's unused amounts as free capacity."""

from collections.abc import Iterator
from typing import Final

import numpy as np

from steelyard.engine.state.columns import Rows
from steelyard.engine.state.fleet import Fleet
from steelyard.engine.state.numa_counters import NODE_SUFFIX, PAGES_SUFFIX, PIN_SUFFIX
from steelyard.engine.state.pools import POOL_PREFIX
from steelyard.engine.state.records import HostAllocation, ReservedBlocks
from steelyard.engine.state.usage import (
    Counters,
    add_usage,
    compute_block_usage,
    compute_resource_usage,
    subtract_usage,
)
from steelyard.messages.placing import Ask

_NO_AMOUNTS: Final[dict[str, int]] = {}


class ReservedCapacity:
    """The blocks of one reservation, as one instance sees them.

    `source` is the allocation of a moving instance. What it holds in this reservation is available to a
    resize in place.
    """

    def __init__(
        self, fleet: Fleet, name: str, ask: Ask, resources: dict[str, int], source: HostAllocation | None
    ) -> None:
        entries = (*(ask.devices or ()), *(ask.init_devices or ()))
        # A device is allocatable only with a free core. One is simulated, unless an entry could take it.
        self._simulates_free_core = bool(entries) and all(entry.cores != 1 for entry in entries)
        self.name, self._fleet, self._resources = name, fleet, resources
        self._source = source if source and source.reservation == name else None
        self._blocks_by_host = fleet.admission.blocks.get(name, {})
        self._block_classes = fleet.admission.reservations[name].ask.resources or _NO_AMOUNTS

    def list_rows(self) -> Rows:
        """Return the hosts that have blocks."""
        return np.array(sorted(map(self._fleet.hosts.row_by_key.__getitem__, self._blocks_by_host)), np.intp)

    def covers_resources(self, row: int, released: Counters | None = None) -> bool:
        """Return whether the unused amounts on `row` cover each requested class that the blocks have.

        `released` is the usage of instances of the reservation that are assumed to be gone.
        """
        available = self._compute_available(self._blocks_by_host[self._fleet.hosts.keys[row]], released)
        for name, amount in self._resources.items():
            if name in self._block_classes:
                for amounts in available.values():
                    if amounts.get(name, 0) >= amount:
                        break
                else:
                    return False
        return True

    def build_override(self, row: int, released: Counters | None = None) -> Counters:
        """Return the usage to add so that `row` offers the unused amounts, and no other part of their kind.

        Devices, pools, CPUs and pages are not interchangeable, so those outside the blocks appear as used.
        """
        fleet, host = self._fleet, self._fleet.hosts.keys[row]
        record = self._blocks_by_host[host]
        reserved = compute_block_usage(record.blocks, fleet.pools)
        override: Counters = {}
        add_usage(override, record.unused, -1)
        add_usage(override, released or {}, -1)
        used = {owner: amounts.copy() for owner, amounts in record.used.items()}
        add_usage(used, released or {}, -1)
        available = subtract_usage(reserved, used)
        for owner, name, free in self._iter_free_parts(row, reserved):
            target = available.get(owner, _NO_AMOUNTS).get(name, 0) + self._get_excluded_amount(owner, name)
            # What is free under the override so far.
            free -= override.get(owner, _NO_AMOUNTS).get(name, 0)
            if free > target:
                add_usage(override, {owner: {name: free - target}}, 1)
        if self._simulates_free_core:
            self._add_free_cores(row, reserved.get(host, _NO_AMOUNTS), override)
        if self._source and self._source.host == host:
            # A resize in place may also reuse what it holds of the blocks' pools.
            reusable = subtract_usage(self._compute_available(record, released), available)
            reusable.pop(host, None)
            add_usage(override, reusable, -1)
        return override

    def _add_free_cores(self, row: int, reserved: dict[str, int], override: Counters) -> None:
        """Keep a block without cores usable after other instances have taken every core of its device."""
        host = self._fleet.hosts.keys[row]
        for device_usage in self._fleet.hosts.devices.get_host_devices(row):
            slots_name, cores_name, _ = device_usage.counter_names
            if (
                slots_name in reserved
                and cores_name not in reserved
                and device_usage.free.cores == override.get(host, _NO_AMOUNTS).get(cores_name, 0)
            ):
                add_usage(override, {host: {cores_name: 1}}, -1)

    def _compute_available(self, record: ReservedBlocks, released: Counters | None) -> Counters:
        is_resize = self._source is not None and self._source.host == record.host
        if not released and not is_resize:
            return record.unused
        available = compute_block_usage(record.blocks, self._fleet.pools)
        add_usage(available, record.used, -1)
        add_usage(available, released or {}, 1)
        if self._source and is_resize:
            add_usage(available, compute_resource_usage(self._source, self._fleet.pools), 1)
        return available

    def _get_excluded_amount(self, owner: str, name: str) -> int:
        """A resize in place sees its own parts of the host as free already."""
        if self._source is None or owner != self._source.host:
            return 0
        return compute_resource_usage(self._source, self._fleet.pools)[owner].get(name, 0)

    def _iter_free_parts(self, row: int, reserved: Counters) -> Iterator[tuple[str, str, int]]:
        """Yield the owner, name and free amount of each counter of a kind that is in `reserved`."""
        fleet, host = self._fleet, self._fleet.hosts.keys[row]
        pooled_classes = {
            name for owner in reserved if owner.startswith(POOL_PREFIX) for name in reserved[owner]
        }
        for pool in fleet.pools.get_pool_set(host).pools:
            for name in pooled_classes & pool.free.keys() if not pool.on_request else ():
                yield fleet.pools.build_counter_key(pool.name), name, pool.free[name]
        host_amounts = reserved.get(host, _NO_AMOUNTS)
        suffixes = {name.rpartition("#")[2] for name in host_amounts if "#" in name}
        for device_usage in fleet.hosts.devices.get_host_devices(row) if "slots" in suffixes else ():
            (slots_name, cores_name, memory_name), free = device_usage.counter_names, device_usage.free
            if slots_name not in host_amounts:
                yield host, slots_name, free.slots
            for name, amount in ((cores_name, free.cores), (memory_name, free.memory_mb)):
                if name in host_amounts:
                    yield host, name, amount
        topology = fleet.hosts.numa.topologies.get(row)
        if topology and not suffixes.isdisjoint((PIN_SUFFIX, PAGES_SUFFIX, NODE_SUFFIX)):
            kinds = set(map(_get_numa_kind, host_amounts))
            for name, amount in topology.iter_free_counters():
                if _get_numa_kind(name) in kinds:
                    yield host, name, amount


def _get_numa_kind(counter_name: str) -> str:
    """Return the suffix of a counter, or for a class on a node, the class and the suffix."""
    suffix = counter_name.rpartition("#")[2]
    return counter_name.partition(":")[2] if suffix == NODE_SUFFIX else suffix
