"""Interns device states, so a request is evaluated once per distinct state, not once per device."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from steelyard.engine.state.device_usage import Amounts, Floats, Indices

# The state of a device that is not allocatable, and of an index without a device.
UNAVAILABLE_STATE = 0
_MAX_CACHED_BYTES = 32 * 2**20
# An allowance for the key and the array header of each cached table.
_TABLE_OVERHEAD_BYTES = 16_384


class DeviceState(NamedTuple):
    """The properties of an allocatable device, except its id and topology."""

    model: str
    size: Amounts
    free: Amounts


class StateBatch(NamedTuple):
    """States as columns. `model_indices` index `models`; `size` and `free` have a row per counter."""

    indices: slice
    models: list[str]
    model_indices: Indices
    size: Floats
    free: Floats


class StateTable:
    _model_indices: Indices
    _amounts: Floats
    _cached_bytes: int

    def __init__(self) -> None:
        self._reset_states()

    def __len__(self) -> int:
        return len(self._index_by_state)

    def get_or_create_index(self, state: DeviceState) -> int:
        index = self._index_by_state.get(state)
        if index is None:
            index = self._index_by_state[state] = len(self._index_by_state)
            if index == len(self._model_indices):
                self._model_indices = np.pad(self._model_indices, (0, index))
                self._amounts = np.pad(self._amounts, ((0, 0), (0, index)))
            self._model_indices[index] = self._index_by_model.setdefault(
                state.model, len(self._index_by_model)
            )
            self._amounts[:, index] = (*state.size, *state.free)
        return index

    def get_batch(self, start_index: int) -> StateBatch:
        indices = slice(start_index, len(self))
        amounts = self._amounts[:, indices]
        return StateBatch(
            indices, list(self._index_by_model), self._model_indices[indices], amounts[:3], amounts[3:]
        )

    def get_cached_values[T: np.generic](
        self, key: Hashable, compute_values: Callable[[StateBatch], NDArray[T]]
    ) -> NDArray[T]:
        """Return `compute_values` for all states, cached under `key`. Only new states are computed."""
        table = self._tables.get(key)
        if table is None:
            table = compute_values(self.get_batch(0))
            self._cached_bytes += table.nbytes + _TABLE_OVERHEAD_BYTES
        elif table.shape[-1] < len(self):
            new_values = compute_values(self.get_batch(table.shape[-1]))
            table = np.concatenate([table, new_values], axis=-1)
            self._cached_bytes += new_values.nbytes
        else:
            return table
        if self._cached_bytes > _MAX_CACHED_BYTES:
            self._tables.clear()
            self._cached_bytes = table.nbytes + _TABLE_OVERHEAD_BYTES
        self._tables[key] = table
        return table

    def compact_states(self, indices: Indices) -> Indices:
        """Delete the states not in `indices`, and return the new index of each old state."""
        old_states = list(self._index_by_state)
        self._reset_states()
        new_indices = np.zeros(len(old_states), np.intp)
        new_indices[indices] = [self.get_or_create_index(old_states[index]) for index in indices]
        return new_indices

    def _reset_states(self) -> None:
        self._index_by_state: dict[DeviceState, int] = {}
        self._index_by_model: dict[str, int] = {}
        self._tables: dict[Hashable, NDArray[Any]] = {}
        self._cached_bytes = 0
        self._model_indices = np.zeros(64, np.intp)
        self._amounts = np.zeros((6, 64))
        self.get_or_create_index(DeviceState("", Amounts(1, 1, 1), Amounts()))
