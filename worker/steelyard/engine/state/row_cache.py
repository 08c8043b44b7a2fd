"""A cache of one value per host, invalidated through the journal."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steelyard.engine.state.columns import ALL_ROWS, Mask, Rows
from steelyard.engine.state.host_table import HostTable

RowFunction = Callable[[Rows], NDArray[Any]]


class RowCache:
    """Caches a value per row of `hosts` until the journal marks the row dirty.

    `values` has the type of `default`, which it holds for rows that are not cached. It is updated in
    place for as long as the number of rows stays the same.
    """

    def __init__(self, hosts: HostTable, default: float | bool = 0.0) -> None:
        self._hosts, self._default = hosts, default
        self.values: NDArray[Any] = np.full(hosts.size, default)
        self._is_missing = np.ones(hosts.size, bool)
        self._journal_position = hosts.journal.end
        self._version: object = None
        # A mask whose rows were all cached at `_journal_position`.
        self._filled_mask: Mask | None = None

    def get_values(self, rows: Rows, compute_values: RowFunction) -> NDArray[Any]:
        """Return the values of `rows`, calling `compute_values` once for those that are not cached."""
        self.invalidate_dirty_rows()
        self.compute_rows(rows[self._is_missing[rows]], compute_values)
        return self.values.take(rows)

    def fill_mask(self, mask: Mask, compute_values: RowFunction) -> None:
        """Cache all rows of `mask`. Repeated with one unmodified mask, it takes time only for dirty rows."""
        journal = self._hosts.journal
        dirty_rows = (
            journal.get_dirty_rows(self._journal_position, 256) if mask is self._filled_mask else None
        )
        self._filled_mask = None
        if dirty_rows is None:
            self.compute_rows(self.find_missing_rows(mask), compute_values)
        elif len(dirty_rows) == 1 and mask.item(row := dirty_rows[0]) and self._default is not True:
            # One instance after another: scalar indexing is several times faster.
            self.values[row] = compute_values(np.array(dirty_rows)).item()
            self._is_missing[row], self._journal_position = False, journal.end
        elif dirty_rows:
            rows = np.fromiter(dirty_rows, np.intp, len(dirty_rows))
            is_in_mask = mask.take(rows)
            if self._default is not True and 0 not in is_in_mask.tobytes():
                # The rows stay cached, which saves several array operations.
                self.values[rows], self._journal_position = compute_values(rows), journal.end
            else:
                self._is_missing[rows], self._journal_position = True, journal.end
                self.compute_rows(rows[is_in_mask], compute_values)
        self._filled_mask = mask

    def has_all_passed(self, rows: list[int]) -> bool:
        """For a filter's cache without dirty rows: return whether all `rows` are cached as True."""
        return not any(map(self._is_missing.item, rows)) and all(map(self.values.item, rows))

    def find_missing_rows(self, mask: Mask) -> Rows:
        """Return the rows of `mask` that are not cached."""
        self.invalidate_dirty_rows()
        return (self._is_missing & mask).nonzero()[0]

    def compute_rows(self, rows: Rows, compute_values: RowFunction) -> None:
        if len(rows):
            self.values[rows] = values = compute_values(rows)
            self._is_missing[rows] = False
            if self._default is True and not values.all():
                # The kernel assumed that these hosts pass the filter.
                self._hosts.journal.touch_blocks(rows[~values])

    def set_version(self, version: object) -> None:
        """Clear the cache if `version` differs from the last one given."""
        if version != self._version:
            self._version = version
            self.clear()

    def clear(self) -> None:
        self.values.fill(self._default)
        self._is_missing.fill(True)
        self._filled_mask = None
        if self._default is True:
            self._hosts.journal.touch_blocks(ALL_ROWS)

    def invalidate_dirty_rows(self) -> None:
        hosts = self._hosts
        if self._journal_position == hosts.journal.end and len(self.values) == hosts.size:
            return
        self._filled_mask = None
        if len(self.values) != hosts.size:
            self.values, self._is_missing = np.full(hosts.size, self._default), np.ones(hosts.size, bool)
        elif (dirty_rows := hosts.journal.get_dirty_rows(self._journal_position)) is None:
            self.clear()
        elif len(dirty_rows) < 32:
            for row in dirty_rows:
                self.values[row], self._is_missing[row] = self._default, True
        else:
            rows = np.array(dirty_rows)
            self.values[rows], self._is_missing[rows] = self._default, True
        self._journal_position = hosts.journal.end
