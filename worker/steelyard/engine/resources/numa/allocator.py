"""The ResourceAllocators of NUMA nodes, and of the small pages on hosts with huge pages."""

from collections.abc import Hashable, Iterator
from functools import cached_property, partial
from typing import Self

import numpy as np

from steelyard.engine.resources.devices import DeviceAllocator
from steelyard.engine.resources.numa.guards import guard_node_uses, guard_small_pages
from steelyard.engine.resources.numa.guest import build_guest_topology
from steelyard.engine.resources.numa.placer import GuestPlacer
from steelyard.engine.resources.numa.shortages import describe_nodes, find_lacking_class, screen_hosts
from steelyard.engine.resources.packing.costs import PackingCosts
from steelyard.engine.rules.base import Filter
from steelyard.engine.rules.context import FitBounds, RequestContext, drop_zero_amounts
from steelyard.engine.state.columns import Column, Mask, Rows
from steelyard.engine.state.numa_topology import DIVIDED_CLASSES
from steelyard.engine.state.records import HostAllocation
from steelyard.engine.state.row_cache import RowCache
from steelyard.engine.state.transaction import Transaction
from steelyard.messages.numa import NumaRequest, NumaUse
from steelyard.messages.placing import RankedHost

# For fewer hosts, fitting each one is faster than screening them as arrays.
_MIN_SCREENED_HOSTS = 32
# Simulated placements per `count_fits` call; they take under a second.
_MAX_SIMULATED_PLACEMENTS = 5_000
# A verdict is one of these, or 1 + the index of a lacking class.
_FITS, _UNKNOWN_PINS, _NO_LOCAL_DEVICES = 0, -1, -2


def _is_numa_request(context: RequestContext) -> bool:
    """Return whether hosts with `numa_nodes` serve the request from their nodes."""
    return context.ask.numa is not None or "PCPU" in context.resources


