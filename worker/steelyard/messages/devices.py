"""How a request asks for shares of devices."""

import re
from functools import lru_cache
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta

from steelyard.messages import limits
from steelyard.messages.base import DeviceNames, Positive, Strict

DevicePolicy = Literal["defrag", "binpack", "spread"]
DeviceHostPolicy = Literal["binpack", "spread"]


class DeviceEntry(Strict, frozen=True):
    """One container's requirement: `count` different devices, with this much of each."""

    count: Annotated[int, Meta(ge=1, le=limits.DEVICES_PER_HOST)] = 1
    memory_mb: Positive | None = None
    memory_percent: Annotated[float, Meta(gt=0, le=100)] | None = None
    cores: Annotated[int, Meta(ge=0, le=100)] | None = None
    exclusive: bool = False
    same_numa: bool = False
    models: DeviceNames = ()
    exclude_models: DeviceNames = ()
    ids: DeviceNames = ()
    exclude_ids: DeviceNames = ()

    def __post_init__(self) -> None:
        if self.memory_mb is not None and self.memory_percent is not None:
            raise ValueError("give memory_mb or memory_percent, not both")


DeviceEntries = Annotated[tuple[DeviceEntry, ...], Meta(max_length=limits.DEVICE_ENTRIES)]


class DeviceWeights(NamedTuple):
    slot: int
    core: int
    memory: int


@lru_cache(maxsize=256)
def parse_device_weights(text: str, field: str = "device_weights") -> DeviceWeights:
    """Read `slot=1,core=1,memory=3`; raise ValueError, naming `field`, for anything else."""
    terms = [re.fullmatch(r"\s*(slot|core|memory)\s*=\s*([0-9]{1,9})\s*", term) for term in text.split(",")]
    weights = {term[1]: int(term[2]) for term in terms if term}
    if len(terms) != 3 or len(weights) != 3 or not any(weights.values()):
        raise ValueError(
            f"{field}: expected the form slot=1,core=1,memory=3 (each term once, whole numbers, "
            f"none negative, not all zero), got {text[:80]!r}"
        )
    return DeviceWeights(**weights)
