"""Prices the instance sizes in the fleet's histogram."""

from collections.abc import Sequence

import numpy as np

from steelyard.engine.resources.packing import kernel
from steelyard.engine.state.device_usage import Columns, Floats
from steelyard.engine.state.host_table import HostTable
from steelyard.engine.state.request_histogram import InstanceSize, SizeHistogram

# A size's weight is its instance count times its share of a host to this power: large sizes are
# the first to be refused.
_SHARE_EXPONENT = 1.5
_MAX_SIZES = 24
# A new size is priced at once if one such instance has this fraction of the total weight.
_SIGNIFICANT_WEIGHT = 0.01


class SizePrices:
    """`sizes` are those with the most weight, heaviest first. `prices` has the value of one fit of each."""

    def __init__(self, histogram: SizeHistogram, capacity: Columns) -> None:
        self.max_capacity = {name: float(column.max(initial=0)) for name, column in capacity.items()}
        weights = {size: count * self._compute_weight(size) for size, count in histogram.sizes.counts.items()}
        self.sizes = sorted(filter(weights.get, weights), key=lambda size: (-weights[size], size))[
            :_MAX_SIZES
        ]
        self._total_weight = sum(weights[size] for size in self.sizes)
        self.prices = [weights[size] / self._total_weight * self.compute_share(size) for size in self.sizes]
        self.classes = sorted({name for size in self.sizes for name, _ in size.resources})

    def compute_share(self, size: InstanceSize) -> float:
        """Return the mean fraction of the largest host that `size` takes, over the classes of hosts."""
        fractions = [
            min(amount / self.max_capacity[name], 1)
            for name, amount in size.resources
            if self.max_capacity.get(name)
        ]
        return sum(fractions) / len(fractions) if fractions else 0.0

    def is_outdated_by(self, new_size: InstanceSize) -> bool:
        return (
            new_size not in self.sizes
            and self._compute_weight(new_size) > _SIGNIFICANT_WEIGHT * self._total_weight
        )

    def _compute_weight(self, size: InstanceSize) -> float:
        return float(self.compute_share(size) ** _SHARE_EXPONENT)


def get_prices(histogram: SizeHistogram, hosts: HostTable) -> SizePrices:
    """Return the cached prices. Drift invalidates them, and so does a new size of significant weight."""
    prices = histogram.get_prices(lambda: SizePrices(histogram, hosts.capacity), hosts.size)
    if histogram.new_sizes:
        is_outdated = any(map(prices.is_outdated_by, histogram.new_sizes))
        histogram.new_sizes.clear()
        if is_outdated:
            histogram.invalidate_prices()
            return get_prices(histogram, hosts)
    return prices


def encode_sizes(sizes: Sequence[InstanceSize], prices: Sequence[float], classes: Sequence[str]) -> Floats:
    """Return the kernel's row for each of `sizes`, with one amount for each of `classes`."""
    rows = []
    for size, price in zip(sizes, prices, strict=True):
        amounts = dict(size.resources)
        vcpus, pcpus, memory_mb = (
            amounts.get(name, 0) / max(size.node_count, 1) for name in ("VCPU", "PCPU", "MEMORY_MB")
        )
        pages_mb = (0, memory_mb) if size.has_huge_pages else (memory_mb, 0)
        rows.append(
            [price, size.node_count, vcpus, pcpus, *pages_mb, *(amounts.get(name, 0) for name in classes)]
        )
    return np.array(rows, float).reshape(len(sizes), kernel.FIRST_AMOUNT + len(classes))
