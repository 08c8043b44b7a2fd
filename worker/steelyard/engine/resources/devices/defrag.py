"""The `defrag` policy: place a request where the value of the free capacity drops least."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from steelyard.engine.resources.devices import prefilter, topology
from steelyard.engine.resources.devices.device_cache import DeviceCache
from steelyard.engine.resources.devices.pricing import Prices, get_prices
from steelyard.engine.resources.devices.requirements import DeviceRequirement
from steelyard.engine.state.device_states import StateBatch
from steelyard.engine.state.device_table import DeviceTable
from steelyard.engine.state.device_usage import Columns, DeviceUsage, Floats, Indices
from steelyard.engine.state.host_table import HostTable

# For at most this many hosts, scalar code is faster than arrays.
MAX_SCALAR_HOSTS = 3
# Value lost per device that the host's other resources cannot support; doubled if they support none.
_STARVATION_PENALTY = 0.3
# Requests vary, so starvation starts slightly before the mean demand predicts it.
_REQUEST_VARIATION = 0.1
# Breaks ties in favor of the most utilized host.
_UTILIZATION_TIEBREAK_WEIGHT = 0.002
_EPSILON = 1e-12
_UNLIMITED_DEVICE_COUNT = 1e3

# A device's value with scarcity, its scarcity, and its loss to each entry (None if that does not fit).
_DeviceValues = tuple[float, float, list[float | None]]


class CostModel:
    """Computes the value that hosts lose to a request. Its entries are priced independently."""

    def __init__(
        self, hosts: HostTable, requirements: Sequence[DeviceRequirement], resources: Mapping[str, int]
    ) -> None:
        self._device_table, self._free, self._capacity = hosts.devices, hosts.free, hosts.capacity
        self._requirements, self._resources = requirements, resources
        self._value_cache = DeviceCache[_DeviceValues | None]()

    def compute_costs(self, prices: Prices, rows: Indices) -> Floats:
        """Return the cost of each host in `rows`. It is finite also if the request does not fit."""
        if len(rows) <= MAX_SCALAR_HOSTS:
            return np.array([self._compute_host_cost(prices, row) for row in rows.tolist()], float)
        device_table = self._device_table
        device_table.flush_updates()
        state_indices = device_table.state_indices.take(rows, axis=1)
        # Axes: (value, value with scarcity, unused devices), (before, after), host.
        host_values = np.empty((3, 2, len(rows)))
        host_values[:] = (
            _get_state_values(device_table, prices)[:3].take(state_indices, axis=1).sum(axis=1)[:, None]
        )
        topology_costs = np.zeros(len(rows))
        has_topology = device_table.has_topology.take(rows)
        for requirement in self._requirements:
            losses, loss_by_device = _get_losses(device_table, prices, requirement, state_indices, rows)
            if has_topology.any():
                topology_costs[has_topology] += topology.compute_costs(
                    device_table,
                    requirement,
                    rows[has_topology],
                    loss_by_device[:, has_topology],
                    losses[2].take(state_indices[:, has_topology]) > 0,
                )
            host_values[:, 1] -= _sum_min_losses(
                losses, loss_by_device, state_indices, requirement.device_count
            )
        base_value, scarcity_value, unused_count = np.maximum(host_values, 0)
        supported_count = _count_supported_devices(prices, self._free, self._capacity, self._resources, rows)
        value = _subtract_starvation(base_value, scarcity_value, supported_count)
        value += prices.multi_device_bonus.take(
            np.minimum(unused_count, supported_count + 0.5).astype(np.intp)
        )
        costs: Floats = self._add_tiebreak(value[0] - value[1], base_value[0]) + topology_costs
        return costs

    def _compute_host_cost(self, prices: Prices, row: int) -> float:
        """Return `compute_costs` for one host, without array overhead."""
        devices = self._device_table.get_host_devices(row)
        values = self._value_cache.get_values(devices, partial(self._compute_device_values, prices), prices)
        base_value = scarcity_value = unused_count = 0.0
        allocatable_values = {}
        for index, device_values in enumerate(values):
            if device_values:
                value, scarcity, _ = allocatable_values[index] = device_values
                base_value, scarcity_value = base_value + value / scarcity, scarcity_value + value
                unused_count += not devices[index].used[0]
        supported_before, supported_after = self._count_host_supported_devices(prices, row)
        value_before = _compute_host_value(prices, base_value, scarcity_value, unused_count, supported_before)
        initial_base_value, topology_cost = base_value, 0.0
        for entry_index, requirement in enumerate(self._requirements):
            losses = {
                index: loss
                for index, (_, _, entry_losses) in allocatable_values.items()
                if (loss := entry_losses[entry_index]) is not None
            }
            for index in sorted(losses, key=losses.__getitem__)[: requirement.device_count]:
                base_value -= losses[index] / allocatable_values[index][1]
                scarcity_value -= losses[index]
                unused_count -= not devices[index].used[0]
            if self._device_table.has_topology.item(row):
                topology_cost += topology.compute_host_cost(self._device_table, requirement, row, losses)
        value_after = _compute_host_value(
            prices, max(base_value, 0), max(scarcity_value, 0), max(unused_count, 0), supported_after
        )
        cost: float = self._add_tiebreak(value_before - value_after, initial_base_value) + topology_cost
        return cost

    def _compute_device_values(self, prices: Prices, device_usage: DeviceUsage) -> _DeviceValues | None:
        if not device_usage.is_allocatable:
            return None
        model, size = device_usage.device.model, device_usage.size
        value = prices.compute_device_value(model, size, device_usage.free)
        losses = [
            value - prices.compute_device_value(model, size, remaining)
            if (remaining := requirement.compute_remaining(device_usage))
            else None
            for requirement in self._requirements
        ]
        return value, prices.classify_device(model, size).scarcity, losses

    def _count_host_supported_devices(self, prices: Prices, row: int) -> tuple[float, float]:
        """Return `_count_supported_devices` for one host."""
        before = after = _UNLIMITED_DEVICE_COUNT
        for name, amount_per_device in prices.resources_per_device.items():
            if name in self._free and self._capacity[name].item(row) > 0:
                free = self._free[name].item(row)
                before = min(before, free / amount_per_device)
                after = min(after, (free - self._resources.get(name, 0)) / amount_per_device)
        return max(before, 0), max(after, 0)

    def _add_tiebreak(self, loss: Any, base_value: Any) -> Any:
        return loss + _UTILIZATION_TIEBREAK_WEIGHT * base_value if self._requirements else loss


def _compute_host_value(
    prices: Prices, base_value: float, scarcity_value: float, unused_count: float, supported_count: float
) -> float:
    bonus = prices.multi_device_bonus.item(int(min(unused_count, supported_count + 0.5)))
    value: float = _subtract_starvation(base_value, scarcity_value, supported_count) + bonus
    return value


def _subtract_starvation(base_value: Any, scarcity_value: Any, supported_count: Any) -> Any:
    """Return a host's value, given how many devices its other resources support. Takes floats or arrays."""
    deficit = base_value - supported_count
    starvation = (deficit + (deficit * deficit + _REQUEST_VARIATION**2 * base_value) ** 0.5) / 2
    return scarcity_value - _STARVATION_PENALTY * starvation * (1 + starvation / (base_value + 1e-3))


