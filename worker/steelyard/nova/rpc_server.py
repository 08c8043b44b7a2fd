"""Consumes Nova's calls and casts from RabbitMQ, and publishes replies."""

import asyncio
import random
import uuid
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

import aio_pika
import structlog
from aio_pika.abc import AbstractChannel, AbstractConnection, AbstractIncomingMessage, AbstractQueue
from aiormq.exceptions import ChannelNotFoundEntity, PublishError

from steelyard.amqp import aiormq_patches
from steelyard.amqp.connection import AMQP_ERRORS
from steelyard.messages.errors import InvalidRequest, Unavailable
from steelyard.nova import oslo_messaging
from steelyard.nova.manager import SchedulerManager, Selections
from steelyard.nova.transport import Transport
from steelyard.util.logs import format_error
from steelyard.util.retry import retry_with_backoff

log = structlog.get_logger()

_TOPIC = "scheduler"
_FANOUT_EXCHANGE = "scheduler_fanout"
_MAX_CONCURRENT_CALLS = 256
_CONNECT_TIMEOUT_S = 10.0
_SHUTDOWN_TIMEOUT_S = 30.0
# After a broker restart a caller needs time to redeclare its reply queue.
_MAX_REPLY_ATTEMPTS = 60


class RpcServer:
    def __init__(self, transport: Transport, manager: SchedulerManager) -> None:
        self._transport, self._manager = transport, manager
        self._call_tasks: dict[str, asyncio.Task[Selections | oslo_messaging.RemoteError]] = {}
        self._delivery_tasks: set[asyncio.Task[None]] = set()
        self._has_served = False

    async def serve_until_stopped(self, stop: asyncio.Event) -> None:
        """Serve until `stop` is set. Reconnect after a failure, except on the first connection."""
        aiormq_patches.patch_frame_decoder()

        def report_failure(error: BaseException) -> None:
            cause = str(error) if isinstance(error, Unavailable) else format_error(error)
            if not self._has_served:
                raise Unavailable(cause) from None
            log.warning("not_serving", cause=cause)

        async for attempt in retry_with_backoff(
            (*AMQP_ERRORS, Unavailable), min_delay_s=0.5, max_delay_s=1.5, on_retry=report_failure
        ):
            with attempt:
                if not stop.is_set():
                    async with await self._connect_to_broker() as connection:
                        await self._serve_connection(connection, stop)

    async def _connect_to_broker(self) -> AbstractConnection:
        for url in random.sample(self._transport.urls, len(self._transport.urls)):
            try:
                return await aio_pika.connect(
                    url, ssl_context=self._transport.tls, timeout=_CONNECT_TIMEOUT_S
                )
            except AMQP_ERRORS as error:
                cause = format_error(error)
        raise Unavailable(f"cannot connect to the RabbitMQ of transport_url: {cause}")

    async def _serve_connection(self, connection: AbstractConnection, stop: asyncio.Event) -> None:
        await self._declare_topology(connection)
        channel = await connection.channel(on_return_raises=True)
        channel_lost = asyncio.Event()
        channel.close_callbacks.add(lambda *_: channel_lost.set())
        (await channel.get_underlay_channel()).on_consumer_cancel_callbacks.add(lambda *_: channel_lost.set())
        cast_queue = await channel.declare_queue(f"{_FANOUT_EXCHANGE}_{uuid.uuid4().hex}", exclusive=True)
        await cast_queue.bind(_FANOUT_EXCHANGE)
        await cast_queue.consume(self._on_cast, no_ack=True)
        # Casts sent before the binding are lost.
        await self._manager.synchronizer.sync_aggregates()
        await channel.set_qos(prefetch_count=_MAX_CONCURRENT_CALLS)
        call_queue = await channel.get_queue(_TOPIC)
        await call_queue.bind(self._transport.exchange, _TOPIC)
        consumer_tag = await call_queue.consume(partial(self._on_call, channel))
        self._has_served = True
        log.info("ready", hosts=len(self._manager.synchronizer.host_manager.hosts))
        await _wait_for_any_event(stop, channel_lost)
        if channel_lost.is_set():
            raise Unavailable("RabbitMQ closed the channel or cancelled the consumer")
        await self._drain_calls(call_queue, consumer_tag)

    async def _declare_topology(self, connection: AbstractConnection) -> None:
        """Reuse existing entities, whatever their flags, and declare the rest with Nova's flags."""
        transport = self._transport
        flags = {"durable": transport.durable, "auto_delete": transport.auto_delete}
        declarations: list[Callable[[AbstractChannel, bool], Awaitable[object]]] = [
            lambda amqp_channel, passive: amqp_channel.declare_exchange(
                transport.exchange,
                "topic",
                passive=passive,
                **flags,  # type: ignore[arg-type]
            ),
            lambda amqp_channel, passive: amqp_channel.declare_queue(
                _TOPIC,
                passive=passive,
                arguments=transport.queue_arguments,
                durable=transport.durable,
                # RabbitMQ has no auto-delete quorum queues.
                auto_delete=transport.auto_delete and "x-queue-type" not in transport.queue_arguments,
            ),
            lambda amqp_channel, passive: amqp_channel.declare_exchange(
                _FANOUT_EXCHANGE,
                "fanout",
                passive=passive,
                durable=transport.fanout_durable,
                auto_delete=True,
            ),
        ]
        for declare_entity in declarations:
            try:
                async with connection.channel() as channel:
                    await declare_entity(channel, True)
            except ChannelNotFoundEntity:
                async with connection.channel() as channel:
                    await declare_entity(channel, False)

    async def _drain_calls(self, call_queue: AbstractQueue, consumer_tag: str) -> None:
        await call_queue.cancel(consumer_tag)
        if self._delivery_tasks:
            await asyncio.wait(self._delivery_tasks, timeout=_SHUTDOWN_TIMEOUT_S)

    async def _on_cast(self, delivery: AbstractIncomingMessage) -> None:
        try:
            self._manager.handle_cast(oslo_messaging.parse_message(delivery.body))
        except InvalidRequest as error:
            log.warning("cast_dropped", cause=str(error))

    async def _on_call(self, channel: AbstractChannel, delivery: AbstractIncomingMessage) -> None:
        """Handle `delivery` in a separate task, because aio-pika cancels its own when the channel closes."""
        task = asyncio.create_task(self._handle_delivery(channel, delivery))
        self._delivery_tasks.add(task)
        task.add_done_callback(self._delivery_tasks.discard)

    async def _handle_delivery(self, channel: AbstractChannel, delivery: AbstractIncomingMessage) -> None:
        # If the channel is lost, the broker redelivers the call.
        with suppress(*AMQP_ERRORS):
            try:
                call = oslo_messaging.parse_message(delivery.body)
                if not (call.call_id and call.reply_queue):
                    raise InvalidRequest("_msg_id or _reply_q is missing")
            except InvalidRequest as error:
                log.warning("call_dropped", cause=str(error))
                await delivery.reject()
                return
            call_task = self._get_or_create_call_task(call.call_id, call, bool(delivery.redelivered))
            while not (await asyncio.wait([call_task], timeout=call.heartbeat_interval_s))[0]:
                with suppress(PublishError):
                    await _publish_reply(channel, call, oslo_messaging.encode_heartbeat(call))
            outcome = call_task.result()
            # A crash between reply and acknowledgement must not let a refused request be placed after all,
            # nor leave a placed one unanswered.
            if isinstance(outcome, oslo_messaging.RemoteError):
                await delivery.ack()
                await _publish_reply_with_retry(channel, call, oslo_messaging.encode_reply(call, outcome))
            else:
                await _publish_reply_with_retry(channel, call, oslo_messaging.encode_reply(call, outcome))
                await delivery.ack()

    def _get_or_create_call_task(
        self, call_id: str, call: oslo_messaging.OsloMessage, redelivered: bool
    ) -> asyncio.Task[Selections | oslo_messaging.RemoteError]:
        """Return the task for `call_id`, so that a redelivery of a call in flight shares its result."""
        if call_id not in self._call_tasks:
            self._call_tasks[call_id] = asyncio.create_task(
                self._manager.handle_call(call, redelivered=redelivered)
            )
            self._call_tasks[call_id].add_done_callback(lambda _: self._call_tasks.pop(call_id))
        return self._call_tasks[call_id]


async def _publish_reply_with_retry(
    channel: AbstractChannel, call: oslo_messaging.OsloMessage, body: bytes
) -> None:
    retry = retry_with_backoff(PublishError, min_delay_s=1, max_attempts=_MAX_REPLY_ATTEMPTS)
    try:
        await retry(_publish_reply, channel, call, body)
    except PublishError:
        log.error("caller_gone", request_id=call.request_id)


async def _publish_reply(channel: AbstractChannel, call: oslo_messaging.OsloMessage, body: bytes) -> None:
    message = aio_pika.Message(body, content_type="application/json", content_encoding="utf-8")
    await channel.default_exchange.publish(message, call.reply_queue or "")


async def _wait_for_any_event(*events: asyncio.Event) -> None:
    tasks = [asyncio.create_task(event.wait()) for event in events]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
