"""Loads a mirror. If the store needs it, this first repairs, rewrites or migrates the stored state.

repair   The store has lost durable writes, as with a lost disk. Every mirror is a prefix of the same feed,
         so the most advanced one replaces the state, provided that nothing has been committed since.
         Every worker then restores the stored responses that it holds.
rewrite  A power loss can leave part of a transaction in the append-only file. Redis skips it at the next
         start, but applies it at the one after. Replacing the state after every restart overwrites it.
migrate  The store has an earlier format.
"""

import asyncio
from contextlib import suppress

import structlog

from steelyard.engine.api import FORMAT, FleetIdentity, migrate_records
from steelyard.store.mirror import Mirror
from steelyard.store.recent_responses import RecentResponses
from steelyard.store.redis_store import NO_POSITION, REDIS_ERRORS, LeaseMode, StoreStatus

log = structlog.get_logger()

_RETRY_DELAY_S = 0.02


async def load_mirror(mirror: Mirror) -> None:
    mirror.mark_unloaded()
    while (status := await _try_load_mirror(mirror)) is None:
        await asyncio.sleep(_RETRY_DELAY_S)
    if status.epoch != mirror.position[0]:
        if mirror.responses.origin <= status.base:
            await mirror.responses.restore_entries(mirror.store)
        else:
            # Some of them describe writes that are lost.
            mirror.responses = RecentResponses()
    mirror.mark_loaded(status)


def is_populated_fleet(identity: FleetIdentity | None, record_count: int) -> bool:
    """Return whether the records are worth keeping: more than an identity, and not marked as lost."""
    return identity is not None and identity.lost_id is None and record_count > 1


async def _try_load_mirror(mirror: Mirror) -> StoreStatus | None:
    """Return the status that the mirror now matches, or None to try again."""
    store = mirror.store
    status = await store.read_feed()
    if await _can_repair_store(mirror, status):
        return await _repair_store(mirror)
    if status.base < mirror.durable_origin < (status.epoch, 0):
        log.error("store_lost_writes")
        mirror.durable_origin = NO_POSITION
    # Workers of the earlier release may still be repairing a closed store.
    if status.format < FORMAT and status.is_closed:
        return None
    needs_replacement = status.format < FORMAT or not status.is_checked
    lease_mode: LeaseMode = "acquire" if needs_replacement else "release"
    if needs_replacement:
        lease_status = await store.read_feed(NO_POSITION, lease_mode)
        # Another worker may have replaced the state in between.
        if not lease_status.has_lease or (lease_status.epoch, lease_status.is_checked) != (
            status.epoch,
            status.is_checked,
        ):
            return None
    if mirror.origin == NO_POSITION or mirror.origin != status.origin or status.format < FORMAT:
        records, snapshot_status = await store.read_snapshot(lease_mode)
        if snapshot_status.epoch != status.epoch:
            return None
        status = snapshot_status

        async def extend_lease() -> None:
            with suppress(*REDIS_ERRORS):
                await store.read_feed(NO_POSITION, lease_mode)

        await mirror.apply_snapshot(
            migrate_records(records, status.format), status, extend_lease if needs_replacement else None
        )
    if not needs_replacement:
        return status
    fleet, is_migration = mirror.fleet, status.format < FORMAT
    new_status = await store.replace_state(
        status.position, fleet.records, fleet.counters, None if is_migration else status.origin
    )
    if new_status and is_migration:
        log.info("store_migrated", from_format=status.format, to_format=FORMAT, records=len(fleet.records))
    return new_status


async def _can_repair_store(mirror: Mirror, status: StoreStatus) -> bool:
    identity = mirror.fleet.identity
    if identity is None or mirror.origin == NO_POSITION:
        return False
    if mirror.durable_origin > status.origin:
        return True
    # A worker without a mirror has given an emptied store a new identity, but nothing has been placed.
    stored_identity = await mirror.store.read_fleet_identity()
    return (
        stored_identity is not None
        and stored_identity.id != identity.id
        and not stored_identity.confirmed
        and is_populated_fleet(identity, len(mirror.fleet.records))
        and not is_populated_fleet(stored_identity, await mirror.store.count_records())
    )


async def _repair_store(mirror: Mirror) -> StoreStatus | None:
    store, fleet = mirror.store, mirror.fleet
    status = await store.read_feed(NO_POSITION, "repair")
    if not status.has_lease or not await _can_repair_store(mirror, status):
        return None
    # The origin must not fall, or the workers that hold the replaced state would take themselves for ahead.
    origin = mirror.origin if mirror.origin > status.origin else None
    new_status = await store.replace_state(status.position, fleet.records, fleet.counters, origin, "repair")
    if new_status:
        mirror.repair_count += 1
        log.warning("store_restored", records=len(fleet.records))
    return new_status
