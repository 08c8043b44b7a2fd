"""Keeps the records of reservations and preemptions consistent with the instances that they overlap.

Every instance is charged in full. Where a host must be charged the larger of two sides, a record stores
the difference: blocks add what their instances leave unused, and a preemption subtracts what its
claims and its victims both hold. Its version guards that amount against other workers.
"""

from collections.abc import Collection, Iterable

from msgspec.structs import replace

from steelyard.engine.state.fleet import Fleet
from steelyard.engine.state.records import (
    BLOCKS,
    INSTANCE,
    PREEMPTION,
    HostAllocation,
    Instance,
    Preemption,
    ReservedBlocks,
    build_blocks_key,
)
from steelyard.engine.state.transaction import Transaction
from steelyard.engine.state.usage import (
    Counters,
    add_usage,
    compute_block_usage,
    compute_difference,
    compute_excess_usage,
    compute_resource_usage,
    merge_max_usage,
    subtract_usage,
)


def update_overlaps(transaction: Transaction, name: str, old: Instance | None, new: Instance | None) -> None:
    """Call it after the record of instance `name` has changed from `old` to `new`."""
    fleet = transaction.fleet
    if _may_use_reservation(old) or _may_use_reservation(new):
        _update_reserved_usage(transaction, old, new)
    if preemption_id := fleet.admission.preemption_id_by_claim.get(name):
        preemption = fleet.admission.preemptions[preemption_id]
        if not _is_same_claim(preemption, name, old, new):
            preemption = replace(preemption, claims=_remove_name(preemption.claims, name))
        if not (new and new.destination):
            preemption = replace(preemption, moving_claims=_remove_name(preemption.moving_claims, name))
        write_preemption(transaction, preemption_id, preemption)
    if preemption_id := fleet.admission.preemption_id_by_victim.get(name):
        preemption = fleet.admission.preemptions[preemption_id]
        victim_usage: Counters = {}
        add_usage(victim_usage, preemption.victim_usage, 1)
        add_usage(victim_usage, compute_victim_usage(fleet, old), -1)
        if _is_same_victim(preemption.host, old, new):
            add_usage(victim_usage, compute_victim_usage(fleet, new), 1)
        else:
            preemption = replace(preemption, victims=_remove_name(preemption.victims, name))
        write_preemption(transaction, preemption_id, replace(preemption, victim_usage=victim_usage))


def record_running_claims(transaction: Transaction, host: str, listed_ids: Collection[str]) -> None:
    """A claim that `host` lists together with one of its victims no longer overlaps them."""
    fleet = transaction.fleet
    for preemption_id in sorted(fleet.admission.preemption_ids_by_host[host]):
        preemption = fleet.admission.preemptions[preemption_id]
        if any(name in listed_ids for name in preemption.victims):
            running_claims = tuple(
                name
                for name in preemption.claims
                if name in preemption.running_claims
                # A host lists an instance that is resized in place all along.
                or (
                    name in listed_ids
                    and not (
                        name in preemption.moving_claims
                        and _is_resizing(fleet.get_record(INSTANCE, name), host)
                    )
                )
            )
            if running_claims != preemption.running_claims:
                write_preemption(
                    transaction, preemption_id, replace(preemption, running_claims=running_claims)
                )


def recompute_overlaps(transaction: Transaction) -> None:
    """Call it after the pools have changed, since that changes the counters that are charged."""
    fleet = transaction.fleet
    for preemption_id, preemption in list(fleet.admission.preemptions.items()):
        write_preemption(transaction, preemption_id, replace_victims(fleet, preemption, preemption.victims))
    for host, reservations in list(fleet.admission.reservation_names_by_host.items()):
        used: dict[str, Counters] = {reservation: {} for reservation in sorted(reservations)}
        for _, instance in fleet.list_host_instances(fleet.hosts.row_by_key[host]):
            for (reservation, share_host), share in _compute_reserved_shares(fleet, instance).items():
                if share_host == host and reservation in used:
                    add_usage(used[reservation], share, 1)
        for preemption_id in fleet.admission.preemption_ids_by_host.get(host, ()):
            if (preemption := fleet.admission.preemptions[preemption_id]).reservation in used:
                add_usage(used[preemption.reservation], preemption.overlap, -1)
        for reservation, usage in used.items():
            write_blocks(transaction, replace(fleet.admission.blocks[reservation][host], used=usage))


