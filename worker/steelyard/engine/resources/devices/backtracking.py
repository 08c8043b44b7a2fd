"""Backtracking search that assigns one host's devices to all entries of a request.

This is bin packing, so the search has a step budget. The first descent always completes, and only
one device of each equivalence class is tried.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from math import comb
from typing import NamedTuple

from steelyard.engine.resources.devices.preferences import Preferences, ScoreFunction
from steelyard.engine.resources.devices.requirements import DeviceRequirement
from steelyard.engine.resources.devices.subsets import (
    MAX_RANKED_SUBSETS,
    DeviceSubset,
    iter_distinct_subsets,
)
from steelyard.engine.state.device_usage import Amounts, DeviceUsage, compute_min_amounts

# Yields the subsets to try first, given the entry index, its candidates and their NUMA groups.
SubsetHeuristic = Callable[[int, dict[int, "RemainingCapacity"], list[list[int]]], Iterator[DeviceSubset]]


class RemainingCapacity(NamedTuple):
    """A device's free amounts, and the highest sequence number of the entries assigned to it."""

    slots: int
    cores: int
    memory_mb: int
    sequence_number: int = 0

    @property
    def core_headroom(self) -> int:
        return self.cores - self.sequence_number % 2

    def subtract_amounts(self, required: Amounts | None, sequence_number: int) -> RemainingCapacity | None:
        if required is None:
            return None
        slots, cores, memory_mb = (
            self.slots - required[0],
            self.cores - required[1],
            self.memory_mb - required[2],
        )
        sequence_number = max(sequence_number, self.sequence_number)
        if slots < 0 or cores < sequence_number % 2 or memory_mb < 0:
            return None
        return RemainingCapacity(slots, cores, memory_mb, sequence_number)


def compute_sequence_numbers(requirements: Sequence[DeviceRequirement]) -> list[int]:
    """Return a non-decreasing number per entry that is odd if the entry takes no cores.

    Such an entry may not follow the one that takes a device's last core. So a device whose highest
    number is odd must keep a core free, which can be checked in any search order.
    """
    sequence_numbers = [0]
    for requirement in requirements:
        sequence_numbers.append(sequence_numbers[-1] + (sequence_numbers[-1] % 2 != (requirement.cores == 0)))
    return sequence_numbers[1:]


def sort_by_difficulty(requirements: Sequence[DeviceRequirement]) -> list[int]:
    def get_difficulty(index: int) -> tuple[float, ...]:
        requirement = requirements[index]
        selectivity = bool(requirement.ids) * 2 + bool(requirement.models)
        return (
            selectivity,
            requirement.same_numa,
            requirement.exclusive,
            requirement.memory_percent,
            requirement.memory_mb,
            requirement.cores,
            requirement.device_count,
        )

    return sorted(range(len(requirements)), key=get_difficulty, reverse=True)


