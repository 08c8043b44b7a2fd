"""Solves a packing problem as a mixed-integer program with HiGHS, from the extra `solver`."""

import time
from collections import defaultdict
from collections.abc import Collection
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
lazy import highspy

from steelyard.engine.api import Column, Rows
from steelyard.planning.packing.model import Assignment, Item, ItemClass, PackingProblem, compute_scale
from steelyard.planning.packing.sequencing import Flow, sort_moves

# A larger program is restricted to the hosts with the most capacity for each class.
MAX_VARIABLES = 20_000
# The cost of an average move, where emptying a host gains 1.
_MOVE_PENALTY = 0.004
# An item is small below this fraction of the largest host, in every dimension.
_MAX_SMALL_FRACTION = 0.15
_WALL_TIME_FACTOR = 10


class Solution(NamedTuple):
    """`max_value` is a proven bound on the instances placed, or infinity if hosts had to be omitted."""

    assignment: Assignment
    max_value: float


def is_solver_installed() -> bool:
    return find_spec("highspy") is not None


def compute_best_evacuation(problem: PackingProblem, timeout_s: float) -> Solution:
    """Place as many instances as possible."""
    if len(problem.classes) > MAX_VARIABLES // 2:
        return Solution([], np.inf)
    program = _Program(problem)
    is_complete, max_rows = True, MAX_VARIABLES // len(problem.classes)
    for item_class in problem.classes:
        indices = np.argsort(-item_class.fit_counts, kind="stable")[: np.count_nonzero(item_class.fit_counts)]
        is_complete &= len(indices) <= max_rows
        program.add_class(item_class, indices[:max_rows], can_free_capacity=False)
    program.add_host_constraints({})
    objective = program.highs.qsum(len(items[0]) * variable for items, variable in program.departures)
    program.run_solver(objective, timeout_s, absolute_gap=0.9)
    assignment = [pair for flow in program.list_flows() for pair in zip(flow.items, flow.rows, strict=True)]
    return Solution(assignment, program.get_bound() if is_complete else np.inf)


def compute_best_consolidation(
    problem: PackingProblem, candidate_rows: Collection[int], max_moves: int, timeout_s: float
) -> Assignment:
    """Empty as many of `candidate_rows` as possible within `max_moves`, then minimize the moves' cost.

    Items may also move between hosts that stay in use. The moves are ordered afterward, which can deadlock.
    """
    program = _Program(problem)
    highs = program.highs
    for item_class in problem.classes:
        program.add_class(item_class, np.arange(len(item_class.rows)), can_free_capacity=True)
    is_emptied = {row: highs.addBinary() for row in candidate_rows}
    for items, variable in program.departures:
        if (row := items[0][0].row) in is_emptied:
            highs.addConstr(variable >= len(items) * is_emptied[row])
    program.add_host_constraints(is_emptied)
    highs.addConstr(
        highs.qsum(len(items[0]) * variable for items, variable in program.departures) <= max_moves
    )
    costs = np.array(
        [sum(instance.transfer_cost for instance in items[0]) for items, _ in program.departures]
    )
    penalties = (_MOVE_PENALTY * costs / costs.mean()).tolist()
    total_penalty = highs.qsum(
        penalty * variable for penalty, (_, variable) in zip(penalties, program.departures, strict=True)
    )
    objective = highs.qsum(is_emptied.values()) - total_penalty
    # Small items are first treated as divisible, which leaves a much easier choice of hosts to empty.
    program.set_small_items_integral(False)
    if not program.run_solver(objective, timeout_s / 2, absolute_gap=0.3):
        return []
    for variable, value in zip(is_emptied.values(), highs.vals(list(is_emptied.values())), strict=True):
        highs.changeColBounds(variable.index, 0, round(value))
    program.set_small_items_integral(True)
    program.run_solver(objective, timeout_s / 2, absolute_gap=10 * _MOVE_PENALTY)
    return sort_moves(program.list_flows(), problem.free, compute_scale(problem.capacity))


