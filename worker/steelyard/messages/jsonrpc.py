"""The JSON-RPC 2.0 envelope. A *member* is the `"result":...` or `"error":...` member, as text."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, Raw, Struct, UnsetType

from steelyard.messages.errors import ERROR_CLASSES, Error

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601

CallId = Annotated[str, Meta(max_length=1_024)] | int | float | None
_encode_json = msgspec.json.Encoder().encode


class Call(Struct, forbid_unknown_fields=True, gc=False):
    """Without an `id` it is a notification, and gets no response."""

    jsonrpc: Literal["2.0"]
    method: str
    params: Raw = Raw(b"{}")
    id: CallId | UnsetType = UNSET


class Failure(Struct, gc=False):
    code: int
    message: str
    data: dict[str, Any] = {}

    def to_error(self) -> Error:
        error = ERROR_CLASSES.get(self.data.get("type", ""), Error)(self.message)
        error.data = self.data
        return error


class Response(Struct, gc=False):
    id: CallId = None
    result: Raw = Raw(b"null")
    error: Failure | None = None


def encode_result(result: Any) -> str:
    return '"result":' + _encode_json(result).decode()


def encode_error(error: Error, code: int | None = None) -> str:
    return '"error":' + _encode_json(Failure(code or error.code, str(error), error.data)).decode()


def encode_response(call_id: CallId, member: str) -> str:
    encoded_id = call_id if type(call_id) is int else _encode_json(call_id).decode()
    return f'{{"jsonrpc":"2.0","id":{encoded_id},{member}}}'
