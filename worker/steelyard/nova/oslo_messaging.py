"""oslo.messaging's envelope, replies and failures. Messages contain live tokens and are never logged."""

import re
import uuid
from typing import Any

import msgspec
from msgspec import Struct, field

from steelyard.messages import limits
from steelyard.messages.codec import decode_message
from steelyard.messages.errors import InvalidRequest

_SUPPORTED_VERSION_PATTERN = re.compile(r"4\.[0-5]")


class _Envelope(Struct):
    version: str = field(name="oslo.version")
    message: str = field(name="oslo.message")


class OsloMessage(Struct, frozen=True):
    """A call or a cast. Only the context fields declared here are decoded."""

    method: str
    args: dict[str, Any] = {}
    version: str = "1.0"
    call_id: str | None = field(name="_msg_id", default=None)
    reply_queue: str | None = field(name="_reply_q", default=None)
    call_monitor_timeout_s: float | None = field(name="_timeout", default=None)
    user_id: str | None = field(name="_context_user_id", default=None)
    request_id: str | None = field(name="_context_request_id", default=None)

    @property
    def heartbeat_interval_s(self) -> float | None:
        return max(self.call_monitor_timeout_s / 2, 0.1) if self.call_monitor_timeout_s else None

    def __repr__(self) -> str:
        return f"<{self.method} message>"


class RemoteError(Exception):
    """An error that the caller re-raises as the class `name` of `module`."""

    def __init__(self, module: str, name: str, text: str, *args: str, **kwargs: Any) -> None:
        super().__init__(text)
        self.payload = {
            "module": module,
            "class": name,
            "message": text,
            "tb": [],
            "args": args,
            "kwargs": kwargs,
        }


def build_no_valid_host_error(reason: str) -> RemoteError:
    text = f"No valid host was found. {reason}"
    return RemoteError("nova.exception", "NoValidHost", text, text, reason=reason, code=500)


def validate_call(message: OsloMessage, method: str) -> None:
    module = "oslo_messaging.rpc.dispatcher"
    if not _SUPPORTED_VERSION_PATTERN.fullmatch(message.version):
        text = f"Endpoint does not support RPC version {message.version}"
        raise RemoteError(module, "UnsupportedVersion", text, message.version)
    if message.method != method:
        text = f"Endpoint does not support RPC method {message.method}"
        raise RemoteError(module, "NoSuchMethod", text, message.method)


def parse_message(body: bytes) -> OsloMessage:
    if len(body) > limits.MESSAGE_BYTES:
        raise InvalidRequest(f"the message is larger than {limits.MESSAGE_BYTES} bytes")
    envelope = decode_message(body, _Envelope)
    if envelope.version != "2.0":
        raise InvalidRequest("the envelope is not of version 2.0")
    return decode_message(envelope.message.encode(), OsloMessage)


def encode_reply(call: OsloMessage, outcome: RemoteError | list[Any]) -> bytes:
    if isinstance(outcome, RemoteError):
        return _encode_envelope(call, result=None, failure=encode_json(outcome.payload), ending=True)
    return _encode_envelope(call, result=outcome, failure=None, ending=True)


def encode_heartbeat(call: OsloMessage) -> bytes:
    return _encode_envelope(call, result=None, failure=None, ending=False)


def build_versioned_object(name: str, version: str, **fields: Any) -> dict[str, Any]:
    return {
        "nova_object.name": name,
        "nova_object.namespace": "nova",
        "nova_object.version": version,
        "nova_object.data": fields,
    }


def encode_json(value: Any) -> str:
    return msgspec.json.encode(value).decode()


def _encode_envelope(call: OsloMessage, **fields: Any) -> bytes:
    message = {**fields, "_msg_id": call.call_id, "_unique_id": uuid.uuid4().hex}
    return msgspec.json.encode(_Envelope("2.0", encode_json(message)))
