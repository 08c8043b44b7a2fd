"""Allocates devices for one request."""

from collections.abc import Collection, Hashable, Iterator, Sequence
from functools import partial
from typing import Self

import numpy as np

from steelyard.engine.resources.devices import defrag
from steelyard.engine.resources.devices.assignment import Assignment, DeviceAssigner
from steelyard.engine.resources.devices.backtracking import BacktrackingSearch
from steelyard.engine.resources.devices.capacity import FitCounter, is_order_dependent
from steelyard.engine.resources.devices.feasibility import (
    DOES_NOT_FIT,
    FITS,
    UNDETERMINED,
    FeasibilityChecker,
)
from steelyard.engine.resources.devices.preferences import Preferences, ScoreFunction
from steelyard.engine.resources.devices.pricing import Prices, get_prices
from steelyard.engine.resources.devices.requirements import DeviceRequirement, join_first_items
from steelyard.engine.rules.base import SEARCH_LIMIT, Filter
from steelyard.engine.rules.context import FitBounds, RequestContext
from steelyard.engine.state.columns import Column, Mask, Rows
from steelyard.engine.state.deadline import Deadline
from steelyard.engine.state.device_usage import Amounts, DeviceUsage, Floats, Indices
from steelyard.engine.state.host_table import HostTable
from steelyard.engine.state.records import HostAllocation
from steelyard.engine.state.row_cache import RowCache
from steelyard.engine.state.transaction import Transaction
from steelyard.engine.state.usage import get_device_counter_names
from steelyard.messages.config import Devices
from steelyard.messages.devices import parse_device_weights
from steelyard.messages.errors import InvalidRequest
from steelyard.messages.numa import NumaUse
from steelyard.messages.placing import Ask, DeviceScore, RankedHost
from steelyard.messages.reports import DeviceUse

# Exceeds any score, so that `local_devices: preferred` takes the local devices first.
_LOCAL_DEVICE_BONUS = 1e10


