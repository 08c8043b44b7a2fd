"""Counts how many instances of a request fit, without placing them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from steelyard.engine.conditions import Field
from steelyard.engine.resources.pools import PoolAllocator
from steelyard.engine.rules.context import RequestContext, SharedLimit
from steelyard.engine.rules.groups import GroupMembers
from steelyard.engine.rules.host_fields import FREE_CLASSES
from steelyard.engine.scheduling.shared_limits import HostClass, count_shared_fits
from steelyard.engine.state.columns import Column, Rows
from steelyard.messages import limits

# Tag conditions are evaluated for about this many projected host states at a time.
_PROJECTION_BATCH_SIZE: Final = 65_536
# The limit on projected states times condition characters, about a second. A state has a fixed cost too.
_MAX_PROJECTION_COST: Final = 2e10
_STATE_COST: Final = 400


class FitCounts(NamedTuple):
    """How many instances fit on each valid host, ignoring shared limits, and what limits most hosts."""

    rows: Rows
    counts: Column
    limited_by: str | None
    # False if more may fit on some host.
    is_exact: bool


class TotalFits(NamedTuple):
    """At least `min_count` instances fit in any order of placement, and at most `max_count`."""

    min_count: int
    max_count: float
    limited_by: str | None


def count_fits(
    context: RequestContext,
    rows: Rows,
    max_count: int = limits.INSTANCES_PER_HOST,
    *,
    is_sequential: bool = False,
) -> FitCounts:
    """Count the instances that fit on each valid host in `rows`, up to `max_count`.

    If `is_sequential`, each instance is running before the next is placed, so I/O operations do not add up.
    """
    counts_by_limit: dict[str, Column] = {}
    counts, is_exact = np.full(len(rows), float(max_count)), True
    for allocator in context.allocators:
        bounds = allocator.count_fits(rows, counts)
        counts_by_limit |= bounds.counts_by_limit
        if is_sequential:
            counts_by_limit.pop("max_io_ops_per_host", None)
        is_exact &= bounds.is_exact
        # A valid host fits at least one instance, even if that is a resize in place.
        counts = np.clip(np.min(list(counts_by_limit.values()), axis=0), 1, max_count)
    if context.tag_plan.dynamic_filter_fields:
        counts, is_complete = _apply_tag_limits(context, rows, counts)
        counts_by_limit["tags"], is_exact = counts, is_exact and is_complete
    limiting_index = np.bincount(np.argmin(list(counts_by_limit.values()), axis=0), minlength=1).argmax()
    return FitCounts(rows, counts, list(counts_by_limit)[limiting_index] if len(rows) else None, is_exact)


def count_total_fits(
    context: RequestContext, fit_counts: FitCounts, members: GroupMembers | None
) -> TotalFits:
    """Sum `fit_counts` under the limits of pools, and of `members` if that is a hard anti-affinity group."""
    rows, counts, limited_by, _ = fit_counts
    scopes, scope_limits = np.zeros(len(rows), np.intp), {}
    if members is not None and members.is_hard and not members.is_affinity:
        group_scopes, remaining_counts = (
            members.get_scopes(rows),
            members.group.max_members - members.count_members(rows),
        )
        if (np.bincount(group_scopes, counts)[group_scopes] > remaining_counts).any():
            limited_by = f"group {members.group.name}"
        counts = np.minimum(counts, remaining_counts)
        if members.group.scope != "host":
            scopes = group_scopes
            scope_limits = {
                scope: SharedLimit(frozenset([scope]), int(count), int(count))
                for scope, count in dict(zip(scopes.tolist(), remaining_counts.tolist(), strict=True)).items()
            }
    pool_limits = _PoolLimits(context)
    counts_by_scope = _sum_by_scope_and_pool_set(context, rows, counts, scopes)
    min_count, max_count = count_shared_fits(
        HostClass(count, pool_limits[pool_set] | ({scope_limits[scope]} if scope_limits else set()))
        for scope, counts_by_pool_set in counts_by_scope.items()
        for pool_set, count in counts_by_pool_set.items()
    )
    count_without_pools = sum(
        min(sum(counts_by_pool_set.values()), scope_limits[scope].max_count if scope_limits else np.inf)
        for scope, counts_by_pool_set in counts_by_scope.items()
    )
    return _build_total(
        context, fit_counts, min_count, max_count, "pools" if min_count < count_without_pools else limited_by
    )


def count_fits_by_scope(
    context: RequestContext, fit_counts: FitCounts, members: GroupMembers
) -> dict[int, TotalFits]:
    """Return the total of each scope of `members`, as if the request were limited to that scope."""
    pool_limits, scopes = _PoolLimits(context), members.get_scopes(fit_counts.rows)

    @cache
    def count_scope_fits(counts_by_pool_set: tuple[tuple[int, int], ...]) -> TotalFits:
        context.fleet.deadline.check_expiry()
        min_count, max_count = count_shared_fits(
            HostClass(count, pool_limits[pool_set]) for pool_set, count in counts_by_pool_set
        )
        is_limited_by_pools = min_count < sum(count for _, count in counts_by_pool_set)
        return _build_total(
            context,
            fit_counts,
            min_count,
            max_count,
            "pools" if is_limited_by_pools else fit_counts.limited_by,
        )

    counts_by_scope = _sum_by_scope_and_pool_set(context, fit_counts.rows, fit_counts.counts, scopes)
    return {scope: count_scope_fits(tuple(counts.items())) for scope, counts in counts_by_scope.items()}


def find_scopes_with_capacity(
    context: RequestContext, members: GroupMembers, sizes: Sequence[Mapping[str, int]]
) -> list[int]:
    """Return the scopes whose total free capacity covers `sizes`, which is necessary but not sufficient."""
    hosts = context.fleet.hosts
    rows = np.flatnonzero(hosts.up & hosts.enabled)
    scopes = members.get_scopes(rows)
    has_capacity = np.bincount(scopes) > 0
    for resource_class in {
        resource_class for size in sizes for resource_class in size
    } - context.fleet.pools.served_classes:
        free = np.maximum(context.free_capacity.get_column(hosts.free, resource_class)[rows], 0)
        has_capacity &= np.bincount(scopes, free) >= sum(size.get(resource_class, 0) for size in sizes)
    matching_scopes: list[int] = np.flatnonzero(has_capacity).tolist()
    return matching_scopes


class _PoolLimits(dict[int, frozenset[SharedLimit]]):
    """The limits of each pool set, by its index."""

    def __init__(self, context: RequestContext) -> None:
        super().__init__()
        self._allocator, self._pool_sets = context.get_allocator(PoolAllocator), context.fleet.pools.pool_sets

    def __missing__(self, index: int) -> frozenset[SharedLimit]:
        self[index] = frozenset(
            self._allocator.list_shared_limits(self._pool_sets[index]) if self._allocator else ()
        )
        return self[index]


def _sum_by_scope_and_pool_set(
    context: RequestContext, rows: Rows, counts: Column, scopes: Rows
) -> dict[int, dict[int, int]]:
    set_count = len(context.fleet.pools.pool_sets)
    keys, indices = np.unique(
        scopes * set_count + context.free_capacity.pool_set_indices[rows], return_inverse=True
    )
    sums: defaultdict[int, dict[int, int]] = defaultdict(dict)
    for key, count in zip(keys.tolist(), np.bincount(indices, counts).tolist(), strict=True):
        sums[key // set_count][key % set_count] = int(count)
    return sums


def _build_total(
    context: RequestContext, fit_counts: FitCounts, min_count: int, max_count: int, limited_by: str | None
) -> TotalFits:
    tag_plan = context.tag_plan
    if any(
        FREE_CLASSES.get(field.name) in context.fleet.pools.served_classes
        for field in tag_plan.dynamic_filter_fields
    ):
        # An instance on one host can make another valid or invalid, so only the first is certain to fit.
        return TotalFits(1, np.inf, limited_by)
    return TotalFits(max(min_count, 1), max_count if fit_counts.is_exact else np.inf, limited_by)


def _apply_tag_limits(context: RequestContext, rows: Rows, max_counts: Column) -> tuple[Column, bool]:
    """Return how many instances each host takes before a tag excludes it, and whether that is exact."""
    delta_by_field = {field: -context.resources.get(name, 0) for field, name in FREE_CLASSES.items()}
    delta_by_field |= {"instance_count": 1, "io_ops": 1}
    fields, state_cost = (
        context.tag_plan.tag_index.fields,
        _STATE_COST + context.tag_plan.measure_dynamic_conditions(),
    )
    # For each projected state, the number of instances that were added to its host.
    added_counts = np.zeros(0)

    def read_projected_field(field: Field, state_rows: Rows) -> NDArray[Any]:
        values = fields.read_field(field, state_rows)
        return values + added_counts * delta_by_field[field.name] if field.name in delta_by_field else values

    filters, remaining_cost = (
        context.tag_plan.build_dynamic_filters(read_projected_field),
        _MAX_PROJECTION_COST,
    )
    counts, placed_count, active_indices = np.ones(len(rows)), 1, np.flatnonzero(max_counts > 1)
    while len(active_indices) and remaining_cost > 0:
        context.fleet.deadline.check_expiry()
        active_max_counts = max_counts[active_indices, None]
        step_count = min(
            max(_PROJECTION_BATCH_SIZE // len(active_indices), 1), int(active_max_counts.max()) - placed_count
        )
        steps = np.arange(placed_count, placed_count + step_count, dtype=float)
        state_rows, added_counts = (
            rows[active_indices].repeat(step_count),
            np.tile(steps, len(active_indices)),
        )
        fits = steps < active_max_counts
        for host_filter in filters:
            fits &= host_filter.passes(state_rows).reshape(fits.shape)
        counts[active_indices] += np.logical_and.accumulate(fits, axis=1).sum(axis=1)
        placed_count, remaining_cost = (
            placed_count + step_count,
            remaining_cost - len(state_rows) * state_cost,
        )
        active_indices = active_indices[fits.all(axis=1) & (active_max_counts[:, 0] > placed_count)]
    return counts, not len(active_indices)
