"""Assigns shared storage and network pools to a request."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Final, Self

import numpy as np

from steelyard.engine.resources.pool_search import PoolSearch, StepLimitError
from steelyard.engine.rules.base import SEARCH_LIMIT, Filter
from steelyard.engine.rules.context import (
    FitBounds,
    PoolAmounts,
    PoolRequirement,
    RequestContext,
    SharedLimit,
    drop_zero_amounts,
)
from steelyard.engine.rules.tag_plan import describe_strategy
from steelyard.engine.state.columns import ALL_ROWS, Column, Mask, Rows
from steelyard.engine.state.pools import PoolSet, SharedPool
from steelyard.engine.state.records import HostAllocation
from steelyard.engine.state.transaction import Transaction
from steelyard.messages.placing import RankedHost
from steelyard.messages.reports import PoolUse

# The search steps for one set of pools. A typical request takes fewer than ten.
_MAX_SEARCH_STEPS: Final = 100_000
# One pass over all sets shares this many; when they are spent, each further set gets the minimum.
_MAX_TOTAL_STEPS: Final = 300_000
_MIN_SEARCH_STEPS: Final = 2_000

PoolAssignment = list[tuple[PoolRequirement, SharedPool]]


class PoolAllocator:
    def __init__(self, context: RequestContext, requirements: list[PoolRequirement]) -> None:
        """`requirements` excludes the classes of `context.resources` that are not pinned."""
        pools, resources = context.fleet.pools, context.resources
        self._pools, self._free_capacity, self._tag_plan = pools, context.free_capacity, context.tag_plan
        self._requirements = requirements
        self._existing_usage: PoolAmounts = (
            context.move_source.pool_usage if context.move_source else Counter()
        )
        pinned_classes = {
            name for requirement in requirements if requirement.is_implicit for name in requirement.resources
        }
        self._implicit_requirements = {
            name: PoolRequirement({name: amount}, is_implicit=True) for name, amount in resources.items()
        }
        for name in pinned_classes:
            del self._implicit_requirements[name]
        self._total_required = sum(
            (
                Counter(requirement.resources)
                for requirement in (*requirements, *self._implicit_requirements.values())
            ),
            Counter[str](),
        )
        self._deadline, self._journal = context.fleet.deadline, context.fleet.hosts.journal
        # By pool set: the weight of the assigned pools' tags, or NaN if no assignment was found.
        self._set_scores = np.full(len(pools.pool_sets), np.nan)
        self._is_set_undetermined = np.zeros(len(pools.pool_sets), bool)
        # The same by host. `refresh_assignments` updates them in place.
        self._host_scores = np.zeros(context.fleet.hosts.size)
        self._fit_mask = np.zeros(context.fleet.hosts.size, bool)
        self._fits_all_by_pool = [self._fits_all_requirements(pool) for pool in pools.by_index]
        self._journal_position, self._version = pools.journal.end, 0
        self._has_searched = False
        self._stale_set_indices = set(range(len(pools.pool_sets)))

    @classmethod
    def from_context(cls, context: RequestContext) -> Self | None:
        if context.move_source:
            requirements = list(context.move_source.pool_requirements)
        else:
            requirements = [
                PoolRequirement(drop_zero_amounts(entry.resources), entry.kind, entry.name)
                for entry in context.ask.pools or ()
            ]
        if requirements or not context.fleet.pools.served_classes.isdisjoint(context.resources):
            return cls(context, requirements)
        return None

    def build_filters(self) -> Iterator[Filter]:
        def list_parts() -> tuple[Filter, Filter]:
            self.refresh_assignments()
            is_determined = ~self._is_set_undetermined[self._free_capacity.pool_set_indices]
            return (
                Filter(
                    "pool", is_determined.take, "exceed the step limit of the pool search", name=SEARCH_LIMIT
                ),
                Filter("pool", self._check_fit, "lack room in a pool", self._format_rejection_detail),
            )

        yield Filter(
            "pool",
            self._check_fit,
            "",
            minimum=(self._fit_mask, 1),
            refresh=self.refresh_assignments,
            list_parts=list_parts,
        )

    def allocate(self, transaction: Transaction, row: int, allocation: HostAllocation) -> None:
        for requirement, pool in self._get_host_assignment(row):
            transaction.limits[self._pools.build_counter_key(pool.name)] = pool.limits
            if requirement.is_implicit:
                pool_by_class = dict.fromkeys(requirement.resources, pool.name)
                allocation.pool_by_class = (allocation.pool_by_class or {}) | pool_by_class
            else:
                allocation.pools += (PoolUse(pool.name, dict(requirement.resources)),)

    def count_fits(self, rows: Rows, max_counts: Column) -> FitBounds:
        """Pools limit the total over several hosts, not the count on one."""
        return FitBounds({})

    def explain_host(self, row: int, ranked_host: RankedHost) -> None:
        assignment = self._get_host_assignment(row)
        ranked_host.pools = tuple(
            PoolUse(pool.name, dict(requirement.resources)) for requirement, pool in assignment
        )
        ranked_host.notes += [
            f"pool {name} has {describe_strategy(strategy)}"
            for name in dict.fromkeys(pool.name for _, pool in assignment)
            for strategy, tag in self._tag_plan.pool_strategies
            if strategy.weight and name in tag.members
        ]

    def get_tag_scores(self) -> Column:
        """Return, by host, the weight of the assigned pools' tags, as of `refresh_assignments`."""
        return self._host_scores

    def refresh_assignments(self) -> int:
        """Search again where pools have changed. Return a version that rises when a host's result does."""
        pools, stale_indices = self._pools, self._stale_set_indices
        if self._journal_position != pools.journal.end:
            for pool in pools.get_dirty_pools(self._journal_position):
                fits_all = self._fits_all_requirements(pool)
                if not (fits_all and self._fits_all_by_pool[pool.index]):
                    stale_indices.update(pool.pool_set_indices)
                self._fits_all_by_pool[pool.index] = fits_all
            self._journal_position = pools.journal.end
        if not stale_indices:
            return self._version
        # The deadline may interrupt the loop, so nothing is kept until it ends.
        scores, remaining_steps = self._set_scores.copy(), _MAX_TOTAL_STEPS
        for index in sorted(stale_indices):
            self._deadline.check_expiry()
            max_steps = max(min(remaining_steps, _MAX_SEARCH_STEPS), _MIN_SEARCH_STEPS)
            search = self._create_search(pools.pool_sets[index], max_steps)
            try:
                assignment, self._is_set_undetermined[index] = (
                    self._run_search(pools.pool_sets[index], search),
                    False,
                )
            except StepLimitError:
                assignment, self._is_set_undetermined[index] = None, True
            remaining_steps -= max_steps - search.remaining_steps
            scores[index] = np.nan if assignment is None else self._compute_tag_score(assignment)
        stale_indices.clear()
        if not np.array_equal(scores, self._set_scores, equal_nan=True):
            self._set_scores, self._version = scores, self._version + 1
            scores.take(self._free_capacity.pool_set_indices, out=self._host_scores)
            np.isfinite(self._host_scores, out=self._fit_mask)
            if self._has_searched:
                self._journal.touch_blocks(ALL_ROWS)
        self._has_searched = True
        return self._version

    def list_shared_limits(self, pool_set: PoolSet) -> list[SharedLimit]:
        """Return the limits that the pools of `pool_set` put on the number of instances."""
        requirements = [
            (requirement.resources, set(self._list_fitting_pools(requirement, pool_set)))
            for requirement in self._list_requirements(pool_set)
            if any(requirement.resources.values())
        ]
        shared_limits = []
        for amounts, pools in requirements:
            # The requirements that can take the same class from the same pool, this one included.
            competitors = [
                (other_amounts, other_pools)
                for other_amounts, other_pools in requirements
                if other_pools & pools and other_amounts.keys() & amounts.keys()
            ]
            totals = {name: sum(other.get(name, 0) for other, _ in competitors) for name in amounts}
            min_count = max_count = sum(_count_pool_fits(pool, totals) for pool in pools)
            if len(competitors) > 1 and (len(pools) > 1 or any(other != pools for _, other in competitors)):
                # One instance can use up a different class in each of several pools.
                min_count //= min(len(totals), len(pools))
                max_count = sum(_count_pool_fits(pool, amounts) for pool in pools)
            counters = frozenset((pool.name, name) for pool in pools for name in amounts)
            shared_limits.append(SharedLimit(counters, min_count, max_count))
        return shared_limits

    def _check_fit(self, rows: Rows | slice) -> Mask:
        self.refresh_assignments()
        return self._fit_mask[rows]

    def _get_host_assignment(self, row: int) -> PoolAssignment:
        pool_set = self._pools.pool_sets[self._free_capacity.pool_set_indices.item(row)]
        return self._run_search(pool_set, self._create_search(pool_set, _MAX_SEARCH_STEPS)) or []

    def _create_search(self, pool_set: PoolSet, max_steps: int) -> PoolSearch:
        amounts, candidates, available = [], [], {}
        for requirement in self._list_requirements(pool_set):
            pools = self._list_allowed_pools(requirement, pool_set)
            amounts.append(requirement.resources)
            candidates.append([pool.name for pool in pools])
            for pool in pools:
                for name in requirement.resources:
                    available[pool.name, name] = self._get_available(pool, name)
        return PoolSearch(amounts, candidates, available, max_steps)

    def _run_search(self, pool_set: PoolSet, search: PoolSearch) -> PoolAssignment | None:
        requirements, pools_by_name = self._list_requirements(pool_set), self._pools.by_name
        assignment = search.find_best_assignment(
            lambda index, name, usage: self._score_pool(requirements[index], pools_by_name[name], usage)
        )
        if assignment is None:
            return None
        return [
            (requirement, pools_by_name[assignment[index]]) for index, requirement in enumerate(requirements)
        ]

    def _fits_all_requirements(self, pool: SharedPool) -> bool:
        """While `pool` could serve all requirements at once, its usage changes no host's validity."""
        return all(pool.free.get(name, amount) >= amount for name, amount in self._total_required.items())

    def _list_requirements(self, pool_set: PoolSet) -> list[PoolRequirement]:
        return [
            *self._requirements,
            *(
                requirement
                for name, requirement in self._implicit_requirements.items()
                if name in pool_set.serving_pools
            ),
        ]

    def _list_matching_pools(self, requirement: PoolRequirement, pool_set: PoolSet) -> list[SharedPool]:
        if requirement.is_implicit and not requirement.is_pinned:
            return pool_set.serving_pools[next(iter(requirement.resources))]
        return [
            pool
            for pool in pool_set.pools
            if requirement.name in (None, pool.name) and requirement.kind in (None, pool.kind)
        ]

    def _list_allowed_pools(self, requirement: PoolRequirement, pool_set: PoolSet) -> list[SharedPool]:
        return [
            pool
            for pool in self._list_matching_pools(requirement, pool_set)
            if requirement.is_pinned or not any(self._iter_tag_violations(pool))
        ]

    def _iter_tag_violations(self, pool: SharedPool) -> Iterator[str]:
        for strategy, tag in self._tag_plan.pool_strategies:
            has_tag = pool.name in tag.members
            if tag.kind == pool.kind and strategy.strategy == ("exclude" if has_tag else "require"):
                yield f"{pool.name} {'has' if has_tag else 'lacks'} {describe_strategy(strategy)}"

    def _list_fitting_pools(self, requirement: PoolRequirement, pool_set: PoolSet) -> list[SharedPool]:
        return [
            pool
            for pool in self._list_allowed_pools(requirement, pool_set)
            if all(
                amount <= self._get_available(pool, name) for name, amount in requirement.resources.items()
            )
        ]

    def _get_available(self, pool: SharedPool, resource_class: str) -> int:
        """Return the most that the instance may hold in `pool`. It may always keep what it has."""
        existing_amount = self._existing_usage[pool.name, resource_class]
        free = pool.free.get(resource_class, 0) + existing_amount
        return max(min(free, pool.max_unit.get(resource_class, 0)), existing_amount)

    def _score_pool(
        self, requirement: PoolRequirement, pool: SharedPool, usage: PoolAmounts
    ) -> tuple[float, float]:
        fit_counts = [
            (pool.free.get(name, 0) - usage[pool.name, name]) / amount
            for name, amount in requirement.resources.items()
            if amount
        ]
        return self._compute_tag_score([(requirement, pool)]), min(fit_counts, default=0)

    def _compute_tag_score(self, assignment: PoolAssignment) -> float:
        pool_names = {pool.name for _, pool in assignment}
        return sum(
            strategy.weight
            for strategy, tag in self._tag_plan.pool_strategies
            if not pool_names.isdisjoint(tag.members)
        )

    def _format_rejection_detail(self, rows: Rows) -> str:
        reasons: dict[str, None] = {}
        for pool_set_index in np.unique(self._free_capacity.pool_set_indices.take(rows))[:20].tolist():
            reasons.update(dict.fromkeys(self._list_rejection_reasons(self._pools.pool_sets[pool_set_index])))
        return f" ({'; '.join(list(reasons)[:3])})"

    def _list_rejection_reasons(self, pool_set: PoolSet) -> list[str]:
        for requirement in self._list_requirements(pool_set):
            matching_pools, allowed_pools = (
                self._list_matching_pools(requirement, pool_set),
                self._list_allowed_pools(requirement, pool_set),
            )
            if not matching_pools:
                return [f"not attached to {requirement.name or f'any {requirement.kind} pool'}"]
            if not self._list_fitting_pools(requirement, pool_set):
                tag_violations = [
                    violation
                    for pool in matching_pools
                    if pool not in allowed_pools
                    for violation in self._iter_tag_violations(pool)
                ]
                return tag_violations + [_describe_free_capacity(pool, requirement) for pool in allowed_pools]
        return [f"the entries do not fit together in {', '.join(pool.name for pool in pool_set.pools[:5])}"]


def _count_pool_fits(pool: SharedPool, amounts: Mapping[str, int]) -> int:
    return min(
        max(pool.free.get(name, 0), 0) // amount if amount <= pool.max_unit.get(name, 0) else 0
        for name, amount in amounts.items()
        if amount
    )


def _describe_free_capacity(pool: SharedPool, requirement: PoolRequirement) -> str:
    for resource_class, amount in requirement.resources.items():
        if pool.free.get(resource_class, 0) >= amount > pool.max_unit.get(resource_class, 0):
            max_unit = pool.max_unit[resource_class]
            return f"{pool.name} limits one instance to {max_unit:,} {resource_class} (max_unit)"
    free = " and ".join(
        f"{max(pool.free.get(resource_class, 0), 0):,} {resource_class}"
        for resource_class in requirement.resources
    )
    return f"{pool.name} has {free} free"
