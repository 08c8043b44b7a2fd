"""The ask of a move: the instance's allocation and stored ask, overridden by the request."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from steelyard.engine.operations.overlaps import compute_returned_usage
from steelyard.engine.resources.numa.moves import get_requested_resources, infer_numa_request
from steelyard.engine.rules.context import MoveSource, PoolAmounts, PoolRequirement, drop_zero_amounts
from steelyard.engine.scheduling.request_cache import ASK_FIELDS
from steelyard.engine.state.fleet import Fleet
from steelyard.engine.state.pools import extract_pool_amount
from steelyard.engine.state.records import GROUP, HostAllocation, Instance, build_group_key
from steelyard.engine.state.usage import compute_allocation_usage, compute_difference
from steelyard.messages.devices import DeviceEntry
from steelyard.messages.placing import Ask, Group, Search


def build_move_ask(fleet: Fleet, instance: Instance, request: Search) -> tuple[Ask, MoveSource]:
    previous_ask = _restore_ask(fleet, instance)
    allocation = _make_resized_classes_implicit(fleet, instance, request)
    overrides = {name: value for name in ASK_FIELDS if (value := getattr(request, name)) is not None}
    resources = drop_zero_amounts(
        get_requested_resources(allocation, instance.decode_ask()) | (request.resources or {})
    )
    ask = replace(previous_ask, **overrides | {"resources": resources})

    requirements = []
    for use in allocation.pools:
        by_pool: dict[str, dict[str, int]] = {}
        for name, amount in use.resources.items():
            by_pool.setdefault(fleet.pools.resolve_pool_name(allocation.host, use.name, name), {})[name] = (
                amount
            )
        requirements += [
            PoolRequirement(amounts, name=pool, is_pinned=True)
            for pool, amounts in by_pool.items()
            if pool in fleet.pools.by_name
        ]
    for name, amount in resources.items():
        if allocation.resources.get(name) and (pool := fleet.pools.find_serving_pool(allocation, name)):
            requirements.append(PoolRequirement({name: amount}, name=pool, is_implicit=True, is_pinned=True))
    previous_entries = list(previous_ask.pools or ())
    for entry in request.pools or ():
        if entry in previous_entries:
            previous_entries.remove(entry)
        else:
            requirements.append(PoolRequirement(drop_zero_amounts(entry.resources), entry.kind, entry.name))

    local_usage = allocation.resources.copy()
    pool_usage: PoolAmounts = Counter()
    for pool, name, amount in fleet.pools.extract_pool_usage(allocation, local_usage):
        pool_usage[pool, name] += amount
    if returned_usage := compute_returned_usage(fleet, allocation, None):
        # It needs again what returns to its blocks. If it stays in them, ReservedCapacity offers their pools.
        for name in local_usage if allocation.reservation != request.reservation else ():
            local_usage[name] -= returned_usage.get(allocation.host, {}).get(name, 0)
        for pool, name in pool_usage:
            pool_usage[pool, name] -= returned_usage.get(fleet.pools.build_counter_key(pool), {}).get(name, 0)
    row = fleet.hosts.row_by_key[allocation.host]
    same_host_args = (row, local_usage) if request.allow_same_host else (None, {})
    return ask, MoveSource(
        fleet.hosts.cell[row], request.allow_cross_cell, tuple(requirements), pool_usage, *same_host_args
    )


@contextmanager
def exclude_part_usage(fleet: Fleet, allocation: HostAllocation, reservation: str | None) -> Iterator[None]:
    """Temporarily free the devices, CPUs and pages that a resize in place into `reservation` may reuse."""
    row = fleet.hosts.row_by_key[allocation.host]
    amounts = compute_difference(
        compute_allocation_usage(allocation, fleet.pools),
        compute_returned_usage(fleet, allocation, reservation),
    )[allocation.host]

    def apply_usage(sign: int) -> None:
        fleet.hosts.add_part_usage(row, amounts, sign)
        fleet.hosts.journal.mark_dirty(row)

    apply_usage(-1)
    try:
        yield
    finally:
        apply_usage(1)


def strip_device_ids(entries: tuple[DeviceEntry, ...] | None) -> tuple[DeviceEntry, ...] | None:
    return entries and tuple(replace(entry, ids=(), exclude_ids=()) for entry in entries)


def _restore_ask(fleet: Fleet, instance: Instance) -> Ask:
    ask = instance.decode_ask() or Ask(numa=infer_numa_request(instance.allocations[0]))
    stored_group = instance.group and fleet.get_record(
        GROUP, build_group_key(instance.project, instance.group)
    )
    group = ask.group if ask.group and ask.group.name == instance.group else None
    if isinstance(stored_group, Group):
        group = stored_group
    tags = ask.tags and {tag.name: ask.tags[tag.name] for tag in fleet.config.tags if tag.name in ask.tags}
    devices, init_devices = strip_device_ids(ask.devices), strip_device_ids(ask.init_devices)
    if not devices and not init_devices and (uses := instance.allocations[0].devices):
        devices = tuple(DeviceEntry(memory_mb=use.memory_mb or 1, cores=min(use.cores, 100)) for use in uses)
        if len(set(devices)) == 1 and len({use.id for use in uses}) == len(uses):
            devices = (replace(devices[0], count=len(uses)),)
    return replace(
        ask, project=instance.project, group=group, tags=tags, devices=devices, init_devices=init_devices
    )


def _make_resized_classes_implicit(fleet: Fleet, instance: Instance, request: Search) -> HostAllocation:
    """A host may list a root disk under `pools`. Resizing it must change that amount, not add another."""
    allocation, stored_ask = instance.allocations[0], instance.decode_ask()
    for name in (request.resources or {}).keys() - allocation.resources.keys():
        serving_pools = {
            pool.name for pool in fleet.pools.get_pool_set(allocation.host).serving_pools.get(name, ())
        }
        root_pool = next(
            (
                use.name
                for use in reversed(allocation.pools)
                if use.name in serving_pools and name in use.resources
            ),
            None,
        )
        if root_pool and (stored_ask is None or (stored_ask.resources or {}).get(name)):
            amount, pools = extract_pool_amount(allocation.pools, root_pool, name)
            pool_by_class = (allocation.pool_by_class or {}) | {name: root_pool}
            allocation = replace(
                allocation,
                resources=allocation.resources | {name: amount},
                pool_by_class=pool_by_class,
                pools=pools,
            )
    return allocation
