"""Releasing instances and finishing moves, and the only function that writes an instance record."""

from msgspec.structs import replace

from steelyard.engine.operations.history_events import record_event
from steelyard.engine.operations.overlaps import update_overlaps
from steelyard.engine.scheduling.request_cache import RequestCache
from steelyard.engine.state.fleet import Fleet
from steelyard.engine.state.groups import list_memberships
from steelyard.engine.state.records import GROUP, HOST, INSTANCE, HostAllocation, Instance, build_group_key
from steelyard.engine.state.transaction import Transaction
from steelyard.engine.state.usage import compute_resource_usage, subtract_usage
from steelyard.messages.errors import NotFound
from steelyard.messages.history import Outcome
from steelyard.messages.placing import Ask, Done, FinishMove, Group, Release

_DELETE_BATCH_SIZE = 500


def write_instance(
    request_cache: RequestCache,
    transaction: Transaction,
    name: str,
    old: Instance | None,
    new: Instance | None,
    claimed_group: Group | None = None,
) -> None:
    """Replace the record `old` with `new`, and bump the versions that concurrent decisions depend on.

    `claimed_group` is the group of the claim that this write makes, whose policy is stored.
    """
    fleet = transaction.fleet
    transaction.write_record(INSTANCE, name, new, old)
    if (old and (old.group or old.destination)) or (new and (new.group or new.destination)):
        _write_groups(transaction, old, new, claimed_group)
    if fleet.admission.blocks or fleet.admission.preemptions:
        update_overlaps(transaction, name, old, new)
    if old and request_cache.compiled_config.limits_io_ops:
        # The store's I/O counter includes expired claims, and guards offset them, so bump the host's version.
        for allocation in old.get_all_allocations():
            if 0 < allocation.claimed_at <= fleet.now - fleet.config.scheduler.claim_ttl_s:
                transaction.write_record(
                    HOST, allocation.host, transaction.read_record(HOST, allocation.host)
                )


def remove_host_allocation(instance: Instance, host: str) -> Instance | None:
    """Return `instance` without its allocation on `host`, or None if it has no other. This ends a move."""
    destination = instance.destination
    if destination and destination.allocations[0].host == host:
        destination = None
    allocations = tuple(allocation for allocation in instance.allocations if allocation.host != host)
    if destination and instance.allocations[0].host == host:
        return _commit_move(instance, destination)
    return replace(instance, allocations=allocations, destination=destination) if allocations else None


def release_instances(request_cache: RequestCache, transaction: Transaction, request: Release) -> Done:
    fleet = transaction.fleet
    unchanged_names = []
    for name in request.instances:
        instance = transaction.read_record(INSTANCE, name)
        if instance and instance.allocations:
            record_event(transaction, name, instance, instance.allocations[0].host, "released")
        elif name not in fleet.duplicate_names:
            unchanged_names.append(name)
        if instance:
            if instance.released_at and not instance.allocations:
                continue
            write_instance(
                request_cache, transaction, name, instance, _build_released_tombstone(fleet, name, instance)
            )
        if name in fleet.duplicate_names:
            for duplicate_name in sorted(fleet.duplicate_names[name]):
                duplicate = transaction.read_record(INSTANCE, duplicate_name)
                write_instance(request_cache, transaction, duplicate_name, duplicate, None)
    return Done(tuple(unchanged_names) if request.list_unchanged else ())


def finish_move(request_cache: RequestCache, transaction: Transaction, request: FinishMove) -> Done:
    instances, unchanged_names = {}, []
    for name in request.instances if request.instance is None else (request.instance,):
        instance = transaction.read_record(INSTANCE, name)
        if instance is None or not instance.allocations:
            raise NotFound(f"no instance is named {name!r}")
        instances[name] = instance
    for name, instance in instances.items():
        if destination := instance.destination:
            keeps_source = request.keep == "source"
            outcome: Outcome = "move_abandoned" if keeps_source else "move_finished"
            record_event(transaction, name, instance, destination.allocations[0].host, outcome)
            updated = _end_move(transaction.fleet, instance, destination, keeps_source)
            write_instance(request_cache, transaction, name, instance, updated)
        else:
            unchanged_names.append(name)
    return Done(tuple(unchanged_names) if request.list_unchanged else ())


