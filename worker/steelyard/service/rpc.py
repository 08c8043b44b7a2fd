"""A delivery as validated calls, and their responses as a reply. Only this module mutates either class."""

import secrets
import time
from hashlib import blake2b
from typing import Any, Final

from msgspec import UNSET

from steelyard.amqp.consumer import Delivery
from steelyard.messages import jsonrpc, limits
from steelyard.messages.base import normalize_host_name
from steelyard.messages.codec import decode_message
from steelyard.messages.errors import Error, Forbidden, InvalidRequest, Unavailable
from steelyard.messages.methods import ADMIN_KEY, HOST_KEY_PREFIX, METHODS, SCHEDULE_KEY, Method, get_method
from steelyard.service.envelopes import MalformedBodyError, MalformedCall, parse_envelopes

# A message that has taken this much time is slow: it is locked, and alternates with the other messages.
SLOW_MESSAGE_THRESHOLD_S: Final = 0.2

# A wait ends this long before its message expires, so that the last attempt can commit.
_LAST_ATTEMPT_MARGIN_S: Final = 0.5
_UNKNOWN_METHOD: Final = Method("unknown", object, object, "operator")
_RECEIPT_PREFIX: Final = '"result":{"outcome"'
_ACCEPTED_RECEIPT_PREFIX: Final = _RECEIPT_PREFIX + ':"accepted"'


class RpcCall:
    __slots__ = (
        "_reserved_bytes",
        "id",
        "index",
        "is_waiting",
        "message",
        "method",
        "outcome",
        "params",
        "response",
    )

    def __init__(self, message: RpcMessage, call_id: Any) -> None:
        self.message = message
        self.id = call_id
        self.index = len(message.calls)
        self.method = _UNKNOWN_METHOD
        self.params: Any = None
        # None until it is final.
        self.response: str | None = None
        # "ok", or the type of the error.
        self.outcome = "ok"
        # It was rejected for lack of capacity, and is not executed until `resume_calls`.
        self.is_waiting = False
        self._reserved_bytes = 0
        message.calls.append(self)

    def get_wait_deadline(self) -> float:
        """Return the monotonic time until which a `select_destinations` call may wait for capacity."""
        message = self.message
        wait_s: float = self.params.wait_s
        margin_s = min(_LAST_ATTEMPT_MARGIN_S, (message.expires_at - message.arrived_at) / 4)
        return min(message.arrived_at + wait_s, message.expires_at - margin_s) if message.may_wait else 0.0

    def can_wait(self) -> bool:
        return (
            self.method.name == "select_destinations"
            and self.params.wait_s > 0
            and not self.params.dry_run
            and time.monotonic() < self.get_wait_deadline()
        )

    def mark_waiting(self) -> None:
        self.is_waiting = True

    def reserve_response(self, response: str) -> bool:
        """Count an uncommitted result toward the size of the reply. Return False if it does not fit."""
        if self.message.reply_bytes + len(response) > limits.REPLY_BYTES:
            return False
        self._reserved_bytes = len(response)
        self.message.reply_bytes += len(response)
        return True

    def discard_response(self) -> None:
        """Undo `reserve_response`, because the call will be executed again."""
        self.message.reply_bytes -= self._reserved_bytes
        self._reserved_bytes = 0

    def set_response(self, response: str, outcome: str = "ok", is_stored: bool = False) -> None:
        """Make `response` final. With `is_stored`, the store has it for duplicates of the message."""
        self.response, self.outcome = response, outcome
        if is_stored:
            self.message.stored_responses += (self.index, response)

    def set_error(self, error: Error, code: int | None = None) -> None:
        self.set_response(jsonrpc.encode_error(error, code), error.type)


