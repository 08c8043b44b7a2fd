"""Keeps a worker subscribed, queues its deliveries, and sends its replies and acknowledgements."""

import asyncio
import math
import random
import time
from collections import defaultdict, deque
from collections.abc import Callable, Coroutine, Iterable
from functools import partial

import structlog
from aio_pika.abc import AbstractConnection

from steelyard.amqp import fleet_marker, frames, stuck_queue, topology
from steelyard.amqp.channel import AmqpChannel, open_channel
from steelyard.amqp.connection import BrokerNodes
from steelyard.amqp.reader import AmqpMessage
from steelyard.amqp.reply_address import ReplyNodes, parse_reply_node
from steelyard.messages import limits
from steelyard.messages.events import EVENTS_EXCHANGE
from steelyard.messages.methods import EXCHANGE
from steelyard.util.logs import format_error
from steelyard.util.retry import FailureLogger, run_with_reconnect

log = structlog.get_logger()

_ENCODED_EXCHANGES = (EXCHANGE.encode(), topology.WAITING_QUEUE.encode())
# Per queue. A hung worker holds at most this many messages.
_PREFETCH_COUNT = 256
# Above the limit of waiting calls, so that the ones beyond it are delivered and rejected.
_WAITING_PREFETCH_COUNT = limits.WAITING_CALLS + _PREFETCH_COUNT
_DECLARE_TIMEOUT_S = 30
_CONSUME_TIMEOUT_S = 10
_REQUEST_TIMEOUT_S = 2
_STANDBY_POLL_INTERVAL_S = 0.5


class Subscription:
    """The deliveries of one connection. A delivery tag is valid only on its own connection."""

    def __init__(self, channel: AmqpChannel, queue: str) -> None:
        task = asyncio.current_task()
        assert task
        self.channel, self.queue, self.task = channel, queue, task
        self.is_rabbitmq_3 = channel.server_version.startswith("3.")
        self.is_waiting_queue = queue == topology.WAITING_QUEUE
        self.is_open = True
        self.unacked_tags: dict[int, None] = {}

    def acknowledge_deliveries(self, tags: list[int]) -> None:
        """Acknowledge `tags` in one frame, plus one for each tag above an unacknowledged delivery."""
        for tag in tags:
            del self.unacked_tags[tag]
        oldest_unacked_tag = next(iter(self.unacked_tags), math.inf)
        if in_order_tags := [tag for tag in tags if tag < oldest_unacked_tag]:
            self.channel.acknowledge_delivery(max(in_order_tags), multiple=True)
        for tag in tags if len(in_order_tags) < len(tags) else ():
            if tag > oldest_unacked_tag:
                self.channel.acknowledge_delivery(tag, multiple=False)
        self.channel.flush_frames()

    def forward_to_waiting_queue(self, delivery: Delivery, message_id: str, ttl_s: float) -> None:
        """Buffer a copy of `delivery` with another `message_id`. Its acknowledgement flushes it."""
        properties = frames.encode_properties(
            message_id=message_id,
            correlation_id=delivery.properties.correlation_id,
            reply_to=delivery.properties.reply_to,
            expiration=str(max(int(ttl_s * 1000), 0)),
        )
        self.channel.publish_message(topology.WAITING_QUEUE, delivery.routing_key, delivery.body, properties)

    def publish_event(self, routing_key: str, body: bytes) -> None:
        """Buffer an event. The next acknowledgement flushes it."""
        self.channel.publish_message(EVENTS_EXCHANGE, routing_key, body, frames.encode_properties())

    def requeue_delivery(self, tag: int) -> None:
        if self.is_open:
            del self.unacked_tags[tag]
            self.channel.requeue_delivery(tag)
            self.channel.flush_frames()


