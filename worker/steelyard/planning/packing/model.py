"""A packing problem: classes of interchangeable items, and the hosts that each class may use."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from steelyard.engine.api import Column, Mask, Rows
from steelyard.messages import limits
from steelyard.messages.placing import Group
from steelyard.planning.groups import GroupIndex
from steelyard.planning.instances import GroupKey, HostedInstance
from steelyard.planning.move_planner import Move, MovePlanner

DEVICE_MEMORY = "device_memory_mb"
INSTANCE_SLOTS = "instances"
# Bounds the memory of a ProblemBuilder, in elements of cached arrays.
_MAX_CACHED_ELEMENTS = 20_000_000

# Instances that must share a host: one instance, or the members of an affinity group.
type Item = Sequence[HostedInstance]
# Items with the rows of their destinations.
type Assignment = list[tuple[Item, int]]


class Destinations(NamedTuple):
    """The hosts that pass an item's static filters, and how many such items fit on each now.

    If `is_additive`, the demand vector alone decides whether items fit together on a host.
    """

    rows: Rows
    fit_counts: Column
    demand: Column
    is_additive: bool


@dataclass
class ItemClass:
    rows: Rows
    fit_counts: Column
    demand: Column
    is_additive: bool
    group_key: GroupKey | None
    group_rules: list[Group]
    items: list[Item] = field(default_factory=list)


@dataclass
class PackingProblem:
    """A relaxation of the engine's rules: what does not fit here does not fit in the engine.

    `free` and `capacity` are indexed by dimension and row. `member_counts` excludes the items.
    """

    dimensions: list[str]
    free: Column
    capacity: Column
    classes: list[ItemClass]
    groups: GroupIndex
    member_counts: dict[GroupKey, Counter[int]]
    # An item's fit depends on other items in a way that the model omits, even on hosts of its own.
    has_coupled_items: bool

    @property
    def item_count(self) -> int:
        return sum(len(item_class.items) for item_class in self.classes)

    @property
    def is_exact(self) -> bool:
        """Whether the engine accepts every packing of this problem."""
        return not self.has_coupled_items and all(item_class.is_additive for item_class in self.classes)

    def has_capacity_bound(self) -> bool:
        """Return True if totals alone prove that the items cannot all be placed."""
        usable_mask, demand = np.zeros(self.free.shape[1], bool), np.zeros(len(self.dimensions))
        for item_class in self.classes:
            if item_class.fit_counts.sum() < len(item_class.items):
                return True
            usable_mask[item_class.rows[item_class.fit_counts > 0]] = True
            demand += len(item_class.items) * item_class.demand
        return bool((np.maximum(self.free[:, usable_mask], 0).sum(axis=1) < demand).any())


class ProblemBuilder:
    """Builds problems for the snapshot's current state. A move makes it stale until rolled back."""

    def __init__(self, planner: MovePlanner, *, allow_cold: bool) -> None:
        self._planner, self._allow_cold = planner, allow_cold
        view = planner.view
        self.dimensions = [*view.free, DEVICE_MEMORY, INSTANCE_SLOTS]
        max_instances = view.config.filter_scheduler.max_instances_per_host
        slots = np.full(view.row_count, np.inf if max_instances is None else float(max_instances))
        device_memory = view.compute_free_devices()[1]
        self._free = np.array([*view.free.values(), device_memory, slots - view.instance_counts])
        self._capacity = np.array([*view.capacity.values(), device_memory, slots])
        for index, name in enumerate(view.free):
            if (pooled_mask := view.get_pooled_mask(name)) is not None:
                self._free[index, pooled_mask] = np.inf
        self._scale = compute_scale(self._capacity)
        self._destinations: dict[Hashable, Destinations] = {}

    def build_problem(
        self,
        instances: Iterable[HostedInstance],
        target_mask: Mask,
        build_item_mask: Callable[[HostedInstance], Mask] | None = None,
    ) -> PackingProblem:
        """Return the problem of moving `instances` to hosts in `target_mask`, largest class first.

        `build_item_mask` returns a subset of `target_mask` for one instance.
        """
        groups, classes = self._planner.groups, dict[Hashable, ItemClass]()
        members: dict[GroupKey, list[HostedInstance]] = {}
        items: dict[Hashable, list[HostedInstance]] = {}
        for instance in instances:
            if instance.group_key:
                members.setdefault(instance.group_key, []).append(instance)
            rule = instance.group_rule
            shares_host = rule is not None and rule.policy == "affinity" and rule.scope == "host"
            items.setdefault(instance.group_key if shares_host else instance.id, []).append(instance)
        member_counts = {key: groups.count_other_members(leaving, key) for key, leaving in members.items()}
        has_coupled_items = False
        for item in items.values():
            destinations, rules = self._get_item_destinations(item), groups.list_hard_rules(item[0])
            group_key = item[0].group_key if rules else None
            item_mask = build_item_mask(item[0]) if build_item_mask else target_mask
            mask_key = np.packbits(item_mask).tobytes() if build_item_mask else None
            class_key = (id(destinations) if len(item) == 1 else item[0].id, mask_key, group_key, *rules)
            if class_key not in classes:
                mask = item_mask[destinations.rows]
                if group_key:
                    mask &= groups.check_rules(rules, member_counts[group_key], destinations.rows)
                if len(item) > 1:
                    has_coupled_items |= not destinations.is_additive
                elif group_key and item[0].has_hard_affinity and not member_counts[group_key]:
                    has_coupled_items |= len(members[group_key]) > 1
                classes[class_key] = ItemClass(
                    destinations.rows[mask],
                    destinations.fit_counts[mask],
                    destinations.demand,
                    destinations.is_additive,
                    group_key,
                    [rule for rule in rules if rule.policy == "anti-affinity"],
                )
            classes[class_key].items.append(item)
        self._limit_cache_size()
        scale = self._scale
        sorted_classes = sorted(classes.values(), key=lambda item_class: -(item_class.demand / scale).sum())
        return PackingProblem(
            self.dimensions,
            self._free,
            self._capacity,
            sorted_classes,
            groups,
            member_counts,
            has_coupled_items,
        )

    def count_isolated_fits(self, instance: HostedInstance) -> tuple[Rows, Column]:
        """Return the instance's eligible hosts, and how many like it fit on each that takes nothing else."""
        rows, fit_counts, demand, is_additive = self._get_destinations(instance)
        self._limit_cache_size()
        dimensions = np.flatnonzero(demand)
        free = self._free[np.ix_(dimensions, rows)]
        fit_counts = np.minimum(fit_counts, np.floor(free / demand[dimensions, None]).min(axis=0))
        if not is_additive:
            # Other hosts share a pool's capacity. The last dimension is INSTANCE_SLOTS.
            fit_counts[np.isinf(free[:-1]).any(axis=0)] = 0
        return rows, np.minimum(fit_counts, limits.INSTANCES_PER_HOST)

    def _limit_cache_size(self) -> None:
        if len(self._destinations) * self._free.shape[1] > _MAX_CACHED_ELEMENTS:
            self._destinations.clear()

    def _get_item_destinations(self, item: Item) -> Destinations:
        rows, fit_counts, demand, is_additive = destinations = self._get_destinations(item[0])
        for instance in item[1:]:
            other = self._get_destinations(instance)
            rows, indices, other_indices = np.intersect1d(rows, other.rows, True, True)
            demand, is_additive = demand + other.demand, is_additive and other.is_additive
            fits = (self._free[demand > 0][:, rows] >= demand[demand > 0, None]).all(axis=0)
            fit_counts = np.minimum(np.minimum(fit_counts[indices], other.fit_counts[other_indices]), fits)
            destinations = Destinations(rows, fit_counts, demand, is_additive)
        return destinations

    def _get_destinations(self, instance: HostedInstance) -> Destinations:
        planner, preview = self._planner, self._planner.build_preview(instance)
        key = (preview.cache_key, planner.get_platform_key(instance))
        if key not in self._destinations:
            rows = preview.list_eligible_rows()
            rows = rows[planner.check_compatibility(instance, rows, allow_cold=self._allow_cold)]
            fit_counts, valid_rows = np.zeros(planner.view.row_count), preview.filter_hosts(rows)
            fit_counts[valid_rows] = preview.count_fits(valid_rows)
            device_memory = sum(use.memory_mb for use in instance.record.allocations[0].devices)
            amounts = preview.local_resources | {DEVICE_MEMORY: device_memory, INSTANCE_SLOTS: 1}
            demand = np.array([amounts.get(name, 0) for name in self.dimensions], float)
            # A local disk that moves into a pool takes capacity from the pool's other hosts too.
            enters_pool = np.isinf(self._free[:-1][demand[:-1] > 0][:, rows]).any()
            self._destinations[key] = Destinations(
                rows, fit_counts[rows], demand, preview.is_additive and not enters_pool
            )
        return self._destinations[key]


def compute_scale(capacity: Column) -> Column:
    """Return the largest capacity of each dimension, which makes amounts comparable."""
    return np.maximum(capacity.max(axis=1, initial=0), 1)


def replay_assignment(
    planner: MovePlanner, assignment: Assignment, *, is_allowed: Callable[[Item, int], bool]
) -> list[Move]:
    """Execute the moves in an order that the engine accepts, and return those that succeeded.

    A move that is refused is retried after the others, which may have freed its destination.
    """
    moves: list[Move] = []
    while assignment:
        refused: Assignment = []
        for item, row in assignment:
            item_moves = planner.move_instances(item, np.array([row])) if is_allowed(item, row) else []
            moves += item_moves
            if not item_moves:
                refused.append((item, row))
        assignment = refused if len(refused) < len(assignment) else []
    return moves
