"""Moves instances off a set of hosts, for `drain` and `failover`."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from steelyard.engine.api import Mask
from steelyard.messages.admission import DeleteReservation
from steelyard.planning.instances import HostedInstance
from steelyard.planning.move_planner import Move, MovePlanner, ProgressCallback, ignore_progress
from steelyard.planning.packing.greedy import Packing, compute_shortfall, search_packing
from steelyard.planning.packing.model import PackingProblem, ProblemBuilder, replay_assignment
from steelyard.planning.packing.solver import compute_best_evacuation, is_solver_installed
from steelyard.planning.reservations import ReservationPlanner
from steelyard.util.jit import compile_functions

# Beyond this product of instances and hosts, interpreting the kernel costs more than loading numba.
_MAX_INTERPRETED_WORK = 100_000

# `impossible` is proved. `timeout`: the solver reached its time limit. `unproven`: the solver is not
# installed, or a rule outside the packing model refused its solution.
Outcome = Literal["complete", "impossible", "timeout", "unproven"]


class Evacuation(NamedTuple):
    outcome: Outcome
    moves: list[Move]
    stuck: list[HostedInstance]
    shortfall: dict[str, int]
    # By reservation: the blocks of the evacuated hosts that fit nowhere else.
    unplaced_blocks: dict[str, int] = {}


def plan_evacuation(
    planner: MovePlanner,
    instances: Sequence[HostedInstance],
    target_mask: Mask,
    timeout_s: float,
    on_progress: ProgressCallback = ignore_progress,
) -> Evacuation:
    """Move as many `instances` as possible to `target_mask`, and leave the moves applied.

    An instance uses its own reservation if it can, then free capacity, and then a failover reservation.
    """
    engine, reservations = planner.engine, ReservationPlanner(planner)
    moves, is_proof_valid = list[Move](), True
    if usable_names := {
        *reservations.failover_names,
        *filter(None, (item.reservation for item in instances)),
    }:
        # The packing model omits blocks, so a proof must also hold with their capacity free.
        savepoint = engine.create_savepoint()
        for name in usable_names:
            engine.execute("delete_reservation", DeleteReservation(name))
        is_proof_valid = _build_problem(planner, instances, target_mask).has_capacity_bound()
        engine.rollback_to(savepoint)
    reservations.disable_hosts(np.flatnonzero(planner.view.known & ~target_mask).tolist())
    for move_group in planner.build_move_groups(item for item in instances if item.reservation):
        group_moves = reservations.move_into_blocks(move_group, move_group[0].reservation or "", target_mask)
        moves += group_moves or _move_by_weight(planner, move_group, target_mask, ignore_progress)
        # The vacated blocks are placed again, and the next member may use them.
        engine.run_maintenance()
    remaining = _list_remaining(instances, moves)
    evacuation = _move_to_free_capacity(planner, remaining, target_mask, timeout_s, on_progress)
    moves += evacuation.moves
    for move_group in planner.build_move_groups(evacuation.stuck):
        attempts = (
            reservations.move_into_blocks(move_group, name, target_mask)
            for name in reservations.failover_names
        )
        moves += next(filter(None, attempts), ())
    unplaced_blocks = reservations.count_unplaced_blocks()
    if not (stuck := _list_remaining(instances, moves)):
        return Evacuation("complete", moves, [], {}, unplaced_blocks)
    problem = _build_problem(planner, stuck, target_mask)
    shortfall = compute_shortfall(problem, Packing.from_assignment(problem, []))
    outcome = "unproven" if evacuation.outcome == "impossible" and not is_proof_valid else evacuation.outcome
    return Evacuation(outcome, moves, stuck, shortfall, unplaced_blocks)


def _build_problem(
    planner: MovePlanner, instances: Sequence[HostedInstance], target_mask: Mask
) -> PackingProblem:
    return ProblemBuilder(planner, allow_cold=planner.options.allow_cold).build_problem(
        instances, target_mask
    )


def _move_to_free_capacity(
    planner: MovePlanner,
    instances: Sequence[HostedInstance],
    target_mask: Mask,
    timeout_s: float,
    on_progress: ProgressCallback = ignore_progress,
) -> Evacuation:
    """Move into free capacity by weight. If that leaves an instance behind, search for a packing."""
    engine = planner.engine
    if len(instances) * len(target_mask) > _MAX_INTERPRETED_WORK:
        compile_functions()
    savepoint = engine.create_savepoint()
    moves = _move_by_weight(planner, instances, target_mask, on_progress)
    if len(moves) == len(instances):
        return Evacuation("complete", moves, [], {})
    engine.rollback_to(savepoint)
    problem = _build_problem(planner, instances, target_mask)
    outcome, packing = find_best_packing(problem, timeout_s, improve=True)
    is_better = len(instances) - packing.unplaced_count > len(moves)
    # Without a better packing, the first moves are repeated.
    first_count, moves = len(moves), []
    if is_better:
        moves = replay_assignment(
            planner,
            packing.assignment,
            is_allowed=lambda item, row: bool(
                len(planner.filter_destinations(item, np.array([row]), strict=False))
            ),
        )
        moves += _move_by_weight(planner, _list_remaining(instances, moves), target_mask, ignore_progress)
    if len(moves) <= first_count:
        engine.rollback_to(savepoint)
        moves = _move_by_weight(planner, instances, target_mask, on_progress)
    if not (stuck := _list_remaining(instances, moves)):
        return Evacuation("complete", moves, [], {})
    return Evacuation("unproven" if outcome == "complete" else outcome, moves, stuck, {})


def find_best_packing(problem: PackingProblem, timeout_s: float, *, improve: bool) -> tuple[Outcome, Packing]:
    """Return the best packing found. Unless `improve`, the search ends once it is proved incomplete."""
    packing = search_packing(problem)
    if not packing.unplaced:
        return "complete", packing
    is_impossible = problem.has_capacity_bound()
    could_improve = any(item_class.fit_counts.any() for item_class, _ in packing.unplaced)
    if is_impossible and not (improve and could_improve and is_solver_installed()):
        return "impossible", packing
    if not is_solver_installed():
        return "unproven", packing
    if timeout_s > 0:
        solution = compute_best_evacuation(problem, timeout_s)
        solved = Packing.from_assignment(problem, solution.assignment)
        packing = min(packing, solved, key=lambda candidate: candidate.unplaced_count)
        instance_count = sum(len(item) for item_class in problem.classes for item in item_class.items)
        is_impossible |= solution.max_value < instance_count - 0.01
    return "impossible" if is_impossible else "timeout" if packing.unplaced else "complete", packing


def _move_by_weight(
    planner: MovePlanner,
    instances: Sequence[HostedInstance],
    target_mask: Mask,
    on_progress: ProgressCallback,
) -> list[Move]:
    """Move the largest first, each to the host with the highest weight."""
    target_rows, moves, completed_count = np.flatnonzero(target_mask), list[Move](), 0

    def move_group_to_best_host(move_group: Sequence[HostedInstance]) -> list[Move]:
        preview = planner.build_preview(move_group[0])
        for strict in (True, False):
            rows = planner.filter_destinations(move_group, preview.filter_hosts(target_rows), strict=strict)
            rows = preview.select_host(rows) if len(move_group) == 1 else rows
            if group_moves := planner.move_instances(move_group, rows):
                return group_moves
        return []

    for move_group in planner.build_move_groups(instances):
        group_moves = move_group_to_best_host(move_group)
        # A group that does not fit whole may move in part, if its rule is soft or its scope is wide.
        for instance in move_group if len(move_group) > 1 and not group_moves else ():
            group_moves += move_group_to_best_host([instance])
        moves += group_moves
        completed_count += len(move_group)
        on_progress(completed_count, len(instances))
    return moves


def _list_remaining(instances: Sequence[HostedInstance], moves: Sequence[Move]) -> list[HostedInstance]:
    moved_ids = {move.instance for move in moves}
    return [instance for instance in instances if instance.id not in moved_ids]
