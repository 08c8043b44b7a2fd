"""A worker's copy of the fleet, synchronized with Redis through the change feed."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Final

from steelyard.engine.api import (
    EPOCH_TAG_LENGTH,
    HOST_STATUS,
    Engine,
    Fleet,
    Transaction,
    iter_version_tokens,
)
from steelyard.store.recent_responses import RecentResponses
from steelyard.store.redis_store import NO_POSITION, FeedPosition, LeaseMode, RedisStore, StoreStatus

# After this long without another worker's writes, decide without syncing and let the commit check that.
_SINGLE_WRITER_THRESHOLD_S: Final = 2.0
# The store's clock has jumped if it gains this much on the monotonic clock between two replies.
_CLOCK_JUMP_THRESHOLD_S: Final = 1.0


class MirrorOutOfSyncError(Exception):
    """The feed cannot bring the mirror up to date, so it must be reloaded."""


class Mirror:
    def __init__(self, store: RedisStore, engine: Engine) -> None:
        self.store, self.engine = store, engine
        self.position: FeedPosition = NO_POSITION
        # The store's origin at `position`, and the latest origin that is known to have been durable.
        self.origin: FeedPosition = NO_POSITION
        self.durable_origin: FeedPosition = NO_POSITION
        self.responses = RecentResponses()
        self.is_loaded = False
        # The store is not closed for recovery; and no other worker holds the lease either.
        self.is_readable = False
        self.is_writable = False
        self.has_lease = False
        self.caught_up_at = time.monotonic()
        self.load_count = 0
        self.repair_count = 0
        # Rises with every committed write other than a heartbeat.
        self.change_count = 0
        # Either the store's clock was set forward, or this machine was paused with its clock stopped.
        self.has_clock_jumped = False
        self._last_remote_write_at = self.caught_up_at
        # The store's time minus the monotonic time.
        self.clock_offset = 0.0
        self._max_clock_offset = float("inf")

    @property
    def fleet(self) -> Fleet:
        return self.engine.fleet

    @property
    def is_single_writer(self) -> bool:
        return self.is_writable and time.monotonic() - self._last_remote_write_at > _SINGLE_WRITER_THRESHOLD_S

    def to_store_time(self, monotonic_time: float) -> float:
        return round(monotonic_time + self.clock_offset, 3)

    def replace_engine(self, engine: Engine) -> None:
        """Discard a copy that cannot be trusted. The next load fills `engine`, which must be empty."""
        self.engine, self.origin, self.durable_origin = engine, NO_POSITION, NO_POSITION
        self.mark_unloaded()

    def mark_unloaded(self) -> None:
        self.is_loaded = self.is_readable = self.is_writable = False

    def mark_loaded(self, status: StoreStatus) -> None:
        """Start following the feed from `status`, whose records the mirror holds."""
        epoch_tag = status.epoch % (1 << 4 * EPOCH_TAG_LENGTH)
        self.fleet.version_tokens = iter_version_tokens(epoch_tag, secrets.randbits(55))
        self._apply_status(status)
        self.is_loaded = True
        self.load_count += 1
        self.change_count += 1

    def mark_outcome_unknown(self) -> None:
        """A commit was rolled back locally after an error. If it succeeded, the feed will bring it."""
        self._last_remote_write_at = time.monotonic()

    async def sync_from_feed(self, lease_mode: LeaseMode = "release", lease_s: float = 0.0) -> None:
        sent_at = time.monotonic()
        status = await self.store.read_feed(self.position, lease_mode, lease_s)
        try:
            self.apply_feed(status)
        finally:
            self._max_clock_offset = status.now_ms / 1000 - sent_at

    async def apply_snapshot(
        self,
        records: Mapping[str, str],
        status: StoreStatus,
        on_progress: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """Make the mirror hold `records`."""
        self.origin = self.durable_origin = NO_POSITION
        self.engine.advance_time(status.now_ms / 1000)
        for _ in self.fleet.load_records(records):
            # Lets the event loop send AMQP heartbeats.
            await (on_progress() if on_progress else asyncio.sleep(0))
        self.origin = self.durable_origin = status.origin

    def apply_commit(self, status: StoreStatus, transactions: Sequence[Transaction]) -> None:
        """Undo those of `transactions` that `status` lists as failed, and apply other workers' writes."""
        for transaction in transactions:
            if _has_change(transaction.writes):
                self.change_count += 1
                break
        if not status.details and not status.feed:
            self._apply_status(status)
            return
        failed_indices = set(status.details)
        rolled_back_keys = {key for index in failed_indices for key in transactions[index].writes}
        # A failed transaction's records return to their state before the batch.
        writes: dict[str, str | None] = {}
        for transaction in reversed(transactions if rolled_back_keys else ()):
            for key, text in transaction.undo_log.items():
                if key in rolled_back_keys:
                    writes[key] = text
        self._merge_remote_writes(writes, status)
        # The batch comes after those writes in the feed, so it overrides them.
        for index, transaction in enumerate(transactions):
            if index not in failed_indices:
                for key, text in transaction.writes.items():
                    if key in writes:
                        writes[key] = text
        self._apply_writes(writes, status)

    def apply_feed(self, status: StoreStatus) -> None:
        """Apply other workers' writes. The mirror must hold no uncommitted transaction."""
        if not status.is_continuous:
            self.mark_unloaded()
            raise MirrorOutOfSyncError
        writes: dict[str, str | None] = {}
        self._merge_remote_writes(writes, status)
        self._apply_writes(writes, status)

    def _merge_remote_writes(self, writes: dict[str, str | None], status: StoreStatus) -> None:
        for _, remote_writes in status.feed:
            writes.update(remote_writes)
            self.change_count += _has_change(remote_writes)
        if status.feed:
            self._last_remote_write_at = time.monotonic()

    def _apply_writes(self, writes: dict[str, str | None], status: StoreStatus) -> None:
        fleet = self.fleet
        for key, text in writes.items():
            if (text or None) != fleet.records.get(key):
                fleet.apply_record(key, text)
        self._apply_status(status)

    def _apply_status(self, status: StoreStatus) -> None:
        self.position, self.origin = status.position, status.origin
        self.responses.add_entries(status)
        if not status.replica_count or status.verdict == "committed":
            self.durable_origin = status.origin
        self.is_readable = not status.is_closed
        self.is_writable = not (status.is_closed or status.is_leased_by_other)
        self.has_lease = status.has_lease
        self.caught_up_at = time.monotonic()
        self.clock_offset = status.now_ms / 1000 - self.caught_up_at
        if self.clock_offset > self._max_clock_offset + _CLOCK_JUMP_THRESHOLD_S:
            self.has_clock_jumped, self._max_clock_offset = True, self.clock_offset
        self.engine.advance_time(status.now_ms / 1000)


def _has_change(writes: dict[str, str]) -> bool:
    return any(key[0] != HOST_STATUS.prefix for key in writes)
