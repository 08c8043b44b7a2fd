"""Allocates a host's own inventory, and enforces its limits on instances and I/O operations."""

from collections.abc import Iterator
from functools import partial
from typing import Self

import numpy as np

from steelyard.engine.rules.base import Filter
from steelyard.engine.rules.context import FitBounds, RequestContext
from steelyard.engine.state.columns import ALL_ROWS, Column, Mask, Rows
from steelyard.engine.state.records import HostAllocation
from steelyard.engine.state.transaction import Transaction
from steelyard.engine.state.usage import INSTANCES, IO_OPS
from steelyard.messages import limits
from steelyard.messages.placing import RankedHost


class InventoryAllocator:
    def __init__(self, context: RequestContext) -> None:
        self._hosts, self._free_capacity = context.fleet.hosts, context.free_capacity
        self._resources, self._move_source = context.resources, context.move_source
        settings = context.fleet.config.filter_scheduler
        self._max_io_ops = settings.max_io_ops_per_host
        self._max_instances = limits.INSTANCES_PER_HOST
        if settings.max_instances_per_host is not None:
            self._max_instances = min(settings.max_instances_per_host, limits.INSTANCES_PER_HOST)

    @classmethod
    def from_context(cls, context: RequestContext) -> Self:
        return cls(context)

    def build_filters(self) -> Iterator[Filter]:
        hosts, source_usage = self._hosts, self._move_source.host_usage if self._move_source else {}
        for name, amount in self._resources.items():
            free = self._free_capacity.get_column(hosts.free, name)
            pooled_mask = self._free_capacity.get_pooled_mask(name)
            host_filter = Filter(
                "resource",
                partial(_check_minimum, free, float(amount), pooled_mask),
                f"lack {name}",
                partial(_format_max_free, free),
                name,
                is_columnar=True,
                minimum=(free, float(amount)) if pooled_mask is None else None,
            )
            yield self._add_source_host_exception(host_filter, free, amount - source_usage.get(name, 0))
            yield Filter(
                "resource",
                partial(self._free_capacity.check_max_unit, name, amount),
                f"limit one instance to less {name} (max_unit)",
                resource=name,
                name="max_unit",
                is_static=True,
            )
        if self._max_instances < limits.INSTANCES_PER_HOST or hosts.has_host_at_instance_limit:
            host_filter = _build_limit_filter(hosts.instances, self._max_instances, "max_instances_per_host")
            yield self._add_source_host_exception(host_filter, hosts.instances, 0)
        if self._max_io_ops is not None:
            yield _build_limit_filter(hosts.io_ops, self._max_io_ops, "max_io_ops_per_host")

    def allocate(self, transaction: Transaction, row: int, allocation: HostAllocation) -> None:
        hosts, key = self._hosts, allocation.host
        allocation.resources = self._resources
        transaction.limits[key] = hosts.limits[row]
        if self._max_instances < limits.INSTANCES_PER_HOST:
            transaction.limits[key] = hosts.limits[row] | {INSTANCES: self._max_instances}
        if self._max_io_ops is not None:
            max_increase = self._max_io_ops - int(hosts.io_ops[row]) - 1
            transaction.guard_counter(key, IO_OPS, max_increase=max_increase, allow_decrease=True)

    def count_fits(self, rows: Rows, max_counts: Column) -> FitBounds:
        hosts, counts_by_limit = self._hosts, {}
        for name, amount in self._resources.items():
            counts = self._free_capacity.get_column(hosts.free, name).take(rows) // amount
            if (pooled_mask := self._free_capacity.get_pooled_mask(name)) is not None:
                counts[pooled_mask.take(rows)] = np.inf
            counts_by_limit[name] = counts
        counts_by_limit["max_instances_per_host"] = self._max_instances - hosts.instances.take(rows)
        if self._max_io_ops is not None:
            counts_by_limit["max_io_ops_per_host"] = self._max_io_ops - hosts.io_ops.take(rows)
        return FitBounds(counts_by_limit)

    def explain_host(self, row: int, ranked_host: RankedHost) -> None:
        """Adds nothing: the amounts are those of the request."""

    def _add_source_host_exception(self, host_filter: Filter, headroom: Column, extra_amount: int) -> Filter:
        """In a resize in place, the source host also passes if its `headroom` covers `extra_amount`."""
        source_row = self._move_source.row if self._move_source else None
        if source_row is None:
            return host_filter

        def passes_filter(rows: Rows | slice) -> Mask:
            mask = host_filter.passes(ALL_ROWS)
            mask[source_row] |= extra_amount <= max(headroom[source_row], 0)
            return mask[rows]

        return host_filter._replace(passes=passes_filter, minimum=None)


def _check_minimum(column: Column, amount: float, pooled_mask: Mask | None, rows: Rows | slice) -> Mask:
    """A host passes if `column` is at least `amount`, or if pools serve the class on it."""
    return column[rows] >= amount if pooled_mask is None else (column[rows] >= amount) | pooled_mask[rows]


def _build_limit_filter(column: Column, limit: int, setting: str) -> Filter:
    return Filter(
        "limit",
        lambda rows: column[rows] < limit,
        f"are at {setting} ({limit:,})",
        name=setting,
        is_columnar=True,
    )


def _format_max_free(free: Column, rows: Rows) -> str:
    return f" (the most free is {max(int(free[rows].max()), 0):,})"