def compute_stranded_capacity(
    device_table: DeviceTable, free: Columns, capacity: Columns
) -> tuple[float, float, float]:
    """Return the devices in service, and how many of them are allocated and stranded."""
    device_table.flush_updates()
    prices, rows = get_prices(device_table, capacity), np.flatnonzero(device_table.has_devices)
    device_count = sum(device_table.histogram.device_types.counts.values())
    allocated = sum(
        device_usage.allocated_fraction
        for row in rows.tolist()
        for device_usage in device_table.get_host_devices(row)
        if device_usage.used[0] and device_usage.is_in_service
    )
    states, state_indices = device_table.states.get_batch(0), device_table.state_indices.take(rows, axis=1)
    size_class, _ = prices.classify_states(states)
    free_value, full_value = (
        prices.compute_values(size_class, states.size, amounts) for amounts in (states.free, states.size)
    )
    unallocated = 1 - ((states.size - states.free) / np.maximum(states.size, 1))[1:].max(axis=0)
    usable = (
        np.minimum(unallocated, free_value / np.maximum(full_value, _EPSILON)).take(state_indices).sum(axis=0)
    )
    supported_count = _count_supported_devices(prices, free, capacity, {}, rows)[0]
    usable *= np.minimum(
        supported_count / np.maximum(free_value.take(state_indices).sum(axis=0), _EPSILON), 1
    )
    return device_count, allocated, max(device_count - allocated - float(usable.sum()), 0.0)


