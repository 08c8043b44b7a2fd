"""A worker's main loop: receive messages, execute and commit their calls, reply, acknowledge."""

import asyncio
import gc
import secrets
import signal
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import msgspec
import structlog

from steelyard.amqp.consumer import Consumer
from steelyard.engine.api import Deadline, Engine
from steelyard.messages import jsonrpc
from steelyard.messages.admin import Nothing, Status
from steelyard.messages.errors import Error, InvalidRequest
from steelyard.service.batch import MAINTENANCE_INTERVAL_S, BatchProcessor
from steelyard.service.hooks import WorkerHooks
from steelyard.service.pending import PendingMessages
from steelyard.service.rpc import RpcCall, RpcMessage
from steelyard.service.stats import WorkerStats
from steelyard.service.watchdog import Watchdog
from steelyard.store.connection import connect_redis, raise_on_format_mismatch
from steelyard.store.history import RedisHistory, query_history
from steelyard.store.mirror import Mirror, MirrorOutOfSyncError
from steelyard.store.recovery import load_mirror
from steelyard.store.redis_store import REDIS_ERRORS, RedisStore
from steelyard.util.gc import pause_gc
from steelyard.util.jit import compile_functions
from steelyard.util.logs import format_error
from steelyard.util.retry import FailureLogger

log = structlog.get_logger()

_STORE_RETRY_DELAY_S = 0.1
# Once Redis has been failing for this long, the worker leaves the queues to the other workers.
_STANDBY_DELAY_S = 0.5
# If there are none, pending calls fail with Unavailable after this long.
_STORE_OUTAGE_TIMEOUT_S = 3.0
_SHUTDOWN_TIMEOUT_S = 20.0
_LIVENESS_TIMEOUT_S = 120.0
# The range of the delay between two attempts on a store that is closed or leased.
_MIN_LEASE_POLL_S, _MAX_LEASE_POLL_S = 0.001, 0.005
# Calls create no reference cycles, so frequent collections would find nothing.
_GC_THRESHOLDS = (50_000, 20, 100)