class Delivery:
    __slots__ = (
        "body",
        "expires_at",
        "properties",
        "received_at",
        "rejection_reason",
        "routing_key",
        "subscription",
        "tag",
    )

    def __init__(self, subscription: Subscription, message: AmqpMessage) -> None:
        self.subscription, self.tag = subscription, message.delivery_tag
        self.body, self.properties = message.body, message
        self.routing_key = message.routing_key if message.exchange in _ENCODED_EXCHANGES else ""
        self.received_at = time.monotonic()
        # Only durations are used, so no two clocks need to agree. The broker has validated the number.
        ttl_s = int(message.expiration) / 1000 if message.expiration else limits.MESSAGE_TTL_S
        # Counted from the earliest time at which it can have arrived, in case this process was paused.
        self.expires_at = subscription.channel.drained_at + min(ttl_s, limits.MESSAGE_TTL_S)
        # Set if the message can be neither executed nor replied to.
        self.rejection_reason: str | None = None
        if message.is_undecodable:
            self.rejection_reason = "its AMQP properties or routing key cannot be decoded"
        elif message.reply_to in topology.QUEUES:
            self.rejection_reason = "its reply_to names one of Steelyard's own queues"
        elif subscription.is_rabbitmq_3 and parse_reply_node(message.reply_to) is None:
            self.rejection_reason = "its reply_to is a malformed direct reply-to address"


