"""Finds an assignment of requirements to pools that fits. This is bin packing, so the search is bounded."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import accumulate
from typing import Any

from steelyard.engine.rules.context import PoolAmounts

# By requirement index: the name of its pool.
Assignment = dict[int, str]


class StepLimitError(Exception):
    """The search used up its steps without finding an assignment or proving that none exists."""


class PoolSearch:
    def __init__(
        self,
        amounts: Sequence[Mapping[str, int]],
        candidates: Sequence[Sequence[str]],
        available: Mapping[tuple[str, str], int],
        max_steps: int,
    ) -> None:
        """Requirement `i` needs `amounts[i]` from one pool of `candidates[i]`. A step checks one pool."""
        self._amounts, self._candidates, self._available = amounts, candidates, available
        self.remaining_steps = max_steps
        self._usage: PoolAmounts = Counter()
        self._infeasible_states: set[Hashable] = set()

    def find_best_assignment(self, score_pool: Callable[[int, str, PoolAmounts], Any]) -> Assignment | None:
        """Give each requirement in turn its best pool that leaves the others feasible.

        `score_pool(index, pool, usage)` is higher for better pools. Return None if no assignment exists,
        or raise StepLimitError if that is undetermined.
        """
        assignment: Assignment = {}
        for index in range(len(self._amounts)):
            if not (pools := self._list_fitting_pools(index)):
                break
            assignment[index] = (
                pools[0]
                if len(pools) == 1
                else max(pools, key=lambda pool: score_pool(index, pool, self._usage))
            )
            self._add_usage(index, assignment[index], 1)
        else:
            return assignment
        self._usage.clear()
        if (
            not assignment
            or (feasible := self._find_any_assignment(frozenset(range(len(self._amounts))))) is None
        ):
            return None
        try:
            for index in range(len(self._amounts)):
                pools = self._list_fitting_pools(index)
                pools.sort(key=lambda pool: score_pool(index, pool, self._usage), reverse=True)
                better_pools = pools[: pools.index(feasible[index])]
                feasible |= (
                    self._try_pools(index, better_pools, frozenset(range(index + 1, len(self._amounts))))
                    or {}
                )
                self._add_usage(index, feasible[index], 1)
        except StepLimitError:
            # The assignment is valid, although a better one may exist.
            pass
        return feasible

    def _find_any_assignment(self, indices: frozenset[int]) -> Assignment | None:
        """Assign the requirements `indices`: the most constrained first, and of those the largest."""
        if not indices:
            return {}
        if self.remaining_steps <= 0:
            raise StepLimitError
        pools_by_index = {index: self._list_fitting_pools(index) for index in sorted(indices)}
        # Pools with the same signature are interchangeable.
        users_by_pool: dict[str, list[int]] = {}
        for index, pools in pools_by_index.items():
            for pool in pools:
                users_by_pool.setdefault(pool, []).append(index)
        signatures = {
            pool: (tuple(users), self._get_remaining(pool, users)) for pool, users in users_by_pool.items()
        }
        state = (indices, frozenset(Counter(signatures.values()).items()))
        if state in self._infeasible_states or self._is_capacity_insufficient(indices, users_by_pool):
            return None
        index = min(
            pools_by_index,
            key=lambda index: (len(pools_by_index[index]), -sum(self._amounts[index].values())),
        )
        pool_by_signature = {signatures[pool]: pool for pool in pools_by_index[index]}
        fullest_first = sorted(pool_by_signature.values(), key=lambda pool: signatures[pool][1])
        assignment = self._try_pools(index, fullest_first, indices - {index})
        if assignment is None:
            self._infeasible_states.add(state)
        return assignment

    def _is_capacity_insufficient(self, indices: frozenset[int], users_by_pool: dict[str, list[int]]) -> bool:
        """Return whether the pools have too little of a class in total, or hold too few requirements."""
        required: Counter[str] = Counter()
        for index in indices:
            required.update(self._amounts[index])
        max_count = 0
        for pool, users in users_by_pool.items():
            pool_count = len(users)
            for name, remaining in self._get_remaining(pool, users):
                required[name] -= remaining
                smallest_sums = list(accumulate(sorted(self._amounts[index].get(name, 0) for index in users)))
                pool_count = min(pool_count, bisect_right(smallest_sums, remaining))
            max_count += pool_count
        return max_count < len(indices) or any(amount > 0 for amount in required.values())

    def _try_pools(self, index: int, pools: list[str], other_indices: frozenset[int]) -> Assignment | None:
        for pool in pools:
            self._add_usage(index, pool, 1)
            assignment = self._find_any_assignment(other_indices)
            self._add_usage(index, pool, -1)
            if assignment is not None:
                return assignment | {index: pool}
        return None

    def _list_fitting_pools(self, index: int) -> list[str]:
        self.remaining_steps -= len(self._candidates[index])
        return [
            pool
            for pool in self._candidates[index]
            if all(
                self._usage[pool, name] + amount <= self._available[pool, name]
                for name, amount in self._amounts[index].items()
            )
        ]

    def _get_remaining(self, pool: str, indices: list[int]) -> tuple[tuple[str, int], ...]:
        """Return what remains in `pool` of each class that the requirements `indices` need."""
        names = sorted({name for index in indices for name in self._amounts[index]})
        return tuple((name, self._available[pool, name] - self._usage[pool, name]) for name in names)

    def _add_usage(self, index: int, pool: str, sign: int) -> None:
        for name, amount in self._amounts[index].items():
            self._usage[pool, name] += sign * amount
