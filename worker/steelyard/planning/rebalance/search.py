"""The state and rules that both rebalancing goals share. Their moves are optional, so soft rules hold too."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from steelyard.engine.api import Rows, is_pci_class
from steelyard.planning.groups import GroupViolation
from steelyard.planning.instances import HostedInstance
from steelyard.planning.move_planner import Move, MovePlanner, ProgressCallback
from steelyard.planning.utilization import Utilization

# The search ends after this many failed attempts, so that a fleet in which little can move is not exhausted.
MAX_REJECTIONS = 1_000


@dataclass(frozen=True)
class RebalanceOptions:
    max_moves: int = 10
    # The class to balance. If None, all of CPU, memory and disk, and the configured metrics.
    resource: str | None = None
    # No move takes a class of its destination above this fraction of capacity.
    max_utilization: float = 1.0
    # Also move instances that have a task state.
    include_busy: bool = False


class RebalanceSearch:
    def __init__(
        self, planner: MovePlanner, options: RebalanceOptions, on_progress: ProgressCallback
    ) -> None:
        self.planner, self.view, self.options, self.on_progress = planner, planner.view, options, on_progress
        self.utilization = Utilization(self.view)
        self.moves: list[Move] = []
        self.unknown_policies: set[str] = set()
        self.is_truncated = False
        self.rejection_count = 0
        self._skip_reasons: dict[str, str] = {}
        # The instances as they were before the plan: a move replaces inferred constraints with stored ones.
        self._instances: dict[int, list[HostedInstance]] = {}

    def list_instances(self, row: int) -> list[HostedInstance]:
        """Return the instances that were on host `row` before the plan."""
        if row not in self._instances:
            self._instances[row] = self.planner.resolver.list_instances(row)
        return self._instances[row]

    def is_movable(self, instance: HostedInstance) -> bool:
        """Return whether the instance may move, and record the reason if it may not."""
        planner = self.planner
        if planner.is_excluded(instance):
            self._skip_reasons[instance.id] = "excluded"
        elif instance.reservation:
            self._skip_reasons[instance.id] = "in a reservation"
        elif instance.is_policy_unknown:
            self.unknown_policies.add(instance.record.group or "")
        elif instance.listing.task_state and not self.options.include_busy:
            self._skip_reasons[instance.id] = "task state"
        elif instance.cold_reason and not planner.options.allow_cold:
            self._skip_reasons[instance.id] = instance.cold_reason
        else:
            return planner.find_move_blocker(instance) is None
        return False

    def count_skipped_instances(self) -> dict[str, int]:
        return dict(Counter(self._skip_reasons.values()))

    def check_limits(self, move_count: int) -> bool:
        """Return whether the search may try `move_count` more moves, and record it if not."""
        is_within_limits = (
            len(self.moves) + move_count <= self.options.max_moves and self.rejection_count < MAX_REJECTIONS
        )
        self.is_truncated |= not is_within_limits
        return is_within_limits

    def filter_destinations(self, move_group: Sequence[HostedInstance], rows: Rows) -> Rows:
        """Return the hosts of `rows` that can take the instances without weakening a preference, in order."""
        planner, first = self.planner, move_group[0]
        preview = planner.build_preview(first)
        rows = planner.filter_destinations(move_group, preview.filter_hosts(rows), strict=True)
        rows = rows[preview.build_preference_mask(first.row)[rows]]
        if len(move_group) == 1:
            rows = rows[planner.groups.check_soft_rule(first, rows)]
        amounts = sum((Counter(instance.resources) for instance in move_group), Counter[str]())
        for name, mask in self.utilization.local_inventory_masks.items():
            if amounts[name]:
                loads = self.utilization.compute_host_utilization(name, amounts[name])[rows]
                rows = rows[~mask[rows] | (loads <= self.options.max_utilization + 1e-9)]
        return rows

    def exclude_fragmenting_hosts(self, instance: HostedInstance, rows: Rows) -> Rows:
        """Drop the hosts on which the instance would break up a larger set of unused GPUs than it frees."""
        device_count = len({use.id for use in instance.record.allocations[0].devices})
        if device_count:
            unused_counts = self.view.compute_free_devices()[0]
            rows = rows[unused_counts[rows] <= unused_counts[instance.row] + device_count]
        for name in filter(is_pci_class, instance.resources):
            if (free := self.view.free.get(name)) is not None and name != "SRIOV_NET_VF":
                rows = rows[free[rows] <= free[instance.row] + instance.resources[name]]
        return rows

    def move_instances(self, move_group: Sequence[HostedInstance], rows: Rows) -> bool:
        """Add a move to the first acceptable host of `rows` to the plan. Return whether there was one."""
        rows = self.filter_destinations(move_group, rows)
        rows = rows if len(move_group) > 1 else rows[:1]
        for row in rows.tolist():
            self.list_instances(row)
        moves = self.planner.move_instances(move_group, rows)
        self.moves += moves
        self.rejection_count += not moves
        return bool(moves)

    def repair_violations(self, violations: Iterable[GroupViolation]) -> None:
        """Move the cheapest members until each group's rule holds, to the hosts with the highest weight."""
        planner, active_rows = self.planner, np.flatnonzero(self.utilization.active_mask)
        for key, rule, rows in violations:
            members = [item for row in rows for item in self.list_instances(row) if item.group_key == key]
            for instance in sorted(filter(self.is_movable, members), key=lambda item: item.transfer_cost):
                violating_rows = planner.groups.find_violating_rows(key, rule)
                if instance.row in violating_rows and self.check_limits(1):
                    targets = np.setdiff1d(active_rows, violating_rows)
                    self.move_instances([instance], planner.build_preview(instance).rank_hosts(targets))
