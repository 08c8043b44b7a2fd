"""A quick sufficient test that instances can restart elsewhere. Its cost does not grow with the fleet."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import filterfalse, islice

import numpy as np

from steelyard.planning.instances import GroupKey, HostedInstance
from steelyard.planning.move_planner import MovePlanner
from steelyard.planning.packing.model import ProblemBuilder

_MAX_SPARE_HOSTS = 1_024
# The number of hosts on which a group member's rules are evaluated at a time.
_RULE_CHUNK_SIZE = 32
_MAX_CACHED_SIGNATURES = 100_000

# How many instances of one kind fit, by row, in descending order.
type _FitCounts = dict[int, int]


class SpareHostIndex:
    """Gives each kind of instance hosts of its own, on which the engine's fit counts are exact."""

    def __init__(self, planner: MovePlanner, builder: ProblemBuilder) -> None:
        self._planner, self._builder = planner, builder
        self._fit_counts_by_signature: dict[Hashable, _FitCounts] = {}
        self._fit_counts_by_key: dict[Hashable, _FitCounts] = {}

    def reserve_hosts(
        self, instances: Sequence[HostedInstance], used_rows: set[int]
    ) -> list[HostedInstance] | None:
        """Add to `used_rows` other hosts that can take `instances`, or return None if there are too few.

        Return the instances that it leaves out: the members of groups with a hard affinity rule.
        """
        groups = self._planner.groups
        members: dict[GroupKey, list[HostedInstance]] = {}
        ungrouped: list[HostedInstance] = []
        for instance in instances:
            key = instance.group_key
            (members.setdefault(key, []) if key else ungrouped).append(instance)
        remaining: list[HostedInstance] = []
        for key, group_members in members.items():
            if any(instance.has_hard_affinity for instance in group_members):
                remaining += group_members
            elif not any(map(groups.list_hard_rules, group_members)):
                ungrouped += group_members
            elif not self._reserve_for_group(key, group_members, used_rows):
                return None
        return remaining if self._reserve_for_ungrouped(ungrouped, used_rows) else None

    def _reserve_for_ungrouped(self, instances: Iterable[HostedInstance], used_rows: set[int]) -> bool:
        # By kind: the instances that still fit on its last host.
        free_counts: dict[int, int] = {}
        for instance in instances:
            fit_counts = self._get_fit_counts(instance)
            free_count = free_counts.get(id(fit_counts))
            if not free_count:
                if (row := next(filterfalse(used_rows.__contains__, fit_counts), None)) is None:
                    return False
                used_rows.add(row)
                free_count = fit_counts[row]
            free_counts[id(fit_counts)] = free_count - 1
        return True

    def _reserve_for_group(self, key: GroupKey, members: list[HostedInstance], used_rows: set[int]) -> bool:
        groups = self._planner.groups
        member_counts = groups.count_other_members(members, key)
        for instance in members:
            rules = groups.list_hard_rules(instance)
            unused_rows = filterfalse(used_rows.__contains__, self._get_fit_counts(instance))
            while len(rows := np.fromiter(islice(unused_rows, _RULE_CHUNK_SIZE), np.intp)):
                if len(rows := rows[groups.check_rules(rules, member_counts, rows)]):
                    break
            else:
                return False
            used_rows.add(rows.item(0))
            member_counts[rows.item(0)] += 1
        return True

    def _get_fit_counts(self, instance: HostedInstance) -> _FitCounts:
        signature = self._planner.build_move_signature(instance)
        fit_counts = self._fit_counts_by_signature.get(signature)
        if fit_counts is None:
            key = self._planner.build_preview(instance).cache_key, self._planner.get_platform_key(instance)
            if (fit_counts := self._fit_counts_by_key.get(key)) is None:
                fit_counts = self._fit_counts_by_key[key] = self._compute_fit_counts(instance)
            if len(self._fit_counts_by_signature) < _MAX_CACHED_SIGNATURES:
                self._fit_counts_by_signature[signature] = fit_counts
        return fit_counts

    def _compute_fit_counts(self, instance: HostedInstance) -> _FitCounts:
        rows, counts = self._builder.count_isolated_fits(instance)
        indices = np.argsort(-counts, kind="stable")[: min(np.count_nonzero(counts >= 1), _MAX_SPARE_HOSTS)]
        return dict(zip(rows[indices].tolist(), counts[indices].astype(int).tolist(), strict=True))
