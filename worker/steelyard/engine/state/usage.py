"""The counters that an instance is charged to. The store's counters and the columns both derive from this."""

from collections.abc import Iterable
from functools import lru_cache

from steelyard.engine.state.numa_counters import compute_merged_totals, compute_numa_usage
from steelyard.engine.state.numa_topology import compute_excess_totals
from steelyard.engine.state.pools import PoolTable
from steelyard.engine.state.records import HostAllocation, Instance

# An owner is a host's key or a pool's counter key; it has a counter for each name.
Counters = dict[str, dict[str, int]]

INSTANCES = "#instances"
# Unlisted claims of any age, and instances in an I/O-intensive task state.
IO_OPS = "#io_ops"
DEVICE_COUNTER_SUFFIXES = ("#slots", "#cores", "#memory_mb")


@lru_cache(maxsize=1_024)
def get_device_counter_names(device_id: str) -> tuple[str, ...]:
    """Return the names of the slots, cores and memory counters of a device."""
    return tuple(device_id + suffix for suffix in DEVICE_COUNTER_SUFFIXES)


def compute_usage(instance: Instance, pools: PoolTable) -> Counters:
    """A host or pool that holds an instance twice, as in a move, holds the larger of each amount."""
    total: Counters = {}
    for allocation in instance.get_all_allocations():
        if total:
            merge_max_usage(total, compute_allocation_usage(allocation, pools))
        else:
            total = compute_allocation_usage(allocation, pools)
    return total


def merge_max_usage(total: Counters, usage: Counters) -> None:
    """Raise each counter in `total` to at least its value in `usage`."""
    for owner, amounts in usage.items():
        owner_usage = total.setdefault(owner, {})
        numa_totals = compute_merged_totals(owner_usage, amounts) if owner_usage else {}
        for name, amount in amounts.items():
            owner_usage[name] = max(owner_usage.get(name, 0), amount)
        owner_usage |= numa_totals


def add_usage(total: Counters, usage: Counters, factor: int) -> None:
    """Add `factor` x `usage` to `total`. Zero counters, and owners without counters, are deleted."""
    for owner, amounts in usage.items():
        add_to_counters(total, owner, amounts, factor)


def add_to_counters(table: Counters, owner: str, amounts: dict[str, int], factor: int) -> dict[str, int]:
    """Add `factor` x `amounts` to the counters of `owner` and return them. Zero counters are deleted."""
    counters = table.get(owner)
    if counters is None:
        if factor == 1 and amounts and all(amounts.values()):
            counters = table[owner] = amounts.copy()
            return counters
        counters = table[owner] = {}
    for name, amount in amounts.items():
        if value := counters.get(name, 0) + factor * amount:
            counters[name] = value
        elif name in counters:
            del counters[name]
    if not counters:
        del table[owner]
    return counters


def compute_block_usage(blocks: Iterable[tuple[HostAllocation, int]], pools: PoolTable) -> Counters:
    """Return the total usage of `blocks`, each given with its count."""
    total: Counters = {}
    for block, count in blocks:
        add_usage(total, compute_resource_usage(block, pools), count)
    return total


def subtract_usage(usage: Counters, other: Counters) -> Counters:
    """Return the amounts by which `usage` exceeds `other`, without the counters in which it does not."""
    excess: Counters = {}
    for owner, amounts in usage.items():
        other_amounts = other.get(owner, {})
        for name, amount in amounts.items():
            if (difference := amount - other_amounts.get(name, 0)) > 0:
                excess.setdefault(owner, {})[name] = difference
    return excess


def compute_excess_usage(usage: Counters, other: Counters, host: str) -> Counters:
    """Return what to add to `other` so that `host` and its pools are charged the larger of it and `usage`."""
    excess = subtract_usage(usage, other)
    totals = compute_excess_totals(usage.get(host, {}), other.get(host, {}), excess.get(host, {}))
    add_to_counters(excess, host, totals, 1)
    return excess


def compute_difference(usage: Counters, other: Counters) -> Counters:
    """Return `usage` minus `other`, with negative amounts."""
    difference: Counters = {}
    add_usage(difference, usage, 1)
    add_usage(difference, other, -1)
    return difference


def compute_resource_usage(allocation: HostAllocation, pools: PoolTable) -> Counters:
    """Return the usage of `allocation` without the counts of instances and I/O operations."""
    usage = compute_allocation_usage(allocation, pools)
    del usage[allocation.host][INSTANCES]
    usage[allocation.host].pop(IO_OPS, None)
    return usage


def compute_allocation_usage(allocation: HostAllocation, pools: PoolTable) -> Counters:
    local_usage = allocation.resources.copy()
    usage = {allocation.host: local_usage}
    if allocation.pools or allocation.host in pools.pool_set_index_by_host:
        for pool, name, amount in pools.extract_pool_usage(allocation, local_usage):
            pool_usage = usage.setdefault(pools.build_counter_key(pool), {})
            pool_usage[name] = pool_usage.get(name, 0) + amount
    local_usage[INSTANCES] = 1
    if allocation.claimed_at or allocation.has_io_operation:
        local_usage[IO_OPS] = 1
    for use in allocation.devices:
        slots, cores, memory_mb = get_device_counter_names(use.id)
        local_usage[slots] = local_usage.get(slots, 0) + 1
        local_usage[cores] = local_usage.get(cores, 0) + use.cores
        local_usage[memory_mb] = local_usage.get(memory_mb, 0) + use.memory_mb
    if allocation.numa:
        local_usage |= compute_numa_usage(allocation.numa, local_usage.get("PCPU", 0))
    if allocation.stale_listing:
        merge_max_usage(usage, compute_allocation_usage(allocation.stale_listing, pools))
    return usage