def write_blocks(transaction: Transaction, blocks: ReservedBlocks) -> None:
    """Store `blocks` with `unused` recomputed, or delete the record if it has no block."""
    unused = compute_excess_usage(
        compute_block_usage(blocks.blocks, transaction.fleet.pools), blocks.used, blocks.host
    )
    key = build_blocks_key(blocks.reservation, blocks.host)
    transaction.write_record(BLOCKS, key, replace(blocks, unused=unused) if blocks.blocks else None)


def write_preemption(transaction: Transaction, preemption_id: str, preemption: Preemption) -> None:
    """Store `preemption` with `overlap` recomputed, or delete it if it has no claim or no victim."""
    old = transaction.read_record(PREEMPTION, preemption_id)
    new: Preemption | None = None
    overlap: Counters = {}
    if preemption.claims and preemption.victims:
        overlap = compute_overlap(transaction.fleet, preemption, preemption.victim_usage)
        new = replace(preemption, overlap=overlap)
    transaction.write_record(PREEMPTION, preemption_id, new)
    if preemption.reservation and (
        blocks := transaction.read_record(BLOCKS, build_blocks_key(preemption.reservation, preemption.host))
    ):
        add_usage(blocks.used, old.overlap if old else {}, 1)
        add_usage(blocks.used, overlap, -1)
        write_blocks(transaction, blocks)


def compute_overlap(fleet: Fleet, preemption: Preemption, victim_usage: Counters) -> Counters:
    """Return what both the claims of `preemption` and `victim_usage` hold."""
    claim_usage = compute_claim_usage(fleet, preemption)
    return compute_difference(claim_usage, compute_excess_usage(claim_usage, victim_usage, preemption.host))


def compute_returned_usage(fleet: Fleet, allocation: HostAllocation, reservation: str | None) -> Counters:
    """Return the part of `allocation` that returns to its blocks when a move names `reservation`."""
    blocks = fleet.admission.get_blocks(allocation.reservation or "", allocation.host)
    if blocks is None or allocation.reservation == reservation:
        return {}
    used = subtract_usage(blocks.used, compute_resource_usage(allocation, fleet.pools))
    unused = compute_excess_usage(compute_block_usage(blocks.blocks, fleet.pools), used, allocation.host)
    return compute_difference(unused, blocks.unused)


def replace_victims(fleet: Fleet, preemption: Preemption, victims: tuple[str, ...]) -> Preemption:
    """Return `preemption` with `victims`, and with their total usage."""
    victim_usage: Counters = {}
    for name in victims:
        add_usage(victim_usage, compute_victim_usage(fleet, fleet.get_record(INSTANCE, name)), 1)
    return replace(preemption, victims=victims, victim_usage=victim_usage)


def compute_victim_usage(fleet: Fleet, victim: Instance | None) -> Counters:
    """Return what is freed when `victim` leaves its host."""
    if victim is None or not victim.allocations:
        return {}
    return _compute_exclusive_usage(fleet, victim.allocations[0], victim.allocations)


def compute_claim_usage(fleet: Fleet, preemption: Preemption) -> Counters:
    """Return the total usage of the claims that wait for the victims."""
    claim_usage: Counters = {}
    for name in preemption.claims:
        if name not in preemption.running_claims and (claim := fleet.get_record(INSTANCE, name)):
            allocations = claim.get_all_allocations()
            own_allocations = [other for other in allocations if other.host == preemption.host]
            usage: Counters = {}
            if name in preemption.moving_claims:
                usage = _compute_exclusive_usage(fleet, own_allocations[-1], allocations)
            else:
                for allocation in own_allocations:
                    merge_max_usage(usage, compute_resource_usage(allocation, fleet.pools))
            add_usage(claim_usage, usage, 1)
    return claim_usage


