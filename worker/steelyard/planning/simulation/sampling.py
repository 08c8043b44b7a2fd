"""The measurements that a simulation takes of the fleet."""

from collections import Counter
from collections.abc import Iterable
from functools import cache

import numpy as np

from steelyard.engine.api import FleetView, Mask
from steelyard.messages.base import Result
from steelyard.messages.placing import Ask
from steelyard.planning.utilization import Utilization

DEVICES = "devices"
_MAX_EVALUATED_SIZES = 200


class Sample(Result):
    """`used` and `stranded` are fractions of capacity, by class. `refused` is cumulative."""

    at: float
    refused: int
    hosts_in_use: int
    used: dict[str, float]
    stranded: dict[str, float]


class Sampler:
    def __init__(self, view: FleetView, asks: Iterable[Ask]) -> None:
        self._view, self._utilization = view, Utilization(view)
        size_counts = Counter(frozenset((ask.resources or {}).items()) for ask in asks)
        self._sizes = [
            {name: amount for name, amount in size if amount}
            for size, _ in size_counts.most_common(_MAX_EVALUATED_SIZES)
        ]

    def take_sample(self, timestamp: float, rejected_count: int) -> Sample:
        utilization = self._utilization
        used, stranded_fractions = (
            {name: utilization.compute_fleet_utilization(name) for name in utilization.resource_classes},
            self._compute_stranded_fractions(),
        )
        device_capacity, allocated, stranded_capacity = self._view.compute_device_totals()
        if device_capacity:
            used[DEVICES], stranded_fractions[DEVICES] = (
                allocated / device_capacity,
                stranded_capacity / device_capacity,
            )
        return Sample(
            timestamp, rejected_count, int(utilization.compute_in_use_mask().sum()), used, stranded_fractions
        )

    def _compute_stranded_fractions(self) -> dict[str, float]:
        """Return the free capacity on hosts that fit no size that requests the class."""
        utilization, usable_masks = self._utilization, dict[str, Mask]()
        get_effective_free = cache(self._view.compute_effective_free)
        for size in self._sizes:
            fit_mask = utilization.active_mask.copy()
            for name, amount in size.items():
                fit_mask &= get_effective_free(name) >= amount
            for name in size:
                usable_masks[name] = usable_masks.get(name, fit_mask) | fit_mask
        return {
            name: np.maximum(
                self._view.free[name][utilization.local_inventory_masks[name] & ~usable_masks[name]], 0
            )
            .sum()
            .item()
            / utilization.compute_totals(name)[0]
            for name in utilization.resource_classes
            if name in usable_masks and name in utilization.local_inventory_masks
        }
