"""Reads the `host.` fields of conditions from the host table."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from steelyard.engine.conditions import Field
from steelyard.engine.rules.policies import SIZE_CLASSES
from steelyard.engine.state.columns import Rows
from steelyard.engine.state.fleet import Fleet
from steelyard.engine.state.free_capacity import FreeCapacity

FREE_CLASSES = {f"free_{field}": name for field, name in SIZE_CLASSES.items()}
_DYNAMIC_FIELDS = {*FREE_CLASSES, "instance_count", "io_ops", "metrics"}


def is_dynamic_field(field: Field) -> bool:
    """Return whether `field` can change without a change to the host's spec."""
    return field.owner == "host" and field.name in _DYNAMIC_FIELDS


class HostFields:
    """Valid for one generation of the host table."""

    def __init__(self, fleet: Fleet, free_capacity: FreeCapacity) -> None:
        self._fleet, self._free_capacity = fleet, free_capacity
        self._columns: dict[Field, NDArray[Any]] = {}
        self._spec_version = fleet.hosts.spec_version

    def read_field(self, field: Field, rows: Rows) -> NDArray[Any]:
        if field.name in FREE_CLASSES:
            return self._free_capacity.build_free_reader(FREE_CLASSES[field.name])(rows)
        return self.get_column(field).take(rows)

    def get_column(self, field: Field) -> NDArray[Any]:
        """Return `field` for all hosts, ignoring pools. The column is valid until `spec_version` changes."""
        if self._spec_version != self._fleet.hosts.spec_version:
            self._spec_version = self._fleet.hosts.spec_version
            self._columns.clear()
        if field not in self._columns:
            self._columns[field] = self._build_column(field)
        return self._columns[field]

    def _build_column(self, field: Field) -> NDArray[Any]:
        hosts, key = self._fleet.hosts, field.key or ""
        match field.name:
            case "name":
                return np.array(hosts.keys, object)
            case "labels":
                return np.array([labels.get(key) for labels in hosts.labels], object)
            case "metrics":
                return self._fleet.get_metric_column(key)
            case "instance_count":
                return hosts.instances
            case "io_ops":
                return hosts.io_ops
            case name if name in FREE_CLASSES:
                return self._free_capacity.get_column(hosts.free, FREE_CLASSES[name])
            case name if name in SIZE_CLASSES:
                return self._free_capacity.get_column(hosts.capacity, SIZE_CLASSES[name])
            case _:
                column: NDArray[Any] = getattr(hosts, field.name).to_object_array()
                return column
