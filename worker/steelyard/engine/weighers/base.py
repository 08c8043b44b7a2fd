"""The interface of a weigher. The kernel applies scaling and multipliers."""

from collections.abc import Callable, Hashable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from steelyard.engine.rules.context import RequestContext
from steelyard.engine.state.columns import Column, Operand, Rows
from steelyard.engine.state.free_capacity import ColumnReader


class RawWeights(NamedTuple):
    """A weigher's raw values for one request, and how to scale them to 0..`max_score`."""

    # A column or a sum of columns, which the kernel reads in place; or a function from rows to values,
    # which must also accept invalid hosts unless `is_host_local` is False.
    values: Column | Sequence[Operand] | ColumnReader
    # On `cost`, the hosts with the lowest value score 1 and the others less than 0.4, in order of value.
    scale: Literal["from minimum", "from zero", "none", "cost"] = "from minimum"
    max_score: float = 1.0
    # The score of a host whose value is NaN. Without it, a valid host's value must be finite.
    missing_score: float | None = None
    # Called before each ranking, to update `values`. It returns a version, which must change if the value
    # of a host that the journal does not list has changed.
    refresh: Callable[[], object] | None = None
    # False makes a function run for all valid hosts at each decision, instead of for changed hosts only.
    is_host_local: bool = True
    # Functions with the same key share their results across requests.
    cache_key: Hashable = None
    # Replaces the values of the hosts that have pools. `refresh` then describes this operand alone.
    pool_operand: Operand | None = None
    # Whether `pool_operand` replaces the value of every host.
    is_fully_pooled: bool = False
    # For a strict weigher: the least fraction of `max_score` by which two unequal hosts differ.
    min_step: float = 1.0
    # Returns the notes that `explain` shows for a valid host, given its row.
    describe_host: Callable[[int], list[str]] | None = None

    def read_values(self, rows: Rows) -> Column:
        """Return the current raw values of `rows`, without the kernel."""
        if self.refresh:
            self.refresh()
        if callable(self.values):
            values = self.values(rows)
        elif isinstance(self.values, np.ndarray):
            values = self.values[rows]
        else:
            values = sum(
                (coefficient * column[rows] for column, coefficient, _ in self.values), np.zeros(len(rows))
            )
        if self.pool_operand and self.pool_operand.table is not None:
            pool_values = self.pool_operand.table[self.pool_operand.column[rows]]
            values = np.where(np.isnan(pool_values), values, pool_values)
        return values


class Weigher(NamedTuple):
    """`build_raw_weights` returns None if the weigher would give every host 0."""

    name: str
    multiplier: float
    build_raw_weights: Callable[[RequestContext], RawWeights | None]
    # The class name in Nova. `weight_classes` cannot disable a weigher that has none.
    nova_class: str | None = None
    nova_multiplier: float | None = None
    # The random choice among `host_subset_size` hosts never lowers this weigher's score.
    is_strict: bool = False
