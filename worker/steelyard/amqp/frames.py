"""Encodes messages and acknowledgements as AMQP frames, at a fraction of the cost of pamqp's encoder."""

import struct
from functools import lru_cache
from typing import Any

import pamqp.frame
from pamqp.commands import Basic

_FRAME_METHOD, _FRAME_HEADER, _FRAME_BODY, _FRAME_END = 1, 2, 3, b"\xce"
_pack_frame_prefix = struct.Struct(">BHI").pack
_pack_content_header = struct.Struct(">HHQH").pack
_pack_ack_frame = struct.Struct(">BHIIQ?c").pack
_ACK_PAYLOAD_BYTES = 13
_PROPERTY_FLAGS = Basic.Properties.flags
_JSON_CONTENT_TYPE, _PERSISTENT_DELIVERY_MODE = b"\x10application/json", b"\x02"
_REPLY_FLAGS = _PROPERTY_FLAGS["content_type"]
_USER_ID_FLAG = _PROPERTY_FLAGS["user_id"]
_REQUEST_FLAGS = _REPLY_FLAGS + sum(
    _PROPERTY_FLAGS[name]
    for name in ("delivery_mode", "correlation_id", "reply_to", "expiration", "message_id")
)

# The property flags, and the encoded properties in AMQP's order.
EncodedProperties = tuple[int, bytes]


def encode_request_properties(
    message_id: str, reply_to: str, expires_in_s: float, user_id: str | None = None
) -> EncodedProperties:
    """Return the properties of a persistent message whose correlation id is `message_id`."""
    encoded_id, expiration = (
        _encode_short_string(message_id),
        _encode_short_string(str(int(expires_in_s * 1000) + 1)),
    )
    return _REQUEST_FLAGS | (_USER_ID_FLAG if user_id else 0), b"".join(
        (
            _JSON_CONTENT_TYPE,
            _PERSISTENT_DELIVERY_MODE,
            encoded_id,
            _encode_short_string(reply_to),
            expiration,
            encoded_id,
            _encode_short_string(user_id) if user_id else b"",
        )
    )


def encode_properties(**properties: Any) -> EncodedProperties:
    """Return the properties of a persistent JSON message. It uses pamqp's slower, general encoder."""
    encoded = Basic.Properties(content_type="application/json", delivery_mode=2, **properties).marshal()
    return int.from_bytes(encoded[:2]), encoded[2:]


def encode_reply_properties(correlation_id: str | None) -> EncodedProperties:
    if correlation_id is None:
        return _REPLY_FLAGS, _JSON_CONTENT_TYPE
    return _REPLY_FLAGS | _PROPERTY_FLAGS["correlation_id"], _JSON_CONTENT_TYPE + _encode_short_string(
        correlation_id
    )


def encode_message(
    channel_number: int,
    exchange: str,
    routing_key: str,
    properties: EncodedProperties,
    body: bytes,
    max_payload_bytes: int,
) -> list[bytes]:
    """Return byte strings that concatenate to the frames of one publish, each within `max_payload_bytes`."""
    header = _pack_content_header(Basic.frame_id, 0, len(body), properties[0]) + properties[1]
    parts = [
        _encode_publish_frame(channel_number, exchange, routing_key),
        _pack_frame_prefix(_FRAME_HEADER, channel_number, len(header)),
        header,
        _FRAME_END,
    ]
    for offset in range(0, len(body), max_payload_bytes):
        chunk = body[offset : offset + max_payload_bytes]
        parts += (_pack_frame_prefix(_FRAME_BODY, channel_number, len(chunk)), chunk, _FRAME_END)
    return parts


def encode_ack(channel_number: int, delivery_tag: int, *, multiple: bool) -> bytes:
    return _pack_ack_frame(
        _FRAME_METHOD, channel_number, _ACK_PAYLOAD_BYTES, Basic.Ack.index, delivery_tag, multiple, _FRAME_END
    )


def encode_requeue(channel_number: int, delivery_tag: int) -> bytes:
    return pamqp.frame.marshal(Basic.Reject(delivery_tag, requeue=True), channel_number)


@lru_cache(maxsize=1_024)
def _encode_publish_frame(channel_number: int, exchange: str, routing_key: str) -> bytes:
    return pamqp.frame.marshal(Basic.Publish(exchange=exchange, routing_key=routing_key), channel_number)


def _encode_short_string(text: str) -> bytes:
    encoded = text.encode()
    return bytes((len(encoded),)) + encoded
