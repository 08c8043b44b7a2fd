"""Empties hosts: greedily, and with the solver if the greedy plan is not provably the best."""

import numpy as np

from steelyard.engine.api import Column, Mask, Rows
from steelyard.planning.instances import HostedInstance
from steelyard.planning.packing.model import Assignment, PackingProblem, ProblemBuilder, replay_assignment
from steelyard.planning.packing.solver import MAX_VARIABLES, compute_best_consolidation, is_solver_installed
from steelyard.planning.rebalance.search import RebalanceSearch

# In a larger fleet the solver gets a subset: hosts with few instances, and hosts with free capacity.
_MAX_SOLVER_HOSTS = 200


def plan_consolidation(search: RebalanceSearch) -> None:
    """Empty as many hosts as possible, onto hosts that are already in use."""
    view, engine = search.view, search.planner.engine
    in_use_mask = search.utilization.compute_in_use_mask()
    rows = np.flatnonzero(in_use_mask)
    loads: Column = np.maximum.reduce(
        [
            search.utilization.compute_host_utilization(name)
            for name in search.utilization.local_inventory_masks
        ],
        axis=0,
    )
    rows = rows[np.lexsort((loads[rows], view.instance_counts[rows]))]
    max_emptied = np.searchsorted(view.instance_counts[rows].cumsum(), search.options.max_moves, "right")
    savepoint = engine.create_savepoint()

    def count_emptied_hosts() -> int:
        return int((in_use_mask & ~search.utilization.compute_in_use_mask()).sum())

    def reset_plan() -> None:
        engine.rollback_to(savepoint)
        search.moves, search.rejection_count, search.is_truncated = [], 0, False

    _drain_hosts_greedily(search, rows)
    greedy_count = count_emptied_hosts()
    if greedy_count >= max_emptied or not is_solver_installed():
        return
    reset_plan()
    _apply_solution(search, rows, loads)
    if search.moves:
        _drain_hosts_greedily(search, rows)
    if count_emptied_hosts() <= greedy_count:
        reset_plan()
        _drain_hosts_greedily(search, rows)


def _can_empty_host(search: RebalanceSearch, row: int) -> bool:
    movable_flags = [search.is_movable(instance) for instance in search.list_instances(row)]
    return all(movable_flags) and not (
        search.view.has_blocks(row) or search.planner.snapshot.get_unlisted_usage(row)
    )


def _drain_hosts_greedily(search: RebalanceSearch, rows: Rows) -> None:
    """Try `rows` in order, each wholly or not at all. Destinations are taken from the end of `rows`."""
    view, planner = search.view, search.planner
    target_mask = search.utilization.compute_in_use_mask()
    affected_rows = {view.get_row(name) for move in search.moves for name in (move.source, move.destination)}
    for row in rows.tolist():
        if row in affected_rows or not _can_empty_host(search, row):
            continue
        instances = search.list_instances(row)
        if not search.check_limits(len(instances)):
            return
        savepoint, move_count = planner.engine.create_savepoint(), len(search.moves)
        target_mask[row] = False
        targets = rows[target_mask[rows]][::-1]
        if all(search.move_instances(group, targets) for group in planner.build_move_groups(instances)):
            affected_rows.update(view.get_row(move.destination) for move in search.moves[move_count:])
        else:
            planner.engine.rollback_to(savepoint)
            del search.moves[move_count:]
            target_mask[row] = True
        search.on_progress(len(search.moves), search.options.max_moves)


def _apply_solution(search: RebalanceSearch, rows: Rows, loads: Column) -> None:
    """Solve for a subset of `rows`, and add the moves that the engine accepts to the plan."""
    planner, host_count = search.planner, _MAX_SOLVER_HOSTS
    while True:
        subset = np.union1d(
            rows[: host_count // 2], rows[np.argsort(loads[rows], kind="stable")][: host_count // 2]
        )
        subset = rows if len(rows) <= host_count else subset
        problem = _build_problem(search, subset)
        if sum(len(item_class.rows) for item_class in problem.classes) <= MAX_VARIABLES or host_count <= 4:
            break
        host_count = min(host_count, len(rows)) * 2 // 3
    candidate_rows = [row for row in subset.tolist() if _can_empty_host(search, row)]
    if not candidate_rows:
        return
    assignment = compute_best_consolidation(
        problem, candidate_rows, search.options.max_moves, planner.options.timeout_s
    )
    savepoint = planner.engine.create_savepoint()
    while True:
        search.moves = replay_assignment(
            planner,
            assignment,
            is_allowed=lambda item, row: bool(len(search.filter_destinations(item, np.array([row])))),
        )
        # A move is useless if its source is neither emptied nor the destination of another move.
        moved_ids = {move.instance for move in search.moves}
        accepted: Assignment = [(item, row) for item, row in assignment if item[0].id in moved_ids]
        destination_rows = {row for _, row in accepted}
        useful = [
            (item, row)
            for item, row in accepted
            if item[0].row in destination_rows or not search.view.instance_counts[item[0].row]
        ]
        if len(useful) == len(accepted):
            return
        planner.engine.rollback_to(savepoint)
        assignment = useful


def _build_problem(search: RebalanceSearch, rows: Rows) -> PackingProblem:
    """Return the problem of moving any movable instance between the hosts `rows`."""
    planner = search.planner
    target_mask: Mask = np.zeros(search.view.row_count, bool)
    target_mask[rows] = True
    instances = [
        item for row in rows.tolist() for item in search.list_instances(row) if search.is_movable(item)
    ]

    def build_preference_mask(instance: HostedInstance) -> Mask:
        mask = target_mask & planner.build_preview(instance).build_preference_mask(instance.row)
        mask[rows] &= planner.groups.check_spread(instance, rows) & planner.groups.check_soft_rule(
            instance, rows
        )
        return mask

    problem = ProblemBuilder(planner, allow_cold=False).build_problem(
        instances, target_mask, build_preference_mask
    )
    class_count = len(search.view.free)
    problem.free[:class_count] -= (1 - search.options.max_utilization) * problem.capacity[:class_count]
    return problem
