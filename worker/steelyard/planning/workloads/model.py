"""Arrivals on a clock that starts at 0."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from steelyard.messages.errors import InvalidRequest
from steelyard.messages.placing import Ask

MAX_ARRIVALS = 1_000_000
MAX_DURATION_S = 10 * 365 * 86_400
TIME_UNITS = {"days": 86_400, "hours": 3_600, "minutes": 60, "seconds": 1}


class Arrival(NamedTuple):
    """One request. With no `lifetime` its instances stay to the end."""

    timestamp: float
    ask: Ask
    lifetime: float | None = None
    instance_count: int = 1
    preempt: bool = False
    reservation: str | None = None


@dataclass(frozen=True)
class Workload:
    """`replaced_instances` are those of the fleet that the arrivals duplicate. `notes` list assumptions."""

    source: str
    arrivals: Sequence[Arrival]
    replaced_instances: Sequence[str] = ()
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not self.arrivals:
            raise InvalidRequest("there is nothing to place")
        if self.instance_count > MAX_ARRIVALS:
            raise InvalidRequest(f"a workload may have at most {MAX_ARRIVALS:,} instances")
        if self.duration_s > MAX_DURATION_S:
            raise InvalidRequest("a workload may last ten years at most")

    @cached_property
    def instance_count(self) -> int:
        return sum(arrival.instance_count for arrival in self.arrivals)

    @cached_property
    def duration_s(self) -> float:
        return max(arrival.timestamp for arrival in self.arrivals)


def select_time_unit(duration_s: float) -> str:
    """Return the largest of TIME_UNITS in which `duration_s` is at least 3."""
    return next((unit for unit, seconds in TIME_UNITS.items() if duration_s >= 3 * seconds), "seconds")
