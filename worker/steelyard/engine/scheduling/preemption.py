"""Bounds the cost of preempting on each host, and selects the victims on one host."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence

import numpy as np

from steelyard.engine.rules.base import apply_filters
from steelyard.engine.scheduling.candidates import CostBounds, Victim
from steelyard.engine.scheduling.pipeline import HostConstraints, Pipeline
from steelyard.engine.state.columns import Column, Rows
from steelyard.engine.state.device_table import DeviceTable
from steelyard.engine.state.preemptible import DEVICE_SLOTS, MAX_LEVELS
from steelyard.engine.state.request_histogram import normalize_entry


def compute_cost_bounds(
    pipeline: Pipeline, constraints: HostConstraints, priority_limit: float
) -> CostBounds:
    """Return the hosts on which victims with a priority below `priority_limit` might free enough."""
    context, fleet = pipeline.context, pipeline.context.fleet
    table, size = fleet.preemptible, fleet.hosts.size
    table.refresh(size, fleet.deadline)
    is_anti_affinity = constraints.members is not None and not constraints.members.is_affinity
    filters = [host_filter for host_filter in pipeline.list_filters(constraints) if not host_filter.is_static]
    rows = apply_filters(
        (pipeline.get_static_mask() & (table.priorities[0] < priority_limit)).nonzero()[0],
        # No victim changes the verdict of these.
        [
            host_filter
            for host_filter in filters
            if host_filter.kind in ("named", "limit", "metric")
            or (host_filter.kind == "group" and not is_anti_affinity)
        ],
    )
    deficits = {
        name: amount - context.free_capacity.build_free_reader(name)(rows)
        for name, amount in context.resources.items()
    }
    if context.move_source:
        for name, deficit in deficits.items():
            # The instance may hold part of the amount already.
            deficit -= sum(
                amount for (_, pooled), amount in context.move_source.pool_usage.items() if pooled == name
            )
            deficit[rows == context.move_source.row] = 0
    if device_filters := [host_filter for host_filter in filters if host_filter.kind == "device"]:
        lacks_devices = np.isin(rows, apply_filters(rows, device_filters), invert=True)
        # Each device that an exclusive entry lacks has at least one slot to free.
        exclusive_count = sum(
            entry.count for entry in context.ask.devices or () if normalize_entry(entry).exclusive
        )
        missing_counts = exclusive_count - _count_unused_devices(fleet.hosts.devices, rows)
        deficits[DEVICE_SLOTS] = np.where(lacks_devices, np.maximum(missing_counts, 1.0), 0.0)
    deficits = {name: deficit for name, deficit in deficits.items() if len(rows) and deficit.max() > 0}
    return _find_lowest_levels(pipeline, rows, deficits, priority_limit)


def _count_unused_devices(table: DeviceTable, rows: Rows) -> Rows:
    table.flush_updates()
    is_unused = table.states.get_cached_values("is_unused", lambda batch: batch.free[0] == batch.size[0])
    counts: Rows = is_unused.take(table.state_indices.take(rows, axis=1)).sum(axis=0)
    return counts


def _find_lowest_levels(
    pipeline: Pipeline, rows: Rows, deficits: dict[str, Column], priority_limit: float
) -> CostBounds:
    table = pipeline.context.fleet.preemptible
    priorities, counts = np.full(len(rows), math.inf), np.ones(len(rows))
    indices = np.arange(len(rows))
    for level in range(MAX_LEVELS):
        level_rows = rows.take(indices)
        level_priorities = table.priorities[level].take(level_rows)
        is_allowed = level_priorities < priority_limit
        is_enough, level_counts = is_allowed.copy(), np.ones(len(indices))
        for name, deficit in deficits.items():
            level_deficit = deficit.take(indices)
            if name not in table.totals:
                is_enough &= level_deficit <= 0
                continue
            is_enough &= table.totals[name][level].take(level_rows) >= level_deficit
            maxima = np.maximum(table.maxima[name][level].take(level_rows), 1)
            np.maximum(level_counts, level_deficit / maxima, out=level_counts)
        found_indices = indices[is_enough]
        priorities[found_indices], counts[found_indices] = (
            level_priorities[is_enough],
            level_counts[is_enough],
        )
        if not len(indices := indices[is_allowed & ~is_enough]):
            break
    is_possible = priorities < math.inf
    return CostBounds(rows[is_possible], priorities[is_possible], np.ceil(counts[is_possible]))


def select_victims(
    victims: Sequence[Victim], deficits: dict[str, float], fits_without: Callable[[Sequence[Victim]], bool]
) -> list[Victim] | None:
    """Return an irreducible set of `victims` with the lowest possible highest priority, or None.

    `victims` are in order of preference, and `deficits` are the amounts by class that the host lacks.
    `fits_without` runs the filters as if its argument were gone; it is false for no victims.
    """
    priorities = sorted({victim.priority for victim in victims})
    prefixes: dict[int, list[Victim] | None] = {}

    def has_prefix(max_priority: int) -> bool:
        allowed_victims = [victim for victim in victims if victim.priority <= max_priority]
        prefixes[max_priority] = _find_sufficient_prefix(allowed_victims, deficits, fits_without)
        return prefixes[max_priority] is not None

    level = bisect_left(
        priorities,
        True,
        key=lambda priority: (
            _count_covering_victims([victim for victim in victims if victim.priority <= priority], deficits)
            is not None
        ),
    )
    if level < len(priorities) and not has_prefix(priorities[level]):
        level = bisect_left(priorities, True, level + 1, key=has_prefix)
    if level == len(priorities):
        return None
    selected = prefixes[priorities[level]] or []
    # The last is necessary, since the prefix is the shortest. Spare the others, highest priority first.
    for victim in sorted(selected[-2::-1], key=lambda victim: -victim.priority):
        others = [other for other in selected if other is not victim]
        if _count_covering_victims(others, deficits) is not None and fits_without(others):
            selected = others
    return selected


def get_class_amount(victim: Victim, resource_class: str) -> int:
    """Return how much of `resource_class` the victim frees, on its host and in pools."""
    return sum([amounts.get(resource_class, 0) for amounts in victim.usage.values()])


def _find_sufficient_prefix(
    victims: list[Victim], deficits: dict[str, float], fits_without: Callable[[Sequence[Victim]], bool]
) -> list[Victim] | None:
    """Return the shortest prefix of `victims` that frees enough, or None."""
    min_count = _count_covering_victims(victims, deficits)
    if min_count is None:
        return None
    if fits_without(victims[:min_count]):
        return victims[:min_count]
    if min_count == len(victims) or not fits_without(victims):
        return None
    return victims[
        : bisect_left(
            range(len(victims)), True, min_count + 1, key=lambda count: fits_without(victims[:count])
        )
    ]


def _count_covering_victims(victims: Sequence[Victim], deficits: dict[str, float]) -> int | None:
    """Return the length, at least 1, of the shortest prefix whose amounts cover `deficits`, or None."""
    remaining = deficits
    for count, victim in enumerate(victims, 1):
        remaining = {
            name: rest
            for name, deficit in remaining.items()
            if (rest := deficit - get_class_amount(victim, name)) > 0
        }
        if not remaining:
            return count
    return None
