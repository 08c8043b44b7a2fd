"""The only changes to aiormq's and pamqp's internals. pyproject.toml pins the versions that they fit.

pamqp raises on a routing key or property that it cannot decode, such as a `correlation_id` that is not
UTF-8. aiormq then closes the connection or the channel before any callback runs, which requeues every
other message in flight. `AmqpChannel` decodes its own deliveries; a plain aio-pika consumer needs this.
"""

from functools import cache

from pamqp.commands import Basic
from pamqp.header import ContentHeader

# Replaces `content_type` or the routing key. No publisher can send it, because it is over 255 bytes.
UNDECODABLE_SENTINEL = "undecodable" * 24


@cache
def patch_frame_decoder() -> None:
    """Make pamqp substitute the sentinel, in the whole process. Raises AttributeError if a member is gone."""
    original_unmarshal_header, original_unmarshal_deliver = ContentHeader.unmarshal, Basic.Deliver.unmarshal

    def unmarshal_header(self: ContentHeader, data: bytes) -> None:
        try:
            original_unmarshal_header(self, data)
        except Exception:
            self.properties = Basic.Properties(content_type=UNDECODABLE_SENTINEL)

    def unmarshal_deliver(self: Basic.Deliver, data: bytes) -> None:
        try:
            original_unmarshal_deliver(self, data)
        except ValueError:
            # The routing key is the last argument, so the tags have been read.
            self.routing_key = UNDECODABLE_SENTINEL

    ContentHeader.unmarshal = unmarshal_header  # type: ignore[method-assign]
    Basic.Deliver.unmarshal = unmarshal_deliver  # type: ignore[method-assign, assignment]
