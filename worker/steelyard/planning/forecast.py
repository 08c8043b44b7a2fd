"""Forecasts when each flavor stops fitting in each zone, by placing the growth through the engine."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from itertools import accumulate, count, cycle
from random import Random
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import asdict, replace

from steelyard.messages.base import Result
from steelyard.messages.codec import convert_value
from steelyard.messages.errors import InvalidRequest, NoValidHost, QuotaExceeded, Unavailable
from steelyard.messages.history import Decision
from steelyard.messages.placing import Ask, Capacity, SelectDestinations
from steelyard.planning.move_planner import MoveOptions, MovePlanner, ProgressCallback, ignore_progress
from steelyard.planning.snapshot import Snapshot

DAY_S = 86_400
_MAX_SAMPLE_SIZE = 1_000
# After this many refusals in a row, a zone is full.
_MAX_CONSECUTIVE_REFUSALS = 200
# Unlisted usage is assumed to consist of instances of this size.
_UNLISTED_INSTANCE_SIZE = {"VCPU": 4, "MEMORY_MB": 16_384}


class GrowthModel(NamedTuple):
    """`count_added` maps a zone, its instance count and a number of days to the instances added by then."""

    description: str
    count_added: Callable[[str | None, int, int], float]


class Exhaustion(Result):
    """`count` instances of `flavor` fit now. `days`, `date` and `limited_by` are None beyond the horizon."""

    flavor: str
    zone: str | None
    count: int
    days: int | None = None
    date: str | None = None
    limited_by: str | None = None


def build_compound_growth(rate: float, period_days: float, description: str) -> GrowthModel:
    """Return a model in which each zone's instance count grows by the fraction `rate` per period."""
    exponent = math.log1p(rate) / period_days
    return GrowthModel(
        description, lambda _, instance_count, days: instance_count * math.expm1(min(exponent * days, 50))
    )


def build_history_growth(decisions: Sequence[Decision], snapshot: Snapshot) -> GrowthModel:
    """Return a linear model with each zone's net rate of placements in `decisions` (oldest first)."""
    view, net_counts, placed_ids = snapshot.view, Counter[str | None](), set[str]()
    if not decisions or (span_days := (view.now - decisions[0].at) / DAY_S) <= 0:
        raise InvalidRequest("--history: the history is empty; give --growth")
    for decision in decisions:
        row = view.find_row(decision.host) if decision.host else None
        if row is not None and decision.outcome == "placed" and decision.instance not in placed_ids:
            placed_ids.add(decision.instance)
            net_counts[view.get_zone(row)] += 1
        elif row is not None and decision.outcome == "released":
            placed_ids.discard(decision.instance)
            net_counts[view.get_zone(row)] -= 1
    span = f"{span_days:,.1f} days" if span_days >= 1 else f"only {span_days * 24:,.2f} hours"
    description = f"{net_counts.total() / span_days:+,.1f} instances a day, from a history of {span}"
    return GrowthModel(description, lambda zone, _, days: net_counts[zone] / span_days * days)


