"""Reconciles instance records with a host's listing."""

from collections.abc import Sequence

from msgspec.structs import replace

from steelyard.engine.operations.history_events import record_adoption, record_removal
from steelyard.engine.operations.instances import remove_host_allocation, write_instance
from steelyard.engine.operations.overlaps import record_running_claims
from steelyard.engine.resources.numa.moves import merge_reported_uses
from steelyard.engine.rules.context import drop_zero_amounts
from steelyard.engine.scheduling.request_cache import RequestCache
from steelyard.engine.state.fleet import Fleet
from steelyard.engine.state.pools import extract_pool_amount
from steelyard.engine.state.records import INSTANCE, NO_ASK, HostAllocation, Instance, encode_plain_instance
from steelyard.engine.state.transaction import Transaction
from steelyard.engine.state.usage import Counters, compute_resource_usage
from steelyard.messages.reports import ListedInstance

# A record is rewritten whole, so the hosts beyond this many that list one id each get their own.
_MAX_HOSTS_PER_RECORD = 8
_IO_INTENSIVE_STATES = {
    "spawning",
    "resize_migrating",
    "rebuilding",
    "resize_prep",
    "image_snapshot",
    "image_backup",
    "rescuing",
    "unshelving",
}


def reconcile_instances(
    request_cache: RequestCache,
    transaction: Transaction,
    host: str,
    listing: Sequence[ListedInstance],
    *,
    is_repeat: bool,
) -> bool:
    """Apply `listing` to the instances on `host`. Return whether it shows a successful build.

    `is_repeat` marks a heartbeat or a duplicate of the last report. Its listing has confirmed every
    claim that it can: a claim that is still open was made after it.
    """
    fleet = transaction.fleet
    row, has_successful_build, depends_on_time = fleet.hosts.row_by_key[host], False, False
    omitted_keys = fleet.hosts.instance_keys[row].copy()
    if missing_ids := [item.id for item in listing if item.is_missing]:
        listing = [item for item in listing if not item.is_missing]
        for name in missing_ids:
            omitted_keys -= {INSTANCE.prefix + name, f"{INSTANCE.prefix}{name}\0{host}"}
    for listed_instance in _adopt_plain_instances(transaction, host, listing):
        name = listed_instance.id
        old = fleet.get_record(INSTANCE, name)
        if old and _is_settled(old, host, listed_instance):
            omitted_keys.discard(INSTANCE.prefix + name)
            continue
        if (
            old
            and len(old.allocations) >= _MAX_HOSTS_PER_RECORD
            and INSTANCE.prefix + name not in omitted_keys
        ):
            name, original = f"{name}\0{host}", old
            old = fleet.get_record(INSTANCE, name)
            new = _build_duplicate(original, host, listed_instance)
        else:
            new = _reconcile_listed_instance(fleet, old, host, listed_instance, is_repeat)
        omitted_keys.discard(INSTANCE.prefix + name)
        if new.released_at:
            depends_on_time = True
        for allocation in new.get_all_allocations():
            if allocation.host == host and (allocation.claimed_at or allocation.unconfirmed_since):
                depends_on_time = True
        if new != old:
            if not (old and any(item.host == host for item in old.get_all_allocations())):
                record_adoption(transaction, listed_instance.id, new.project, host)
            write_instance(request_cache, transaction, name, old, new)
            if old and _is_building(old, host) and not _is_building(new, host):
                has_successful_build |= not listed_instance.task_state
    for key in sorted(omitted_keys):
        before = INSTANCE.decode_record(fleet.records[key])
        after = None if before.duplicate_of else _reconcile_omitted_instance(fleet, before, host)
        if after is before:
            depends_on_time = True
        else:
            if any(item.host == host and item.claimed_at for item in before.get_all_allocations()):
                record_removal(transaction, key[1:], before, host, "expired", "not listed within claim_ttl_s")
            else:
                record_removal(transaction, key[1:], before, host, "released", "the host no longer lists it")
            write_instance(request_cache, transaction, key[1:], before, after)
    if host in fleet.admission.preemption_ids_by_host:
        record_running_claims(transaction, host, {listed_instance.id for listed_instance in listing})
    if not depends_on_time:
        fleet.reconciled_rows.add(row)
    return has_successful_build


