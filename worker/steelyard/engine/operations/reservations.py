"""Creates, lists and deletes reservations, and moves their unused blocks off unavailable hosts."""

from contextlib import suppress
from typing import Final

import numpy as np
from msgspec.structs import replace

from steelyard.engine.operations.audit import record_change
from steelyard.engine.operations.claims import create_claim
from steelyard.engine.operations.consistency import check_awaited_hosts
from steelyard.engine.operations.instances import write_instance
from steelyard.engine.operations.overlaps import write_blocks, write_preemption
from steelyard.engine.scheduling.pipeline import NO_CONSTRAINTS
from steelyard.engine.scheduling.rejections import build_no_valid_host_error
from steelyard.engine.scheduling.request_cache import RequestCache
from steelyard.engine.state.fleet import Fleet
from steelyard.engine.state.records import (
    BLOCKS,
    RESERVATION,
    HostAllocation,
    Instance,
    Reservation,
    ReservedBlocks,
    build_blocks_key,
)
from steelyard.engine.state.transaction import Transaction
from steelyard.engine.state.usage import (
    add_usage,
    compute_block_usage,
    compute_resource_usage,
    subtract_usage,
)
from steelyard.messages import limits
from steelyard.messages.admin import Nothing
from steelyard.messages.admission import (
    CreateReservation,
    DeleteReservation,
    ReservationList,
    ReservationView,
)
from steelyard.messages.config_diff import format_value
from steelyard.messages.errors import Conflict, Error, InvalidRequest
from steelyard.messages.placing import Done

# The placement attempts of one maintenance run.
_MAX_ATTEMPTS: Final = 1_000


def create_reservation(
    request_cache: RequestCache, transaction: Transaction, request: CreateReservation
) -> ReservationView:
    fleet, name = transaction.fleet, request.name
    expires_at = fleet.now + request.expires_in_s if request.expires_in_s else None
    reservation = Reservation(request.to_ask(), request.count, request.expires_in_s, expires_at)
    if existing := transaction.read_record(RESERVATION, name):
        if replace(existing, expires_at=expires_at, unplaced_count=0) != reservation:
            raise Conflict(f"reservation {name} exists with another definition: delete it first")
        return _build_view(fleet, name)
    if len(fleet.admission.reservations) >= limits.RESERVATIONS:
        raise InvalidRequest(f"name: a fleet may have {limits.RESERVATIONS:,} reservations at most")
    transaction.write_record(RESERVATION, name, reservation)
    for index in range(request.count):
        transaction.check_deadline()
        if not _place_block(request_cache, transaction, name):
            pipeline = request_cache.compile_request(reservation.ask, request.count).pipeline
            raise build_no_valid_host_error(
                pipeline, NO_CONSTRAINTS, f" block {index + 1:,} of {request.count:,}"
            )
    record_change(transaction, "create_reservation", name, [f"+ {format_value(request)}"])
    return _build_view(fleet, name)


def list_reservations(
    request_cache: RequestCache, transaction: Transaction, request: Nothing
) -> ReservationList:
    fleet = transaction.fleet
    return ReservationList([_build_view(fleet, name) for name in sorted(fleet.admission.reservations)])


def delete_reservation(
    request_cache: RequestCache, transaction: Transaction, request: DeleteReservation
) -> Done:
    name = request.name
    if not (reservation := transaction.read_record(RESERVATION, name)):
        return Done((name,) if request.list_unchanged else ())
    _delete_reservation(request_cache, transaction, name)
    record_change(
        transaction,
        "delete_reservation",
        name,
        [f"- {reservation.count:,} x {format_value(reservation.ask)}"],
    )
    return Done()


def _delete_reservation(request_cache: RequestCache, transaction: Transaction, name: str) -> None:
    for host in list(transaction.fleet.admission.blocks.get(name, ())):
        _delete_blocks(request_cache, transaction, name, host)
    transaction.write_record(RESERVATION, name, None)