def list_remaining_victims(fleet: Fleet, claim_name: str) -> list[str]:
    """Return the sorted ids of the victims of `claim_name` that still hold resources."""
    preemption_id = fleet.admission.preemption_id_by_claim.get(claim_name)
    victims = fleet.admission.preemptions[preemption_id].victims if preemption_id else ()
    return sorted(name for name in victims if INSTANCE.prefix + name not in fleet.tombstones)


def _may_use_reservation(instance: Instance | None) -> bool:
    if instance is None or not instance.allocations:
        return False
    return instance.allocations[0].reservation is not None or instance.destination is not None


def _update_reserved_usage(transaction: Transaction, old: Instance | None, new: Instance | None) -> None:
    fleet = transaction.fleet
    old_shares, new_shares = _compute_reserved_shares(fleet, old), _compute_reserved_shares(fleet, new)
    for key in old_shares | new_shares:
        if old_shares.get(key) != new_shares.get(key) and (
            blocks := transaction.read_record(BLOCKS, build_blocks_key(*key))
        ):
            add_usage(blocks.used, old_shares.get(key, {}), -1)
            add_usage(blocks.used, new_shares.get(key, {}), 1)
            write_blocks(transaction, blocks)


def _compute_exclusive_usage(
    fleet: Fleet, allocation: HostAllocation, allocations: Iterable[HostAllocation]
) -> Counters:
    """Return what `allocation` adds to the charge of the other `allocations` of its instance."""
    other_usage: Counters = {}
    for other in allocations:
        if other is not allocation:
            merge_max_usage(other_usage, compute_resource_usage(other, fleet.pools))
    return subtract_usage(compute_resource_usage(allocation, fleet.pools), other_usage)


def _compute_reserved_shares(fleet: Fleet, instance: Instance | None) -> dict[tuple[str, str], Counters]:
    """Return what `instance` uses of each reservation, by reservation name and host key.

    What both ends of a move hold is charged once. Unless both are in a reservation it counts for neither,
    so that the charge covers either outcome of the move.
    """
    shares: dict[tuple[str, str], Counters] = {}
    if instance is None or not instance.allocations:
        return shares
    source, targets = (
        instance.allocations[0],
        instance.destination.allocations if instance.destination else (),
    )
    if source.reservation:
        shares[source.reservation, source.host] = _compute_exclusive_usage(fleet, source, targets)
    for target in targets:
        if target.reservation:
            share = _compute_exclusive_usage(fleet, target, () if source.reservation else (source,))
            add_usage(shares.setdefault((target.reservation, target.host), {}), share, 1)
    return shares


def _is_same_claim(preemption: Preemption, name: str, old: Instance | None, new: Instance | None) -> bool:
    host = preemption.host
    if new is None or (
        name in preemption.moving_claims and _is_resizing(old, host) and not _is_resizing(new, host)
    ):
        return False
    return any(allocation.host == host for allocation in new.get_all_allocations())


def _is_same_victim(host: str, old: Instance | None, new: Instance | None) -> bool:
    if old is None or new is None:
        return False
    if not new.allocations:
        return True
    # A tombstone's id may be claimed again, or adopted once the tombstone has expired.
    is_replaced = not old.allocations and (new.priority is None or new.allocations[0].claimed_at > 0)
    return new.allocations[0].host == host and not is_replaced


def _is_resizing(instance: Instance | None, host: str) -> bool:
    destination = instance.destination if instance else None
    return bool(
        instance and destination and instance.allocations[0].host == destination.allocations[0].host == host
    )


def _remove_name(names: tuple[str, ...], name: str) -> tuple[str, ...]:
    return tuple(other for other in names if other != name)
