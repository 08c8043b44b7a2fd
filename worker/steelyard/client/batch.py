"""Calls that share one message and one reply."""

import asyncio

import msgspec

from steelyard.messages import jsonrpc
from steelyard.messages.errors import Error, Unavailable
from steelyard.messages.json_depth import check_json_depth

_response_decoder: msgspec.json.Decoder[jsonrpc.Response | list[jsonrpc.Response]] = msgspec.json.Decoder(
    jsonrpc.Response | list[jsonrpc.Response]
)


class CallBatch:
    __slots__ = ("calls", "created_at", "futures", "id", "resend_at", "routing_key", "size_bytes")

    def __init__(self, message_id: str, routing_key: str, now: float) -> None:
        self.id, self.routing_key = message_id, routing_key
        self.created_at = self.resend_at = now
        self.calls: list[bytes] = []
        self.futures: list[asyncio.Future[msgspec.Raw]] = []
        self.size_bytes = 0

    @property
    def is_sent(self) -> bool:
        return self.resend_at > self.created_at

    def add_call(self, method: str, params: bytes, future: asyncio.Future[msgspec.Raw]) -> None:
        self.calls.append(
            b'{"jsonrpc":"2.0","id":%d,"method":"%b","params":%b}'
            % (len(self.calls), method.encode(), params)
        )
        self.futures.append(future)
        self.size_bytes += len(params)

    def encode_body(self) -> bytes:
        return self.calls[0] if len(self.calls) == 1 else b"[%b]" % b",".join(self.calls)

    def resolve_futures(self, reply: bytes) -> None:
        try:
            check_json_depth(reply)
            parsed = _response_decoder.decode(reply)
        except msgspec.DecodeError as error:
            return self.fail_futures(Unavailable(f"the reply cannot be decoded: {error}"))
        for response in parsed if isinstance(parsed, list) else (parsed,):
            if not isinstance(response.id, int):
                # The worker rejected the whole message.
                self.fail_futures(
                    response.error.to_error() if response.error else Unavailable("the reply has no id")
                )
            elif not (future := self.futures[response.id]).done():
                if response.error:
                    future.set_exception(response.error.to_error())
                else:
                    future.set_result(response.result)
        return None

    def fail_futures(self, error: Error) -> None:
        for future in self.futures:
            if not future.done():
                future.set_exception(error)
