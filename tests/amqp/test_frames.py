import pamqp.frame
import pytest
from pamqp.body import ContentBody
from pamqp.commands import Basic
from pamqp.header import ContentHeader

from steelyard.amqp import frames


@pytest.mark.parametrize(
    ("encoded_properties", "pamqp_properties"),
    [
        (frames.encode_reply_properties(None), {}),
        (frames.encode_reply_properties("é" * 127), {"correlation_id": "é" * 127}),
        (
            frames.encode_request_properties("m-1", "inbox", 2.5),
            {
                "delivery_mode": 2,
                "correlation_id": "m-1",
                "reply_to": "inbox",
                "expiration": "2501",
                "message_id": "m-1",
            },
        ),
    ],
)
def test_encoded_frames_match_pamqp(encoded_properties, pamqp_properties):
    expected = [
        Basic.Publish(exchange="steelyard", routing_key="rpc.admin"),
        ContentHeader(body_size=10, properties=Basic.Properties("application/json", **pamqp_properties)),
        *map(ContentBody, (b"0123", b"4567", b"89")),
    ]
    actual = frames.encode_message(3, "steelyard", "rpc.admin", encoded_properties, b"0123456789", 4)
    assert b"".join(actual) == b"".join(pamqp.frame.marshal(frame, 3) for frame in expected)


@pytest.mark.parametrize("multiple", [False, True])
def test_encoded_ack_matches_pamqp(multiple):
    assert frames.encode_ack(3, 2**40, multiple=multiple) == pamqp.frame.marshal(
        Basic.Ack(2**40, multiple), 3
    )
