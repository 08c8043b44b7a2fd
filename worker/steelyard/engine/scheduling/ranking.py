"""Builds the kernel's tables for one pipeline, and calls the kernel."""

import math
from collections.abc import Sequence
from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from steelyard.engine.scheduling import kernel
from steelyard.engine.scheduling import kernel_entry_points as entry_points
from steelyard.engine.state.columns import BLOCK_SIZE, Column, Mask, Operand
from steelyard.engine.state.host_table import HostTable
from steelyard.engine.weighers.base import RawWeights, Weigher
from steelyard.util.jit import record_work
from steelyard.util.pointers import get_address

_SCALES: Final = {
    "from minimum": kernel.SCALE_FROM_MINIMUM,
    "from zero": kernel.SCALE_FROM_ZERO,
    "none": kernel.SCALE_NONE,
    "cost": kernel.SCALE_COST,
}
_OPERAND_KINDS: Final = {
    np.dtype(float): kernel.OPERAND_FLOATS,
    np.dtype(bool): kernel.OPERAND_MASK,
    np.dtype(np.int64): kernel.OPERAND_LOOKUP,
}
# Each partition makes a changed block more expensive.
_MAX_PARTITIONS: Final = 17
_UNCHANGED_MASK: Final = np.zeros(0, bool)


class WeigherTerm(NamedTuple):
    """A weigher that affects a request. Its raw value is the sum of `operands`."""

    weigher: Weigher
    raw_weights: RawWeights
    operands: Sequence[Operand]
    multiplier: float | Column
    # With fewer valid hosts, the term gives every host 0.
    min_host_count: int = 1
    # The caller calls `refresh` before it computes the values, and passes the result to `set_term_version`.
    is_refreshed_by_caller: bool = False