class BacktrackingSearch:
    def __init__(self, devices: Sequence[DeviceUsage], requirements: Sequence[DeviceRequirement]) -> None:
        self.devices = devices
        self.requirements = requirements
        self.required_amounts = [
            [requirement.compute_amounts(device_usage) for device_usage in devices]
            for requirement in requirements
        ]
        self.sequence_numbers = compute_sequence_numbers(requirements)
        self.initial_capacities = [RemainingCapacity(*device_usage.free) for device_usage in devices]
        self.remaining_steps = 0
        self._failed_states: set[Hashable] = set()

    @property
    def is_exhausted(self) -> bool:
        """Whether the last search ran out of steps, so that its failure proves nothing."""
        return self.remaining_steps < 0

    def find_any_assignment(self, max_steps: int) -> list[DeviceSubset] | None:
        """Return a subset per entry, or None. The first descent equals `prefilter.check_first_fit`."""

        def iter_in_index_order(
            entry_index: int, candidates: dict[int, RemainingCapacity], groups: list[list[int]]
        ) -> Iterator[DeviceSubset]:
            yield tuple(groups[0][: self.requirements[entry_index].device_count])

        return self._run_search(sort_by_difficulty(self.requirements), iter_in_index_order, max_steps)

    def find_best_assignment(self, preferences: Preferences, max_steps: int) -> list[DeviceSubset] | None:
        """Return, for each entry in order, the best subset that keeps the remaining entries feasible."""

        def iter_by_score(
            entry_index: int, candidates: dict[int, RemainingCapacity], groups: list[list[int]]
        ) -> Iterator[DeviceSubset]:
            requirement = self.requirements[entry_index]
            scores = self.score_candidates(entry_index, candidates, preferences.score_device)
            self.remaining_steps -= (
                min(comb(len(candidates), requirement.device_count), MAX_RANKED_SUBSETS) // 4
            )
            return preferences.iter_subsets(self.devices, requirement, scores)

        return self._run_search(list(range(len(self.requirements))), iter_by_score, max_steps)

    def find_candidates(
        self, entry_index: int, remaining_capacities: list[RemainingCapacity]
    ) -> dict[int, RemainingCapacity]:
        """Map the index of each device that fits the entry to its remaining capacity."""
        required_amounts, sequence_number = (
            self.required_amounts[entry_index],
            self.sequence_numbers[entry_index],
        )
        return {
            index: remaining_after
            for index, remaining in enumerate(remaining_capacities)
            if (remaining_after := remaining.subtract_amounts(required_amounts[index], sequence_number))
        }

    def score_candidates(
        self, entry_index: int, candidates: dict[int, RemainingCapacity], score_device: ScoreFunction
    ) -> dict[int, float]:
        # An exclusive entry blocks every slot, but holds one.
        devices, exclusive = self.devices, self.requirements[entry_index].exclusive
        return {
            index: score_device(
                devices[index],
                Amounts(devices[index].size.slots - 1 if exclusive else slots, cores, memory_mb),
            )
            for index, (slots, cores, memory_mb, _) in candidates.items()
        }

    def _run_search(
        self, order: list[int], heuristic: SubsetHeuristic, max_steps: int
    ) -> list[DeviceSubset] | None:
        self.remaining_steps, self._failed_states = max_steps, set()
        subsets = self._assign_entries(order, self.initial_capacities, heuristic)
        return None if subsets is None else [subsets[entry_index] for entry_index in range(len(order))]

    def _assign_entries(
        self, entries: list[int], remaining_capacities: list[RemainingCapacity], heuristic: SubsetHeuristic
    ) -> dict[int, DeviceSubset] | None:
        if not entries:
            return {}
        # Pruning starts only after the first descent has failed.
        if self._failed_states and self._is_infeasible(entries, remaining_capacities):
            return None
        entry_index, *remaining_entries = entries
        candidates = self.find_candidates(entry_index, remaining_capacities)
        groups = self._group_candidates(entry_index, candidates)
        if not groups:
            return None
        count = self.requirements[entry_index].device_count
        other_subsets = (
            device_indices
            for group in groups
            for device_indices in iter_distinct_subsets(
                group, count, self._build_equivalence_keys(remaining_capacities)
            )
        )
        for subset in chain(heuristic(entry_index, candidates, groups), other_subsets):
            remaining_after = [
                candidates[index] if index in subset else remaining
                for index, remaining in enumerate(remaining_capacities)
            ]
            self.remaining_steps -= len(remaining_capacities)
            if (
                not self._failed_states
                or self._build_signature(entry_index, remaining_after) not in self._failed_states
            ):
                subsets = self._assign_entries(remaining_entries, remaining_after, heuristic)
                if subsets is not None:
                    return subsets | {entry_index: subset}
                self._failed_states.add(self._build_signature(entry_index, remaining_after))
            if self.remaining_steps < 0:
                break
        return None

    def _build_equivalence_keys(
        self, remaining_capacities: list[RemainingCapacity]
    ) -> list[tuple[int, RemainingCapacity]]:
        return list(zip(self._equivalence_classes, remaining_capacities, strict=True))

    def _build_signature(self, entry_index: int, remaining_capacities: list[RemainingCapacity]) -> Hashable:
        return entry_index, *sorted(self._build_equivalence_keys(remaining_capacities))

    def _group_candidates(
        self, entry_index: int, candidates: dict[int, RemainingCapacity]
    ) -> list[list[int]]:
        """Partition `candidates` into groups that can each serve the whole entry."""
        requirement = self.requirements[entry_index]
        groups = [list(candidates)]
        if requirement.same_numa:
            nodes = sorted({self.devices[index].numa_node for index in candidates})
            groups = [
                [index for index in candidates if self.devices[index].numa_node == node] for node in nodes
            ]
        return [group for group in groups if len(group) >= requirement.device_count]

    @cached_property
    def _equivalence_classes(self) -> list[int]:
        """A class index per device. No entry distinguishes the devices of one class."""
        by_node = any(requirement.same_numa for requirement in self.requirements)
        class_indices: dict[Hashable, int] = {}
        return [
            class_indices.setdefault(
                (by_node and device_usage.numa_node, *required_amounts), len(class_indices)
            )
            for device_usage, *required_amounts in zip(self.devices, *self.required_amounts, strict=True)
        ]

    def _is_infeasible(self, entries: list[int], remaining_capacities: list[RemainingCapacity]) -> bool:
        """Return whether volume and item-count bounds prove that `entries` do not fit."""
        self.remaining_steps -= len(entries) * len(remaining_capacities)
        min_requirements: list[tuple[Amounts, int]] = []
        candidate_indices: set[int] = set()
        for entry_index in entries:
            candidates = self.find_candidates(entry_index, remaining_capacities)
            if not self._group_candidates(entry_index, candidates):
                return True
            required_amounts = filter(
                None, (self.required_amounts[entry_index][index] for index in candidates)
            )
            min_requirements.append(
                (compute_min_amounts(required_amounts), self.requirements[entry_index].device_count)
            )
            candidate_indices.update(candidates)
        for counter in range(3):
            free_amounts = [remaining_capacities[index][counter] for index in candidate_indices]
            volume = item_count = 0
            for size, count in sorted(
                ((min_amounts[counter], count) for min_amounts, count in min_requirements), reverse=True
            ):
                volume += size * count
                item_count += count
                if size and (
                    volume > sum(remaining for remaining in free_amounts if remaining >= size)
                    or item_count > sum(remaining // size for remaining in free_amounts)
                ):
                    return True
        return False
