"""What the preemptible instances of each host hold, as columns that bound the cost of a preemption."""

import math
from typing import Final

import numpy as np

from steelyard.engine.state.columns import Column
from steelyard.engine.state.deadline import Deadline
from steelyard.engine.state.records import HostAllocation

# The last level also holds the instances of all higher priorities.
MAX_LEVELS: Final = 4
# A pseudo-class: the number of device slots that an instance holds.
DEVICE_SLOTS: Final = "#device_slots"
# A priority, and the amounts by class.
_Size = tuple[int, tuple[tuple[str, int], ...]]


class PreemptibleTable:
    """The arrays have a line for each level and a column for each host. They are valid after `refresh`.

    A host's levels are its distinct priorities in ascending order; a missing level has priority infinity.
    By class, `totals` is the sum and `maxima` the largest amount among the instances up to that level.
    """

    def __init__(self) -> None:
        self.priorities: Column = np.zeros((MAX_LEVELS, 0))
        self.totals: dict[str, Column] = {}
        self.maxima: dict[str, Column] = {}
        self._size_counts: dict[int, dict[_Size, int]] = {}
        self._dirty_rows: set[int] = set()

    def count_instance(self, row: int, priority: int, allocation: HostAllocation, sign: int) -> None:
        amounts = tuple(allocation.resources.items())
        for pool_use in allocation.pools:
            amounts += tuple(pool_use.resources.items())
        if allocation.stale_listing:
            amounts += tuple(allocation.stale_listing.resources.items())
        size = (
            priority,
            (*amounts, (DEVICE_SLOTS, len(allocation.devices))) if allocation.devices else amounts,
        )
        counts = self._size_counts.setdefault(row, {})
        counts[size] = counts.get(size, 0) + sign
        if not counts[size]:
            del counts[size]
            if not counts:
                del self._size_counts[row]
        self._dirty_rows.add(row)

    def refresh(self, row_count: int, deadline: Deadline) -> None:
        if padding := row_count - self.priorities.shape[1]:
            widths = ((0, 0), (0, padding))
            self.priorities = np.pad(self.priorities, widths, constant_values=math.inf)
            for table in (self.totals, self.maxima):
                table.update({name: np.pad(array, widths) for name, array in table.items()})
        while self._dirty_rows:
            if not len(self._dirty_rows) % 256:
                deadline.check_expiry()
            self._refresh_row(self._dirty_rows.pop())

    def _refresh_row(self, row: int) -> None:
        counts = self._size_counts.get(row, {})
        priorities = sorted({priority for priority, _ in counts})[:MAX_LEVELS]
        totals: dict[str, list[int]] = {name: [0] * MAX_LEVELS for name in self.totals}
        maxima: dict[str, list[int]] = {name: [0] * MAX_LEVELS for name in self.totals}
        for (priority, items), count in counts.items():
            first_level = priorities.index(min(priority, priorities[-1]))
            amounts: dict[str, int] = {}
            for name, amount in items:
                amounts[name] = amounts.get(name, 0) + amount
            for name, amount in amounts.items():
                if name not in totals:
                    totals[name], maxima[name] = [0] * MAX_LEVELS, [0] * MAX_LEVELS
                    self.totals[name] = np.zeros_like(self.priorities)
                    self.maxima[name] = np.zeros_like(self.priorities)
                class_totals, class_maxima = totals[name], maxima[name]
                for level in range(first_level, MAX_LEVELS):
                    class_totals[level] += amount * count
                    if amount > class_maxima[level]:
                        class_maxima[level] = amount
        self.priorities[:, row] = [*priorities, *[math.inf] * (MAX_LEVELS - len(priorities))]
        for name, class_totals in totals.items():
            self.totals[name][:, row], self.maxima[name][:, row] = class_totals, maxima[name]