class NumaAllocator:
    """Assigns nodes, CPUs and pages. It must allocate before the DeviceAllocator, which reads its nodes."""

    def __init__(self, context: RequestContext) -> None:
        self._context, self._table = context, context.fleet.hosts.numa
        self._request = context.ask.numa or NumaRequest()
        self._guest = build_guest_topology(drop_zero_amounts(context.ask.resources or {}), self._request)
        self._classes = [*DIVIDED_CLASSES, *self._guest.list_attached_classes()]
        self._verdicts = RowCache(context.fleet.hosts)

    @classmethod
    def from_context(cls, context: RequestContext) -> Self | None:
        is_relevant = context.ask.numa is not None or bool(context.fleet.hosts.numa.topologies)
        return cls(context) if is_relevant and _is_numa_request(context) else None

    def build_filters(self) -> Iterator[Filter]:
        if self._context.ask.numa is not None:
            node_counts = self._table.node_counts
            for min_count in sorted({1, len(self._guest.nodes)}):
                reason = "have no NUMA nodes" if min_count == 1 else f"have fewer than {min_count} NUMA nodes"
                yield Filter(
                    "numa",
                    partial(_has_minimum, node_counts, min_count),
                    reason,
                    name="nodes",
                    is_static=True,
                )
        yield Filter("numa", self._check_fit, "lack a NUMA fit", is_costly=True, list_parts=self._list_parts)

    def allocate(self, transaction: Transaction, row: int, allocation: HostAllocation) -> None:
        if host := self._table.topologies.get(row):
            uses = allocation.numa = self._place_guest(row)
            guard_node_uses(transaction, allocation.host, host, self._guest, uses)
            if row in self._table.huge_page_rows and (
                small_mb := sum(
                    use.resources["MEMORY_MB"] for use in uses if use.page_size_kb == host.small_page_kb
                )
            ):
                guard_small_pages(transaction, allocation.host, host, small_mb)

    def count_fits(self, rows: Rows, max_counts: Column) -> FitBounds:
        placer, counts = self._placer, self._fit_counts.get_values(rows, self._compute_fit_counts)
        simulated_counts: dict[Hashable, int] = {}
        remaining_placements = _MAX_SIMULATED_PLACEMENTS
        # The DeviceAllocator counts without nodes, which may give less if the order matters.
        is_exact = not (self._device_allocator and self._device_allocator.is_order_dependent)
        for index in np.flatnonzero(np.isnan(counts)).tolist():
            row, max_count = rows.item(index), int(max_counts[index])
            key = (placer.build_signature(row), max_count)
            if key not in simulated_counts:
                limit = min(max_count, max(remaining_placements, 1))
                simulated_counts[key] = placer.simulate_placements(row, limit) if limit > 1 else 1
                remaining_placements -= simulated_counts[key] + 1
                is_exact &= limit == max_count or simulated_counts[key] < limit
            counts[index] = simulated_counts[key]
        return FitBounds({"numa": counts}, is_exact)

    def explain_host(self, row: int, ranked_host: RankedHost) -> None:
        if row in self._table.topologies:
            ranked_host.numa = self._place_guest(row)

    @cached_property
    def _fit_counts(self) -> RowCache:
        return RowCache(self._context.fleet.hosts)

    @cached_property
    def _device_allocator(self) -> DeviceAllocator | None:
        allocator = self._context.get_allocator(DeviceAllocator)
        return allocator if allocator and allocator.has_requirements else None

    @cached_property
    def _placer(self) -> GuestPlacer:
        return GuestPlacer(
            self._context.fleet,
            self._guest,
            self._device_allocator,
            requires_locality=self._request.local_devices == "required",
            packing_costs=PackingCosts(self._context)
            if "fragmentation" in self._context.multipliers
            else None,
        )

    def _compute_fit_counts(self, rows: Rows) -> Column:
        """Return each host's count: infinite without nodes, and NaN if only a simulation can tell."""
        topologies, compute_count = self._table.topologies, self._placer.compute_fit_count
        return np.array([compute_count(row) if row in topologies else np.inf for row in rows.tolist()], float)

    def _place_guest(self, row: int) -> tuple[NumaUse, ...]:
        uses = self._placer.place_guest(row)
        assert uses, "only valid hosts are allocated"
        return uses

    def _list_parts(self) -> list[Filter]:
        return [
            self._build_part(_UNKNOWN_PINS, "hold PCPU with unknown pins", "PCPU")._replace(
                name="pins", detail=None
            ),
            *(
                self._build_part(verdict, f"lack {name} on NUMA nodes", name)
                for verdict, name in enumerate(self._classes, 1)
            ),
            self._build_part(_NO_LOCAL_DEVICES, "lack devices on NUMA nodes", None)._replace(name="devices"),
        ]

    def _build_part(self, verdict: int, reason: str, resource_class: str | None) -> Filter:
        def passes_filter(rows: Rows) -> Mask:
            pass_mask: Mask = self._verdicts.get_values(rows, self._compute_verdicts) != verdict
            return pass_mask

        return Filter("numa", passes_filter, reason, self._describe_example, resource=resource_class)

    def _describe_example(self, rows: Rows) -> str:
        row = min(rows.tolist(), key=self._context.fleet.hosts.keys.__getitem__)
        description = describe_nodes(self._table.topologies[row], self._placer.minimal_guest)
        return f" (on {self._context.fleet.hosts.names[row]}, {description})"

    def _check_fit(self, rows: Rows) -> Mask:
        if len(rows) < _MIN_SCREENED_HOSTS:
            topologies, has_fit = self._table.topologies, self._placer.has_fit
            return np.array([row not in topologies or has_fit(row) for row in rows.tolist()], bool)
        pass_mask: Mask = self._verdicts.get_values(rows, self._compute_verdicts) == _FITS
        return pass_mask

    def _compute_verdicts(self, rows: Rows) -> Column:
        if len(rows) < _MIN_SCREENED_HOSTS or not self._guest.is_uniform:
            return np.array([self._compute_verdict(row, 0) for row in rows.tolist()], float)
        shortages = screen_hosts(self._table.get_node_summaries(rows), self._guest).tolist()
        return np.array([*map(self._compute_verdict, rows.tolist(), shortages, strict=True)], float)

    def _compute_verdict(self, row: int, known_shortage: float) -> float:
        host = self._table.topologies.get(row)
        if host is None:
            return _FITS
        if host.unpinned_pcpus > 0 and self._guest.pin_count:
            return _UNKNOWN_PINS
        if known_shortage or self._placer.has_fit(row):
            return known_shortage
        lacking_class = find_lacking_class(host, self._placer.minimal_guest)
        return _NO_LOCAL_DEVICES if lacking_class is None else 1 + self._classes.index(lacking_class)


class SmallPageAllocator:
    """Keeps instances without a NUMA topology out of the memory that is reserved as huge pages."""

    def __init__(self, context: RequestContext) -> None:
        self._table, self._memory_mb = context.fleet.hosts.numa, context.resources["MEMORY_MB"]

    @classmethod
    def from_context(cls, context: RequestContext) -> Self | None:
        is_relevant = bool(context.fleet.hosts.numa.huge_page_rows) and "MEMORY_MB" in context.resources
        return cls(context) if is_relevant and not _is_numa_request(context) else None

    def build_filters(self) -> Iterator[Filter]:
        free_mb = self._table.free_small_mb
        yield Filter(
            "numa",
            partial(_has_minimum, free_mb, self._memory_mb),
            "lack MEMORY_MB in small pages",
            lambda rows: f" (the most free is {max(int(free_mb[rows].max()), 0):,})",
            resource="MEMORY_MB",
            name="small_pages",
            is_columnar=True,
            minimum=(free_mb, self._memory_mb),
        )

    def allocate(self, transaction: Transaction, row: int, allocation: HostAllocation) -> None:
        if row in self._table.huge_page_rows:
            guard_small_pages(transaction, allocation.host, self._table.topologies[row], self._memory_mb)

    def count_fits(self, rows: Rows, max_counts: Column) -> FitBounds:
        return FitBounds(
            {"MEMORY_MB in small pages": np.floor(self._table.free_small_mb.take(rows) / self._memory_mb)}
        )

    def explain_host(self, row: int, ranked_host: RankedHost) -> None:
        """Adds nothing: the amount is that of the request."""


def _has_minimum(column: Column, min_value: int, rows: Rows) -> Mask:
    return column[rows] >= min_value