class Consumer:
    """Uses one connection per queue, because a restarted broker recovers the reports queue more slowly."""

    def __init__(self, url: str) -> None:
        self._nodes = BrokerNodes(url)
        self._subscriptions: set[Subscription] = set()
        self._active_queues: set[str] = set()
        self._stuck_since: dict[str, float] = {}
        self._declare_lock = asyncio.Lock()
        self._reply_nodes = ReplyNodes()
        self._failure_logger = FailureLogger(
            failure_event="waiting_for_broker", url=" ".join(map(str, self._nodes.urls))
        )
        self.inbox: deque[Delivery] = deque()
        self.delivery_event = asyncio.Event()
        # Set by `enter_standby`, and cleared by the worker once it is healthy.
        self.is_standby = False
        # It is cleared at each reconnection, since the broker may have lost its definitions.
        self.has_declared_fleet_marker = False

    @property
    def is_consuming(self) -> bool:
        return len(self._active_queues) == len(topology.WORK_QUEUES)

    async def run_forever(self) -> None:
        """Consume the work queues until cancelled, and reconnect after every failure."""
        async with asyncio.TaskGroup() as task_group:
            for queue in topology.WORK_QUEUES:
                task_group.create_task(
                    run_with_reconnect(partial(self._consume_queue, queue), self._log_failure)
                )

    def requeue_deliveries(self) -> None:
        """Reconnect, so that the broker requeues every unacknowledged delivery or drops it as expired."""
        for subscription in list(self._subscriptions):
            self._cancel_subscription(subscription)

    async def enter_standby(self) -> None:
        """Leave each queue that has another consumer. While `is_standby`, rejoin only one that has none."""
        self.is_standby = True
        for subscription in list(self._subscriptions):
            request = _count_consumers(subscription.channel.connection, subscription.queue)
            if (await _run_with_timeout(request) or 0) > 1:
                self._cancel_subscription(subscription)

    async def declare_fleet_marker(self) -> bool:
        """Return whether the broker has confirmed the marker."""
        self.has_declared_fleet_marker = bool(await self._ask_broker(fleet_marker.declare_fleet_marker))
        return self.has_declared_fleet_marker

    async def find_fleet_marker(self) -> bool | None:
        """Return whether the marker exists, or None if the broker did not respond."""
        return await self._ask_broker(fleet_marker.has_fleet_marker)

    async def stop_consuming(self) -> None:
        for subscription in list(self._subscriptions):
            await _run_with_timeout(subscription.channel.stop_consuming())

    def reply_and_ack(self, replies: Iterable[tuple[Delivery, bytes | None]]) -> None:
        """Send each reply, and then acknowledge the deliveries."""
        tags_by_subscription: defaultdict[Subscription, list[int]] = defaultdict(list)
        for delivery, reply in replies:
            subscription, reply_to = delivery.subscription, delivery.properties.reply_to
            if subscription.is_open:
                if (
                    reply
                    and reply_to
                    and not delivery.rejection_reason
                    and (not subscription.is_rabbitmq_3 or self._reply_nodes.accept_reply(reply_to))
                ):
                    properties = frames.encode_reply_properties(delivery.properties.correlation_id)
                    subscription.channel.publish_message("", reply_to, reply, properties)
                tags_by_subscription[subscription].append(delivery.tag)
        for subscription, delivery_tags in tags_by_subscription.items():
            subscription.acknowledge_deliveries(delivery_tags)

    async def _ask_broker(
        self, request: Callable[[AbstractConnection], Coroutine[None, None, bool]]
    ) -> bool | None:
        subscription = next(iter(self._subscriptions), None)
        return await _run_with_timeout(request(subscription.channel.connection)) if subscription else None

    async def _consume_queue(self, queue: str) -> None:
        # Carried over only between attempts in which everything but Basic.Consume succeeded.
        stuck_since = self._stuck_since.pop(queue, None)
        async with open_channel(self._nodes) as channel:
            async with asyncio.timeout(_DECLARE_TIMEOUT_S):
                await self._reply_nodes.probe_nodes(channel)
                if stuck_since and time.monotonic() - stuck_since > stuck_queue.STUCK_QUEUE_TIMEOUT_S:
                    await stuck_queue.delete_queue_if_unused(channel.connection, queue)
                    stuck_since = None
                async with self._declare_lock:
                    await topology.declare_topology(channel.connection)
            while self.is_standby and await _count_consumers(channel.connection, queue):
                await asyncio.sleep(random.uniform(0, _STANDBY_POLL_INTERVAL_S))
            self.has_declared_fleet_marker = False
            channel.track_arrival_time()
            self._subscriptions.add(subscription := Subscription(channel, queue))
            try:
                self._stuck_since[queue] = stuck_since or time.monotonic()
                async with asyncio.timeout(_CONSUME_TIMEOUT_S):
                    await channel.consume_queue(
                        queue,
                        partial(self._on_delivery, subscription),
                        _WAITING_PREFETCH_COUNT if subscription.is_waiting_queue else _PREFETCH_COUNT,
                    )
                del self._stuck_since[queue]
                self._active_queues.add(queue)
                self._failure_logger.log_recovery()
                log.info("consuming", queue=queue, url=str(channel.url))
                await channel.run_until_closed()
            finally:
                self._active_queues.discard(queue)
                self._close_subscription(subscription)

    def _cancel_subscription(self, subscription: Subscription) -> None:
        self._close_subscription(subscription)
        subscription.task.cancel()

    def _close_subscription(self, subscription: Subscription) -> None:
        subscription.is_open = False
        self._subscriptions.discard(subscription)
        self.inbox = deque(delivery for delivery in self.inbox if delivery.subscription.is_open)

    def _log_failure(self, error: BaseException) -> None:
        self._failure_logger.log_failure(format_error(error))

    def _on_delivery(self, subscription: Subscription, message: AmqpMessage) -> None:
        if subscription.is_open:
            delivery = Delivery(subscription, message)
            subscription.unacked_tags[delivery.tag] = None
            self.inbox.append(delivery)
            self.delivery_event.set()


async def _count_consumers(connection: AbstractConnection, queue: str) -> int:
    async with asyncio.timeout(_DECLARE_TIMEOUT_S), connection.channel(publisher_confirms=False) as channel:
        return (await channel.declare_queue(queue, passive=True)).declaration_result.consumer_count or 0


async def _run_with_timeout[T](request: Coroutine[None, None, T]) -> T | None:
    """Return the result of `request`, or None if it fails or a blocked broker does not respond in time."""
    task = asyncio.create_task(request)
    await asyncio.wait([task], timeout=_REQUEST_TIMEOUT_S)
    task.add_done_callback(lambda _: task.cancelled() or task.exception())
    return None if task.cancel() or task.cancelled() or task.exception() else task.result()
