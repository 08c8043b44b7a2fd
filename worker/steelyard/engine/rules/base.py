"""The interface of a filter: a hard constraint on hosts."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from steelyard.engine.state.columns import Column, Mask, Rows
from steelyard.engine.state.row_cache import RowCache
from steelyard.messages.rejections import RejectionKind

# The `name` of a filter that rejects the hosts on which a search reached its step limit without a result.
SEARCH_LIMIT = "search_limit"


class Filter(NamedTuple):
    """`passes` maps rows to a mask. `kind`, `reason`, `resource`, `name` and `source` fill a Rejection.

    Unless a flag says otherwise, `passes` is called at each decision for the hosts that are still valid.
    """

    kind: RejectionKind
    passes: Callable[[Any], Mask]
    # A plural verb phrase that follows a host count, such as "are down".
    reason: str
    # Returns a suffix for `reason`, given the rejected rows.
    detail: Callable[[Rows], str] | None = None
    resource: str | None = None
    name: str | None = None
    source: str | None = None
    # The result changes only with a host's spec or liveness. `passes` also accepts ALL_ROWS.
    is_static: bool = False
    # `passes` only indexes columns. It accepts ALL_ROWS, with which it is called at each decision.
    is_columnar: bool = False
    # `passes` is columnar and equals `column >= amount`, which the kernel evaluates for changed hosts only.
    minimum: tuple[Column | Mask, float] | None = None
    # Updates the column of `minimum` before each ranking.
    refresh: Callable[[], object] | None = None
    # `passes` is slow, and its result changes only with its host. It is cached, and evaluated on demand.
    is_costly: bool = False
    # The cached results of a costly filter, with the default True. The pipeline sets it for its own filters.
    cache: RowCache | None = None
    # Returns the filters that this one combines, which are reported separately.
    list_parts: Callable[[], Sequence[Filter]] | None = None

    def evaluate(self, rows: Rows) -> Mask:
        """Return `passes(rows)`, from the cache where possible."""
        return self.passes(rows) if self.cache is None else self.cache.get_values(rows, self.passes)


def apply_filters(rows: Rows, filters: Iterable[Filter]) -> Rows:
    """Return the `rows` that pass all `filters`."""
    for host_filter in filters:
        if len(rows):
            rows = rows[host_filter.evaluate(rows)]
    return rows
