"""Checks whether the fleet can restart the instances of each host, rack or zone elsewhere."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steelyard.engine.api import Column, Mask
from steelyard.messages.base import Result
from steelyard.messages.errors import InvalidRequest
from steelyard.messages.placing import Scope
from steelyard.planning.evacuation import Evacuation, Outcome, find_best_packing, plan_evacuation
from steelyard.planning.instances import HostedInstance
from steelyard.planning.move_planner import MoveOptions, MovePlanner, ProgressCallback, ignore_progress
from steelyard.planning.packing.greedy import compute_shortfall, pack_items
from steelyard.planning.packing.model import PackingProblem, ProblemBuilder
from steelyard.planning.reservations import ReservationPlanner
from steelyard.planning.snapshot import Snapshot
from steelyard.planning.spare_hosts import SpareHostIndex

_COMPLETE = Evacuation("complete", [], [], {})


class Loss(Result):
    """The loss of one host, rack or zone. `stuck` has the ids of the instances that find no host."""

    name: str
    hosts: int
    instances: int
    outcome: Outcome
    stuck: list[str]
    shortfall: dict[str, int]
    # By reservation: the lost blocks that fit nowhere else.
    unplaced_blocks: dict[str, int]


class FailoverReport(Result):
    """`losses` has those that cannot be absorbed first. `unassigned_hosts` have no rack or zone to lose."""

    scope: Scope
    losses: list[Loss]
    unassigned_hosts: int
    unknown_policies: list[str]
    zone_assumed: bool
    assumptions: list[str]


def check_failover(
    snapshot: Snapshot, scope: Scope, options: MoveOptions, on_progress: ProgressCallback = ignore_progress
) -> FailoverReport:
    """Simulate each loss. Instances restart, so only their architecture and GPU model must match."""
    view = snapshot.view
    getters: dict[Scope, Callable[[int], str | None]] = {
        "host": view.host_names.__getitem__,
        "rack": view.get_rack,
        "zone": view.get_zone,
    }
    rows_by_name: dict[str | None, list[int]] = {}
    for row in np.flatnonzero(view.known).tolist():
        rows_by_name.setdefault(getters[scope](row), []).append(row)
    domains = sorted((name, rows) for name, rows in rows_by_name.items() if name is not None)
    if not domains:
        raise InvalidRequest("the fleet has no hosts" if scope == "host" else f"no host has a {scope}")
    checker = _LossChecker(MovePlanner(snapshot, replace(options, allow_cold=True)))
    losses = []
    for name, rows in domains:
        losses.append(checker.check_loss(name, rows))
        on_progress(len(losses), len(domains))
    losses.sort(key=lambda loss: (loss.outcome == "complete", -len(loss.stuck)))
    return FailoverReport(
        scope,
        losses,
        len(rows_by_name.get(None, ())),
        sorted(checker.unknown_policies),
        checker.is_zone_assumed,
        list(checker.assumptions),
    )


class _LossChecker:
    def __init__(self, planner: MovePlanner) -> None:
        self._planner, self._view = planner, planner.view
        self._builder = ProblemBuilder(planner, allow_cold=True)
        self._spare_hosts = SpareHostIndex(planner, self._builder)
        self._schedulable_mask = self._view.up & self._view.enabled
        self._zone_indices = planner.groups.scope_codes["zone"] + 1
        # By class: each schedulable host's free amount, and the totals by zone index.
        self._free_amounts: dict[str, tuple[Column, NDArray[Any]]] = {}
        for name, column in self._view.free.items():
            free = column.clip(0) * self._schedulable_mask
            self._free_amounts[name] = free, np.bincount(self._zone_indices, free)
        self._has_failover_blocks = bool(ReservationPlanner(planner).failover_names)
        # All losses share the solver's time limit.
        self._remaining_time_s = planner.options.timeout_s
        self.unknown_policies: set[str] = set()
        self.assumptions: dict[str, None] = {}
        self.is_zone_assumed = False

    def check_loss(self, name: str, rows: list[int]) -> Loss:
        planner = self._planner
        # An instance that also holds capacity on another host needs no further one.
        instances = [
            instance
            for row in rows
            for instance in planner.resolver.list_instances(row)
            if not (planner.is_excluded(instance) or planner.find_move_blocker(instance))
        ]
        outcome, _, stuck, shortfall, unplaced_blocks = self._place_instances(instances, rows)
        if unlisted_shortfall := self._compute_unlisted_shortfall(rows, instances):
            outcome, shortfall = "impossible", Counter(shortfall) | unlisted_shortfall
        self.unknown_policies.update(item.record.group or "" for item in instances if item.is_policy_unknown)
        self.assumptions |= dict.fromkeys(planner.list_assumptions(instances))
        self.is_zone_assumed |= any(map(planner.is_zone_assumed, stuck))
        return Loss(
            name,
            len(rows),
            len(instances),
            outcome,
            [item.id for item in stuck],
            dict(shortfall),
            unplaced_blocks,
        )

    def _build_target_mask(self, excluded_rows: Iterable[int]) -> Mask:
        mask = self._schedulable_mask.copy()
        mask[list(excluded_rows)] = False
        return mask

    def _fit_on_spare_hosts(self, instances: Sequence[HostedInstance], lost_rows: list[int]) -> bool:
        used_rows = set(lost_rows)
        if (remaining := self._spare_hosts.reserve_hosts(instances, used_rows)) is None:
            return False
        return not remaining or _fits_first_fit(
            self._builder.build_problem(remaining, self._build_target_mask(used_rows))
        )

    def _place_instances(self, instances: Sequence[HostedInstance], lost_rows: list[int]) -> Evacuation:
        """Try spare hosts, then the packing model where it is exact, and otherwise moves in the engine."""
        has_blocks = any(map(self._view.has_blocks, lost_rows))
        if not has_blocks and self._fit_on_spare_hosts(instances, lost_rows):
            return _COMPLETE
        target_mask = self._build_target_mask(lost_rows)
        problem = self._builder.build_problem(instances, target_mask)
        if not has_blocks and _fits_first_fit(problem):
            return _COMPLETE
        start_time = time.process_time()
        has_destinations = any(item_class.fit_counts.any() for item_class in problem.classes)
        if (problem.is_exact or not has_destinations) and not (has_blocks or self._has_failover_blocks):
            outcome, packing = find_best_packing(problem, self._remaining_time_s, improve=False)
            stuck = [instance for _, items in packing.unplaced for item in items for instance in item]
            evacuation = Evacuation(outcome, [], stuck, compute_shortfall(problem, packing))
        else:
            savepoint = self._planner.engine.create_savepoint()
            evacuation = plan_evacuation(self._planner, instances, target_mask, self._remaining_time_s)
            self._planner.engine.rollback_to(savepoint)
        if evacuation.outcome == "timeout":
            self._remaining_time_s -= time.process_time() - start_time
        return evacuation

    def _compute_unlisted_shortfall(
        self, rows: list[int], instances: Sequence[HostedInstance]
    ) -> Counter[str]:
        """Usage that belongs to no listed instance has no known sizes, so only totals are compared."""
        view, demand, shortfall = self._view, Counter[str](), Counter[str]()
        for row in rows:
            demand.update(self._planner.snapshot.get_unlisted_usage(row))
        for name, amount in demand.items():
            if (pooled_mask := view.get_pooled_mask(name)) is None or not pooled_mask[rows].all():
                listed_amount = sum(instance.resources.get(name, 0) for instance in instances)
                shortfall[name] = amount + listed_amount - self._sum_remaining_free(name, rows)
        if +shortfall and self._planner.options.keep_zone is None:
            self.is_zone_assumed |= view.get_zone(rows[0]) is not None
        return +shortfall

    def _sum_remaining_free(self, resource_class: str, lost_rows: list[int]) -> int:
        """Return the free amount on the other schedulable hosts of the zones that instances may use."""
        if resource_class not in self._free_amounts:
            return 0
        free, totals_by_zone = self._free_amounts[resource_class]
        if self._planner.options.keep_zone is not False:
            totals_by_zone = totals_by_zone[np.unique(self._zone_indices[lost_rows])]
        return int(totals_by_zone.sum() - free[lost_rows].sum())


def _fits_first_fit(problem: PackingProblem) -> bool:
    """Return whether first fit finds a complete packing that the engine accepts."""
    return not (problem.has_coupled_items or pack_items(problem, best_fit=False, isolate=True).unplaced)
