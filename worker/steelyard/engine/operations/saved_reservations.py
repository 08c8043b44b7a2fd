"""Converts reservations to and from fleet files, with the exact location of their blocks."""

from msgspec.structs import replace

from steelyard.engine.operations.instances import write_instance
from steelyard.engine.operations.overlaps import write_blocks
from steelyard.engine.scheduling.request_cache import RequestCache
from steelyard.engine.state.fleet import Fleet
from steelyard.engine.state.records import INSTANCE, RESERVATION, HostAllocation, Reservation, ReservedBlocks
from steelyard.engine.state.transaction import Transaction
from steelyard.messages.base import normalize_host_name
from steelyard.messages.errors import InvalidRequest
from steelyard.messages.fleet_file import FleetBlocks, FleetReservation

_BLOCK_FIELDS = ("resources", "pool_by_class", "pools", "devices", "numa")
_DEFINITION_FIELDS = ("resources", "project", "devices", "numa", "zone", "required_traits", "tags")


def dump_reservations(fleet: Fleet) -> list[FleetReservation]:
    """Return every reservation that has not expired. `expires_in_s` is the remaining time."""
    hosts = fleet.hosts
    return [
        FleetReservation(
            name=name,
            count=reservation.count,
            **{field: getattr(reservation.ask, field) for field in _DEFINITION_FIELDS},
            expires_in_s=reservation.expires_at and reservation.expires_at - fleet.now,
            blocks=tuple(
                FleetBlocks(
                    hosts.names[hosts.row_by_key[host]],
                    count,
                    **{field: getattr(block, field) for field in _BLOCK_FIELDS},
                )
                for host, record in sorted(fleet.admission.blocks.get(name, {}).items())
                for block, count in record.blocks
            ),
            instances=tuple(sorted(key[1:] for key in fleet.reserved_instance_keys.get(name, ()))),
        )
        for name, reservation in sorted(fleet.admission.reservations.items())
        if reservation.expires_at is None or reservation.expires_at > fleet.now
    ]


def load_reservation(request_cache: RequestCache, transaction: Transaction, saved: FleetReservation) -> None:
    """Add a reservation with the blocks and instances that `saved` lists. Like a report, it may overbook."""
    fleet, name = transaction.fleet, saved.name
    records: dict[str, ReservedBlocks] = {}
    for blocks in saved.blocks or ():
        if (host := normalize_host_name(blocks.host)) not in fleet.hosts.row_by_key:
            raise InvalidRequest(f"blocks: no host is named {blocks.host!r}")
        block = HostAllocation(host, **{field: getattr(blocks, field) for field in _BLOCK_FIELDS})
        records.setdefault(host, ReservedBlocks(name, host)).blocks += ((block, blocks.count),)
    if (unplaced_count := saved.count - sum(blocks.count for blocks in saved.blocks or ())) < 0:
        raise InvalidRequest(f"blocks: there are more than count ({saved.count:,})")
    if name in fleet.admission.reservations:
        raise InvalidRequest("the name is used twice")
    expires_at = saved.expires_in_s and fleet.now + saved.expires_in_s
    reservation = Reservation(saved.to_ask(), saved.count, saved.expires_in_s, expires_at, unplaced_count)
    transaction.write_record(RESERVATION, name, reservation)
    for record in records.values():
        write_blocks(transaction, record)
    for instance_id in saved.instances:
        instance = transaction.read_record(INSTANCE, instance_id)
        if instance is None or not any(allocation.host in records for allocation in instance.allocations):
            raise InvalidRequest(f"instances: no host with its blocks lists {instance_id!r}")
        # A moving instance is listed on two hosts, and only its first allocation can use blocks.
        first, *others = sorted(instance.allocations, key=lambda allocation: allocation.host not in records)
        member = replace(instance, allocations=(replace(first, reservation=name), *others))
        write_instance(request_cache, transaction, instance_id, instance, member)
