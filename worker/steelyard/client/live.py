"""The client of a live fleet. It batches concurrent calls, reconnects, and retries idempotently."""

import asyncio
import itertools
import os
import secrets
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from typing import Any

import aiormq
import msgspec

from steelyard.amqp import frames
from steelyard.amqp.channel import AmqpChannel, open_channel
from steelyard.amqp.connection import BrokerNodes
from steelyard.amqp.reader import AmqpMessage
from steelyard.client.base import Client
from steelyard.client.batch import CallBatch
from steelyard.messages import limits
from steelyard.messages.codec import decode_message, encode_message
from steelyard.messages.errors import Forbidden, InvalidRequest, Unavailable
from steelyard.messages.methods import ADMIN_KEY, EXCHANGE, HOST_KEY_PREFIX, SCHEDULE_KEY, Method
from steelyard.util.logs import format_error
from steelyard.util.retry import run_with_reconnect

_REPLY_TO = "amq.rabbitmq.reply-to"
# Several smaller batches keep the client, the broker and the workers busy at the same time.
_MAX_BATCH_CALLS = 128
_MAX_BATCH_BYTES = 64 * 1024
_MAX_PARAMS_BYTES = limits.MESSAGE_BYTES - 2 * _MAX_BATCH_BYTES
_NO_RESPONSE_REASON = "no worker answered"
_BLOCKED_REASON = "the broker accepts no messages, as under a memory or disk alarm"
_MIN_RESEND_INTERVAL_S = 5.0
_INITIAL_CONNECT_TIMEOUT_S = 2.0


