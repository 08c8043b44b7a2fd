"""Events that workers publish to subscribers."""

from typing import Final

from msgspec import Struct

EVENTS_EXCHANGE: Final = "steelyard.events"
PREEMPTED_KEY: Final = "preempted"
_MAX_ROUTING_KEY_BYTES: Final = 255


class Preemption(Struct):
    """`instance` must be stopped and released, so that `preempted_by` can start on `host`."""

    instance: str
    project: str | None
    host: str
    preempted_by: str
    at: float


def build_preemption_key(project: str | None) -> str:
    """Return the routing key of the preemptions of `project`, truncated to AMQP's limit."""
    key = f"{PREEMPTED_KEY}.{project}" if project else PREEMPTED_KEY
    return key.encode()[:_MAX_ROUTING_KEY_BYTES].decode(errors="ignore")