class Ranker:
    """Ranks hosts by `terms`. The queries reflect the hosts as of the last `rank_hosts`, and must precede
    any further change to them. Valid for one generation of the host table.
    """

    def __init__(
        self,
        hosts: HostTable,
        minimums: Sequence[Operand],
        terms: Sequence[WeigherTerm],
        *,
        may_partition: bool = False,
    ) -> None:
        """A host is valid only if, for each of `minimums`, its value is at least the coefficient.

        `may_partition` speeds up a term that pools determine, but rules out `find_extreme_rows`.
        """
        self.terms = list(terms)
        self._names = [term.weigher.name for term in terms]
        self._journal, self._host_count = hosts.journal, hosts.size
        operand_rows = list(map(self._encode_operand, minimums))
        term_rows = []
        for term in terms:
            term_rows.append(self._encode_term(term, len(operand_rows)))
            operand_rows += map(self._encode_operand, term.operands)
        # The last term belongs to one decision: see `set_extra_term`.
        self._extra_operand_index, self._extra_term_index = len(operand_rows), len(terms)
        self._terms = np.array([*term_rows, (0, 0, 0, 0, math.nan, 0, 0, 0, 0, 0, 0)], kernel.TERM)
        self._operands = np.array([*operand_rows, (0, 0, 0, 0)], kernel.OPERAND)
        self._refreshed_terms = [
            (index, term.raw_weights.refresh)
            for index, term in enumerate(terms)
            if term.raw_weights.refresh and not term.is_refreshed_by_caller
        ]
        self._cost_terms = [
            (index, term) for index, term in enumerate(terms) if term.raw_weights.scale == "cost"
        ]
        self._term_versions: list[object] = [None] * len(terms)
        self._last_mask: Mask | None = None
        self._interpreted_seconds = 1e-3 + 5e-6 * len(hosts.row_by_key)

        # The plan's arrays are consecutive in one buffer, initially that of a ranking without candidates.
        block_count = hosts.size // BLOCK_SIZE
        partition_term, partition_count = (
            _find_partition_term(terms) if may_partition and block_count else (-1, 0)
        )
        partition_offset = 5 + 2 * len(self._terms)
        buffer = np.zeros(block_count * (partition_offset + partition_count))
        buffer[4 * block_count :] = -math.inf
        base, stride = get_address(buffer), 8 * block_count
        plan = (
            block_count, len(minimums), 0, 0, partition_term, partition_count,
            get_address(hosts.journal.block_versions), get_address(hosts.cell.codes),
            base, base + stride, base + 2 * stride, base + 3 * stride, base + 4 * stride,
            base + partition_offset * stride,
        )  # fmt: skip
        self._plan = np.array([plan], kernel.PLAN)
        # The kernel holds addresses into these, and into `terms`.
        self._referenced_arrays = (buffer, hosts.journal.block_versions, hosts.cell.codes, minimums)

    def set_extra_term(self, term: WeigherTerm | None) -> None:
        """Add a `term` of one operand after the others, in place of any that was added before."""
        index = self._extra_term_index
        if self._cost_terms and (term is not None or len(self.terms) > index):
            self._limit_cost_terms(term)
        if term is not None:
            self._terms[index] = self._encode_term(term, self._extra_operand_index, is_stale=True)
            self._operands[-1] = self._encode_operand(term.operands[0])
            self.terms[index:], self._names[index:] = [term], [term.weigher.name]
        elif len(self.terms) > index:
            self._terms["end_operand"][index] = self._extra_operand_index
            del self.terms[index], self._names[index]

    def _limit_cost_terms(self, strict_term: WeigherTerm | None) -> None:
        """Scale the cost terms so that together they stay below the smallest step of `strict_term`."""
        factor = 1.0
        if strict_term is not None:
            raw_weights = strict_term.raw_weights
            step = raw_weights.min_step * raw_weights.max_score * float(np.max(strict_term.multiplier))
            total = sum(
                term.raw_weights.max_score * float(np.max(np.abs(term.multiplier)))
                for _, term in self._cost_terms
            )
            factor = min(step / (2 * total), 1.0)
        for index, term in self._cost_terms:
            self._terms["max_score"][index] = factor * term.raw_weights.max_score

    def invalidate_term(self, index: int) -> None:
        """Declare that the raw values of the term at `index` changed without a journal entry."""
        self._terms["is_stale"][index] = 1

    def set_term_version(self, index: int, version: object) -> None:
        """Invalidate the term at `index` if `version`, the result of its `refresh`, has changed."""
        if version != self._term_versions[index]:
            self._term_versions[index] = version
            self.invalidate_term(index)

    def rank_hosts(self, mask: Mask, max_count: int) -> tuple[list[int], list[float]]:
        """Rank the hosts in `mask`, which must not be modified afterwards.

        Return the rows and weights of the best `max_count`, best first; of equal hosts, the lowest rows.
        """
        record_work(self._interpreted_seconds)
        for index, refresh in self._refreshed_terms:
            self.set_term_version(index, refresh())
        if mask is self._last_mask:
            mask = _UNCHANGED_MASK
        else:
            self._get_column_address(mask, bool)
            self._last_mask = mask
        top_hosts: tuple[list[int], list[float]] = entry_points.RANK_HOSTS.call(
            self._plan, self._terms, self._operands, mask, self._journal.end, max_count
        )
        return top_hosts

    def count_valid_hosts(self) -> int:
        return int(self._plan["valid_count"][0])

    def describe_selection(
        self, rows: list[int], alternate_count: int
    ) -> tuple[dict[str, tuple[float, float, float]], list[int]]:
        """Return the scores of the first three `rows`, and the best other hosts in the first one's cell."""
        if len(rows) < 3:
            rows = [*rows, rows[-1], rows[-1]]
        scores, alternate_rows = entry_points.DESCRIBE_SELECTION.call(
            self._plan, self._terms, self._operands, rows[0], rows[1], rows[2], alternate_count
        )
        names = self._names
        return {names[index]: values for index, values in scores}, alternate_rows

    def find_extreme_rows(self, max_count: int, with_best: bool) -> list[int]:
        """Return `max_count` valid hosts at each end of each term's range, and optionally by weight."""
        rows: list[int] = entry_points.FIND_EXTREME_ROWS.call(
            self._plan, self._terms, self._operands, max_count, 0 if with_best else 1
        )
        return rows

    def count_ties(self, weight: float) -> int:
        return self.find_tied_row(weight, -1)

    def find_tied_row(self, weight: float, index: int) -> int:
        """Return the row at `index`, in ascending order, among the hosts that have `weight`."""
        row: int = entry_points.FIND_TIED_HOST.call(self._plan, self._terms, self._operands, weight, index)
        return row

    def compute_scores(self, rows: list[int]) -> dict[str, list[float]]:
        """Return each weigher's part of the weight of `rows`. Weighers that give all hosts 0 are omitted."""
        scores = entry_points.COMPUTE_SCORES.call(
            self._plan, self._terms, self._operands, np.array(rows, np.intp)
        )
        return {
            name: values
            for name, values in zip(self._names, scores.tolist(), strict=False)
            if values[0] == values[0]
        }

    def compute_weights(self) -> Column:
        """Return the weight of every row, with -inf for invalid hosts."""
        weights: Column = entry_points.COMPUTE_WEIGHTS.call(self._plan, self._terms, self._operands)
        return weights

    def _encode_term(
        self, term: WeigherTerm, first_operand: int, is_stale: bool = False
    ) -> tuple[float, ...]:
        _, raw_weights, operands, multiplier, min_host_count, _ = term
        return (
            first_operand,
            first_operand + len(operands),
            _SCALES[raw_weights.scale],
            raw_weights.max_score,
            math.nan if raw_weights.missing_score is None else raw_weights.missing_score,
            *(
                (multiplier, 0)
                if isinstance(multiplier, float)
                else (0, self._get_column_address(multiplier, float))
            ),
            min_host_count,
            is_stale,
            0,
            0,
        )

    def _encode_operand(self, operand: Operand) -> tuple[int, int, int, float]:
        column, coefficient, table = operand
        address = self._get_column_address(column, column.dtype if table is None else np.int64)
        return _OPERAND_KINDS[column.dtype], address, 0 if table is None else get_address(table), coefficient

    def _get_column_address(self, column: NDArray[Any], dtype: Any) -> int:
        if len(column) != self._host_count or column.dtype != dtype:
            raise ValueError(
                f"expected {self._host_count} rows of {dtype}, got {len(column)} of {column.dtype}"
            )
        return get_address(column)


def _find_partition_term(terms: Sequence[WeigherTerm]) -> tuple[int, int]:
    """Return the index and table length of a term whose score depends only on the pool set, or (-1, 0)."""
    for index, (_, raw_weights, operands, multiplier, _, _) in enumerate(terms):
        table = operands[-1].table if raw_weights.is_fully_pooled else None
        if table is not None and len(table) <= _MAX_PARTITIONS and isinstance(multiplier, float):
            return index, len(table)
    return -1, 0
