"""The cost of placing one request on each host and NUMA node."""

import math

import numpy as np

from steelyard.engine.resources.packing import kernel
from steelyard.engine.resources.packing.pricing import SizePrices, encode_sizes, get_prices
from steelyard.engine.rules.context import RequestContext
from steelyard.engine.state.columns import Column, Rows
from steelyard.engine.state.device_usage import Floats
from steelyard.engine.state.numa_topology import MAX_SMALL_PAGE_KB
from steelyard.engine.state.request_histogram import InstanceSize
from steelyard.util.jit import TieredFunction, record_work
from steelyard.util.pointers import get_address
lazy from steelyard.engine.resources.packing import kernel_compiler

_FILL_COSTS = TieredFunction(kernel.fill_costs, lambda: kernel_compiler.get_signature())
_INTERPRETED_SECONDS_PER_FIT = 8e-6
# The share of a request that takes nothing from hosts.
_MIN_SHARE = 1e-9
# The cost of one unit of value is this, divided by the square root of the request's share.
_VALUE_WEIGHT = 4.0
_NO_NODES = np.empty((0, 0, kernel.NODE_VALUE_COUNT))


class PackingCosts:
    """`size` is the request's, and `cost_per_value` its cost for each unit of value that a host loses."""

    def __init__(self, context: RequestContext) -> None:
        histogram = context.fleet.size_histogram
        assert histogram, "packing is enabled"
        self._histogram, self._hosts, self._free_capacity = (
            histogram,
            context.fleet.hosts,
            context.free_capacity,
        )
        self._row_count = context.fleet.hosts.size
        self.size = _get_request_size(context)
        self._prices: SizePrices | None = None

    def refresh_prices(self) -> SizePrices:
        """Return the current prices. While they stay the same, a cost changes only with its host."""
        prices = get_prices(self._histogram, self._hosts)
        if prices is not self._prices:
            self._encode_prices(prices)
        return prices

    def compute_host_costs(self, rows: Rows) -> Column:
        """Return the costs at the prices of the last `refresh_prices`."""
        costs = self._compute_costs(rows)
        host_costs: Column = costs.min(axis=0) if len(costs) > 1 else costs[0]
        return host_costs

    def compute_node_costs(self, rows: Rows) -> Floats:
        """Return the costs of a request for one node, by host and by node in the order of their ids."""
        self.refresh_prices()
        return self._compute_costs(rows).T

    def list_preserved_sizes(self, row: int) -> list[InstanceSize]:
        """Return the priced sizes, by weight, that fit on the host as often after the request as now."""
        prices = self.refresh_prices()
        free = np.array(
            [np.inf if pooled is not None and pooled[row] else free[row] for free, _, pooled in self._columns]
        )
        preserved_sizes = []
        for size, amounts in zip(prices.sizes, self._sizes[:, kernel.FIRST_AMOUNT :], strict=True):
            before, after = (
                np.floor(remaining[amounts > 0] / amounts[amounts > 0]).min()
                for remaining in (free, free - self._request[kernel.FIRST_AMOUNT :])
            )
            if after == before >= 1:
                preserved_sizes.append(size)
        return preserved_sizes

    def _encode_prices(self, prices: SizePrices) -> None:
        self._prices = prices
        self.cost_per_value = _VALUE_WEIGHT / math.sqrt(max(prices.compute_share(self.size), _MIN_SHARE))
        classes, free_capacity = sorted({*prices.classes, *dict(self.size.resources)}), self._free_capacity
        self._sizes = encode_sizes(prices.sizes, prices.prices, classes)
        self._request = encode_sizes([self.size], [self.cost_per_value], classes)[0]
        # The kernel reads these by address.
        self._columns = [
            (
                free_capacity.get_column(self._hosts.free, name),
                free_capacity.get_column(self._hosts.capacity, name),
                free_capacity.get_pooled_mask(name),
            )
            for name in classes
        ]
        self._classes = np.zeros((len(classes), 4), np.int64)
        for index, (name, columns) in enumerate(zip(classes, self._columns, strict=True)):
            addresses = (0 if column is None else get_address(column) for column in columns)
            self._classes[index] = *addresses, min(prices.max_capacity.get(name, 0), 2.0**62)

    def _compute_costs(self, rows: Rows) -> Floats:
        """Return the costs by node and host."""
        if self._hosts.size != self._row_count:
            raise RuntimeError(f"expected a host table of {self._row_count} rows, got {self._hosts.size}")
        nodes = _NO_NODES
        if self.size.node_count:
            nodes = self._hosts.numa.get_node_summaries(rows)[: kernel.NODE_VALUE_COUNT].T.copy()
        node_count = nodes.shape[1]
        record_work(_INTERPRETED_SECONDS_PER_FIT * len(rows) * (len(self._sizes) + 1) * (node_count + 1) ** 2)
        costs = np.empty((node_count if node_count and self.size.node_count == 1 else 1, len(rows)))
        rows = np.ascontiguousarray(rows, np.intp)
        _FILL_COSTS.call(self._sizes, self._request, self._classes, rows, nodes, costs)
        return costs


def _get_request_size(context: RequestContext) -> InstanceSize:
    resources, numa = tuple(sorted(context.resources.items())), context.ask.numa
    if numa is None:
        return InstanceSize(resources, int("PCPU" in context.resources))
    node_count = numa.nodes if isinstance(numa.nodes, int) else len(numa.nodes)
    if isinstance(numa.page_size, int):
        return InstanceSize(resources, node_count, numa.page_size > MAX_SMALL_PAGE_KB)
    prefers_huge_pages = numa.page_size == "any" and bool(context.fleet.hosts.numa.huge_page_rows)
    return InstanceSize(resources, node_count, prefers_huge_pages or numa.page_size == "large")