def _get_state_values(device_table: DeviceTable, prices: Prices) -> Floats:
    """Return, per state: value, value with scarcity, whether it is unused, size class and scarcity."""

    def compute_values(states: StateBatch) -> Floats:
        size_class, scarcity = prices.classify_states(states)
        value = prices.compute_values(size_class, states.size, states.free)
        return np.array([value, value * scarcity, states.free[0] == states.size[0], size_class, scarcity])

    return device_table.states.get_cached_values(prices, compute_values)


def _compute_state_losses(
    device_table: DeviceTable, prices: Prices, requirement: DeviceRequirement, states: StateBatch
) -> Floats:
    """Return, per state, the decrease that `requirement` causes in the first three state values."""
    value, _, is_unused, size_class, scarcity = _get_state_values(device_table, prices)[:, states.indices]
    value_after = prices.compute_values(
        size_class.astype(np.intp),
        states.size,
        states.free - requirement.compute_amounts_by_size(states.size),
    )
    loss = np.where(requirement.check_fit(states), value - value_after, np.inf)
    return np.array([loss, loss * scarcity, is_unused])


def _get_losses(
    device_table: DeviceTable,
    prices: Prices,
    requirement: DeviceRequirement,
    state_indices: Indices,
    rows: Indices,
) -> tuple[Floats, Floats]:
    """Return `_compute_state_losses`, and the loss with scarcity by device index and host."""
    losses = device_table.states.get_cached_values(
        (prices, requirement), partial(_compute_state_losses, device_table, prices, requirement)
    )
    loss_by_device = losses[1].take(state_indices)
    if requirement.ids or requirement.exclude_ids:
        loss_by_device[~prefilter.find_eligible_devices(device_table, requirement, rows)] = np.inf
    return losses, loss_by_device


def _sum_min_losses(
    losses: Floats, loss_by_device: Floats, state_indices: Indices, device_count: int
) -> Floats:
    if device_count == 1:
        cheapest_states: Indices = state_indices[
            loss_by_device.argmin(axis=0), np.arange(state_indices.shape[1])
        ]
        return losses.take(cheapest_states, axis=1)
    selected_states = np.take_along_axis(state_indices, loss_by_device.argsort(axis=0)[:device_count], axis=0)
    total_loss: Floats = losses.take(selected_states, axis=1).sum(axis=1)
    return total_loss


def _count_supported_devices(
    prices: Prices, free: Columns, capacity: Columns, resources: Mapping[str, int], rows: Indices
) -> Floats:
    """Return how many devices each host's other resources support, before and after `resources`."""
    supported_count = np.full((2, len(rows)), _UNLIMITED_DEVICE_COUNT)
    for name, amount_per_device in prices.resources_per_device.items():
        if name in free:
            remaining = (free[name].take(rows) - ((0,), (resources.get(name, 0),))) / amount_per_device
            # A host without the class gets it from a pool, or runs jobs that do not need it.
            np.minimum(supported_count, remaining, out=supported_count, where=capacity[name].take(rows) > 0)
    np.maximum(supported_count, 0, out=supported_count)
    return supported_count
