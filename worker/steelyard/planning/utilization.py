"""The utilization of the schedulable hosts: those that are up and enabled."""

import numpy as np

from steelyard.engine.api import Column, FleetView, Mask

COMMON_CLASSES = ("VCPU", "MEMORY_MB", "DISK_GB")


class Utilization:
    """It reflects later claims, but not later changes to the hosts' state or to the pools."""

    def __init__(self, view: FleetView) -> None:
        self._view, self._capacity, self._free = view, view.capacity, view.free
        self.active_mask: Mask = view.up & view.enabled
        # By class, the schedulable hosts that serve it from their own inventory.
        self.local_inventory_masks: dict[str, Mask] = {}
        for resource_class, capacity in self._capacity.items():
            pooled_mask = view.get_pooled_mask(resource_class)
            mask = self.active_mask & (capacity > 0) & (True if pooled_mask is None else ~pooled_mask)
            if mask.any():
                self.local_inventory_masks[resource_class] = mask
        pool_classes = {name for pool in view.list_pools() for name in pool.capacity if pool.capacity[name]}
        classes = self.local_inventory_masks.keys() | pool_classes
        self.resource_classes = [name for name in COMMON_CLASSES if name in classes]
        self.resource_classes += sorted(classes - {*COMMON_CLASSES})

    def compute_totals(self, resource_class: str) -> tuple[float, float]:
        """Return the capacity and the free amount of a class, counting each pool once."""
        pools = [pool for pool in self._view.list_pools() if resource_class in pool.capacity]
        capacity = float(sum(pool.capacity[resource_class] for pool in pools))
        free = float(sum(pool.free[resource_class] for pool in pools))
        if (mask := self.local_inventory_masks.get(resource_class)) is not None:
            capacity += self._capacity[resource_class][mask].sum().item()
            free += self._free[resource_class][mask].sum().item()
        return capacity, free

    def compute_fleet_utilization(self, resource_class: str) -> float:
        capacity, free = self.compute_totals(resource_class)
        return 1 - free / capacity

    def compute_host_utilization(self, resource_class: str, extra_amount: int = 0) -> Column:
        """Return the fraction in use on each host after adding `extra_amount`; 0 without inventory."""
        capacity = self._capacity[resource_class]
        used = capacity - self._free[resource_class] + extra_amount
        return np.where(capacity > 0, used / np.maximum(capacity, 1), 0.0)

    def compute_in_use_mask(self) -> Mask:
        """Return the schedulable hosts with any usage, listed or not."""
        in_use_mask: Mask = self._view.instance_counts > 0
        for resource_class, mask in self.local_inventory_masks.items():
            in_use_mask |= mask & (self._free[resource_class] < self._capacity[resource_class])
        return self.active_mask & in_use_mask