class _Program:
    """For each class, integer variables count the items that leave each source and reach each host."""

    def __init__(self, problem: PackingProblem) -> None:
        self._problem = problem
        self.highs: Any = highspy.Highs()  # type: ignore[no-untyped-call]
        self.highs.silent()
        self._deadline, self._small_indices = 0.0, list[int]()
        self.highs.cbMipInterrupt.subscribe(
            lambda event: event.interrupt(time.process_time() > self._deadline)
        )
        self.departures: list[tuple[list[Item], Any]] = []
        self._flows: list[tuple[Column, list[tuple[list[Item], Any]], dict[int, Any]]] = []
        # By row: each class with the net number of its items that arrive.
        self._net_arrivals: dict[int, list[tuple[ItemClass, Any]]] = defaultdict(list)
        self._movable_amounts = np.zeros_like(problem.free)
        # By group, rule and scope code: the members that stay in any case, and the terms for the others.
        self._group_terms: dict[tuple[Any, ...], tuple[float, list[Any]]] = {}

    def add_class(self, item_class: ItemClass, indices: Rows, *, can_free_capacity: bool) -> None:
        """Add the variables of `item_class`, for the hosts at `indices` of its rows."""
        highs, item_count = self.highs, len(item_class.items)
        max_counts = np.minimum(item_class.fit_counts[indices], item_count)
        if can_free_capacity and item_class.is_additive:
            max_counts[:] = item_count
        arrivals = {
            row: highs.addIntegral(0, max_count)
            for row, max_count in zip(item_class.rows[indices].tolist(), max_counts.tolist(), strict=True)
            if max_count
        }
        items_by_source: dict[int, list[Item]] = defaultdict(list)
        for item in item_class.items:
            items_by_source[item[0].row if can_free_capacity else -1].append(item)
        departures = [(items, highs.addIntegral(0, len(items))) for items in items_by_source.values()]
        highs.addConstr(
            highs.qsum(variable for _, variable in departures) - highs.qsum(arrivals.values()) == 0
        )
        self.departures += departures
        if (item_class.demand / compute_scale(self._problem.capacity))[:-1].max() < _MAX_SMALL_FRACTION:
            self._small_indices += [
                item.index for item in (*arrivals.values(), *(pair[1] for pair in departures))
            ]
        self._flows.append((item_class.demand, departures, arrivals))
        for row, variable in arrivals.items():
            self._net_arrivals[row].append((item_class, variable))
            self._add_group_term(item_class, row, variable)
        for items, variable in departures if can_free_capacity else ():
            self._movable_amounts[:, items[0][0].row] += len(items) * item_class.demand
            self._net_arrivals[items[0][0].row].append((item_class, -1 * variable))
            self._add_group_term(item_class, items[0][0].row, len(items) - variable)

    def add_host_constraints(self, is_emptied: dict[int, Any]) -> None:
        """Limit each host to its free capacity, or to nothing if emptied, and each group scope."""
        highs, problem = self.highs, self._problem
        for row, terms in self._net_arrivals.items():
            for dimension in np.flatnonzero(np.isfinite(problem.free[:, row])).tolist():
                amounts = [(item_class.demand.item(dimension), variable) for item_class, variable in terms]
                if not (unit := max(amount for amount, _ in amounts)):
                    continue
                free = max(problem.free.item(dimension, row), 0)
                usage = highs.qsum(amount / unit * variable for amount, variable in amounts if amount)
                if row in is_emptied:
                    usage += (free + self._movable_amounts.item(dimension, row)) / unit * is_emptied[row]
                highs.addConstr(usage <= free / unit)
        for (_, rule, _), (fixed_count, group_terms) in self._group_terms.items():
            highs.addConstr(highs.qsum(group_terms) <= max(rule.max_members - fixed_count, 0))

    def set_small_items_integral(self, is_integral: bool) -> None:
        variable_type = highspy.HighsVarType.kInteger if is_integral else highspy.HighsVarType.kContinuous
        for index in self._small_indices:
            self.highs.changeColIntegrality(index, variable_type)

    def run_solver(self, objective: Any, timeout_s: float, absolute_gap: float) -> bool:
        """Search until the gap or the time limit is reached. Return whether a solution was found."""
        self.highs.setOptionValue("mip_abs_gap", absolute_gap)
        self.highs.setOptionValue("mip_rel_gap", 0.0)
        # The limit is in CPU time, so that a busy machine gets the same plan. HiGHS has only a wall clock.
        self._deadline = time.process_time() + timeout_s
        self.highs.setOptionValue("time_limit", _WALL_TIME_FACTOR * timeout_s)
        self.highs.maximize(objective)
        return bool(self.highs.getSolution().value_valid)

    def list_flows(self) -> list[Flow]:
        """Return the flows of the best solution; none if there is no solution."""
        solution, flows = self.highs.getSolution(), list[Flow]()
        values = np.round(solution.col_value).astype(int).tolist()
        for demand, departures, arrivals in self._flows if solution.value_valid else ():
            rows = [row for row, variable in arrivals.items() for _ in range(values[variable.index])]
            leaving_items = []
            for items, variable in departures:
                for item in items[: values[variable.index]]:
                    # An arrival and a departure of one class on one host cancel out.
                    if item[0].row in rows:
                        rows.remove(item[0].row)
                    else:
                        leaving_items.append(item)
            flows.append(Flow(demand, leaving_items, rows))
        return flows

    def get_bound(self) -> float:
        return float(self.highs.getInfo().mip_dual_bound)

    def _add_group_term(self, item_class: ItemClass, row: int, term: Any) -> None:
        if item_class.group_key is None:
            return
        groups = self._problem.groups
        for rule in item_class.group_rules:
            key = (item_class.group_key, rule, groups.scope_codes[rule.scope].item(row))
            if key not in self._group_terms:
                member_counts = self._problem.member_counts[item_class.group_key]
                self._group_terms[key] = (
                    groups.count_by_scope(rule.scope, member_counts, np.array([row])).item(),
                    [],
                )
            self._group_terms[key][1].append(term)