def _adopt_plain_instances(
    transaction: Transaction, host: str, listing: Sequence[ListedInstance]
) -> list[ListedInstance]:
    """Adopt in one step the unknown instances that hold only resources. Return the rest of `listing`."""
    fleet = transaction.fleet
    texts: dict[str, str] = {}
    all_resources: list[dict[str, int]] = []
    remaining: list[ListedInstance] = []
    for item in listing:
        key, project = INSTANCE.prefix + item.id, item.project
        if (
            key in fleet.records
            or item.group
            or item.task_state
            or item.pools
            or item.devices
            or item.numa
            or project in fleet.quota_limits
        ):
            remaining.append(item)
            continue
        resources = item.resources or {}
        if not all(resources.values()):
            resources = drop_zero_amounts(resources)
        texts[key] = encode_plain_instance(next(fleet.version_tokens), host, resources, project)
        all_resources.append(resources)
        record_adoption(transaction, item.id, project, host)
    if texts:
        transaction.write_plain_instances(host, texts, all_resources)
    return remaining


def _is_settled(instance: Instance, host: str, listed_instance: ListedInstance) -> bool:
    """Return True for the usual case: `host` alone holds the instance, confirmed and just as it is listed."""
    if len(instance.allocations) != 1 or instance.destination or instance.released_at:
        return False
    allocation = instance.allocations[0]
    return (
        allocation.host == host
        and listed_instance.project in (None, instance.project)
        and listed_instance.group in (None, instance.group)
        and _merge_allocation(allocation, listed_instance) == allocation
    )


def _is_building(instance: Instance, host: str) -> bool:
    return any(
        allocation.is_building and allocation.host == host for allocation in instance.get_all_allocations()
    )


def _build_duplicate(original: Instance, host: str, listed_instance: ListedInstance) -> Instance:
    """Return a record of its own for one more host's listing of `original`."""
    allocation = _merge_allocation(HostAllocation(host, original.allocations[0].resources), listed_instance)
    return Instance((allocation,), NO_ASK, original.project, original.group, duplicate_of=listed_instance.id)


def _reconcile_listed_instance(
    fleet: Fleet, instance: Instance | None, host: str, listed_instance: ListedInstance, is_repeat: bool
) -> Instance:
    if instance is None or (instance.tombstone and _is_expired(fleet, instance.removed_at)):
        return Instance(
            (_merge_allocation(HostAllocation(host, {}), listed_instance),),
            NO_ASK,
            listed_instance.project,
            listed_instance.group,
        )
    if tombstone := instance.tombstone:
        previous_allocation = (
            replace(tombstone, claimed_at=0.0)
            if tombstone.host == host
            else HostAllocation(
                host, tombstone.resources, pool_by_class=tombstone.pool_by_class, pools=tombstone.pools
            )
        )
        if not fleet.admission.get_blocks(tombstone.reservation or "", host):
            previous_allocation.reservation = None
        instance = replace(instance, allocations=(previous_allocation,), tombstone=None, removed_at=0.0)
    primary_allocation, destination = instance.allocations[0], instance.destination
    allocations = tuple(
        _apply_listing(fleet, allocation, listed_instance, is_repeat)
        if allocation.host == host
        else allocation
        for allocation in instance.allocations
    )
    if destination and primary_allocation.host == host:
        # Until the move is finished the source keeps its allocation, whatever it reports.
        amounts = allocations[0].resources
        resources = amounts | {
            name: max(amount, amounts.get(name, 0)) for name, amount in primary_allocation.resources.items()
        }
        source = replace(
            allocations[0],
            resources=resources,
            devices=primary_allocation.devices or allocations[0].devices,
            numa=primary_allocation.numa or allocations[0].numa,
        )
        allocations = (source, *allocations[1:])
    if destination and (target := destination.allocations[0]).host == host:
        updated_target = (
            replace(target, claimed_at=0.0, is_building=False)
            if primary_allocation.host == host
            else _apply_listing(fleet, target, listed_instance, is_repeat)
        )
        destination = replace(destination, allocations=(updated_target,))
    elif all(allocation.host != host for allocation in allocations):
        allocations += (
            _merge_allocation(
                HostAllocation(
                    host, primary_allocation.resources, pool_by_class=primary_allocation.pool_by_class
                ),
                listed_instance,
            ),
        )
    updated = replace(instance, allocations=allocations, destination=destination)
    if primary_allocation.host == host:
        updated.project = listed_instance.project or instance.project
        updated.group = listed_instance.group or instance.group
        if (
            updated.project != instance.project
            and instance.claimed_project is None
            and instance.ask != NO_ASK
        ):
            updated.claimed_project = instance.project or ""
    if instance.released_at and _is_expired(fleet, instance.released_at):
        updated.released_at = 0.0
    return updated