class DeviceAllocator:
    """The ResourceAllocator of devices. It also supplies the raw values of the `device` weigher."""

    def __init__(self, hosts: HostTable, ask: Ask, config: Devices, deadline: Deadline | None = None) -> None:
        self._hosts, self._device_table, self._deadline = hosts, hosts.devices, deadline or Deadline()
        self._requirements = [DeviceRequirement.from_entry(entry) for entry in ask.devices or ()]
        self._init_requirements = [DeviceRequirement.from_entry(entry) for entry in ask.init_devices or ()]
        self._all_requirements = self._requirements + self._init_requirements
        policy = ask.device_policy or config.policy
        if policy == "defrag" and not ask.device_policy and (ask.device_host_policy or ask.device_weights):
            policy = "binpack"
        self._sign = -1 if policy == "spread" else 1
        self.host_sign = -1 if (ask.device_host_policy or config.host_policy) == "spread" else 1
        self._weights = parse_device_weights(ask.device_weights or config.weights)
        self.has_requirements = bool(self._all_requirements)
        self.uses_defrag = policy == "defrag"
        self.is_weigher_enabled = self.has_requirements or self.uses_defrag
        self.is_order_dependent = is_order_dependent(self._all_requirements)
        # Prices change during placement, so requests whose capacity depends on order use binpack scores.
        self._uses_prices = self.uses_defrag and not self.is_order_dependent
        self._checker = FeasibilityChecker(
            hosts.devices, self._requirements, self._init_requirements, self._deadline.check_expiry
        )
        self._cost_model = defrag.CostModel(
            hosts, self._requirements or self._init_requirements[:1], ask.resources or {}
        )
        self._assigner = DeviceAssigner(self._requirements, self._init_requirements)
        self._verdict_cache = RowCache(hosts)

    @classmethod
    def from_context(cls, context: RequestContext) -> Self | None:
        fleet, ask = context.fleet, context.ask
        if ask.devices or ask.init_devices or fleet.hosts.devices.host_count:
            return cls(fleet.hosts, ask, fleet.config.devices, fleet.deadline)
        return None

    @property
    def reason(self) -> str:
        entries = [*map(str, self._requirements), *(f"init {entry}" for entry in self._init_requirements)]
        return f"have no device with room ({join_first_items(entries, '; ')})"

    def build_filters(self) -> Iterator[Filter]:
        if self.has_requirements:
            # Filters with the same reason are reported as one.
            yield Filter("device", self._device_table.has_devices.__getitem__, self.reason, is_static=True)
            if len(self._requirements) <= 1:
                # This needs no search, so it is cheaper to keep the verdicts of all hosts current.
                yield Filter(
                    "device",
                    self._check_cached_fit,
                    self.reason,
                    minimum=(self._verdict_cache.values, FITS),
                    refresh=self._refresh_verdicts,
                )
                return
            parts = (
                Filter("device", lambda rows: self._get_verdicts(rows) != DOES_NOT_FIT, self.reason),
                Filter(
                    "device",
                    lambda rows: self._get_verdicts(rows) != UNDETERMINED,
                    "exceed the step limit of the device search",
                    name=SEARCH_LIMIT,
                ),
            )
            yield Filter("device", self.check_fit, self.reason, is_costly=True, list_parts=lambda: parts)

    def allocate(self, transaction: Transaction, row: int, allocation: HostAllocation) -> None:
        if self.has_requirements:
            allocation.devices, headroom = self.allocate_devices(row, allocation.numa)
            transaction.guard_increases(allocation.host, headroom)

    def count_fits(self, rows: Rows, max_counts: Column) -> FitBounds:
        if not self.has_requirements:
            return FitBounds({})
        counter, counts = FitCounter(self._requirements, self._init_requirements), []
        for row, max_count in zip(rows.tolist(), map(int, max_counts), strict=True):
            self._deadline.check_expiry()
            devices = self._device_table.get_host_devices(row)
            counts.append(
                counter.count_fits(
                    self.build_signature(row), devices, partial(self.find_assignment, row), max_count
                )
            )
        return FitBounds(
            {"devices": np.array(counts, float)}, counter.is_exact and not self._has_undetermined_host()
        )

    def explain_host(self, row: int, ranked_host: RankedHost) -> None:
        if self.has_requirements:
            ranked_host.devices = self._score_devices(row, ranked_host.numa)

    def check_fit(self, rows: Indices) -> Mask:
        fits: Mask = self._get_verdicts(rows) == FITS
        return fits

    def get_prices(self) -> Prices:
        return get_prices(self._device_table, self._hosts.capacity)

    def compute_utilization(self, rows: Indices) -> Floats:
        """Return the raw values of the `device` weigher under `binpack` and `spread`."""
        return self.host_sign * self._device_table.get_utilization(rows)

    def compute_costs(self, rows: Indices) -> Floats:
        """Return the `defrag` cost of each host in `rows`, which depends only on it and the prices."""
        prices = self.get_prices()
        if self.has_requirements:
            return self._cost_model.compute_costs(prices, rows)
        # A host without devices has no cost.
        costs, with_devices = np.zeros(len(rows)), self._device_table.has_devices[rows].nonzero()[0]
        if len(with_devices):
            costs[with_devices] = self._cost_model.compute_costs(prices, rows[with_devices])
        return costs

    def allocate_devices(
        self, row: int, numa: Sequence[NumaUse] = ()
    ) -> tuple[tuple[DeviceUse, ...], dict[str, int]]:
        """Return the selection's items, and the increase that each device counter can tolerate."""
        assignment = self.find_assignment(
            row, self._device_table.get_host_devices(row), [use.node for use in numa]
        )
        assert assignment, "only valid hosts are allocated"
        max_increases = {}
        for device_id, headroom in assignment.headroom.items():
            slots, cores, memory_mb = get_device_counter_names(device_id)
            max_increases[slots], max_increases[cores], max_increases[memory_mb] = headroom
        return assignment.uses, max_increases

    def find_assignment(
        self, row: int, devices: list[DeviceUsage], node_ids: Collection[int] = ()
    ) -> Assignment | None:
        """Assign `devices`, those of host `row`, and only those local to `node_ids` if that is possible."""
        score_device = self._get_score_function()
        preferences = Preferences(score_device, self._device_table.layouts[row], self.uses_defrag)
        if node_ids:
            local_devices = _disable_remote_devices(devices, node_ids)
            if assignment := self._assigner.assign_devices(local_devices, preferences):
                return assignment
            preferences = preferences._replace(
                score_device=lambda usage, remaining: (
                    score_device(usage, remaining) + _LOCAL_DEVICE_BONUS * _is_local(usage, node_ids)
                )
            )
        return self._assigner.assign_devices(devices, preferences)

    def has_local_fit(self, devices: list[DeviceUsage], node_ids: Collection[int]) -> bool:
        """Return whether the entries fit on the `devices` that are local to the NUMA nodes `node_ids`."""
        verdict = self._checker.compute_verdict(_disable_remote_devices(devices, node_ids))
        if verdict == UNDETERMINED:
            raise InvalidRequest(
                "devices: the entries exceed the step limit of the device search; use fewer entries"
            )
        return verdict == FITS

    def build_signature(self, row: int) -> Hashable:
        return self._checker.build_signature(row)

    def _get_verdicts(self, rows: Indices) -> Floats:
        return self._verdict_cache.get_values(rows, self._checker.compute_verdicts)

    def _refresh_verdicts(self) -> None:
        # Each change to `has_devices` is in the journal.
        self._verdict_cache.fill_mask(self._device_table.has_devices, self._checker.compute_verdicts)

    def _check_cached_fit(self, rows: Rows | slice) -> Mask:
        self._refresh_verdicts()
        fits: Mask = self._verdict_cache.values[rows] == FITS
        return fits

    def _has_undetermined_host(self) -> bool:
        return self._checker.has_exhausted_search and UNDETERMINED in self._get_verdicts(
            np.flatnonzero(self._device_table.has_devices)
        )

    def _score_devices(self, row: int, numa: Sequence[NumaUse]) -> list[DeviceScore]:
        """Score the candidates for the first entry. Under prices, a score is minus the value lost."""
        selected_ids = {use.id for use in self.allocate_devices(row, numa)[0]}
        devices = self._device_table.get_host_devices(row)
        search = BacktrackingSearch(devices, self._all_requirements[:1])
        score_device = self._get_score_function()
        scores = search.score_candidates(
            0, search.find_candidates(0, search.initial_capacities), score_device
        )
        return [
            DeviceScore(
                usage.device.id,
                usage.device.model,
                self._sign * scores[index],
                usage.device.id in selected_ids,
            )
            for index, usage in enumerate(devices)
            if index in scores
        ]

    def _get_score_function(self) -> ScoreFunction:
        return self.get_prices().score_device if self._uses_prices else self._score_by_utilization

    def _score_by_utilization(self, device_usage: DeviceUsage, remaining: Amounts) -> float:
        weights, (slots, cores, _) = self._weights, device_usage.size
        memory_mb = device_usage.device.memory_mb
        memory_term = weights.memory * (memory_mb - remaining[2]) / memory_mb if memory_mb else 0
        return self._sign * (
            weights.slot * (slots - remaining[0]) / slots
            + weights.core * (cores - remaining[1]) / cores
            + memory_term
        )


def _is_local(device_usage: DeviceUsage, node_ids: Collection[int]) -> bool:
    return device_usage.numa_node < 0 or device_usage.numa_node in node_ids


def _disable_remote_devices(devices: list[DeviceUsage], node_ids: Collection[int]) -> list[DeviceUsage]:
    return [
        usage if _is_local(usage, node_ids) else DeviceUsage(usage.device, False, usage.size, usage.used)
        for usage in devices
    ]
