"""Prefers the host where a request costs the least capacity for the sizes that the fleet runs."""

from collections.abc import Sequence

import numpy as np

from steelyard.engine.resources.devices import DeviceAllocator
from steelyard.engine.resources.packing.costs import PackingCosts
from steelyard.engine.rules.context import RequestContext, drop_zero_amounts
from steelyard.engine.state.columns import Column, Rows
from steelyard.engine.state.request_histogram import InstanceSize
from steelyard.engine.weighers.base import RawWeights, Weigher
from steelyard.engine.weighers.pci import is_pci_class
from steelyard.messages.config import Flavor

# The cost of stranding all PCI units of a host, in values of a whole host.
_STRANDED_PCI_WEIGHT = 4.0
# Makes the `device` weigher's cost dominate, so that the two weighers prefer the same hosts.
_DEVICE_COST_WEIGHT = 100.0
_MAX_NOTED_SIZES = 3
_LEADING_CLASSES = ("VCPU", "PCPU", "MEMORY_MB")


def build_raw_weights(context: RequestContext) -> RawWeights | None:
    """Requests with devices are left to the `device` weigher."""
    if context.ask.devices or context.ask.init_devices or not context.resources:
        return None
    packing_costs = PackingCosts(context)
    pci_classes = [name for name in context.fleet.hosts.free if is_pci_class(name)]
    device_allocator = context.get_allocator(DeviceAllocator)
    if device_allocator is None or not device_allocator.uses_defrag or "device" not in context.multipliers:
        device_allocator = None

    def compute_costs(rows: Rows) -> Column:
        costs = packing_costs.compute_host_costs(rows)
        for pci_class in pci_classes:
            costs += (
                _STRANDED_PCI_WEIGHT
                * packing_costs.cost_per_value
                * _compute_stranded_fraction(context, pci_class, rows)
            )
        if device_allocator:
            costs += _DEVICE_COST_WEIGHT * device_allocator.compute_costs(rows)
        return costs

    def refresh_prices() -> object:
        return packing_costs.refresh_prices(), device_allocator and device_allocator.get_prices()

    def describe_host(row: int) -> list[str]:
        sizes = packing_costs.list_preserved_sizes(row)
        names = list(dict.fromkeys(_format_size(size, context.fleet.config.flavors) for size in sizes))
        return [f"keeps its capacity for {'; '.join(names[:_MAX_NOTED_SIZES])}"] if names else []

    return RawWeights(compute_costs, "cost", refresh=refresh_prices, describe_host=describe_host)


def _compute_stranded_fraction(context: RequestContext, pci_class: str, rows: Rows) -> Column:
    """Return the fraction of each host's units that would newly lack their part of its other resources."""
    hosts, get_column = context.fleet.hosts, context.free_capacity.get_column
    unit_count = np.maximum(hosts.capacity[pci_class].take(rows), 1)
    before = hosts.free[pci_class].take(rows) / unit_count
    after = remaining = before - context.resources.get(pci_class, 0) / unit_count
    for name, amount in context.resources.items():
        if not is_pci_class(name) and context.free_capacity.get_pooled_mask(name) is None:
            free, capacity = (
                get_column(hosts.free, name).take(rows),
                np.maximum(get_column(hosts.capacity, name).take(rows), 1),
            )
            before, after = np.minimum(before, free / capacity), np.minimum(after, (free - amount) / capacity)
    already_stranded = hosts.free[pci_class].take(rows) / unit_count - before
    stranded: Column = np.maximum(remaining - after - already_stranded, 0)
    return stranded


def _format_size(size: InstanceSize, flavors: Sequence[Flavor]) -> str:
    """Return the name of a flavor that asks for the same amounts and no devices, or else the amounts."""
    amounts = dict(size.resources)
    for flavor in flavors:
        if not flavor.devices and drop_zero_amounts(flavor.resources) == amounts:
            return flavor.name
    classes = dict.fromkeys([*_LEADING_CLASSES, *amounts])
    return ", ".join(f"{amounts[name]:,} {name}" for name in classes if name in amounts)


FRAGMENTATION = Weigher("fragmentation", 10.0, build_raw_weights)
