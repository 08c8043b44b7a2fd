"""The messages that a worker has received and not yet replied to."""

import time
from typing import Final

import structlog

from steelyard.amqp.consumer import Consumer, Delivery
from steelyard.messages.codec import encode_message
from steelyard.messages.events import build_preemption_key
from steelyard.messages.history import SetAside
from steelyard.service.events import list_preemptions
from steelyard.service.hooks import WorkerHooks
from steelyard.service.rpc import RpcCall, RpcMessage
from steelyard.service.stats import WorkerStats
from steelyard.service.waiting import WaitingMessages
from steelyard.store.mirror import Mirror

log = structlog.get_logger()

# Half of what a busy client has in flight, so that it processes one half while the worker does the other.
_MAX_BATCH_CALLS: Final = 256
_MAX_BUFFERED_REJECTIONS: Final = 100


class PendingMessages:
    def __init__(
        self, consumer: Consumer, mirror: Mirror, stats: WorkerStats, hooks: WorkerHooks | None = None
    ) -> None:
        self._consumer = consumer
        self._mirror = mirror
        self._stats = stats
        self._hooks = hooks
        self.messages: list[RpcMessage] = []
        # Records of rejected messages, until they are written to the store.
        self.rejections: list[SetAside] = []
        self.waiting_messages = WaitingMessages()
        self._prefetched_messages: dict[Delivery, RpcMessage] = {}
        # While True, one of `messages` has crashed a batch, so they are executed one at a time.
        self._is_isolating = False

    def receive_messages(self) -> bool:
        """Take deliveries from the inbox, up to the size of a batch. Return whether any was taken."""
        inbox, initial_count = self._consumer.inbox, len(self.messages)
        remaining_calls = _MAX_BATCH_CALLS
        if self.messages:
            remaining_calls -= sum([not call.message.is_forwarded for call in self.select_calls()[0]])
        if not self._is_isolating:
            self.messages += self.waiting_messages.pop_due_messages(
                self._get_fleet_version(), time.monotonic()
            )
        while inbox and remaining_calls > 0 and not self._is_isolating:
            delivery = inbox.popleft()
            message = self._prefetched_messages.pop(delivery, None) or self._parse_delivery(delivery)
            if message.is_forwarded and self.waiting_messages.has_equal_copy(message):
                self._consumer.reply_and_ack([(delivery, None)])
                continue
            self.messages.append(message)
            remaining_calls -= len(message.calls)
        if not inbox:
            self._prefetched_messages.clear()
        return len(self.messages) > initial_count

    def receive_next_calls(self, in_flight_count: int) -> list[RpcCall]:
        """Take more deliveries, and return the calls that can follow the `in_flight_count` uncommitted ones.

        Return none while any other call has no response, so that it gets its turn.
        """
        initial_count, now = len(self.messages), time.monotonic()
        unanswered_count = sum([call.response is None for message in self.messages for call in message.calls])
        if unanswered_count != in_flight_count or not self.receive_messages():
            return []
        seen_keys = {message.dedup_key for message in self.messages[:initial_count]}
        calls: list[RpcCall] = []
        for message in self.messages[initial_count:]:
            if (
                message.dedup_key in seen_keys
                or message.is_forwarded
                or message.expires_at <= now
                or any(call.method.reads_history for call in message.calls)
            ):
                break
            seen_keys.add(message.dedup_key)
            calls += message.get_pending_calls()
        return calls

    def get_next_due_time(self) -> float:
        """Return the monotonic time at which there is work even if no message arrives."""
        due_at = self.waiting_messages.get_next_due_time(self._get_fleet_version())
        if self.messages:
            calls, slow_message = self.select_calls()
            due_at = min(due_at, slow_message.next_turn_at if slow_message and not calls else 0.0)
        return due_at

    def prefetch_messages(self) -> None:
        """Parse the deliveries of the next batch, for a worker that would otherwise wait."""
        remaining_calls, parsed_messages = _MAX_BATCH_CALLS, self._prefetched_messages
        self._prefetched_messages = {}
        for delivery in self._consumer.inbox:
            if remaining_calls <= 0:
                break
            message = parsed_messages.get(delivery) or self._parse_delivery(delivery)
            self._prefetched_messages[delivery] = message
            remaining_calls -= len(message.calls)

    def select_calls(self) -> tuple[list[RpcCall], RpcMessage | None]:
        """Return the pending calls of ordinary messages, in order, and the slow message whose turn is next.

        Of two copies of a message, the second waits for the first.
        """
        seen_keys: set[str] = set()
        calls: list[RpcCall] = []
        slow_message: RpcMessage | None = None
        for message in self.messages[:1] if self._is_isolating else self.messages:
            if message.dedup_key in seen_keys or not message.delivery.subscription.is_open:
                continue
            seen_keys.add(message.dedup_key)
            if not message.is_slow:
                calls += message.get_pending_calls()
            elif slow_message is None or message.next_turn_at < slow_message.next_turn_at:
                slow_message = message
        return calls, slow_message

    def requeue_expired_messages(self) -> None:
        """The broker drops those that have really expired. Some may only seem so, after a pause."""
        now = time.monotonic()
        expired_messages = [
            message for message in self.messages if now >= message.expires_at and not message.is_complete()
        ]
        if expired_messages:
            self._stats.expired_messages += len(expired_messages)
            self.messages = [message for message in self.messages if message not in expired_messages]
            for message in expired_messages:
                self.waiting_messages.remove_message(message)
                if message.is_forwarded:
                    self._consumer.reply_and_ack([(message.delivery, None)])
                else:
                    message.delivery.subscription.requeue_delivery(message.delivery.tag)

    def fail_messages(self, reason: str) -> None:
        """A message without `reply_to` stays pending, since its sender could not learn of the failure."""
        for message in self.messages:
            if message.delivery.properties.reply_to:
                message.fail_pending_calls(reason)

    def isolate_poison_message(self, error: Exception) -> None:
        """Reject the message that raised `error`. If the batch had several, retry them one at a time."""
        if self.messages and (self._is_isolating or len(self.messages) == 1):
            reason = f"it crashed the worker's handler: {type(error).__name__}"
            self.messages[0].mark_rejected(reason)
            self.messages[0].fail_pending_calls(reason)
        else:
            self._is_isolating = bool(self.messages)

    def reply_and_ack(self, has_commit_in_flight: bool = False) -> None:
        """Reply to the complete messages, hand on those that wait, and drop those that were requeued.

        With `has_commit_in_flight`, only the first, since the others may be part of that commit.
        """
        now = time.monotonic()
        replies: list[tuple[Delivery, bytes | None]] = []
        remaining_messages: list[RpcMessage] = []
        for message in self.messages:
            delivery = message.delivery
            if message.is_complete():
                replies.append((delivery, message.encode_reply()))
                self._record_outcome(message, now)
                self._publish_events(message)
            elif has_commit_in_flight:
                remaining_messages.append(message)
                continue
            elif not delivery.subscription.is_open:
                pass
            elif message.get_pending_calls():
                remaining_messages.append(message)
                continue
            elif message.is_forwarded:
                if not self.waiting_messages.suspend_message(message, now):
                    message.resume_calls(may_wait=False)
                    remaining_messages.append(message)
                continue
            else:
                self._publish_events(message)
                message_id = message.encode_forwarded_id(self._mirror.clock_offset)
                delivery.subscription.forward_to_waiting_queue(delivery, message_id, message.expires_at - now)
                replies.append((delivery, None))
            if message.is_forwarded:
                self.waiting_messages.remove_message(message)
            message.close()
        self.messages = remaining_messages
        self._is_isolating = self._is_isolating and bool(remaining_messages)
        self._consumer.reply_and_ack(replies)

    def _get_fleet_version(self) -> tuple[int, int]:
        """Return a value that changes whenever capacity may have been freed, as when a host comes up."""
        return self._mirror.change_count, self._mirror.fleet.hosts.spec_version

    def _publish_events(self, message: RpcMessage) -> None:
        for call in message.calls:
            if call.method.name == "select_destinations" and call.params and call.params.preempt:
                for event in list_preemptions(call, self._mirror.engine):
                    message.delivery.subscription.publish_event(
                        build_preemption_key(event.project), encode_message(event)
                    )

    def _parse_delivery(self, delivery: Delivery) -> RpcMessage:
        message = RpcMessage(delivery)
        try:
            if self._hooks is not None:
                self._hooks.on_delivery(delivery)
            message.parse_calls()
            if delivery.subscription.is_waiting_queue:
                message.decode_forwarded_id(self._mirror.clock_offset)
        except Exception as error:
            log.exception("message_crashed")
            message.fail_parsing(f"parsing it crashed the worker's handler: {type(error).__name__}")
        return message

    def _record_outcome(self, message: RpcMessage, now: float) -> None:
        delivery, stats, reason = message.delivery, self._stats, message.rejection_reason
        stats.observe_latency(now - delivery.received_at, len(message.calls))
        for call in message.calls:
            stats.calls[call.method.name, call.outcome] += 1
            if call.outcome != "ok" and not (reason or delivery.properties.reply_to):
                reason = call.response
        if reason:
            stats.rejected_messages += 1
            log.warning("message_set_aside", routing_key=delivery.routing_key, reason=reason[:500])
            excerpt = delivery.body[:200].decode(errors="replace")
            rejection = SetAside(self._mirror.to_store_time(now), delivery.routing_key, reason[:500], excerpt)
            self.rejections = [*self.rejections, rejection][-_MAX_BUFFERED_REJECTIONS:]
