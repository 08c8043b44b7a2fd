"""Best-first search over hosts that are valid only under a usage override, which differs for each."""

import math
from bisect import insort
from collections.abc import Callable, Iterator
from random import Random
from typing import Final, NamedTuple

import numpy as np

from steelyard.engine.state.columns import Column, Rows
from steelyard.engine.state.records import Instance
from steelyard.engine.state.usage import Counters

# The hosts to evaluate for a lower victim count, once the lowest possible priority has been reached.
_MAX_REFINEMENTS: Final = 256


class Victim(NamedTuple):
    name: str
    instance: Instance
    priority: int
    # What its removal frees.
    usage: Counters


class Candidate(NamedTuple):
    """A host that passes the filters once `override` is added to the counters."""

    row: int
    weight: float
    override: Counters
    # Without those of the request's earlier instances, which it may share.
    victims: list[Victim]
    is_preemption: bool

    def get_sort_key(self) -> tuple[float, int, float]:
        max_priority = max([victim.priority for victim in self.victims]) if self.victims else -math.inf
        return max_priority, len(self.victims), -self.weight


class CostBounds(NamedTuple):
    """Lower bounds for `rows` on the highest victim priority and, at that priority, the victim count."""

    rows: Rows
    priorities: Column
    counts: Column


def find_best_candidates(
    bounds: CostBounds,
    weights: Column,
    evaluate_host: Callable[[int, float], Candidate | None],
    max_count: int,
    rng: Random,
) -> list[Candidate]:
    """Return up to `max_count` candidates by ascending sort key. `evaluate_host` takes row and weight."""
    best: list[Candidate] = []
    remaining_refinements = _MAX_REFINEMENTS
    for index in _iter_indices_by_bound(bounds, weights, rng):
        weight = weights.item(index)
        bound = (bounds.priorities.item(index), bounds.counts.item(index), -weight)
        if len(best) == max_count:
            cutoff = best[-1].get_sort_key()
            remaining_refinements -= bound[0] == cutoff[0]
            if bound >= cutoff or remaining_refinements < 0:
                break
        if candidate := evaluate_host(bounds.rows.item(index), weight):
            insort(best, candidate, key=Candidate.get_sort_key)
            del best[max_count:]
            if len(best) == max_count and best[-1].get_sort_key() <= bound:
                break
    return best


def _iter_indices_by_bound(bounds: CostBounds, weights: Column, rng: Random) -> Iterator[int]:
    """Yield indices by ascending priority and count, then descending weight.

    The first is usually enough, so it is found without sorting. Its ties are broken at random, so that
    workers do not conflict.
    """
    (indices,) = (bounds.priorities == bounds.priorities.min()).nonzero()
    for column, reduce in ((bounds.counts, np.min), (weights, np.max)):
        values = column.take(indices)
        indices = indices[values == reduce(values)]
    first_index = indices.item(rng.randrange(len(indices)))
    yield first_index
    order = np.lexsort((-weights, bounds.counts, bounds.priorities))
    yield from order[order != first_index].tolist()
