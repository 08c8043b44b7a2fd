"""The reader against frames that pamqp encodes."""

import asyncio
import time
from datetime import UTC, datetime
from itertools import batched

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pamqp.body import ContentBody
from pamqp.commands import Basic, Channel, Connection
from pamqp.frame import marshal
from pamqp.header import ContentHeader
from pamqp.heartbeat import Heartbeat

from steelyard.amqp.reader import AmqpMessage, DeliveryReader

USED_PROPERTIES = ("correlation_id", "reply_to", "expiration", "message_id", "user_id")
SHORT_STRINGS = st.text(min_size=1, max_size=60)
PROPERTIES = st.fixed_dictionaries(
    {},
    optional=dict.fromkeys(
        (*USED_PROPERTIES, "content_type", "content_encoding", "message_type"), SHORT_STRINGS
    )
    | {
        "headers": st.just({"x-delivery-count": 3, "nested": {"list": [1, "a"]}}),
        "delivery_mode": st.just(2),
        "priority": st.integers(0, 9),
        "timestamp": st.just(datetime(2020, 1, 1, tzinfo=UTC)),
    },
)
HEARTBEAT = Heartbeat().marshal()


def encode_delivery(tag, routing_key, body, interleaved_frame=b"", **properties):
    frames = [
        Basic.Deliver("consumer", tag, False, "steelyard", routing_key),
        ContentHeader(body_size=len(body), properties=Basic.Properties(**properties)),
        *(ContentBody(bytes(chunk)) for chunk in batched(body, 16, strict=False)),
    ]
    return b"".join(interleaved_frame + marshal(frame, 1) for frame in frames)


async def read_chunks(chunks):
    """Return the decoded messages, and the bytes that are left to aiormq."""
    reader, messages = DeliveryReader(), []
    reader.on_message = messages.append
    for chunk in chunks:
        reader.feed_data(bytes(chunk))
    reader.feed_eof()
    return messages, await reader.read()


@given(
    st.lists(st.tuples(st.integers(1, 2**62), SHORT_STRINGS, st.binary(max_size=70), PROPERTIES), max_size=4),
    st.integers(1, 600),
    st.sampled_from([b"", marshal(Channel.OpenOk(), 2)]),
)
def test_deliveries_are_decoded_however_the_stream_is_split(deliveries, chunk_size, other_frame):
    stream = b"".join(
        encode_delivery(tag, key, body, other_frame, **properties)
        for tag, key, body, properties in deliveries
    )
    messages, forwarded = asyncio.run(read_chunks(batched(stream, chunk_size, strict=False)))
    assert messages == [
        AmqpMessage(tag, b"steelyard", key, *map(properties.get, USED_PROPERTIES), body)
        for tag, key, body, properties in deliveries
    ]
    assert forwarded.replace(HEARTBEAT, b"") == other_frame * (stream.count(other_frame))


@pytest.mark.parametrize("field", ["routing_key", "content_type", *USED_PROPERTIES])
async def test_only_used_fields_must_be_utf8(field):
    fields = {"routing_key": "key", field: "INVALID"}
    invalid_delivery = encode_delivery(1, body=b"a", **fields).replace(b"INVALID", b"\xff" * 7)
    messages, _ = await read_chunks([invalid_delivery + encode_delivery(2, "key", b"b")])
    assert [(message.body, message.is_undecodable) for message in messages] == [
        (b"a", field != "content_type"),
        (b"b", False),
    ]


async def test_deliveries_count_as_heartbeats(monkeypatch):
    def generate_chunks():
        for tag in (1, 2, 3):
            monkeypatch.setattr(time, "monotonic", lambda tag=tag: 10.0 * tag)
            yield encode_delivery(tag, "key", b"")
        monkeypatch.undo()

    assert (await read_chunks(generate_chunks()))[1] == HEARTBEAT * 3


async def test_blocked_state_follows_the_broker():
    reader = DeliveryReader()
    for frame, expected in [
        (Connection.Blocked(), True),
        (Heartbeat(), True),
        (Connection.Unblocked(), False),
    ]:
        reader.feed_data(marshal(frame, 0))
        assert reader.is_blocked == expected


async def test_reply_in_another_protocol_reaches_aiormq():
    assert await read_chunks([b"HTTP/1.1 400 Bad Request\r\n"]) == ([], b"HTTP/1.1 400 Bad Request\r\n")
