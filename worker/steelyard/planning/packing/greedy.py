"""Greedy packing heuristics, and the capacity that an incomplete packing lacks."""

from collections import Counter
from collections.abc import Sequence
from random import Random
from typing import NamedTuple

import numpy as np

from steelyard.engine.api import Column
from steelyard.planning.packing.model import Assignment, Item, ItemClass, PackingProblem, compute_scale

# Randomized restarts share this number of item placements.
_RESTART_BUDGET, _MAX_RESTARTS = 2_000, 100


class Packing(NamedTuple):
    """`free` is the capacity that remains after `assignment`."""

    assignment: Assignment
    unplaced: list[tuple[ItemClass, Sequence[Item]]]
    free: Column

    @classmethod
    def from_assignment(cls, problem: PackingProblem, assignment: Assignment) -> Packing:
        packing, row_by_id = (
            cls(assignment, [], problem.free.copy()),
            {item[0].id: row for item, row in assignment},
        )
        for item_class in problem.classes:
            rows = [row_by_id[item[0].id] for item in item_class.items if item[0].id in row_by_id]
            np.subtract.at(packing.free.T, rows, item_class.demand)
            if items := [item for item in item_class.items if item[0].id not in row_by_id]:
                packing.unplaced.append((item_class, items))
        return packing

    @property
    def unplaced_count(self) -> int:
        return sum(len(item) for _, items in self.unplaced for item in items)


def pack_items(
    problem: PackingProblem, *, best_fit: bool, isolate: bool = False, rng: Random | None = None
) -> Packing:
    """Place the classes largest first, by first fit or best fit. `rng` perturbs both orders.

    With `isolate`, a class that is not additive gets hosts of its own, where the engine's fit counts are
    exact. The engine then accepts the packing.
    """
    packing, scale = Packing([], [], problem.free.copy()), compute_scale(problem.capacity)[:, None]
    member_counts = {key: counts.copy() for key, counts in problem.member_counts.items()}
    is_used, is_closed = np.zeros((2, problem.free.shape[1]), bool)
    batches = [(item_class, item_class.items) for item_class in problem.classes]
    if rng:
        batches = [(item_class, [item]) for item_class, items in batches for item in items]
        positions = [index + rng.uniform(0, len(batches)) for index in range(len(batches))]
        batches = [batches[index] for index in np.argsort(positions).tolist()]
    for item_class, items in batches:
        rows, dimensions = item_class.rows, np.flatnonzero(item_class.demand[:-1])
        needs_isolation = isolate and not item_class.is_additive
        free, demand = packing.free[np.ix_(dimensions, rows)], item_class.demand[dimensions, None]
        fit_counts = np.minimum(item_class.fit_counts, np.floor(free / demand).min(axis=0, initial=np.inf))
        fit_counts = np.minimum(fit_counts, np.floor(packing.free[-1, rows] / item_class.demand[-1]))
        fit_counts[(is_used if needs_isolation else is_closed)[rows]] = 0
        if needs_isolation:
            fit_counts[np.isinf(free).any(axis=0)] = 0
        indices = np.flatnonzero(fit_counts >= 1)
        if best_fit:
            leftovers = np.minimum((free[:, indices] - demand) / scale[dimensions], 1).sum(axis=0)
            indices = indices[np.argsort(leftovers, kind="stable")]
        if rng and len(indices) > 1 and rng.random() < 0.3:
            indices = np.roll(indices, rng.randrange(len(indices)))
        if item_class.group_rules and item_class.group_key:
            counts, selected_rows = member_counts[item_class.group_key], list[int]()
            for _ in items:
                allowed = problem.groups.check_rules(item_class.group_rules, counts, rows[indices])
                if len(indices := indices[allowed & (fit_counts[indices] >= 1)]):
                    selected_rows.append(rows.item(indices[0]))
                    fit_counts[indices[0]] -= 1
                    counts[selected_rows[-1]] += 1
        else:
            indices = indices[: len(items)]
            repeats = np.minimum(fit_counts[indices], len(items)).astype(int)
            host_count = np.searchsorted(repeats.cumsum(), len(items)) + 1
            selected_rows = np.repeat(rows[indices[:host_count]], repeats[:host_count])[: len(items)].tolist()
        np.subtract.at(packing.free.T, selected_rows, item_class.demand)
        is_used[selected_rows], is_closed[selected_rows] = True, needs_isolation
        packing.assignment.extend(zip(items, selected_rows, strict=False))
        if len(selected_rows) < len(items):
            packing.unplaced.append((item_class, items[len(selected_rows) :]))
    return packing


def search_packing(problem: PackingProblem) -> Packing:
    """Return the best packing of best fit and, if a complete one may exist, seeded random restarts."""
    best = pack_items(problem, best_fit=True)
    if best.unplaced and not problem.has_capacity_bound():
        rng = Random(0)
        for _ in range(min(_RESTART_BUDGET // problem.item_count, _MAX_RESTARTS)):
            packing = pack_items(problem, best_fit=True, rng=rng)
            best = min(best, packing, key=lambda candidate: candidate.unplaced_count)
            if not best.unplaced:
                break
    return best


def compute_shortfall(problem: PackingProblem, packing: Packing) -> dict[str, int]:
    """Return, by dimension, the capacity to add so that the unplaced items fit.

    Each item goes to the eligible host that lacks least. It counts in full if no host is eligible, or if
    something other than amounts prevents the move.
    """
    free, scale = np.maximum(packing.free, 0), compute_scale(problem.capacity)[:, None]
    shortfall = Counter[str]()
    for item_class, items in packing.unplaced:
        remaining_count, demand = len(items), item_class.demand[:, None]
        rows = item_class.rows[(free[:, item_class.rows] < demand).any(axis=0)]
        while remaining_count and len(rows):
            deficits = np.maximum(demand - free[:, rows], 0)
            indices = np.argsort((deficits / scale).sum(axis=0), kind="stable")[:remaining_count]
            shortfall.update(
                dict(zip(problem.dimensions, deficits[:, indices].sum(axis=1).tolist(), strict=True))
            )
            free[:, rows[indices]] = np.maximum(free[:, rows[indices]] - demand, 0)
            remaining_count -= len(indices)
        amounts = (remaining_count * item_class.demand[:-1]).tolist()
        shortfall.update(dict(zip(problem.dimensions, amounts, strict=False)))
    return {name: int(amount) for name, amount in shortfall.items() if amount}
