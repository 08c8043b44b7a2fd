"""Splits a message body into JSON-RPC calls."""

from typing import Any

import msgspec
from msgspec import Raw

from steelyard.messages import jsonrpc, limits
from steelyard.messages.codec import decode_message
from steelyard.messages.errors import InvalidRequest
from steelyard.messages.json_depth import JsonDepthError, check_json_depth

_body_decoder: msgspec.json.Decoder[Any] = msgspec.json.Decoder(jsonrpc.Call | list[jsonrpc.Call])


class MalformedCall(msgspec.Struct):
    """An item that is not a JSON-RPC call, with its id if that is readable."""

    id: jsonrpc.CallId = None
    reason: str = ""


class MalformedBodyError(Exception):
    """The body contains no call. `code` is the JSON-RPC error code."""

    def __init__(self, reason: str, code: int) -> None:
        super().__init__(reason)
        self.code = code


def parse_envelopes(body: bytes) -> tuple[list[jsonrpc.Call | MalformedCall], bool]:
    """Return the calls in `body`, and whether it is a JSON-RPC batch."""
    if len(body) > limits.MESSAGE_BYTES:
        raise MalformedBodyError(
            f"the message is over {limits.MESSAGE_BYTES:,} bytes", jsonrpc.INVALID_REQUEST
        )
    try:
        check_json_depth(body)
        parsed = _body_decoder.decode(body)
    except JsonDepthError as error:
        raise MalformedBodyError(str(error), jsonrpc.PARSE_ERROR) from None
    except msgspec.DecodeError, UnicodeError:
        return _parse_separately(body)
    return (_check_call_count(parsed), True) if isinstance(parsed, list) else ([parsed], False)


def _parse_separately(body: bytes) -> tuple[list[jsonrpc.Call | MalformedCall], bool]:
    """Decode each call by itself, so that a malformed one does not invalidate the others."""
    try:
        document = decode_message(body, Raw)
    except InvalidRequest as error:
        raise MalformedBodyError(str(error), jsonrpc.PARSE_ERROR) from None
    is_batch = bytes(document).lstrip().startswith(b"[")
    items = _check_call_count(decode_message(document, list[Raw])) if is_batch else [document]
    return [_parse_call(item) for item in items], is_batch


def _check_call_count[T](items: list[T]) -> list[T]:
    if not 0 < len(items) <= limits.CALLS_PER_MESSAGE:
        raise MalformedBodyError(
            f"a batch holds 1 to {limits.CALLS_PER_MESSAGE:,} calls", jsonrpc.INVALID_REQUEST
        )
    return items


def _parse_call(raw: Raw) -> jsonrpc.Call | MalformedCall:
    try:
        return decode_message(raw, jsonrpc.Call)
    except InvalidRequest as error:
        try:
            return MalformedCall(decode_message(raw, MalformedCall).id, str(error))
        except InvalidRequest:
            return MalformedCall(None, str(error))