class Worker:
    def __init__(self, amqp_url: str, store: RedisStore, hooks: WorkerHooks | None = None) -> None:
        self.stats = WorkerStats()
        self.mirror = Mirror(store, _create_engine())
        self._hooks = hooks
        self._consumer = Consumer(amqp_url)
        self._pending = PendingMessages(self._consumer, self.mirror, self.stats, hooks)
        self._processor = self._create_processor()
        self._history = RedisHistory(store)
        self._watchdog = Watchdog(self._consumer.requeue_deliveries)
        self._store_failures = FailureLogger(
            failure_event="waiting_for_store", recovery_event="store_is_back"
        )
        self._is_stopping = self._has_logged_ready = False
        self._last_iteration_at = time.monotonic()
        # Until then, ordinary calls take precedence over slow messages.
        self._next_slow_turn_at = 0.0

    def is_ready(self) -> bool:
        return self._consumer.is_consuming and self.mirror.is_loaded and not self._store_failures.is_failing

    def is_alive(self) -> bool:
        """Waiting for a server counts as alive: a restart would not help, and would lose the mirror."""
        return time.monotonic() - max(self._last_iteration_at, self.mirror.caught_up_at) < _LIVENESS_TIMEOUT_S

    def get_status(self) -> Status | None:
        return self.mirror.engine.execute("get_status", Nothing()) if self.mirror.is_loaded else None

    @property
    def waiting_call_count(self) -> int:
        return self._pending.waiting_messages.call_count

    def request_stop(self) -> None:
        self._is_stopping = True
        self._consumer.delivery_event.set()

    async def run_until_stopped(self) -> None:
        """Serve until `request_stop`, and then finish the pending messages."""
        background_tasks = [asyncio.create_task(self._watchdog.run_forever())]
        try:
            # Messages stay in the queue, for other workers, while the mirror loads.
            while not (self.mirror.is_loaded or self._is_stopping or self._has_store_outage_timed_out()):
                await self._run_iteration()
            background_tasks.append(asyncio.create_task(self._consumer.run_forever()))
            while not self._is_stopping:
                await self._run_iteration()
                await self._wait_for_work()
            await self._drain_pending_messages()
        finally:
            for task in background_tasks:
                task.cancel()
            await asyncio.wait(background_tasks)
        log.info("stopped")

    async def fetch_calls(self, in_flight_count: int) -> list[RpcCall]:
        if await self._reply_to_messages(has_commit_in_flight=True):
            # uvloop flushes its write buffers at the end of a loop iteration.
            await asyncio.sleep(0)
        self._watchdog.detect_suspension()
        if self._is_stopping or not self._consumer.has_declared_fleet_marker:
            return []
        return self._pending.receive_next_calls(in_flight_count)

    def prefetch_calls(self) -> None:
        self._pending.prefetch_messages()

    def _create_processor(self) -> BatchProcessor:
        return BatchProcessor(self.mirror, self.stats, self, self._hooks)

    async def _drain_pending_messages(self) -> None:
        await self._consumer.stop_consuming()
        with suppress(TimeoutError):
            async with asyncio.timeout(_SHUTDOWN_TIMEOUT_S):
                while self._pending.messages or self._consumer.inbox:
                    await self._run_iteration()
                    await self._wait_for_work()

    async def _wait_for_work(self) -> None:
        consumer = self._consumer
        timeout_s = min(self._pending.get_next_due_time() - time.monotonic(), MAINTENANCE_INTERVAL_S)
        if timeout_s <= 0 or consumer.inbox or not self.mirror.is_loaded:
            await asyncio.sleep(0)
        elif self._pending.messages or not self._is_stopping:
            consumer.delivery_event.clear()
            timer = asyncio.get_running_loop().call_later(timeout_s, consumer.delivery_event.set)
            await consumer.delivery_event.wait()
            timer.cancel()

    async def _run_iteration(self) -> None:
        self._last_iteration_at = time.monotonic()
        try:
            if not self.mirror.is_loaded:
                await self._load_mirror()
            self._receive_messages()
            await self._process_messages()
        except MirrorOutOfSyncError:
            log.warning("mirror_out_of_step")
        except REDIS_ERRORS as error:
            await self._handle_store_error(error)
        await self._reply_to_messages(has_commit_in_flight=False)

    async def _reply_to_messages(self, *, has_commit_in_flight: bool) -> bool:
        """Return whether any message is no longer pending."""
        initial_count = len(self._pending.messages)
        if self._hooks:
            await self._hooks.on_reply(self._pending.messages)
        self._pending.reply_and_ack(has_commit_in_flight)
        return len(self._pending.messages) < initial_count

    def _receive_messages(self) -> bool:
        self._watchdog.detect_suspension()
        has_new_messages = self._pending.receive_messages()
        self._pending.requeue_expired_messages()
        return has_new_messages

    async def _load_mirror(self) -> None:
        mirror, is_first_load = self.mirror, not self.mirror.load_count
        # Only at the start: exiting later would discard a mirror that can repair the store.
        if is_first_load:
            await mirror.store.check_settings()
        try:
            with pause_gc():
                await load_mirror(mirror)
                if is_first_load:
                    gc.freeze()
                    gc.set_threshold(*_GC_THRESHOLDS)
        except msgspec.DecodeError as error:
            raise InvalidRequest(
                f"a stored record cannot be read ({error}): run `steelyard doctor`"
            ) from None
        log.info("mirror_loaded", hosts=len(mirror.fleet.hosts.row_by_key), records=len(mirror.fleet.records))

    async def _process_messages(self) -> None:
        mirror, pending = self.mirror, self._pending
        if mirror.has_clock_jumped:
            await self._handle_clock_jump()
        if mirror.fleet.identity is None and not await self._create_fleet_identity():
            return
        calls, slow_message = pending.select_calls()
        try:
            if slow_message and time.monotonic() >= max(
                slow_message.next_turn_at, self._next_slow_turn_at if calls else 0
            ):
                await self._process_slow_message(slow_message)
            elif calls or self._processor.is_maintenance_due:
                await self._execute_calls(calls, is_slow=False)
        except (MirrorOutOfSyncError, *REDIS_ERRORS):
            raise
        except Exception as error:
            log.exception("round_crashed")
            pending.isolate_poison_message(error)
            mirror.replace_engine(_create_engine())
            self._processor = self._create_processor()
            return
        if pending.rejections:
            await self._history.record_rejected_messages(pending.rejections)
            pending.rejections = []
        if self._store_failures.is_failing:
            # A Redis that serves reads may still refuse commits.
            await self._processor.probe_store()
            self._store_failures.log_recovery()
            self._consumer.is_standby = False
        if not self._has_logged_ready and self.is_ready() and mirror.is_writable and mirror.fleet.identity:
            self._has_logged_ready = True
            log.info("ready", fleet=mirror.fleet.identity.id)

    async def _process_slow_message(self, message: RpcMessage) -> None:
        started_at = time.monotonic()
        # Only one worker holds forwarded messages, and the one that forwarded it may still have its lock.
        if not (message.is_forwarded or await self._processor.lock_message(message)):
            message.schedule_turn(started_at + MAINTENANCE_INTERVAL_S)
            return
        await self._execute_calls(message.get_pending_calls(), is_slow=True)
        now = time.monotonic()
        message.schedule_turn(now)
        self._next_slow_turn_at = now + (now - started_at)

    async def _execute_calls(self, calls: list[RpcCall], is_slow: bool) -> None:
        """History calls run once the engine calls before them in their message have committed."""
        engine_calls = [call for call in calls if not call.method.reads_history]
        if engine_calls and not await self._record_fleet_on_broker(engine_calls):
            await asyncio.sleep(_STORE_RETRY_DELAY_S)
            return
        if not await self._processor.process_batch(engine_calls, is_slow):
            await asyncio.sleep(
                min(max(self._processor.last_batch_duration_s / 4, _MIN_LEASE_POLL_S), _MAX_LEASE_POLL_S)
            )
        elif len(engine_calls) < len(calls):
            await self._execute_history_call(calls)

    async def _execute_history_call(self, calls: list[RpcCall]) -> None:
        """Run one call, so that a batch of searches alternates with the other messages."""
        for call in calls:
            if call.method.reads_history and call.message.get_pending_calls()[0] is call:
                started_at = time.monotonic()
                try:
                    result = await query_history(self._history, call.method.name, call.params)
                    call.set_response(jsonrpc.encode_result(result))
                except Error as error:
                    call.set_error(error)
                call.message.add_execution_time(time.monotonic() - started_at)
                return

    async def _record_fleet_on_broker(self, calls: list[RpcCall]) -> bool:
        """Declare the fleet marker before the first write. Return False if the broker did not confirm it."""
        return (
            self._consumer.has_declared_fleet_marker
            or not any(call.method.changes_state for call in calls)
            or await self._consumer.declare_fleet_marker()
        )

    async def _create_fleet_identity(self) -> bool:
        """Give an empty store an identity, marked as lost if the broker has served a fleet before."""
        mirror = self.mirror
        has_marker = await self._consumer.find_fleet_marker()
        await mirror.sync_from_feed()
        if has_marker is not None and mirror.is_writable and mirror.fleet.identity is None:
            transaction = mirror.engine.create_identity(secrets.token_hex(8), is_lost=has_marker)
            await self._processor.commit_transaction(transaction)
        if mirror.fleet.identity is None:
            await asyncio.sleep(_STORE_RETRY_DELAY_S)
        return mirror.fleet.identity is not None

    async def _handle_clock_jump(self) -> None:
        """Either this machine was paused and deliveries are older than they seem, or claims are younger."""
        mirror = self.mirror
        log.warning("clock_jumped")
        self._consumer.requeue_deliveries()
        jumped_at = mirror.fleet.now
        while (identity := mirror.fleet.identity) and identity.clock_jumped_at < jumped_at:
            await asyncio.sleep(_MAX_LEASE_POLL_S)
            await mirror.sync_from_feed("acquire", 1)
            jumped_at = min(jumped_at, mirror.fleet.now)
            if mirror.is_writable:
                await self._processor.commit_transaction(mirror.engine.record_clock_jump())
        mirror.has_clock_jumped = False

    def _has_store_outage_timed_out(self) -> bool:
        return self._store_failures.failure_duration_s > _STORE_OUTAGE_TIMEOUT_S

    async def _handle_store_error(self, error: Exception) -> None:
        raise_on_format_mismatch(error)
        self.stats.store_errors += 1
        self._store_failures.log_failure(format_error(error))
        with suppress(*REDIS_ERRORS):
            await self.mirror.store.disconnect()
        if self._store_failures.failure_duration_s > _STANDBY_DELAY_S:
            await self._consumer.enter_standby()
        self._receive_messages()
        while self._has_store_outage_timed_out():
            self._pending.fail_messages(f"the store is out of service ({_describe_store_error(error)})")
            self._pending.reply_and_ack()
            if not self._receive_messages():
                break
        await asyncio.sleep(_STORE_RETRY_DELAY_S)


def _describe_store_error(error: Exception) -> str:
    """Return a cause for callers. The error's text may contain addresses."""
    return "too few Redis replicas" if "replicas" in str(error) else type(error).__name__


def _create_engine() -> Engine:
    return Engine(deadline=Deadline(time.thread_time))


@asynccontextmanager
async def open_worker(
    amqp_url: str, redis_url: str, redis_prefix: str, hooks: WorkerHooks | None = None
) -> AsyncIterator[Worker]:
    """Yield a worker that SIGTERM and SIGINT stop. The caller awaits its `run_until_stopped`."""
    redis = connect_redis(redis_url)
    try:
        worker = Worker(amqp_url, RedisStore(redis, redis_prefix), hooks)
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(signal_number, worker.request_stop)
        compile_functions()
        yield worker
    finally:
        await redis.aclose()
