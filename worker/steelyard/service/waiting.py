"""Requests that wait for capacity (`wait_s`).

A worker forwards a message whose request must wait to the waiting queue. That queue has one active
consumer, so one worker holds all waiting messages, unacknowledged, and retries them in a single order.
"""

import math
from typing import Final

from steelyard.amqp.consumer import Subscription
from steelyard.messages import limits
from steelyard.service.rpc import RpcMessage

# Retries take at most a quarter of the worker's time, but are at most a second apart.
_PAUSE_PER_RETRY_TIME: Final = 3
_MAX_PAUSE_S: Final = 1.0


class WaitingMessages:
    """The messages from the waiting queue. Each is either suspended here, or resumed and pending again."""

    def __init__(self) -> None:
        self._subscription: Subscription | None = None
        # Suspended or resumed, each with its number of waiting calls.
        self._call_counts: dict[RpcMessage, int] = {}
        self._call_count = 0
        self._suspended_messages: dict[RpcMessage, float] = {}
        self._copies_by_key: dict[str, list[RpcMessage]] = {}
        self._next_deadline = math.inf
        # The fleet's version at the last retry of all messages, and that retry's start.
        self._retried_version: object = None
        self._retried_at = 0.0
        self._next_retry_at = 0.0

    @property
    def call_count(self) -> int:
        return self._call_count

    def has_equal_copy(self, message: RpcMessage) -> bool:
        """Return whether `message` is a retry whose sender will get the reply to an earlier copy."""
        properties = message.delivery.properties
        return any(
            copy is not message
            and copy.delivery.subscription.is_open
            and copy.delivery.properties.reply_to == properties.reply_to
            and copy.delivery.properties.correlation_id == properties.correlation_id
            for copy in self._copies_by_key.get(message.dedup_key, ())
        )

    def suspend_message(self, message: RpcMessage, now: float) -> bool:
        """Hold `message` until `pop_due_messages`. Return False if the limit of waiting calls is reached."""
        if message.delivery.subscription is not self._subscription:
            # The broker has requeued everything that the previous connection held.
            for previous_message in list(self._call_counts):
                self.remove_message(previous_message)
            self._subscription = message.delivery.subscription
        waiting_calls = [call for call in message.calls if call.response is None]
        if message in self._call_counts:
            self._next_retry_at = now + min(_PAUSE_PER_RETRY_TIME * (now - self._retried_at), _MAX_PAUSE_S)
        elif self._call_count + len(waiting_calls) > limits.WAITING_CALLS:
            return False
        else:
            self._call_counts[message] = len(waiting_calls)
            self._call_count += len(waiting_calls)
            self._copies_by_key.setdefault(message.dedup_key, []).append(message)
        self._suspended_messages[message] = deadline = min(
            [call.get_wait_deadline() for call in waiting_calls]
        )
        self._next_deadline = min(self._next_deadline, deadline)
        return True

    def remove_message(self, message: RpcMessage) -> None:
        """Forget a message that is complete or requeued. Its other copies become due, to get its response."""
        if message in self._call_counts:
            self._call_count -= self._call_counts.pop(message)
            self._suspended_messages.pop(message, None)
            copies = self._copies_by_key.pop(message.dedup_key)
            copies.remove(message)
            for copy in copies:
                self._copies_by_key[message.dedup_key] = copies
                if copy in self._suspended_messages:
                    self._suspended_messages[copy] = self._next_deadline = 0.0

    def get_next_due_time(self, fleet_version: object) -> float:
        """Return the monotonic time at which `pop_due_messages` next returns any."""
        if not self._suspended_messages:
            return math.inf
        # A retry starts only when the previous one has finished.
        is_idle = len(self._suspended_messages) == len(self._call_counts)
        has_changed = is_idle and fleet_version != self._retried_version
        return min(self._next_deadline, self._next_retry_at if has_changed else math.inf)

    def pop_due_messages(self, fleet_version: object, now: float) -> list[RpcMessage]:
        """Return all suspended messages if `fleet_version` has changed, and else those at their deadline."""
        if now < self.get_next_due_time(fleet_version):
            return []
        if fleet_version != self._retried_version and now >= self._next_retry_at:
            due_messages = list(self._suspended_messages)
            self._retried_version, self._retried_at = fleet_version, now
        else:
            due_messages = [
                message for message, deadline in self._suspended_messages.items() if deadline <= now
            ]
        for message in due_messages:
            del self._suspended_messages[message]
            message.resume_calls()
        self._next_deadline = min(self._suspended_messages.values(), default=math.inf)
        return due_messages
