"""Plans optional moves that balance the load or empty hosts."""

from typing import Literal

import numpy as np

from steelyard.messages.base import Result
from steelyard.messages.errors import InvalidRequest
from steelyard.messages.placing import GroupPolicy
from steelyard.planning.move_planner import Move, MoveOptions, MovePlanner, ProgressCallback, ignore_progress
from steelyard.planning.rebalance.balancing import balance_load
from steelyard.planning.rebalance.consolidation import plan_consolidation
from steelyard.planning.rebalance.search import RebalanceOptions, RebalanceSearch
from steelyard.planning.snapshot import Snapshot
from steelyard.planning.utilization import COMMON_CLASSES, Utilization

__all__ = ["BalanceMetrics", "Goal", "RebalanceOptions", "RebalancePlan", "plan_rebalance"]

Goal = Literal["even", "empty"]


class BalanceMetrics(Result):
    """Utilization of the schedulable hosts, as fractions of capacity; `spread` is the standard deviation."""

    fullest: float
    emptiest: float
    spread: float
    hosts_in_use: int


class Violation(Result):
    """A hard group rule that was broken on `hosts` before the plan."""

    group: str
    project: str | None
    policy: GroupPolicy
    hosts: list[str]
    repaired: bool


class RebalancePlan(Result):
    """`loads` has each affected host's utilization of `resource` before and after the plan.

    `cut_short`: the search reached a limit. `peaks` has the highest utilization of each class before and
    after. `over_limit` has the hosts that stay above a `max_utilization` below 1.
    `skipped` counts the instances that the search could not move, by reason.
    """

    goal: Goal
    resource: str
    moves: list[Move]
    before: BalanceMetrics
    after: BalanceMetrics
    loads: dict[str, tuple[float, float]]
    emptied: list[str]
    unknown_policies: list[str]
    cut_short: bool
    peaks: dict[str, tuple[float, float]]
    over_limit: list[str]
    violations: list[Violation]
    skipped: dict[str, int]
    assumptions: list[str]


def plan_rebalance(
    snapshot: Snapshot,
    goal: Goal,
    options: RebalanceOptions,
    move_options: MoveOptions,
    on_progress: ProgressCallback = ignore_progress,
) -> RebalancePlan:
    """Plan the moves, and apply them to `snapshot` in order."""
    view, planner = snapshot.view, MovePlanner(snapshot, move_options)
    search = RebalanceSearch(planner, options, on_progress)
    utilization = search.utilization
    resource = _select_resource_class(utilization, options.resource)
    classes = list(utilization.local_inventory_masks)
    before = _compute_balance(utilization, resource)
    loads_before = {name: utilization.compute_host_utilization(name) for name in classes}
    violations = list(planner.groups.iter_violations(planner.resolver))
    if goal == "even":
        search.repair_violations(violations)
        balance_load(search, resource)
    else:
        plan_consolidation(search)
    loads_after = {name: utilization.compute_host_utilization(name) for name in classes}
    in_use_mask = utilization.compute_in_use_mask()
    is_over_limit = np.zeros(view.row_count, bool)
    for name, mask in utilization.local_inventory_masks.items() if options.max_utilization < 1 else ():
        is_over_limit |= mask & (loads_after[name].round(9) > options.max_utilization)
    rows = {name: view.get_row(name) for move in search.moves for name in (move.source, move.destination)}
    return RebalancePlan(
        goal=goal,
        resource=resource,
        moves=search.moves,
        before=before,
        after=_compute_balance(utilization, resource),
        loads={
            name: (loads_before[resource].item(row), loads_after[resource].item(row))
            for name, row in rows.items()
        },
        emptied=[name for name, row in rows.items() if not in_use_mask[row]],
        unknown_policies=sorted(search.unknown_policies),
        cut_short=search.is_truncated,
        peaks={
            name: (loads_before[name][mask].max().item(), loads_after[name][mask].max().item())
            for name, mask in utilization.local_inventory_masks.items()
        },
        over_limit=[view.host_names[row] for row in np.flatnonzero(is_over_limit).tolist()],
        violations=[
            Violation(
                key[1],
                key[0],
                rule.policy,
                [view.host_names[row] for row in violating_rows],
                repaired=not planner.groups.find_violating_rows(key, rule),
            )
            for key, rule, violating_rows in violations
        ],
        skipped=search.count_skipped_instances(),
        assumptions=snapshot.list_assumptions(classes, ()),
    )


def _compute_balance(utilization: Utilization, resource: str) -> BalanceMetrics:
    loads = utilization.compute_host_utilization(resource)[utilization.local_inventory_masks[resource]]
    in_use_count = int(utilization.compute_in_use_mask().sum())
    return BalanceMetrics(loads.max().item(), loads.min().item(), loads.std().item(), in_use_count)


def _select_resource_class(utilization: Utilization, requested_class: str | None) -> str:
    classes = utilization.local_inventory_masks
    if not classes:
        raise InvalidRequest("no host is up and enabled")
    if requested_class is None:
        common_classes = [name for name in COMMON_CLASSES if name in classes]
        return max(common_classes or classes, key=utilization.compute_fleet_utilization)
    if requested_class not in classes:
        raise InvalidRequest(
            f"--by: no schedulable host has local inventory of {requested_class!r}; "
            f"they have {', '.join(classes)}"
        )
    return requested_class
