"""Executes a batch of calls on the mirror, and commits it through the pipeline."""

import time
from typing import Final, Protocol

import structlog

from steelyard.engine.api import DeadlineExceededError, Transaction
from steelyard.messages import jsonrpc, limits
from steelyard.messages.errors import Error, InvalidRequest, Unavailable
from steelyard.service.chunk import Chunk, PendingResult
from steelyard.service.contention import ContentionTracker
from steelyard.service.hooks import WorkerHooks
from steelyard.service.ordering import sort_calls
from steelyard.service.pipeline import CommitPipeline
from steelyard.service.rpc import SLOW_MESSAGE_THRESHOLD_S, RpcCall, RpcMessage
from steelyard.service.stats import WorkerStats
from steelyard.service.wait_policy import compute_signature, is_capacity_error
from steelyard.store.mirror import Mirror
from steelyard.store.redis_store import LeaseMode, StoreStatus

log = structlog.get_logger()

# An idle worker also syncs this often, and so notices a data loss within the store's grace period.
MAINTENANCE_INTERVAL_S: Final = 0.2
# A batch stops deciding after this long, so that neither Redis nor the event loop is blocked for long.
_TIME_SLICE_S: Final = 0.05
_CHUNK_SIZE: Final = 128
# How long a duplicate of a slow message waits if the worker that executes the original has died.
_SLOW_MESSAGE_LOCK_MS: Final = 10_000
# A slow message's responses to read-only calls are stored too, up to this size.
_MAX_STORED_READ_BYTES: Final = 64 * 1024
# The lifetime of a commit that no message limits.
_INTERNAL_COMMIT_TTL_S: Final = 10.0


class CallSource(Protocol):
    async def fetch_calls(self, in_flight_count: int) -> list[RpcCall]:
        """Return new calls to decide on top of the `in_flight_count` calls that Redis is committing."""

    def prefetch_calls(self) -> None:
        """Use the time in which Redis commits the last chunk of a batch."""


