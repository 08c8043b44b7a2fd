"""Which requests wait for capacity, and in which order they are retried."""

from msgspec.structs import replace

from steelyard.messages.codec import encode_message
from steelyard.messages.errors import Error, NoValidHost, QuotaExceeded
from steelyard.messages.placing import SelectDestinations


def is_capacity_error(error: Error) -> bool:
    """Return whether freed capacity could make the same request succeed."""
    return isinstance(error, NoValidHost | QuotaExceeded)


def get_retry_order(request: SelectDestinations, arrived_at: float) -> tuple[int, float]:
    """Return a sort key: the highest priority first, and then the oldest."""
    return -(request.priority or 0), arrived_at


def compute_signature(request: SelectDestinations) -> bytes:
    """Return a key that is equal for two requests if a rejection of one implies that of the other."""
    instances = request.instances if request.move else ("",) * len(request.instances)
    return encode_message(replace(request, instances=instances, wait_s=0))
