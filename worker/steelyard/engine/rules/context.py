"""The inputs of filters and weighers for one request, and the interface of resource allocators."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple, Protocol, Self

from msgspec import Struct

from steelyard.engine.rules.base import Filter
from steelyard.engine.rules.tag_plan import TagPlan
from steelyard.engine.state.columns import Column, Rows
from steelyard.engine.state.fleet import Fleet
from steelyard.engine.state.free_capacity import FreeCapacity
from steelyard.engine.state.records import HostAllocation
from steelyard.engine.state.transaction import Transaction
from steelyard.messages.placing import Ask, RankedHost

# Amounts by pool name and resource class.
PoolAmounts = Counter[tuple[str, str]]


class PoolRequirement(NamedTuple):
    """An entry of the request's `pools`, or, if `is_implicit`, one class of its `resources`.

    If `is_pinned`, a moving instance already holds the amounts in pool `name`.
    """

    resources: Mapping[str, int]
    kind: str | None = None
    name: str | None = None
    is_implicit: bool = False
    is_pinned: bool = False


class MoveSource(NamedTuple):
    """The current location and usage of a moving instance."""

    cell: str | None
    may_leave_cell: bool
    pool_requirements: tuple[PoolRequirement, ...]
    pool_usage: PoolAmounts
    # Set only if the instance may stay on its host: that host's row, and the usage on it.
    row: int | None
    host_usage: Mapping[str, int]


class FitBounds(NamedTuple):
    """How many instances fit on each host, by the name of what limits them."""

    counts_by_limit: Mapping[str, Column]
    # False if more may fit than was counted. A count is never too high.
    is_exact: bool = True


class SharedLimit(NamedTuple):
    """A limit on the instances of all hosts that use `counters`, such as a class in a pool.

    At least `min_count` instances fit before it stops a host, and at most `max_count`.
    """

    counters: frozenset[Hashable]
    min_count: int
    max_count: int


class ResourceAllocator(Protocol):
    """Allocates one kind of resource for one request. It is cached with the compiled request."""

    @classmethod
    def from_context(cls, context: RequestContext) -> Self | None:
        """Return the allocator, or None if this kind of resource has no effect on the request."""

    def build_filters(self) -> Iterable[Filter]:
        """Return the filters that pass exactly the hosts on which `allocate` succeeds."""

    def allocate(self, transaction: Transaction, row: int, allocation: HostAllocation) -> None:
        """Record the resources of host `row` in `allocation`, and add their guards to `transaction`."""

    def count_fits(self, rows: Rows, max_counts: Column) -> FitBounds:
        """Count the instances that fit on each valid host in `rows`. Counting may stop at `max_counts`."""

    def explain_host(self, row: int, ranked_host: RankedHost) -> None:
        """Add to `ranked_host` what would be allocated on the valid host `row`."""


class RequestContext(Struct, eq=False):
    fleet: Fleet
    free_capacity: FreeCapacity
    ask: Ask
    # Without zero amounts.
    resources: dict[str, int]
    # By enabled weigher: a scalar, or a column if aggregates override it.
    multipliers: Mapping[str, float | Column]
    metric_ratios: Mapping[str, float]
    tag_plan: TagPlan
    move_source: MoveSource | None
    allocators: list[ResourceAllocator] = []
    # What plug-in filters have read of the usage: the classes whose free amounts, and whether any metric.
    plugin_free_classes: set[str] = set()
    has_plugin_read_metrics: bool = False

    @property
    def uses_nova_scoring(self) -> bool:
        return self.fleet.config.scheduler.scoring == "nova"

    def get_allocator[T: ResourceAllocator](self, allocator_type: type[T]) -> T | None:
        for allocator in self.allocators:
            if isinstance(allocator, allocator_type):
                return allocator
        return None


def drop_zero_amounts(resources: Mapping[str, int]) -> dict[str, int]:
    return {name: amount for name, amount in resources.items() if amount}
