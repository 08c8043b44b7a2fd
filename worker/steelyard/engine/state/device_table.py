"""The fleet's devices, as records per host and as arrays over all hosts."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steelyard.engine.state.columns import Mask
from steelyard.engine.state.device_layout import DeviceLayout, build_layout
from steelyard.engine.state.device_states import UNAVAILABLE_STATE, DeviceState, StateTable
from steelyard.engine.state.device_usage import (
    Amounts,
    DeviceUsage,
    Floats,
    Indices,
    build_amounts,
    build_unused_mask,
)
from steelyard.engine.state.request_histogram import DeviceHistogram
from steelyard.engine.state.usage import DEVICE_COUNTER_SUFFIXES
from steelyard.messages.admin import DeviceAmounts, DeviceView
from steelyard.messages.reports import Device

_ZERO_USAGE = Amounts()
_NO_COUNTERS: dict[str, int] = {}
_MIN_COMPACTION_THRESHOLD = 1_024

# Ids are compared by a 64-bit hash, so that arrays can hold them.
hash_device_id = hash


class DeviceTable:
    """Two-dimensional arrays are indexed by device index and host row.

    Usage reaches a host's records when they are read, and the arrays at `flush_updates`.
    """

    def __init__(self) -> None:
        self.states = StateTable()
        self.state_indices: Indices = np.zeros((1, 0), np.intp)
        self.numa_nodes: NDArray[np.int8] = np.zeros((1, 0), np.int8)
        self.id_hashes: NDArray[np.int64] = np.zeros((1, 0), np.int64)
        self.has_devices: Mask = np.zeros(0, bool)
        self.layouts: dict[int, DeviceLayout] = {}
        # Hosts with links or several models, on which some sets of devices are better than others.
        self.has_topology: Mask = np.zeros(0, bool)
        # The result of `DeviceLayout.compute_set_sizes`.
        self.linked_set_sizes: Floats = np.zeros((1, 0))
        self._has_unused: Mask = np.zeros(0, bool)
        self._utilization: Floats = np.zeros(0)
        self._devices_by_row: dict[int, list[DeviceUsage]] = {}
        self._counters_by_row: dict[int, dict[str, int]] = {}
        self._stale_record_rows: set[int] = set()
        self._stale_array_rows: set[int] = set()
        # By row: the records that the arrays reflect.
        self._flushed_devices: dict[int, list[DeviceUsage]] = {}
        self._stale_utilization_rows: set[int] = set()
        self.histogram = DeviceHistogram()
        self._compaction_threshold = _MIN_COMPACTION_THRESHOLD

    @property
    def host_count(self) -> int:
        """The number of hosts that have devices."""
        return len(self._devices_by_row)

    @property
    def has_unused(self) -> Mask:
        self.flush_updates()
        return self._has_unused

    def get_utilization(self, rows: Indices) -> Floats:
        """Return the sum of the used fractions of slots, cores and memory of each host's healthy devices."""
        while self._stale_utilization_rows:
            row = self._stale_utilization_rows.pop()
            healthy_devices = [
                device_usage for device_usage in self.get_host_devices(row) if device_usage.device.healthy
            ]
            total_used = map(
                sum, zip(*(device_usage.total_used for device_usage in healthy_devices), strict=True)
            )
            total = map(sum, zip(*(device_usage.total for device_usage in healthy_devices), strict=True))
            self._utilization[row] = sum(
                used / size for used, size in zip(total_used, total, strict=True) if size
            )
        return self._utilization.take(rows)

    def grow_columns(self, size: int) -> None:
        if size > len(self.has_devices):
            self._resize_arrays(len(self.state_indices), size)

    def update_devices(self, row: int, devices: Sequence[Device], disabled_ids: Collection[str]) -> None:
        self.histogram.count_devices(self._devices_by_row.get(row, ()), -1)
        if len(devices) > len(self.state_indices):
            self._resize_arrays(len(devices), len(self.has_devices))
        device_usages = self._devices_by_row[row] = [
            DeviceUsage(
                device,
                enabled=device.id not in disabled_ids,
                size=Amounts(device.slots, device.cores, max(device.memory_mb - device.used_memory_mb, 0)),
                used=_ZERO_USAGE,
            )
            for device in devices
        ]
        self.histogram.count_devices(device_usages, 1)
        layout = self.layouts[row] = build_layout(devices)
        if not device_usages:
            del self._devices_by_row[row], self.layouts[row]
        self.numa_nodes[: len(devices), row] = layout.node_codes
        self.has_topology[row] = layout.has_links or layout.has_mixed_models
        self.linked_set_sizes[:, row] = 1
        self.id_hashes[: len(device_usages), row] = [hash_device_id(device.id) for device in devices]
        self.state_indices[:, row] = UNAVAILABLE_STATE
        self.has_devices[row] = bool(device_usages)
        self._flushed_devices.pop(row, None)
        self._mark_stale(row)
        self._update_arrays(row)

    def add_usage(self, row: int, amounts: Mapping[str, int], sign: int) -> None:
        """Add `sign` x the device counters in `amounts`. Usage may precede or outlive a device's report."""
        counters = self._counters_by_row.setdefault(row, {})
        for name, amount in amounts.items():
            if name in counters:
                counters[name] = value = counters[name] + sign * amount
                if not value:
                    del counters[name]
            elif amount and name.endswith(DEVICE_COUNTER_SUFFIXES):
                counters[name] = sign * amount
        if not counters:
            del self._counters_by_row[row]
        if row in self._devices_by_row:
            self._mark_stale(row)

    def get_host_devices(self, row: int) -> list[DeviceUsage]:
        """Return a snapshot, which must not be modified. Unchanged devices keep their identity."""
        if row in self._stale_record_rows:
            self._stale_record_rows.remove(row)
            self._update_records(row)
        return self._devices_by_row.get(row, [])

    def build_views(self, row: int) -> list[DeviceView]:
        return [
            DeviceView(
                id=device_usage.device.id,
                model=device_usage.device.model,
                healthy=device_usage.device.healthy,
                enabled=device_usage.enabled,
                size=DeviceAmounts(*device_usage.total),
                used=DeviceAmounts(*device_usage.total_used),
            )
            for device_usage in self.get_host_devices(row)
        ]

    def flush_updates(self) -> None:
        """Apply pending usage changes to the arrays."""
        while self._stale_array_rows:
            self._update_arrays(self._stale_array_rows.pop())
        if len(self.states) > self._compaction_threshold:
            self.state_indices = self.states.compact_states(
                np.flatnonzero(np.bincount(self.state_indices.ravel()))
            )[self.state_indices]
            self._compaction_threshold = max(2 * len(self.states), _MIN_COMPACTION_THRESHOLD)

    def _mark_stale(self, row: int) -> None:
        self._stale_record_rows.add(row)
        self._stale_array_rows.add(row)
        self._stale_utilization_rows.add(row)

    def _update_records(self, row: int) -> None:
        get_counter, device_usages = self._counters_by_row.get(row, _NO_COUNTERS).get, []
        for usage in self._devices_by_row.get(row, ()):
            slots, cores, memory_mb = usage.counter_names
            used = (get_counter(slots, 0), get_counter(cores, 0), get_counter(memory_mb, 0))
            device_usages.append(usage if used == usage.used else usage.replace_used(build_amounts(used)))
        if device_usages:
            self._devices_by_row[row] = device_usages

    def _update_arrays(self, row: int) -> None:
        self._stale_array_rows.discard(row)
        device_usages, flushed_devices = self.get_host_devices(row), self._flushed_devices.get(row)
        self._flushed_devices[row] = device_usages
        for index, usage in enumerate(device_usages):
            if not flushed_devices or usage is not flushed_devices[index]:
                self.state_indices[index, row] = (
                    self.states.get_or_create_index(DeviceState(usage.device.model, usage.size, usage.free))
                    if usage.is_allocatable
                    else UNAVAILABLE_STATE
                )
        unused_mask = build_unused_mask(device_usages)
        self._has_unused[row] = unused_mask != 0
        if device_usages and self.layouts[row].has_links:
            self.linked_set_sizes[: len(device_usages), row] = self.layouts[row].compute_set_sizes(
                unused_mask
            )

    def _resize_arrays(self, devices_per_host: int, row_count: int) -> None:
        def grow_array(array: NDArray[Any]) -> NDArray[Any]:
            resized = np.zeros((devices_per_host, row_count)[-array.ndim :], array.dtype)
            resized[tuple(map(slice, array.shape))] = array
            return resized

        self.state_indices, self.numa_nodes, self.id_hashes = (
            grow_array(self.state_indices),
            grow_array(self.numa_nodes),
            grow_array(self.id_hashes),
        )
        self.has_devices, self._has_unused = grow_array(self.has_devices), grow_array(self._has_unused)
        self.has_topology, self.linked_set_sizes = (
            grow_array(self.has_topology),
            grow_array(self.linked_set_sizes),
        )
        self._utilization = grow_array(self._utilization)