def _apply_listing(
    fleet: Fleet, allocation: HostAllocation, listed_instance: ListedInstance, is_repeat: bool
) -> HostAllocation:
    """Return `allocation` with the listed amounts, or beside them if the listing may be older than it."""
    listed = _merge_allocation(allocation, listed_instance)
    is_before_claim = is_repeat and allocation.claimed_at and not _is_expired(fleet, allocation.claimed_at)
    if not is_before_claim and (
        not allocation.unconfirmed_since or _is_expired(fleet, allocation.unconfirmed_since)
    ):
        return listed
    if not is_before_claim:
        allocation = replace(
            allocation,
            claimed_at=0.0,
            is_building=listed.is_building,
            has_io_operation=listed.has_io_operation,
        )
    if _compute_amounts(fleet, listed) != _compute_amounts(fleet, allocation):
        return replace(allocation, stale_listing=replace(listed, has_io_operation=False))
    # A listing without amounts confirms none.
    return (
        replace(allocation, stale_listing=None)
        if is_before_claim or allocation.is_reverted or listed_instance.resources is None
        else listed
    )


def _compute_amounts(fleet: Fleet, allocation: HostAllocation) -> Counters:
    return compute_resource_usage(replace(allocation, stale_listing=None), fleet.pools)


def _merge_allocation(previous_allocation: HostAllocation, listed_instance: ListedInstance) -> HostAllocation:
    """Return `previous_allocation` with the listed amounts. Fields that the listing omits are kept."""
    reported_resources = listed_instance.resources or {}
    resources = (
        previous_allocation.resources | reported_resources
        if listed_instance.resources is None or listed_instance.partial
        else dict(reported_resources)
    )
    pools = previous_allocation.pools if listed_instance.pools is None else listed_instance.pools
    for name, pool in (previous_allocation.pool_by_class or {}).items():
        if name in previous_allocation.resources and name not in reported_resources:
            resources[name] = previous_allocation.resources[name]
            if listed_instance.pools is not None:
                # A host lists under `pools`, as the selection did, what was asked for under `resources`.
                resources[name], pools = extract_pool_amount(pools, pool, name)
    return HostAllocation(
        previous_allocation.host,
        drop_zero_amounts(resources),
        is_building=previous_allocation.is_building and bool(listed_instance.task_state),
        has_io_operation=listed_instance.task_state in _IO_INTENSIVE_STATES,
        pool_by_class=previous_allocation.pool_by_class,
        pools=pools,
        devices=previous_allocation.devices if listed_instance.devices is None else listed_instance.devices,
        numa=merge_reported_uses(previous_allocation.numa, listed_instance.numa),
        reservation=previous_allocation.reservation,
    )


def _reconcile_omitted_instance(fleet: Fleet, instance: Instance, host: str) -> Instance:
    """Return `instance` after `host` has omitted it: the same object if its allocation stays."""
    primary_allocation = instance.allocations[0]
    if instance.destination and primary_allocation.host == host:
        return instance
    allocation = next(
        candidate for candidate in reversed(instance.get_all_allocations()) if candidate.host == host
    )
    is_destination = instance.destination is not None and allocation is instance.destination.allocations[0]
    if not _is_expired(fleet, allocation.claimed_at) if allocation.claimed_at else is_destination:
        return instance
    return remove_host_allocation(instance, host) or replace(
        instance, allocations=(), tombstone=allocation, removed_at=fleet.now
    )


def _is_expired(fleet: Fleet, timestamp: float) -> bool:
    clock_jumped_at = fleet.identity.clock_jumped_at if fleet.identity else 0.0
    return fleet.now - max(timestamp, clock_jumped_at) >= fleet.config.scheduler.claim_ttl_s
