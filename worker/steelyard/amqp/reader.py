"""Decodes deliveries as their bytes arrive, and leaves every other frame to aiormq.

aiormq awaits each of a message's three frames and decodes every property, which costs more than a
scheduling decision.
"""

import asyncio
import struct
import time
from collections.abc import Callable
from typing import Final

from msgspec import Struct
from pamqp import constants
from pamqp.commands import Basic, Connection
from pamqp.heartbeat import Heartbeat

_unpack_frame_prefix: Final = struct.Struct(">BHI").unpack_from
_unpack_size_and_flags: Final = struct.Struct(">4xQH").unpack_from
_unpack_delivery_tag: Final = struct.Struct(">Q").unpack_from
_FRAME_PREFIX_BYTES: Final = 7
_DELIVER: Final = Basic.Deliver.index.to_bytes(4)
_ACK: Final = Basic.Ack.index.to_bytes(4)
_FLOW_CONTROL_METHODS: Final = {
    Connection.Blocked.index.to_bytes(4): True,
    Connection.Unblocked.index.to_bytes(4): False,
}
_HEARTBEAT_FRAME: Final = Heartbeat().marshal()
_MIN_HEARTBEAT_INTERVAL_S: Final = 0.5
_FRAME_METHOD: Final = constants.FRAME_METHOD
_FRAME_HEADER: Final = constants.FRAME_HEADER


class AmqpMessage(Struct, gc=False):
    """A delivery, with the properties that Steelyard uses."""

    delivery_tag: int
    exchange: bytes
    routing_key: str = ""
    correlation_id: str | None = None
    reply_to: str | None = None
    expiration: str | None = None
    message_id: str | None = None
    # The broker refuses a message whose user_id is not its sender's.
    user_id: str | None = None
    body: bytes = b""
    # True if the routing key or one of those properties is not UTF-8.
    is_undecodable: bool = False


class DeliveryReader(asyncio.StreamReader):
    """The stream that aiormq reads, less the deliveries, which go to `on_message`, and the confirms.

    `on_confirm` gets the tag and the `multiple` flag of each publisher confirm.
    `on_read` is called after each read from the socket has been processed.
    """

    def __init__(self) -> None:
        super().__init__()
        self.on_message: Callable[[AmqpMessage], None] = lambda message: None
        self.on_confirm: Callable[[int, bool], None] = lambda tag, multiple: None
        self.on_read: Callable[[], None] = lambda: None
        # Whether the broker has announced that it stopped reading, as under a memory alarm.
        self.is_blocked = False
        self._partial_frame = b""
        self._message: AmqpMessage | None = None
        self._message_channel = self._missing_body_bytes = 0
        self._body_chunks: list[bytes] = []
        self._forwarded_at = 0.0

    @property
    def has_partial_message(self) -> bool:
        return bool(self._partial_frame) or self._message is not None

    def feed_data(self, data: bytes) -> None:  # type: ignore[override]
        data = self._partial_frame + data
        offset, data_size, message = 0, len(data), self._message
        while offset + _FRAME_PREFIX_BYTES < data_size:
            frame_type, channel, payload_size = _unpack_frame_prefix(data, offset)
            start = offset + _FRAME_PREFIX_BYTES
            end = start + payload_size
            if end >= data_size:
                break
            if frame_type == _FRAME_METHOD and data.startswith(_DELIVER, start):
                message, self._message_channel = _decode_deliver(data, start + len(_DELIVER)), channel
            elif frame_type == _FRAME_METHOD and data.startswith(_ACK, start):
                self.on_confirm(_unpack_delivery_tag(data, start + len(_ACK))[0], bool(data[end - 1]))
            elif message is None or channel != self._message_channel or frame_type == _FRAME_METHOD:
                if frame_type == _FRAME_METHOD:
                    self.is_blocked = _FLOW_CONTROL_METHODS.get(data[start : start + 4], self.is_blocked)
                self._send_to_aiormq(data[offset : end + 1])
            else:
                if frame_type == _FRAME_HEADER:
                    self._missing_body_bytes = _decode_header(data, start, message)
                else:
                    self._body_chunks.append(data[start:end])
                    self._missing_body_bytes -= payload_size
                if not self._missing_body_bytes:
                    message.body = b"".join(self._body_chunks)
                    self._body_chunks.clear()
                    self.on_message(message)
                    message = None
            offset = end + 1
        self._partial_frame, self._message = data[offset:], message
        # A broker sends no heartbeats while it delivers, and aiormq closes a connection that seems silent.
        if self._message_channel and time.monotonic() - self._forwarded_at > _MIN_HEARTBEAT_INTERVAL_S:
            self._send_to_aiormq(_HEARTBEAT_FRAME)
        self.on_read()

    def feed_eof(self) -> None:
        if self._partial_frame:
            self._send_to_aiormq(self._partial_frame)
            self._partial_frame = b""
        super().feed_eof()

    def _send_to_aiormq(self, frame: bytes) -> None:
        self._forwarded_at = time.monotonic()
        super().feed_data(frame)


def _decode_deliver(data: bytes, offset: int) -> AmqpMessage:
    """Decode the arguments of Basic.Deliver: consumer tag, delivery tag, redelivered, exchange, key."""
    offset += 1 + data[offset]
    exchange_end = offset + 10 + data[offset + 9]
    message = AmqpMessage(_unpack_delivery_tag(data, offset)[0], data[offset + 10 : exchange_end])
    try:
        message.routing_key = data[exchange_end + 1 : exchange_end + 1 + data[exchange_end]].decode()
    except UnicodeDecodeError:
        message.is_undecodable = True
    return message


def _decode_header(data: bytes, offset: int, message: AmqpMessage) -> int:
    """Set the properties of `message` from a content header, and return the size of its body.

    The broker has validated the layout. Unused properties are skipped, so their content cannot fail.
    """
    body_size, flags = _unpack_size_and_flags(data, offset)
    offset += 14
    if flags & 0x8000:  # content_type
        offset += 1 + data[offset]
    if flags & 0x4000:  # content_encoding
        offset += 1 + data[offset]
    if flags & 0x2000:  # headers
        offset += 4 + int.from_bytes(data[offset : offset + 4])
    offset += (flags & 0x1800).bit_count()  # delivery_mode, priority
    try:
        if flags & 0x0400:
            start, offset = offset + 1, offset + 1 + data[offset]
            message.correlation_id = data[start:offset].decode()
        if flags & 0x0200:
            start, offset = offset + 1, offset + 1 + data[offset]
            message.reply_to = data[start:offset].decode()
        if flags & 0x0100:
            start, offset = offset + 1, offset + 1 + data[offset]
            message.expiration = data[start:offset].decode()
        if flags & 0x0080:
            start, offset = offset + 1, offset + 1 + data[offset]
            message.message_id = data[start:offset].decode()
        if flags & 0x0010:
            if flags & 0x0040:  # timestamp
                offset += 8
            if flags & 0x0020:  # type
                offset += 1 + data[offset]
            message.user_id = data[offset + 1 : offset + 1 + data[offset]].decode()
    except UnicodeDecodeError:
        message.is_undecodable = True
    return int(body_size)
