"""Building blocks for tables that have one row for each host."""

from collections.abc import Callable, Hashable
from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

Column = NDArray[np.float64]
Mask = NDArray[np.bool_]
Rows = NDArray[np.intp]
# Indexes a whole column without copying it.
ALL_ROWS: Final = slice(None)
_MAX_JOURNAL_ENTRIES: Final = 4_096


# The ranking kernel caches results for blocks of this many rows: one bit of an int64 each.
BLOCK_SIZE: Final = 64


class Operand(NamedTuple):
    """A summand: a float or bool `column` times `coefficient`.

    With a `table`, `column` holds indices into it, and an entry other than NaN replaces the sum so far.
    """

    column: NDArray[Any]
    coefficient: float = 1.0
    table: Column | None = None


def grow_column(column: NDArray[Any], size: int, fill_value: float = 0) -> NDArray[Any]:
    return np.concatenate([column, np.full(size - len(column), fill_value, column.dtype)])


class CategoricalColumn[V: Hashable]:
    """A column of few distinct values, each stored as an integer code. Code 0 is `empty`."""

    def __init__(self, empty: V) -> None:
        self.codes: Rows = np.zeros(0, np.intp)
        self.values = [empty]
        self._code_by_value = {empty: 0}
        self._reference_counts = [0]
        self._free_codes: list[int] = []

    def __getitem__(self, row: int) -> V:
        return self.values[self.codes.item(row)]

    def __setitem__(self, row: int, value: V) -> None:
        code = self._code_by_value.get(value)
        if code is None:
            if not self._free_codes:
                self._free_codes.append(len(self.values))
                self.values.append(value)
                self._reference_counts.append(0)
            code = self._code_by_value[value] = self._free_codes.pop()
            self.values[code] = value
        old_code = self.codes.item(row)
        self.codes[row] = code
        self._reference_counts[code] += 1
        self._reference_counts[old_code] -= 1
        if old_code and not self._reference_counts[old_code]:
            del self._code_by_value[self.values[old_code]]
            self._free_codes.append(old_code)

    def copy_values(self, source_rows: Rows, empty_rows: Rows) -> None:
        """Give each of `empty_rows`, which have no value yet, that of the parallel source row."""
        self.codes[empty_rows] = codes = self.codes[source_rows]
        for code, count in enumerate(np.bincount(codes).tolist()):
            self._reference_counts[code] += count

    def match_value(self, value: V, rows: Rows | slice) -> Mask:
        matches: Mask = self.codes[rows] == self._code_by_value.get(value, -1)
        return matches

    def match_predicate(self, predicate: Callable[[V], bool]) -> Mask:
        return np.fromiter(map(predicate, self.values), bool)[self.codes]

    def to_object_array(self) -> NDArray[np.object_]:
        return np.fromiter(self.values, object)[self.codes]


class Journal:
    """A log of recently changed rows, so that caches can be updated incrementally."""

    def __init__(self, row_count: int = 0) -> None:
        self._rows: list[int] = []
        self.end = 0
        # By block: the value of `end` after its last change.
        self.block_versions: NDArray[np.int64] = np.zeros(0, np.int64)
        self.grow_rows(row_count)

    def grow_rows(self, row_count: int) -> None:
        self.block_versions = grow_column(self.block_versions, row_count // BLOCK_SIZE + 1)
        # Assigning through a memoryview is faster than through numpy.
        self._block_versions_view = self.block_versions.data

    def mark_dirty(self, row: int) -> None:
        self._rows.append(row)
        self._block_versions_view[row // BLOCK_SIZE] = self.end = self.end + 1
        if len(self._rows) > 2 * _MAX_JOURNAL_ENTRIES:
            del self._rows[:_MAX_JOURNAL_ENTRIES]

    def touch_blocks(self, rows: Rows | slice) -> None:
        """Make the kernel read the blocks of `rows` again, without logging a change to the hosts."""
        self.block_versions[rows if isinstance(rows, slice) else rows // BLOCK_SIZE] = self.end + 1

    def get_dirty_rows(self, position: int, max_count: int = _MAX_JOURNAL_ENTRIES) -> list[int] | None:
        """Return the rows marked since `position`, or None if there are more than `max_count`."""
        count = self.end - position
        if count > min(max_count, len(self._rows)):
            return None
        return self._rows[-count:] if count else []