def update_reservations(request_cache: RequestCache, transaction: Transaction) -> None:
    """Delete expired reservations, and place again the unused blocks of hosts that are down or disabled."""
    fleet, hosts, admission = transaction.fleet, transaction.fleet.hosts, transaction.fleet.admission
    for name, reservation in list(admission.reservations.items()):
        if reservation.expires_at is not None and reservation.expires_at <= fleet.now:
            _delete_reservation(request_cache, transaction, name)
    for row in np.flatnonzero(~(hosts.up & hosts.enabled)).tolist():
        is_awaited = row in fleet.awaited_rows and fleet.is_awaiting_reports
        if hosts.row_by_key.get(hosts.keys[row]) == row and not is_awaited:
            remove_unused_blocks(request_cache, transaction, hosts.keys[row])
    names = [name for name, reservation in admission.reservations.items() if reservation.unplaced_count]
    if len(names) > _MAX_ATTEMPTS // 2:
        names = request_cache.rng.sample(names, _MAX_ATTEMPTS // 2)
    remaining_attempts = _MAX_ATTEMPTS
    for name in names:
        reservation, placed_count = admission.reservations[name], 0
        # The config may have lost a tag that the reservation names, or a restore may have closed a pool.
        with suppress(Error):
            while placed_count < reservation.unplaced_count and remaining_attempts:
                remaining_attempts -= 1
                if not _place_block(request_cache, transaction, name):
                    break
                placed_count += 1
        _add_unplaced_count(transaction, name, -placed_count)


def remove_unused_blocks(request_cache: RequestCache, transaction: Transaction, host: str) -> None:
    """Take the unused blocks off `host`, and count them as unplaced."""
    admission = transaction.fleet.admission
    for name in sorted(admission.reservation_names_by_host.get(host, ())):
        _remove_surplus_blocks(request_cache, transaction, admission.blocks[name][host])


def _place_block(request_cache: RequestCache, transaction: Transaction, name: str) -> bool:
    """Place one block of reservation `name`. Return False if no host is valid."""
    fleet, reservation = transaction.fleet, transaction.fleet.admission.reservations[name]
    pipeline = request_cache.compile_request(reservation.ask, reservation.count).pipeline
    result = pipeline.select_host(NO_CONSTRAINTS, request_cache.rng)
    if result is None:
        return False
    block = replace(
        create_claim(transaction, pipeline.context, result.row), claimed_at=0.0, is_building=False
    )
    check_awaited_hosts(fleet, replace(reservation.ask, project=None), block)
    record = transaction.read_record(BLOCKS, build_blocks_key(name, block.host)) or ReservedBlocks(
        name, block.host
    )
    equal_count = sum(count for other, count in record.blocks if other == block)
    record.blocks = (*(item for item in record.blocks if item[0] != block), (block, equal_count + 1))
    write_blocks(transaction, record)
    return True


def _remove_surplus_blocks(
    request_cache: RequestCache, transaction: Transaction, record: ReservedBlocks
) -> None:
    """Remove each block without which the others cover the instances as far as they do now."""
    pools = transaction.fleet.pools
    surplus = subtract_usage(compute_block_usage(record.blocks, pools), record.used)
    kept_blocks, unplaced_count = [], 0
    for block, count in record.blocks:
        usage = compute_resource_usage(block, pools)
        unused_count = min(
            (
                surplus.get(owner, {}).get(name, 0) // amount
                for owner, amounts in usage.items()
                for name, amount in amounts.items()
                if amount
            ),
            default=count,
        )
        unused_count = min(unused_count, count)
        add_usage(surplus, usage, -unused_count)
        unplaced_count += unused_count
        if unused_count < count:
            kept_blocks.append((block, count - unused_count))
    if not kept_blocks:
        _delete_blocks(request_cache, transaction, record.reservation, record.host)
    elif unplaced_count:
        write_blocks(transaction, replace(record, blocks=tuple(kept_blocks)))
    _add_unplaced_count(transaction, record.reservation, unplaced_count)


def _add_unplaced_count(transaction: Transaction, name: str, count: int) -> None:
    """Its version also keeps two workers from placing the same block."""
    if count and (reservation := transaction.read_record(RESERVATION, name)):
        reservation.unplaced_count += count
        transaction.write_record(RESERVATION, name, reservation)


def _delete_blocks(request_cache: RequestCache, transaction: Transaction, name: str, host: str) -> None:
    """Delete the blocks of reservation `name` on `host`, and make its instances there ordinary ones."""
    fleet = transaction.fleet
    instances = fleet.list_host_instances(fleet.hosts.row_by_key[host])
    transaction.write_record(BLOCKS, build_blocks_key(name, host), None)
    for preemption_id in sorted(fleet.admission.preemption_ids_by_host.get(host, ())):
        if (preemption := fleet.admission.preemptions[preemption_id]).reservation == name:
            write_preemption(transaction, preemption_id, replace(preemption, reservation=None))
    for instance_name, instance in instances:
        if any(_is_member(allocation, name, host) for allocation in instance.get_all_allocations()):
            write_instance(
                request_cache, transaction, instance_name, instance, _remove_membership(instance, name, host)
            )


def _is_member(allocation: HostAllocation, name: str, host: str) -> bool:
    return allocation.reservation == name and allocation.host == host


def _remove_membership(instance: Instance, name: str, host: str) -> Instance:
    allocations = tuple(
        replace(allocation, reservation=None) if _is_member(allocation, name, host) else allocation
        for allocation in instance.allocations
    )
    destination = _remove_membership(instance.destination, name, host) if instance.destination else None
    return replace(instance, allocations=allocations, destination=destination)


def _build_view(fleet: Fleet, name: str) -> ReservationView:
    reservation, hosts = fleet.admission.reservations[name], fleet.hosts
    block_counts = {
        hosts.names[hosts.row_by_key[host]]: sum(count for _, count in record.blocks)
        for host, record in sorted(fleet.admission.blocks.get(name, {}).items())
    }
    return ReservationView(
        name,
        reservation.ask.project,
        reservation.count,
        block_counts,
        reservation.unplaced_count,
        len(fleet.reserved_instance_keys.get(name, ())),
        reservation.ask,
        reservation.expires_at,
    )
