"""The hosts as numpy columns, one row each."""

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from steelyard.engine.state.columns import BLOCK_SIZE, CategoricalColumn, Column, Journal, Mask, grow_column
from steelyard.engine.state.device_table import DeviceTable
from steelyard.engine.state.numa_table import NumaTable
from steelyard.engine.state.records import Host, HostSpec
from steelyard.engine.state.usage import DEVICE_COUNTER_SUFFIXES, INSTANCES, IO_OPS
from steelyard.messages import limits
from steelyard.messages.reports import Inventory

_EMPTY_SPEC = HostSpec({}, None, None, None, (), {}, 0, ())
_EMPTY_INVENTORY = Inventory(total=0)


class HostTable:
    """A row exists while any record names the host; `known` marks those with a host record.

    `generation` rises when rows or columns are added or removed, `spec_version` when a host's spec or
    liveness change, and `journal` logs every row in which anything changed.
    """

    def __init__(self) -> None:
        self.size = 0
        self.row_by_key: dict[str, int] = {}
        self.keys: list[str] = []
        self.names: list[str] = []
        self.labels: list[dict[str, str]] = []
        # The upper limit of each counter, which the store's guards enforce. Hosts may share a dict.
        self.limits: list[dict[str, int]] = []
        self.instance_keys: list[set[str]] = []
        self.known: Mask = np.zeros(0, bool)
        self.enabled: Mask = np.zeros(0, bool)
        self.up: Mask = np.zeros(0, bool)
        self.last_heartbeat_at: Column = np.zeros(0)
        self.hypervisor_version: Column = np.zeros(0)
        self.instances: Column = np.zeros(0)
        # The IO_OPS counter, less the claims that have expired.
        self.io_ops: Column = np.zeros(0)
        self.failures: Column = np.zeros(0)
        self.zone: CategoricalColumn[str | None] = CategoricalColumn(None)
        self.cell: CategoricalColumn[str | None] = CategoricalColumn(None)
        self.rack: CategoricalColumn[str | None] = CategoricalColumn(None)
        self.traits: CategoricalColumn[frozenset[str]] = CategoricalColumn(frozenset())
        # By resource class.
        self.capacity: dict[str, Column] = {}
        self.free: dict[str, Column] = {}
        self.max_unit: dict[str, Column] = {}
        self.nova_capacity: dict[str, Column] = {}
        # Only the metrics that the config reads.
        self.metrics: dict[str, Column] = {}
        self.devices = DeviceTable()
        self.numa = NumaTable()
        # By counter name. Access through a memoryview is faster than through numpy.
        self._counter_views: dict[str, Any] = {}
        self.has_host_at_instance_limit = False
        self.generation = 0
        self.spec_version = 0
        self.journal = Journal()
        self._free_rows: list[int] = []
        self._sorted_keys: tuple[int, list[str]] = (-1, [])

    def get_or_create_row(self, key: str) -> int:
        """Return the row of the host `key`, creating it if necessary."""
        row = self.row_by_key.get(key)
        if row is None:
            if not self._free_rows:
                # The kernel reads whole blocks.
                self._grow_columns(self.size + BLOCK_SIZE * (self.size // (16 * BLOCK_SIZE) + 1))
            row = self.row_by_key[key] = self._free_rows.pop()
            self.keys[row] = self.names[row] = key
            self.generation += 1
        return row

    def delete_row(self, row: int) -> None:
        del self.row_by_key[self.keys[row]]
        self._free_rows.append(row)
        self.generation += 1

    def build_mask(self, keys: Iterable[str]) -> Mask:
        """Return a mask of the hosts in `keys`. Unknown keys are ignored."""
        mask = np.zeros(self.size, bool)
        mask[[row for row in map(self.row_by_key.get, keys) if row is not None]] = True
        return mask

    def get_sorted_keys(self) -> list[str]:
        if self._sorted_keys[0] != self.generation:
            self._sorted_keys = (self.generation, sorted(self.row_by_key))
        return self._sorted_keys[1]

    def update_host(self, row: int, host: Host | None, counters: dict[str, int]) -> None:
        spec = (host and host.spec) or _EMPTY_SPEC
        self.names[row] = host.name if host else self.keys[row]
        self.known[row] = host is not None
        self.enabled[row] = host is not None and host.enabled
        self.zone[row], self.cell[row], self.rack[row] = spec.zone, spec.cell, spec.rack
        self.traits[row] = frozenset(spec.traits)
        self.labels[row] = spec.labels or _EMPTY_SPEC.labels
        self.hypervisor_version[row] = spec.hypervisor_version
        old_limits, self.limits[row] = self.limits[row], {INSTANCES: limits.INSTANCES_PER_HOST}
        # In the order of the report, which becomes that of the classes in every output.
        for name in [*spec.inventory, *(old_limits.keys() - spec.inventory.keys() - {INSTANCES})]:
            self._set_inventory(row, name, spec.inventory.get(name, _EMPTY_INVENTORY), counters.get(name, 0))
        had_devices = bool(self.devices.host_count)
        if spec.devices or self.devices.has_devices[row]:
            self.devices.update_devices(row, spec.devices, host.disabled_devices if host else ())
        self.generation += had_devices != bool(self.devices.host_count)
        self.generation += self.numa.update_host(row, spec, counters)
        self.spec_version += 1
        self.journal.mark_dirty(row)

    def add_unused_hosts(self, hosts: Iterable[tuple[str, Host]]) -> None:
        """Add new hosts that have no counters, by key. Those with an earlier one's hardware copy its row."""
        row_by_profile: dict[Hashable, int] = {}
        shared_labels: dict[Hashable, dict[str, str]] = {}
        source_rows: list[int] = []
        copied_rows: list[int] = []
        for key, host in hosts:
            row = source_row = self.get_or_create_row(key)
            if (spec := host.spec) and not (spec.devices or spec.numa_nodes):
                profile = (host.enabled, spec.zone, spec.cell, spec.traits, spec.hypervisor_version)
                source_row = row_by_profile.setdefault((profile, *spec.inventory.items()), row)
            if spec is None or source_row == row:
                self.update_host(row, host, {})
                continue
            self.names[row], self.rack[row], self.limits[row] = host.name, spec.rack, self.limits[source_row]
            self.labels[row] = shared_labels.setdefault(tuple(spec.labels.items()), spec.labels)
            source_rows.append(source_row)
            copied_rows.append(row)
        sources, copies = np.array(source_rows, np.intp), np.array(copied_rows, np.intp)
        columns: list[Any] = [self.known, self.enabled, self.hypervisor_version]
        for column in columns + [column for table in self._get_class_tables() for column in table.values()]:
            column[copies] = column[sources]
        self.zone.copy_values(sources, copies)
        self.cell.copy_values(sources, copies)
        self.traits.copy_values(sources, copies)

    def add_usage(self, row: int, amounts: dict[str, int], sign: int) -> None:
        """Apply a change of the host's counters by `sign` x `amounts`."""
        count = 0.0
        for name, amount in amounts.items():
            if (view := self._counter_views.get(name)) is None:
                continue
            value: float = view[row]
            if name == INSTANCES:
                view[row] = count = value + sign * amount
            elif name == IO_OPS:
                view[row] = value + sign * amount
            elif value or name in self.limits[row]:
                # The free amount of a class that the host lacks stays 0.
                view[row] = value - sign * amount
        if count >= limits.INSTANCES_PER_HOST and not self.has_host_at_instance_limit:
            self.has_host_at_instance_limit = True
            self.generation += 1
        self.journal.mark_dirty(row)

    def add_part_usage(self, row: int, amounts: dict[str, int], sign: int) -> None:
        """Pass a change of the host's counters by `sign` x `amounts` on to its devices and NUMA nodes."""
        if row in self.numa.topologies:
            self.numa.add_usage(row, amounts, sign)
        for name in amounts:
            if name.endswith(DEVICE_COUNTER_SUFFIXES):
                self.devices.add_usage(row, amounts, sign)
                break

    def drop_unused_classes(self) -> None:
        for name in self.free.keys() - {name for host_limits in self.limits for name in host_limits}:
            for table in self._get_class_tables():
                del table[name]
            del self._counter_views[name]
            self.generation += 1

    def _set_inventory(self, row: int, resource_class: str, inventory: Inventory, allocated: int) -> None:
        if not inventory.total:
            for table in self._get_class_tables():
                if resource_class in table:
                    table[resource_class][row] = 0
            return
        if resource_class not in self.free:
            for table in self._get_class_tables():
                table[resource_class] = np.zeros(self.size)
            self._counter_views[resource_class] = self.free[resource_class].data
            self.generation += 1
        self.capacity[resource_class][row] = capacity = inventory.capacity
        self.limits[row][resource_class] = limit = capacity - inventory.used
        self.free[resource_class][row] = limit - allocated
        self.max_unit[resource_class][row] = inventory.effective_max_unit
        # Nova's weighers apply the ratio to CPUs alone, and before the reserve.
        ratio = inventory.allocation_ratio if resource_class == "VCPU" else 1
        self.nova_capacity[resource_class][row] = inventory.total * ratio - inventory.reserved

    def _get_class_tables(self) -> tuple[dict[str, Column], ...]:
        return self.capacity, self.free, self.max_unit, self.nova_capacity

    def _grow_columns(self, size: int) -> None:
        self.known = grow_column(self.known, size)
        self.enabled = grow_column(self.enabled, size)
        self.up = grow_column(self.up, size)
        self.last_heartbeat_at = grow_column(self.last_heartbeat_at, size)
        self.hypervisor_version = grow_column(self.hypervisor_version, size)
        self.instances = grow_column(self.instances, size)
        self.io_ops = grow_column(self.io_ops, size)
        self.failures = grow_column(self.failures, size)
        for categorical_column in (self.zone, self.cell, self.rack, self.traits):
            categorical_column.codes = grow_column(categorical_column.codes, size)
        for table in self._get_class_tables():
            table.update({name: grow_column(column, size) for name, column in table.items()})
        self.metrics.update(
            {name: grow_column(column, size, np.nan) for name, column in self.metrics.items()}
        )
        counter_columns = self.free | {INSTANCES: self.instances, IO_OPS: self.io_ops}
        self._counter_views = {name: column.data for name, column in counter_columns.items()}
        new_rows = range(self.size, size)
        self.keys += ["" for _ in new_rows]
        self.names += ["" for _ in new_rows]
        self.labels += [_EMPTY_SPEC.labels for _ in new_rows]
        self.limits += [{} for _ in new_rows]
        self.instance_keys += [set() for _ in new_rows]
        self._free_rows += reversed(new_rows)
        self.devices.grow_columns(size)
        self.numa.grow_columns(size)
        self.journal.grow_rows(size)
        self.size = size