class BatchProcessor:
    def __init__(
        self,
        mirror: Mirror,
        stats: WorkerStats,
        call_source: CallSource | None = None,
        hooks: WorkerHooks | None = None,
    ) -> None:
        self._mirror = mirror
        self._call_source = call_source
        self._hooks = hooks
        self._contention = ContentionTracker()
        self._pipeline = CommitPipeline(mirror, stats, self._contention, hooks)
        self._next_maintenance_at = 0.0
        self.last_batch_duration_s = 0.0

    @property
    def is_maintenance_due(self) -> bool:
        return time.monotonic() >= self._next_maintenance_at

    async def process_batch(self, calls: list[RpcCall], is_slow: bool = False) -> bool:
        """Run due maintenance, and give responses to some of `calls`. The others must be passed again.

        With `is_slow`, the calls are those of one slow message, and each gets the full CPU timeout.
        Return False if the store is closed or leased, so that nothing could be executed.
        """
        mirror, contention = self._mirror, self._contention
        has_writes = any(call.method.changes_state for call in calls)
        is_exclusive = mirror.is_single_writer and not (is_slow or contention.consecutive_conflicts)
        if not is_exclusive or self.is_maintenance_due:
            lease_mode: LeaseMode = (
                contention.choose_lease_mode(mirror.fleet.config, is_slow) if has_writes else "release"
            )
            expected_s = limits.CALL_CPU_TIMEOUT_S if is_slow else _TIME_SLICE_S
            await mirror.sync_from_feed(lease_mode, 1 + 3 * max(expected_s, self.last_batch_duration_s))
            is_exclusive = mirror.has_lease or (is_exclusive and mirror.is_single_writer)
        if mirror.has_clock_jumped or not (mirror.is_writable if has_writes else mirror.is_readable):
            return False
        if self.is_maintenance_due:
            self._next_maintenance_at = time.monotonic() + MAINTENANCE_INTERVAL_S
            if mirror.is_writable:
                await self.commit_transaction(mirror.engine.run_maintenance())
        if calls:
            await self._execute_calls(calls, is_exclusive, is_slow)
        return True

    async def commit_transaction(self, transaction: Transaction) -> None:
        """Commit a transaction that no call caused. If it conflicts, it is rolled back."""
        if transaction.writes:
            chunk = Chunk(transaction.fleet, time.monotonic() + _INTERNAL_COMMIT_TTL_S, False)
            chunk.add_transaction(transaction)
            await self._pipeline.submit(chunk, keeps_lease=True)
            await self._pipeline.drain()

    async def lock_message(self, message: RpcMessage) -> bool:
        """Return True if no other worker is executing a copy of `message`. Loads its stored responses."""
        status = await self._commit_empty_batch(message)
        if status.verdict == "duplicate":
            message.load_stored_responses(status.details[0][1])
        return status.verdict == "committed"

    async def probe_store(self) -> None:
        """Raise the error that a commit would, as for a Redis that is out of memory or lacks replicas."""
        await self._commit_empty_batch(None)

    async def _commit_empty_batch(self, locked_message: RpcMessage | None) -> StoreStatus:
        mirror = self._mirror
        batch = mirror.store.build_batch(mirror.to_store_time(time.monotonic() + _INTERNAL_COMMIT_TTL_S))
        batch.keeps_lease = True
        if locked_message is not None:
            batch.dedup_keys = [locked_message.dedup_key]
            batch.response_counts = [len(locked_message.stored_responses) // 2]
            batch.lock_ms = _SLOW_MESSAGE_LOCK_MS
        await mirror.store.send_commit(mirror.position, batch)
        status = await mirror.store.receive_commit()
        mirror.apply_feed(status)
        return status

    async def _execute_calls(self, calls: list[RpcCall], is_exclusive: bool, is_slow: bool) -> None:
        """A single writer decides new calls while Redis commits, until maintenance is due."""
        mirror, source = self._mirror, self._call_source
        is_streaming = is_exclusive and not (is_slow or mirror.has_lease)
        while calls:
            in_flight_count = await self._submit_calls(calls, is_exclusive, is_slow)
            if in_flight_count is None:
                return
            if source is None or not is_streaming or self.is_maintenance_due or mirror.has_clock_jumped:
                break
            calls = await source.fetch_calls(in_flight_count)
        if source is not None:
            source.prefetch_calls()
        await self._pipeline.drain()

    async def _submit_calls(self, calls: list[RpcCall], is_exclusive: bool, is_slow: bool) -> int | None:
        """Return the number of calls in the last chunk, which is left in flight; None if one was refused."""
        mirror, pipeline = self._mirror, self._pipeline
        started_at = time.monotonic()
        mirror.engine.advance_time(mirror.to_store_time(started_at))
        expires_at = min([call.message.expires_at for call in calls])
        chunk, cpu_started_at = Chunk(mirror.fleet, expires_at, is_exclusive), time.thread_time()
        rejected_signatures: set[bytes] = set()
        for index, call in enumerate(sort_calls(calls)):
            is_retry = call.message.is_forwarded and call.can_wait()
            if is_retry and compute_signature(call.params) in rejected_signatures:
                call.mark_waiting()
                continue
            # Only an exclusive chunk passes or fails whole, so that the next can be decided on top of it.
            if is_exclusive and len(chunk.results) >= _CHUNK_SIZE and len(calls) - index >= _CHUNK_SIZE // 2:
                if not await pipeline.submit(chunk, keeps_lease=True):
                    return None
                chunk = Chunk(mirror.fleet, expires_at, is_exclusive)
            transaction = mirror.engine.begin_transaction()
            transaction.user = call.message.delivery.properties.user_id
            result = self._execute_call(call, transaction, is_slow)
            if result is not None:
                chunk.add_transaction(transaction, result)
                if is_retry and result.is_waiting:
                    rejected_signatures.add(compute_signature(call.params))
            if result is None or time.monotonic() - started_at > _TIME_SLICE_S:
                # A sample: a message is at the end of a time slice in proportion to the time that it takes.
                call.message.add_execution_time(time.thread_time() - cpu_started_at)
                break
        self.last_batch_duration_s = time.monotonic() - started_at
        return len(chunk.results) if await pipeline.submit(chunk) else None

    def _execute_call(self, call: RpcCall, transaction: Transaction, is_slow: bool) -> PendingResult | None:
        """Return None if the call was rolled back because its message must be locked as slow first."""
        method = call.method
        cpu_timeout_s = limits.CALL_CPU_TIMEOUT_S if is_slow else SLOW_MESSAGE_THRESHOLD_S
        error: Error | None = None
        try:
            result = self._mirror.engine.execute(method.name, call.params, transaction, cpu_timeout_s)
            if self._hooks is not None:
                self._hooks.on_result(call, transaction)
            response = jsonrpc.encode_result(result)
            if not call.reserve_response(response):
                _discard_effects(transaction)
                raise InvalidRequest(
                    f"the reply would be over {limits.REPLY_BYTES:,} bytes: request less at once"
                )
        except Error as call_error:
            if isinstance(call_error, DeadlineExceededError) and not is_slow:
                call.message.add_execution_time(cpu_timeout_s)
                return None
            if is_capacity_error(call_error) and call.can_wait():
                _discard_effects(transaction)
                waiting_result = PendingResult(call, "", None, False)
                waiting_result.is_waiting = True
                return waiting_result
            # Its traceback would keep the whole batch alive until a garbage collection.
            response, error = jsonrpc.encode_error(call_error), call_error.with_traceback(None)
        except Exception as unexpected_error:
            log.exception("call_crashed", method=method.name)
            _discard_effects(transaction)
            reason = f"{method.name} crashed the worker's handler: {type(unexpected_error).__name__}"
            call.message.mark_rejected(reason)
            error = Unavailable(f"{reason}; nothing was changed")
            response = jsonrpc.encode_error(error)
        is_stored = (method.changes_state and not getattr(call.params, "dry_run", False)) or (
            is_slow and len(response) <= _MAX_STORED_READ_BYTES
        )
        # After Unavailable the caller retries, perhaps with the same message id.
        return PendingResult(call, response, error, is_stored and not isinstance(error, Unavailable))


def _discard_effects(transaction: Transaction) -> None:
    transaction.roll_back()
    transaction.events.clear()
