"""Commits decided calls, so that Redis works on one chunk while the worker decides the next."""

import structlog

from steelyard.service.chunk import Chunk
from steelyard.service.contention import ContentionTracker
from steelyard.service.hooks import WorkerHooks
from steelyard.service.stats import WorkerStats
from steelyard.store.mirror import Mirror
from steelyard.store.redis_store import StoreStatus

log = structlog.get_logger()


class CommitPipeline:
    """Keeps at most one commit in flight. Once it is drained, the mirror equals the store again."""

    def __init__(
        self, mirror: Mirror, stats: WorkerStats, contention: ContentionTracker, hooks: WorkerHooks | None
    ) -> None:
        self._mirror = mirror
        self._stats = stats
        self._contention = contention
        self._hooks = hooks
        self._in_flight: Chunk | None = None

    async def submit(self, chunk: Chunk, keeps_lease: bool = False) -> bool:
        """Send `chunk`, which was decided on top of the one in flight, once that one has committed.

        If that one is refused, both are rolled back and the result is False. After an error both are too.
        """
        if not await self.drain(chunk):
            return False
        try:
            await self._send_chunk(chunk, keeps_lease)
        except BaseException:
            self._mirror.mark_outcome_unknown()
            chunk.roll_back()
            raise
        self._in_flight = chunk
        return True

    async def drain(self, dependent: Chunk | None = None) -> bool:
        """Wait for the commit in flight, and give its responses to the calls that passed.

        Return False if it was refused as a whole. Then `dependent`, decided on top of it, is rolled back too.
        """
        chunk, self._in_flight = self._in_flight, None
        if chunk is None:
            return True
        status: StoreStatus | None = None
        try:
            status = await self._mirror.store.receive_commit()
        finally:
            if status is None or status.verdict != "committed":
                if dependent is not None:
                    dependent.roll_back()
                chunk.roll_back()
            if status is None:
                self._mirror.mark_outcome_unknown()
        if status.verdict != "committed":
            self._record_refusal(chunk, status)
            return False
        if self._hooks is not None:
            self._hooks.on_commit_end(chunk.transactions)
        self._mirror.apply_commit(status, chunk.transactions)
        self._record_commit(chunk, set(status.details))
        return True

    async def _send_chunk(self, chunk: Chunk, keeps_lease: bool) -> None:
        mirror = self._mirror
        if self._hooks is not None:
            self._hooks.on_commit_start(chunk.transactions)
        batch = mirror.store.build_batch(
            mirror.to_store_time(chunk.expires_at),
            [message.dedup_key for message in chunk.message_indices],
            [len(message.stored_responses) // 2 for message in chunk.message_indices],
        )
        batch.keeps_lease = keeps_lease
        merged_writes = chunk.fill_batch(batch)
        await mirror.store.send_commit(mirror.position, batch, chunk.history_entry.encode(), merged_writes)

    def _record_refusal(self, chunk: Chunk, status: StoreStatus) -> None:
        call_count = len(chunk.results) - chunk.results.count(None)
        self._stats.executed_calls += call_count
        self._stats.retried_calls += call_count
        if status.verdict == "duplicate":
            messages = list(chunk.message_indices)
            for message_index, stored_responses in status.details:
                messages[message_index].load_stored_responses(stored_responses)
        elif call_count:
            self._contention.record_stale_batch()
        self._mirror.apply_feed(status)

    def _record_commit(self, chunk: Chunk, failed_indices: set[int]) -> None:
        stats, call_count, conflict_count = self._stats, 0, 0
        for index, result in enumerate(chunk.results):
            if result is None:
                continue
            call, error = result.call, result.error
            call_count += 1
            if failed_indices and index in failed_indices:
                conflict_count += 1
                call.discard_response()
            elif result.is_waiting:
                call.mark_waiting()
            elif error is None:
                call.set_response(result.response, "ok", result.is_stored)
                stats.placed_instances += result.claim_count
                if entry := result.audit_entry:
                    log.info(
                        "audit",
                        id=entry.id,
                        user=entry.user,
                        method=entry.method,
                        target=entry.target,
                        changes=entry.changes,
                    )
            else:
                call.set_response(result.response, error.type, result.is_stored)
                if "cause" in error.data:
                    stats.rejections[error.data["cause"]] += 1
        stats.executed_calls += call_count
        stats.retried_calls += conflict_count
        if call_count:
            self._contention.record_commit(call_count, conflict_count)