class LiveClient(Client):
    def __init__(self, url: str, timeout: float, *, bundle: bool) -> None:
        self._nodes, self._timeout = BrokerNodes(url), timeout
        self._max_batch_calls = _MAX_BATCH_CALLS if bundle else 1
        self._message_ids = map(f"{secrets.token_hex(8)}-%x".__mod__, itertools.count())
        self._loop = asyncio.get_running_loop()
        self._channel: AmqpChannel | None = None
        self._open_batches: dict[str, CallBatch] = {}
        self._unsent_batches: list[CallBatch] = []
        self._pending_batches: dict[str | None, CallBatch] = {}
        self._connected = asyncio.Event()
        self._is_closed = False
        # Whether admin calls carry the URL's user for the audit log.
        self._sends_user_id = True
        # Set once the broker has refused the usual routing key of a method that callers may send too.
        self._is_caller = False
        self._failure_reason = _NO_RESPONSE_REASON

    async def _send_request(self, method: Method, params: Any, *, as_builtins: bool) -> Any:
        body = encode_message(params)
        if len(body) > _MAX_PARAMS_BYTES:
            raise InvalidRequest(f"the message is over {limits.MESSAGE_BYTES:,} bytes")
        if self._is_closed:
            raise Unavailable("the client is closed")
        is_caller_call = method.role == "caller" or (method.allows_callers and self._is_caller)
        routing_key = SCHEDULE_KEY if is_caller_call else _get_routing_key(method, params, body)
        # A call that waits for capacity would delay the reply to the others in its message.
        is_batchable = method.batchable and b'"wait_s":' not in body
        batch = self._open_batches.get(routing_key) if is_batchable else None
        if batch is None or len(batch.calls) >= self._max_batch_calls or batch.size_bytes > _MAX_BATCH_BYTES:
            batch = CallBatch(next(self._message_ids), routing_key, time.monotonic())
            self._pending_batches[batch.id] = batch
            if is_batchable:
                self._open_batches[routing_key] = batch
            else:
                self._open_batches.pop(routing_key, None)
            if not self._unsent_batches:
                # Calls made in the same event loop iteration share a message, at no cost in latency.
                self._loop.call_soon(self._flush_batches)
            self._unsent_batches.append(batch)
        future: asyncio.Future[msgspec.Raw] = self._loop.create_future()
        batch.add_call(method.name, body, future)
        try:
            return msgspec.json.decode(await future, type=Any if as_builtins else method.result)
        except Forbidden:
            if is_caller_call or not method.allows_callers:
                raise
        self._is_caller = True
        try:
            return await self._send_request(method, params, as_builtins=as_builtins)
        except Forbidden:
            self._is_caller = False
            raise

    def _flush_batches(self) -> None:
        self._open_batches.clear()
        unsent_batches, self._unsent_batches = self._unsent_batches, []
        self._publish_batches(unsent_batches)

    def _publish_batches(self, batches: Iterable[CallBatch]) -> None:
        channel, now = self._channel, time.monotonic()
        # A message written to a blocked connection could be executed long after its call has timed out.
        if channel is None or channel.is_blocked:
            return
        for batch in batches:
            age_s = now - batch.created_at
            # A message can spend its TTL in the queue and again in a worker, and must not commit after the
            # timeout. Nor may a retry outlive the stored response to the first attempt.
            ttl_s = min((self._timeout - age_s) / 2, limits.MESSAGE_TTL_S - age_s)
            if ttl_s > 0:
                if batch.is_sent:
                    channel.expect_confirm()
                batch.resend_at = now + min(max(_MIN_RESEND_INTERVAL_S, age_s), max(ttl_s, 1.0))
                user_id = channel.url.user if batch.routing_key == ADMIN_KEY and self._sends_user_id else None
                properties = frames.encode_request_properties(batch.id, _REPLY_TO, ttl_s, user_id)
                channel.publish_message(EXCHANGE, batch.routing_key, batch.encode_body(), properties)
        channel.flush_frames()

    def _on_reply(self, message: AmqpMessage) -> None:
        if batch := self._pending_batches.pop(message.correlation_id, None):
            self._failure_reason = _NO_RESPONSE_REASON
            batch.resolve_futures(message.body)

    async def _poll_pending_batches(self) -> None:
        while True:
            await asyncio.sleep(min(0.25, self._timeout / 4))
            # After a node has crashed, a channel on another node can stop reaching the queue.
            if self._channel and self._channel.is_stalled:
                self._channel.abort_connection()
            self._flush_batches()
            now = time.monotonic()
            for batch in list(self._pending_batches.values()):
                if now - batch.created_at >= self._timeout:
                    self._time_out_batch(self._pending_batches.pop(batch.id))
                elif all(future.done() for future in batch.futures):
                    del self._pending_batches[batch.id]
            self._publish_batches(batch for batch in self._pending_batches.values() if now >= batch.resend_at)

    def _time_out_batch(self, batch: CallBatch) -> None:
        if self._channel and self._channel.is_blocked:
            self._failure_reason = _BLOCKED_REASON
            # The broker would read the message after the alarm. A late report is harmless.
            if batch.is_sent and not batch.routing_key.startswith(HOST_KEY_PREFIX):
                self._channel.abort_connection()
        reason = f"no answer within {self._timeout:g} s ({self._failure_reason})"
        batch.fail_futures(Unavailable(f"{reason}: the outcome is unknown"))

    async def _run_session(self) -> None:
        async with open_channel(self._nodes) as channel:
            await asyncio.wait_for(channel.consume_queue(_REPLY_TO, self._on_reply, None), self._timeout)
            self._channel = channel
            self._connected.set()
            try:
                # Replies to earlier attempts were addressed to the old channel.
                self._open_batches.clear()
                self._unsent_batches.clear()
                self._publish_batches(self._pending_batches.values())
                await channel.run_until_closed()
            finally:
                self._channel = None

    def _on_connection_error(self, error: BaseException) -> None:
        self._failure_reason = format_error(error)
        if isinstance(error, aiormq.ChannelNotFoundEntity):
            self._failure_reason = "no worker has ever run on this virtual host"
        elif isinstance(error, aiormq.ChannelPreconditionFailed) and "user_id" in str(error):
            # With a certificate or a token, the broker takes the user from that, not from the URL.
            self._sends_user_id = False
        elif isinstance(error, aiormq.ChannelAccessRefused):
            error_text = str(error)
            forbidden_batches = [
                batch
                for batch in self._pending_batches.values()
                if f"'{batch.routing_key}'" in error_text or "topic" not in error_text
            ]
            for batch in forbidden_batches:
                self._pending_batches.pop(batch.id).fail_futures(
                    Forbidden(f"the broker refused: {error_text}")
                )

    @asynccontextmanager
    async def _run_background_tasks(self) -> AsyncIterator[None]:
        tasks = [
            asyncio.create_task(coroutine)
            for coroutine in (
                run_with_reconnect(self._run_session, self._on_connection_error),
                self._poll_pending_batches(),
            )
        ]
        try:
            await self._wait_for_first_connection()
            yield
        finally:
            self._is_closed = True
            for batch in self._pending_batches.values():
                batch.fail_futures(Unavailable("the client was closed: the outcome is unknown"))
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _wait_for_first_connection(self) -> None:
        """Raise Unavailable soon after a failed attempt, so that a wrong address or password shows early."""
        started_at = time.monotonic()
        while not self._connected.is_set():
            has_failed = self._failure_reason != _NO_RESPONSE_REASON
            timeout_s = min(_INITIAL_CONNECT_TIMEOUT_S, self._timeout) if has_failed else self._timeout
            if time.monotonic() - started_at > timeout_s:
                cause = self._failure_reason if has_failed else "it does not answer"
                raise Unavailable(
                    f"cannot connect to the broker at {self._nodes.format_addresses()}: {cause}"
                )
            with suppress(TimeoutError):
                await asyncio.wait_for(self._connected.wait(), 0.1)


def _get_routing_key(method: Method, params: Any, body: bytes) -> str:
    if method.role == "operator":
        return ADMIN_KEY
    report = params if isinstance(params, method.params) else decode_message(body, method.params)
    routing_key: str = HOST_KEY_PREFIX + report.host_name
    if len(routing_key.encode()) > 255:
        raise InvalidRequest("name: a host's name may take 250 bytes at most")
    return routing_key


@asynccontextmanager
async def connect(
    amqp_url: str | None = None, *, timeout: float = 30.0, bundle: bool = True
) -> AsyncIterator[LiveClient]:
    """Connect to the broker at `amqp_url`, or at STEELYARD_AMQP_URL.

    The URL may list several nodes of a cluster. A call without a response after `timeout` seconds raises
    Unavailable. With `bundle`, concurrent calls share a message; without it, each has its own.
    """
    client = LiveClient(amqp_url or os.environ.get("STEELYARD_AMQP_URL", ""), timeout, bundle=bundle)
    async with client._run_background_tasks():
        yield client