class RpcMessage:
    __slots__ = (
        "_execution_time_s",
        "arrived_at",
        "calls",
        "dedup_key",
        "delivery",
        "expires_at",
        "is_batch",
        "is_forwarded",
        "may_wait",
        "next_turn_at",
        "rejection_reason",
        "reply_bytes",
        "stored_responses",
    )

    def __init__(self, delivery: Delivery) -> None:
        """Create a message without calls: `parse_calls` adds them."""
        self.delivery = delivery
        self.calls: list[RpcCall] = []
        # Monotonic times. For a message from the waiting queue they are those of the original.
        self.arrived_at: float = delivery.received_at
        self.expires_at: float = delivery.expires_at
        self.is_forwarded = False
        self.may_wait = True
        self.is_batch = False
        self.dedup_key = ""
        # Alternating call indices and responses, of the calls whose responses are known to be stored.
        self.stored_responses: list[int | str] = []
        self.reply_bytes = 0
        self.rejection_reason = delivery.rejection_reason
        # For a slow message: the monotonic time before which it is not executed.
        self.next_turn_at = 0.0
        self._execution_time_s = 0.0

    @property
    def is_slow(self) -> bool:
        return self._execution_time_s >= SLOW_MESSAGE_THRESHOLD_S

    def parse_calls(self) -> None:
        delivery = self.delivery
        # Two senders may choose the same id, so the calls are part of the key. A message without an id
        # needs a key too, because this worker may have to commit it again.
        message_id = delivery.properties.message_id or secrets.token_hex(12)
        digest = blake2b(f"{message_id}\0{delivery.routing_key}".encode(), digest_size=15)
        envelopes: list[jsonrpc.Call | MalformedCall] = []
        try:
            if not self.rejection_reason:
                envelopes, self.is_batch = parse_envelopes(delivery.body)
        except MalformedBodyError as error:
            self.mark_rejected(str(error))
            RpcCall(self, None).set_error(InvalidRequest(str(error)), error.code)
        for envelope in envelopes:
            call = RpcCall(self, envelope.id)
            if isinstance(envelope, MalformedCall):
                call.set_error(
                    InvalidRequest(f"not a JSON-RPC 2.0 call: {envelope.reason}"), jsonrpc.INVALID_REQUEST
                )
            else:
                digest.update(envelope.method.encode())
                digest.update(envelope.params)
                self._validate_call(call, envelope)
        self.dedup_key = digest.hexdigest()

    def fail_parsing(self, reason: str) -> None:
        """Replace whatever `parse_calls` left, after it crashed, with one error."""
        self.calls, self.is_batch, self.rejection_reason = [], False, reason
        RpcCall(self, None).set_error(Unavailable(reason))

    def get_pending_calls(self) -> list[RpcCall]:
        return [call for call in self.calls if call.response is None and not call.is_waiting]

    def is_complete(self) -> bool:
        return None not in [call.response for call in self.calls]

    def encode_forwarded_id(self, clock_offset: float) -> str:
        """Return the id of a copy for the waiting queue. `clock_offset` converts to the store's time."""
        return f"{self.dedup_key} {self.arrived_at + clock_offset:.6f} {self.expires_at + clock_offset:.6f}"

    def decode_forwarded_id(self, clock_offset: float) -> None:
        """Take the key and the times of the original message from what `encode_forwarded_id` returned."""
        self.dedup_key, arrived_at, expires_at = (self.delivery.properties.message_id or "").split()
        self.arrived_at = float(arrived_at) - clock_offset
        self.expires_at = min(self.expires_at, float(expires_at) - clock_offset)
        self.is_forwarded = True

    def resume_calls(self, may_wait: bool = True) -> None:
        """Make the waiting calls pending again. Unless `may_wait`, their next rejection is final."""
        self.may_wait, self._execution_time_s = may_wait, 0.0
        for call in self.calls:
            call.is_waiting = False

    def mark_rejected(self, reason: str) -> None:
        """Have the message recorded for `list_set_aside`."""
        self.rejection_reason = reason

    def add_execution_time(self, duration_s: float) -> None:
        self._execution_time_s += duration_s

    def schedule_turn(self, next_turn_at: float) -> None:
        self.next_turn_at = next_turn_at

    def load_stored_responses(self, stored_responses: list[Any]) -> None:
        """Take the responses that were committed for another copy of this message."""
        self.stored_responses = stored_responses
        for index in range(0, len(stored_responses), 2):
            self.calls[stored_responses[index]].set_response(stored_responses[index + 1])

    def fail_pending_calls(self, reason: str) -> None:
        for call in self.calls:
            if call.response is None:
                call.set_error(Unavailable(f"{reason}: the outcome is unknown, so retry or release"))

    def encode_reply(self) -> bytes | None:
        responses = [
            jsonrpc.encode_response(None if call.id is UNSET else call.id, call.response or "")
            for call in self.calls
            if call.id is not UNSET or _is_report_request(call.response or "")
        ]
        if not responses:
            return None
        return (f"[{','.join(responses)}]" if self.is_batch else responses[0]).encode()

    def close(self) -> None:
        """Break the reference cycle with the calls, so that no garbage collection is needed to free them."""
        self.calls = []

    def _validate_call(self, call: RpcCall, envelope: jsonrpc.Call) -> None:
        routing_key = self.delivery.routing_key
        try:
            call.method = method = get_method(envelope.method)
            is_from_host = method.role == "agent" and routing_key.startswith(HOST_KEY_PREFIX)
            if not (
                routing_key == ADMIN_KEY
                or is_from_host
                or (routing_key == SCHEDULE_KEY and (method.role == "caller" or method.allows_callers))
            ):
                raise Forbidden(f"{method.name} may not be sent with the routing key {routing_key!r}")
            call.params = params = decode_message(envelope.params, method.params)
            if routing_key == SCHEDULE_KEY and method.name == "list_claims" and params.project is None:
                raise Forbidden("project: required when a caller lists claims")
            if is_from_host and normalize_host_name(params.host_name) != normalize_host_name(
                routing_key.removeprefix(HOST_KEY_PREFIX)
            ):
                raise Forbidden(f"the routing key {routing_key!r} is not that of host {params.host_name!r}")
        except Error as error:
            call.set_error(error, None if envelope.method in METHODS else jsonrpc.METHOD_NOT_FOUND)


def _is_report_request(response: str) -> bool:
    """Such a response is sent even to a notification."""
    return response.startswith(_RECEIPT_PREFIX) and not response.startswith(_ACCEPTED_RECEIPT_PREFIX)
