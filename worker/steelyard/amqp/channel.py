"""One connection with one channel, whose messages bypass aio-pika in both directions.

Awaiting each publish costs more than a scheduling decision, so frames are buffered and written
together. That is valid only on a channel whose publisher confirms aiormq does not track.
"""

import asyncio
import math
import select
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from aiormq.abc import AbstractChannel
from pamqp.commands import Confirm
from pamqp.frame import marshal

from steelyard.amqp import frames
from steelyard.amqp.connection import AMQP_ERRORS, CONNECT_TIMEOUT_S, BrokerNodes, NodeConnection
from steelyard.amqp.reader import AmqpMessage

_MAX_UNSENT_BYTES = 16 * 2**20
_CONFIRM_TIMEOUT_S = 5.0
_IDLE_CHECK_INTERVAL_S = 0.05


class AmqpChannel:
    def __init__(self, node: NodeConnection, channel: AbstractChannel) -> None:
        assert node.transport
        self.url, self.connection = node.url, node.connection
        self.server_version = str(channel.connection.server_properties.get("version"))
        # Every message not yet delivered reached the socket after this time. See `track_arrival_time`.
        self.drained_at = time.monotonic()
        self.abort_connection = node.abort_connection
        self._channel, self._reader, self._transport = channel, node.reader, node.transport
        self._pending_frames: list[bytes] = []
        # The broker numbers the messages from 1, from the time that confirms are enabled.
        self._published_count = self._awaited_tag = 0
        self._are_confirms_enabled, self._confirm_deadline = False, math.inf
        self._reader.on_confirm = self._on_confirm
        self._consumer_tag: str | None = None
        self._consumer_cancelled = asyncio.get_running_loop().create_future()
        self._max_payload_bytes = channel.connection.connection_tune.frame_max - 8

    async def consume_queue(
        self, queue: str, on_message: Callable[[AmqpMessage], None], prefetch_count: int | None
    ) -> None:
        """Start the channel's only consumer. Without `prefetch_count`, deliveries need no acknowledgement."""
        self._reader.on_message = on_message
        # The broker cancels a consumer whose queue is deleted, and leaves the channel open.
        self._channel.on_consumer_cancel_callbacks.add(lambda frame: self._consumer_cancelled.cancel())
        if prefetch_count:
            await self._channel.basic_qos(prefetch_count=prefetch_count)
        consume_ok = await self._channel.basic_consume(queue, _ignore_message, no_ack=not prefetch_count)
        self._consumer_tag = consume_ok.consumer_tag

    async def stop_consuming(self) -> None:
        consumer_tag, self._consumer_tag = self._consumer_tag, None
        if consumer_tag:
            await self._channel.basic_cancel(consumer_tag)

    def track_arrival_time(self) -> None:
        """Keep `drained_at` current until the connection closes.

        It stands still while the process is paused or busy, so the time that a message waited in the
        socket can be counted toward its expiry.
        """
        poller, loop = select.poll(), asyncio.get_running_loop()
        poller.register(self._transport.get_extra_info("socket").fileno(), select.POLLIN)

        def update_drained_at() -> None:
            now = time.monotonic()
            if not self._reader.has_partial_message and not poller.poll(0):
                self.drained_at = now

        def check_while_open() -> None:
            if not self._transport.is_closing():
                update_drained_at()
                loop.call_later(_IDLE_CHECK_INTERVAL_S, check_while_open)

        self._reader.on_read = update_drained_at
        check_while_open()

    def publish_message(
        self, exchange: str, routing_key: str, body: bytes, properties: frames.EncodedProperties
    ) -> None:
        """Buffer a message until `flush_frames`."""
        self._published_count += 1
        self._pending_frames += frames.encode_message(
            self._channel.number, exchange, routing_key, properties, body, self._max_payload_bytes
        )

    def expect_confirm(self) -> None:
        """Set `is_stalled` unless the next message is confirmed in time. One is awaited at a time.

        Confirms cost the broker CPU, so they are enabled only by the first call.
        """
        if not self._are_confirms_enabled:
            self._pending_frames.append(marshal(Confirm.Select(nowait=True), self._channel.number))
            self._are_confirms_enabled, self._published_count = True, 0
        if self._confirm_deadline == math.inf:
            self._awaited_tag = self._published_count + 1
            self._confirm_deadline = time.monotonic() + _CONFIRM_TIMEOUT_S

    @property
    def is_stalled(self) -> bool:
        """Whether messages no longer reach their queue, although the connection is open and not blocked."""
        return time.monotonic() > self._confirm_deadline and not self.is_blocked

    def _on_confirm(self, tag: int, multiple: bool) -> None:
        if tag == self._awaited_tag or (multiple and tag > self._awaited_tag):
            self._confirm_deadline = math.inf

    def acknowledge_delivery(self, tag: int, *, multiple: bool) -> None:
        """Buffer an acknowledgement until `flush_frames`. With `multiple` it covers every lower tag too."""
        self._pending_frames.append(frames.encode_ack(self._channel.number, tag, multiple=multiple))

    def requeue_delivery(self, tag: int) -> None:
        """Buffer the return of a delivery to its queue until `flush_frames`."""
        self._pending_frames.append(frames.encode_requeue(self._channel.number, tag))

    def flush_frames(self) -> None:
        """Write the buffered frames, or discard them if the channel has closed."""
        if self._pending_frames and not (self._channel.is_closed or self._transport.is_closing()):
            self._transport.write(b"".join(self._pending_frames))
        self._pending_frames.clear()

    async def wait_for_broker(self) -> None:
        """Flush, and wait until the broker has processed those frames. Resets the prefetch count."""
        self.flush_frames()
        await self._channel.basic_qos(prefetch_count=0)

    @property
    def is_blocked(self) -> bool:
        """Whether the broker has stopped reading, as under a memory alarm."""
        return self._reader.is_blocked or self._transport.get_write_buffer_size() > _MAX_UNSENT_BYTES

    async def run_until_closed(self) -> None:
        """Wait until the channel closes or the broker cancels the consumer, and raise the cause."""
        closing = self._channel.closing
        await asyncio.wait([closing, self._consumer_cancelled], return_when=asyncio.FIRST_COMPLETED)
        if not closing.done():
            raise ConnectionError("the broker cancelled the consumer")
        cause = None if closing.cancelled() else closing.exception()
        raise cause if isinstance(cause, AMQP_ERRORS) else ConnectionError("the channel closed")


async def _ignore_message(message: object) -> None:
    """The callback that aiormq requires. It is never called, because the reader takes every delivery."""


@asynccontextmanager
async def open_channel(nodes: BrokerNodes) -> AsyncIterator[AmqpChannel]:
    node = await nodes.connect()
    try:
        async with asyncio.timeout(CONNECT_TIMEOUT_S):
            channel = await node.connection.channel(publisher_confirms=False)
        yield AmqpChannel(node, await channel.get_underlay_channel())
    finally:
        await node.close()
