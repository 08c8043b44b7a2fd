"""Decides whether a request's entries fit on hosts: they do, they do not, or the search ran out of steps."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from steelyard.engine.resources.devices import prefilter
from steelyard.engine.resources.devices.assignment import MAX_SEARCH_STEPS
from steelyard.engine.resources.devices.backtracking import BacktrackingSearch
from steelyard.engine.resources.devices.defrag import MAX_SCALAR_HOSTS
from steelyard.engine.resources.devices.requirements import DeviceRequirement
from steelyard.engine.state.device_table import DeviceTable
from steelyard.engine.state.device_usage import DeviceUsage, Floats, Indices

FITS, DOES_NOT_FIT, UNDETERMINED = 1.0, 0.0, -1.0
# The step budget of one batch of hosts. Beyond it, each host gets the minimum.
_SHARED_STEP_BUDGET = 10 * MAX_SEARCH_STEPS
_MIN_SEARCH_STEPS = 200


class FeasibilityChecker:
    def __init__(
        self,
        device_table: DeviceTable,
        requirements: Sequence[DeviceRequirement],
        init_requirements: Sequence[DeviceRequirement],
        check_deadline: Callable[[], None],
    ) -> None:
        self._device_table, self._check_deadline = device_table, check_deadline
        self._requirements, self._all_requirements = requirements, [*requirements, *init_requirements]
        self._uses_ids = any(entry.ids or entry.exclude_ids for entry in self._all_requirements)
        # Whether any host was ever UNDETERMINED.
        self.has_exhausted_search = False

    def compute_verdicts(self, rows: Indices) -> Floats:
        """Return the verdict of each host in `rows`."""
        device_table = self._device_table
        if len(rows) <= MAX_SCALAR_HOSTS:
            return np.array(
                [self.compute_verdict(device_table.get_host_devices(row)) for row in rows.tolist()]
            )
        device_table.flush_updates()
        verdicts = np.ones(len(rows))
        for requirement in self._all_requirements:
            verdicts *= prefilter.check_requirement_fit(device_table, requirement, rows)
        if len(self._requirements) > 1:
            candidates = np.flatnonzero(verdicts)
            undecided = candidates[
                ~prefilter.check_first_fit(device_table, self._requirements, rows[candidates])
            ]
            verdicts[undecided] = self._search_hosts(rows[undecided].tolist())
        return verdicts

    def compute_verdict(self, devices: Sequence[DeviceUsage]) -> float:
        for requirement in self._all_requirements:
            if not _has_enough_devices(requirement, devices):
                return DOES_NOT_FIT
        return self._search_host(devices, MAX_SEARCH_STEPS)[0] if len(self._requirements) > 1 else FITS

    def build_signature(self, row: int) -> Hashable:
        """Return a key that is equal for hosts on which the request gets the same device indices."""
        self._device_table.flush_updates()
        devices = self._device_table.get_host_devices(row)
        return (
            self._device_table.state_indices[:, row].tobytes(),
            self._device_table.layouts.get(row),
            *(
                (usage.numa_node, usage.device.used_memory_mb, self._uses_ids and usage.device.id)
                for usage in devices
            ),
        )

    def _search_hosts(self, rows: list[int]) -> list[float]:
        signatures = [self.build_signature(row) for row in rows]
        verdicts, remaining_budget = {}, _SHARED_STEP_BUDGET
        for signature, row in dict(zip(signatures, rows, strict=True)).items():
            max_steps = max(min(remaining_budget, MAX_SEARCH_STEPS), _MIN_SEARCH_STEPS)
            verdicts[signature], step_count = self._search_host(
                self._device_table.get_host_devices(row), max_steps
            )
            remaining_budget -= step_count
        return [verdicts[signature] for signature in signatures]

    def _search_host(self, devices: Sequence[DeviceUsage], max_steps: int) -> tuple[float, int]:
        """Return the verdict and the number of steps used."""
        self._check_deadline()
        search = BacktrackingSearch(devices, self._requirements)
        verdict = FITS
        if search.find_any_assignment(max_steps) is None:
            verdict = UNDETERMINED if search.is_exhausted else DOES_NOT_FIT
            self.has_exhausted_search |= search.is_exhausted
        return verdict, max_steps - search.remaining_steps


def _has_enough_devices(requirement: DeviceRequirement, devices: Sequence[DeviceUsage]) -> bool:
    count_by_node: dict[int, int] = {}
    for device_usage in devices:
        if device_usage.is_allocatable and requirement.compute_remaining(device_usage):
            node = device_usage.numa_node if requirement.same_numa else 0
            count_by_node[node] = count_by_node.get(node, 0) + 1
            if count_by_node[node] == requirement.device_count:
                return True
    return False