def _end_move(fleet: Fleet, instance: Instance, destination: Instance, keeps_source: bool) -> Instance:
    source, target = instance.allocations[0], destination.allocations[0]
    # A report from before this call may list the amounts of the end that is not kept.
    if keeps_source:
        updated = replace(instance, destination=None)
        is_unconfirmed = source.host == target.host and not _is_covered(fleet, source, target)
    else:
        updated = _commit_move(instance, destination)
        is_unconfirmed = source.host == target.host or target.claimed_at > 0
    if is_unconfirmed:
        kept_allocation = replace(
            updated.allocations[0],
            unconfirmed_since=fleet.now,
            is_reverted=keeps_source,
        )
        updated.allocations = (kept_allocation, *updated.allocations[1:])
    return updated


def delete_expired_tombstones(request_cache: RequestCache, transaction: Transaction) -> None:
    """Delete up to _DELETE_BATCH_SIZE tombstones that are older than claim_ttl_s."""
    fleet = transaction.fleet
    expired_keys: list[str] = []
    for key, removed_at in fleet.tombstones.items():
        if (
            removed_at > fleet.now - fleet.config.scheduler.claim_ttl_s
            or len(expired_keys) == _DELETE_BATCH_SIZE
        ):
            break
        expired_keys.append(key)
    for key in expired_keys:
        if key[1:] in fleet.admission.preemption_id_by_victim:
            write_instance(
                request_cache, transaction, key[1:], transaction.read_record(INSTANCE, key[1:]), None
            )
        else:
            transaction.write_text(key, "")


def _write_groups(
    transaction: Transaction, old: Instance | None, new: Instance | None, claimed_group: Group | None
) -> None:
    """Bump the version of each group whose members change, and delete the groups that have none."""
    policies: dict[str, Group | None] = {
        group_key: None for group_key, _, _ in set(list_memberships(old)) ^ set(list_memberships(new))
    }
    if new and claimed_group:
        policies[build_group_key((new.destination or new).project, claimed_group.name)] = claimed_group
    for group_key, policy in policies.items():
        if group_key in transaction.fleet.groups.current_counts:
            transaction.write_record(
                GROUP, group_key, policy or transaction.read_record(GROUP, group_key) or True
            )
        else:
            transaction.write_record(GROUP, group_key, None)


def _build_released_tombstone(fleet: Fleet, name: str, instance: Instance) -> Instance | None:
    """Return a tombstone if a stale listing of `instance` could break a rule, else None.

    A member of an affinity group would otherwise be adopted, and make its host valid for the group again.
    A victim would be charged beside the claim that preempted it.
    """
    if (
        not (instance.group and _has_hard_affinity(fleet, instance))
        and name not in fleet.admission.preemption_id_by_victim
    ):
        return None
    allocation = instance.tombstone or instance.allocations[0]
    return replace(
        instance,
        allocations=(),
        destination=None,
        tombstone=allocation,
        removed_at=fleet.now,
        released_at=fleet.now,
    )


def _has_hard_affinity(fleet: Fleet, instance: Instance) -> bool:
    stored_group = fleet.get_record(GROUP, build_group_key(instance.project, instance.group or ""))
    group = stored_group if isinstance(stored_group, Group) else (instance.decode_ask() or Ask()).group
    return group is not None and group.policy == "affinity"


def _is_covered(fleet: Fleet, allocation: HostAllocation, other: HostAllocation) -> bool:
    """Return whether `other` holds at least as much of each resource as `allocation`."""
    usage = compute_resource_usage(allocation, fleet.pools)
    return not subtract_usage(usage, compute_resource_usage(other, fleet.pools))


def _commit_move(instance: Instance, destination: Instance) -> Instance:
    source, (target,) = instance.allocations[0], destination.allocations
    if source.host == target.host:
        target = replace(target, claimed_at=source.claimed_at, is_building=source.is_building)
    other_allocations = (
        allocation for allocation in instance.allocations[1:] if allocation.host != target.host
    )
    return replace(destination, allocations=(target, *other_allocations))
