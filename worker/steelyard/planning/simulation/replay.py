"""Replays a workload through an engine, on a simulated clock."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from msgspec.structs import asdict

from steelyard.engine.api import Engine
from steelyard.messages.base import Result
from steelyard.messages.errors import NoValidHost, QuotaExceeded
from steelyard.messages.placing import Ask, Release, SelectDestinations, Selections
from steelyard.planning.simulation.sampling import Sample, Sampler
from steelyard.planning.workloads.model import Workload

# A claim is listed by its host, and stops counting as I/O, this long after it is made.
BUILD_DURATION_S = 60.0
_SAMPLE_COUNT = 120


class RejectionSummary(Result):
    """The refusals of one flavor or size. `last` is the message of the last one."""

    size: str
    instances: int
    last: str


class WorkloadReplay:
    def __init__(
        self,
        engine: Engine,
        workload: Workload,
        on_arrival: Callable[[int], object],
        place_request: Callable[[SelectDestinations], Selections] | None = None,
    ) -> None:
        """`on_arrival` receives each request's instance count. `place_request` disables sampling."""
        self._engine, self._workload, self._on_arrival = engine, workload, on_arrival
        self._place_request = place_request or partial(engine.execute, "select_destinations")
        asks = (arrival.ask for arrival in workload.arrivals)
        self._sampler = None if place_request else Sampler(engine.view, asks)
        self._start_time, self._elapsed_s = engine.view.now, 0.0
        self._placed_indices: set[int] = set()
        self.refused_count = self.preempted_count = 0
        self.first_refusal_at: float | None = None
        self.rejections_by_size: dict[str, RejectionSummary] = {}
        self.samples: list[Sample] = []

    def run_events(self) -> None:
        for timestamp, _, index, handle_event in sorted(self._iter_events(), key=lambda event: event[:3]):
            self._elapsed_s = timestamp
            self._engine.advance_time(self._start_time + self._elapsed_s)
            handle_event(index)

    def _iter_events(self) -> Iterator[tuple[float, int, int, Callable[[int], None]]]:
        """Yield time, priority, index and handler. At equal times, departures precede arrivals."""
        arrivals, duration_s = self._workload.arrivals, self._workload.duration_s
        for index, (timestamp, _, lifetime, *_) in enumerate(arrivals):
            yield timestamp, 1, index, self._handle_arrival
            if timestamp + BUILD_DURATION_S <= duration_s and (
                lifetime is None or lifetime > BUILD_DURATION_S
            ):
                yield timestamp + BUILD_DURATION_S, 0, index, self._handle_build_completion
            if lifetime is not None and timestamp + lifetime <= duration_s:
                yield (
                    timestamp + lifetime,
                    int(timestamp + lifetime == timestamp),
                    index,
                    self._handle_departure,
                )
        if duration_s:
            yield from (
                (duration_s * (sample_index / _SAMPLE_COUNT), 2, sample_index, self._record_sample)
                for sample_index in range(_SAMPLE_COUNT + 1)
            )
        else:
            sample_indices = np.unique(np.linspace(0, len(arrivals) - 1, _SAMPLE_COUNT, dtype=int)).tolist()
            yield from ((0.0, 1, index, self._record_sample) for index in sample_indices)

    def _build_instance_ids(self, index: int) -> tuple[str, ...]:
        return tuple(
            f"simulated-{index + 1}.{instance_index + 1}"
            for instance_index in range(self._workload.arrivals[index].instance_count)
        )

    def _handle_arrival(self, index: int) -> None:
        _, ask, _, instance_count, preempt, reservation = self._workload.arrivals[index]
        try:
            instance_ids = self._build_instance_ids(index)
            request = SelectDestinations(
                instances=instance_ids, preempt=preempt, reservation=reservation, **asdict(ask)
            )
            selections = self._place_request(request).selections
            if victim_ids := {name for selection in selections for name in selection.preempted or ()}:
                self._engine.execute("release", Release(tuple(sorted(victim_ids))))
                self.preempted_count += len(victim_ids)
            self._placed_indices.add(index)
        except (NoValidHost, QuotaExceeded) as error:
            size = _format_size(ask)
            summary = self.rejections_by_size.setdefault(size, RejectionSummary(size, 0, ""))
            summary.instances += instance_count
            summary.last = str(error)
            self.refused_count += instance_count
            if self.first_refusal_at is None:
                self.first_refusal_at = self._get_position(index)
        self._on_arrival(instance_count)

    def _handle_build_completion(self, index: int) -> None:
        for name in self._build_instance_ids(index) if index in self._placed_indices else ():
            self._engine.mark_instance_running(name)

    def _handle_departure(self, index: int) -> None:
        if index in self._placed_indices:
            self._engine.execute("release", Release(self._build_instance_ids(index)))

    def _record_sample(self, index: int) -> None:
        self._engine.run_maintenance()
        if self._sampler:
            self.samples.append(self._sampler.take_sample(self._get_position(index), self.refused_count))

    def _get_position(self, index: int) -> float:
        """Return the elapsed seconds, or the request's number if all arrive at once."""
        return self._elapsed_s if self._workload.duration_s else index + 1.0


def _format_size(ask: Ask) -> str:
    amounts = [f"{name}={amount}" for name, amount in (ask.resources or {}).items()]
    if ask.devices:
        amounts.append(f"devices={sum(entry.count for entry in ask.devices)}")
    return (ask.labels or {}).get("flavor") or " ".join(amounts)
