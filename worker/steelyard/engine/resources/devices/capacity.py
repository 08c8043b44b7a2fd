"""Counts the instances of one request that fit on a host's devices."""

from collections.abc import Callable, Hashable, Sequence
from math import ceil

from steelyard.engine.resources.devices.assignment import MAX_SEARCH_STEPS, Assignment, apply_device_uses
from steelyard.engine.resources.devices.backtracking import BacktrackingSearch
from steelyard.engine.resources.devices.requirements import DeviceRequirement
from steelyard.engine.state.device_usage import DeviceUsage, compute_min_amounts

# Device evaluations that the simulations of one call may use, on all hosts together: under a second.
_MAX_SIMULATION_STEPS = 100_000


def is_order_dependent(requirements: Sequence[DeviceRequirement]) -> bool:
    """Return whether the devices that one instance gets can change how many more fit."""
    return len(requirements) > 1 or any(
        requirement.device_count > 1 and not requirement.exclusive for requirement in requirements
    )


class FitCounter:
    """Counts for one call, never too high. `is_exact` turns false if a count may be too low.

    Where the order matters, placements are simulated until the step budget is spent.
    """

    def __init__(
        self, requirements: Sequence[DeviceRequirement], init_requirements: Sequence[DeviceRequirement]
    ) -> None:
        self._requirements, self._all_requirements = requirements, [*requirements, *init_requirements]
        self._cached_counts: dict[Hashable, int] = {}
        self._remaining_steps = _MAX_SIMULATION_STEPS
        self.is_exact = True

    def count_fits(
        self,
        signature: Hashable,
        devices: list[DeviceUsage],
        assign_instance: Callable[[list[DeviceUsage]], Assignment | None],
        max_count: int,
    ) -> int:
        """Count up to `max_count` on a valid host. Hosts with the same `signature` are counted once."""
        if (signature, max_count) not in self._cached_counts:
            self._cached_counts[signature, max_count] = self._simulate_placements(
                devices, assign_instance, max_count
            )
        return self._cached_counts[signature, max_count]

    def _simulate_placements(
        self,
        devices: list[DeviceUsage],
        assign_instance: Callable[[list[DeviceUsage]], Assignment | None],
        max_count: int,
    ) -> int:
        upper_bound = min(self._compute_upper_bound(devices), max_count)
        if not is_order_dependent(self._all_requirements):
            return upper_bound
        for placed_count in range(upper_bound):
            if self._remaining_steps < 0:
                count = min(max(placed_count + self._compute_lower_bound(devices), 1), upper_bound)
                self.is_exact &= count == upper_bound
                return count
            assignment = assign_instance(devices)
            self._remaining_steps -= len(devices) * len(self._all_requirements)
            if assignment is None:
                self.is_exact &= self._is_provably_full(devices)
                return placed_count
            self._remaining_steps -= assignment.step_count
            devices = apply_device_uses(devices, assignment.uses)
        return upper_bound

    def _is_provably_full(self, devices: list[DeviceUsage]) -> bool:
        if len(self._requirements) <= 1 or not self._compute_upper_bound(devices):
            return True
        search = BacktrackingSearch(devices, self._requirements)
        search.find_any_assignment(MAX_SEARCH_STEPS)
        self._remaining_steps -= 2 * (MAX_SEARCH_STEPS - search.remaining_steps)
        return not search.is_exhausted

    def _compute_lower_bound(self, devices: list[DeviceUsage]) -> int:
        """Return a count that is reached whichever devices each instance gets."""
        if len(self._all_requirements) > 1:
            return 0
        (requirement,) = self._all_requirements
        size = requirement.device_count
        # Placement stops only when fewer than `size` devices of a group have capacity.
        return sum(ceil(sum(counts[size - 1 :]) / size) for counts in _count_by_group(requirement, devices))

    def _compute_upper_bound(self, devices: list[DeviceUsage]) -> int:
        bounds = [_count_requirement_fits(requirement, devices) for requirement in self._all_requirements]
        if len(self._requirements) > 1 and min(bounds):
            min_amounts = [
                compute_min_amounts(filter(None, map(requirement.compute_amounts, devices)))
                for requirement in self._requirements
            ]
            free_by_counter = zip(
                *(device_usage.free for device_usage in devices if device_usage.is_allocatable), strict=True
            )
            for free, *required_amounts in zip(free_by_counter, *min_amounts, strict=True):
                if amount_per_instance := sum(
                    requirement.device_count * required
                    for requirement, required in zip(self._requirements, required_amounts, strict=True)
                ):
                    bounds.append(sum(free) // amount_per_instance)
        return min(bounds)


def count_disjoint_subsets(fit_counts: list[int], subset_size: int) -> int:
    """Return how often `subset_size` different items can be taken, given their descending `fit_counts`."""
    # However large the first counts are, each subset takes its other members from the remaining items.
    return min(
        sum(fit_counts[skipped_count:]) // (subset_size - skipped_count)
        for skipped_count in range(subset_size)
    )


def _count_requirement_fits(requirement: DeviceRequirement, devices: list[DeviceUsage]) -> int:
    """Return how often the entry fits if its devices are selected in the best order."""
    groups = _count_by_group(requirement, devices)
    return sum(count_disjoint_subsets(fit_counts, requirement.device_count) for fit_counts in groups)


def _count_by_group(requirement: DeviceRequirement, devices: list[DeviceUsage]) -> list[list[int]]:
    """Return the descending fit counts of the devices of each group that may serve the entry."""
    groups: dict[int, list[int]] = {}
    for device_usage in devices:
        groups.setdefault(device_usage.numa_node if requirement.same_numa else 0, []).append(
            requirement.count_fits(device_usage)
        )
    return [sorted(fit_counts, reverse=True) for fit_counts in groups.values()]