def estimate_exhaustion(
    snapshot: Snapshot,
    searches: Mapping[str, Mapping[str, Any]],
    zone: str | None,
    growth: GrowthModel,
    horizon_days: int,
    on_progress: ProgressCallback = ignore_progress,
) -> list[Exhaustion]:
    """Return when each request of `searches`, by flavor name, stops fitting in `zone` or in each zone.

    New instances are drawn from those that run in the zone. `snapshot` is modified.
    """
    view, planner = snapshot.view, MovePlanner(snapshot, MoveOptions())
    rows_by_zone: dict[str | None, list[int]] = {}
    for row in np.flatnonzero(view.known).tolist():
        rows_by_zone.setdefault(view.get_zone(row), []).append(row)
    if zone is not None and zone not in rows_by_zone:
        raise InvalidRequest(f"--zone: no host is in zone {zone!r}")
    names: list[str | None] = [zone] if zone else [*sorted(filter(None, rows_by_zone))] or [None]
    zones = [_ZoneForecast(planner, name, rows_by_zone.get(name, []), searches) for name in names]
    if not any(item.instance_count for item in zones):
        raise InvalidRequest("the fleet has no usage to extrapolate; `steelyard simulate` replays a workload")
    day = 0
    while day < horizon_days and any(item.pending for item in zones):
        # The resolution is a day, or 2% of the elapsed time.
        day = min(day + 1 + day // 50, horizon_days)
        for item in zones:
            item.grow_to(int(growth.count_added(item.name, item.instance_count, day)), day)
        on_progress(day, horizon_days)
    return [item.results[flavor] for flavor in searches for item in zones]


class _ZoneForecast:
    def __init__(
        self,
        planner: MovePlanner,
        name: str | None,
        rows: list[int],
        searches: Mapping[str, Mapping[str, Any]],
    ) -> None:
        self.name, self._engine = name, planner.engine
        self.instance_count, asks = _sample_instances(planner, rows)
        self._requests = cycle([asdict(replace(ask, zone=name, group=None)) for ask in asks])
        self._instance_ids = (f"\0forecast {name} {index}" for index in count())
        self._added_count = self._refusal_count = 0
        self.pending = {
            flavor: convert_value({**search, "zone": name}, Capacity) for flavor, search in searches.items()
        }
        self.results = {
            flavor: Exhaustion(flavor, name, self._engine.execute("capacity", request).count)
            for flavor, request in self.pending.items()
        }
        self._record_exhausted_flavors(0)

    def grow_to(self, added_count: int, day: int) -> None:
        """Place instances until `added_count` have been requested, and record what no longer fits."""
        has_changed = False
        while self.pending and self.instance_count and self._added_count < added_count:
            if self._refusal_count == _MAX_CONSECUTIVE_REFUSALS:
                break
            self._added_count += 1
            instance_id = next(self._instance_ids)
            try:
                self._engine.execute(
                    "select_destinations",
                    SelectDestinations(instances=(instance_id,), **next(self._requests)),
                )
            except NoValidHost, QuotaExceeded:
                self._refusal_count += 1
            else:
                self._engine.mark_instance_running(instance_id)
                self._refusal_count, has_changed = 0, True
        if has_changed:
            self._record_exhausted_flavors(day)

    def _record_exhausted_flavors(self, day: int) -> None:
        for flavor, request in list(self.pending.items()):
            try:
                fields: dict[str, Any] = asdict(request) | {"instances": ("\0forecast",), "dry_run": True}
                self._engine.execute("select_destinations", SelectDestinations(**fields))
            except NoValidHost, QuotaExceeded, Unavailable:
                result = self.results[flavor]
                today = datetime.fromtimestamp(self._engine.view.now, UTC).date()
                result.days, result.date = day, (today + timedelta(days=day)).isoformat()
                result.limited_by = self._engine.execute("capacity", request).limited_by
                del self.pending[flavor]


def _sample_instances(planner: MovePlanner, rows: list[int]) -> tuple[int, list[Ask]]:
    """Return the number of instances on the hosts `rows`, and the requests of a seeded sample of them."""
    start_indices = [0, *accumulate(map(planner.view.count_primary_instances, rows))]
    listed_count = start_indices[-1]

    def build_ask(index: int) -> Ask:
        row_index = bisect_right(start_indices, index) - 1
        instances = [
            item for item in planner.resolver.list_instances(rows[row_index]) if item.row == rows[row_index]
        ]
        return planner.build_preview(instances[index - start_indices[row_index]]).ask

    unlisted_usage = Counter[str]()
    for row in rows:
        unlisted_usage.update(planner.snapshot.get_unlisted_usage(row))
    unlisted_count = max(unlisted_usage[name] // amount for name, amount in _UNLISTED_INSTANCE_SIZE.items())
    unlisted_ask = Ask(
        resources={name: round(amount / max(unlisted_count, 1)) for name, amount in unlisted_usage.items()}
    )
    total_count = listed_count + unlisted_count
    return total_count, [
        build_ask(index) if index < listed_count else unlisted_ask
        for index in Random(0).sample(range(total_count), min(total_count, _MAX_SAMPLE_SIZE))
    ]
