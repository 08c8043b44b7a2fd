"""Free capacity by resource class, where pools may replace a host's own inventory."""

from collections.abc import Callable, Hashable

import numpy as np

from steelyard.engine.state.columns import Column, Mask, Rows
from steelyard.engine.state.fleet import Fleet
from steelyard.engine.state.pools import PoolSet, PoolTable, SharedPool
from steelyard.engine.state.row_cache import RowCache

ColumnReader = Callable[[Rows], Column]


class MaxFreePool:
    """For each pool set, the largest free amount among the pools that serve one class; NaN if none does."""

    def __init__(self, pools: PoolTable, resource_class: str) -> None:
        self._pools, self._resource_class = pools, resource_class
        # Complex numbers are ordered by their real part, here the amount; the imaginary part is the fraction.
        self._free_by_pool = np.full(len(pools.by_index) + 1, complex(np.nan, np.nan))
        pool_indices = [
            [pool.index for pool in pool_set.serving_pools.get(resource_class, ())] or [-1]
            for pool_set in pools.pool_sets
        ]
        self._pool_indices, self._segment_offsets = (
            np.concatenate(pool_indices),
            np.cumsum([0, *map(len, pool_indices[:-1])]),
        )
        # By pool set. `refresh` updates them in place.
        self.free_amounts, self.free_fractions = (
            np.zeros(len(pools.pool_sets)),
            np.zeros(len(pools.pool_sets)),
        )
        self._update_maxima(pools.by_index)

    def refresh(self) -> int:
        """Update the maxima, and return the pool journal's position."""
        if self._journal_position != self._pools.journal.end:
            self._update_maxima(self._pools.get_dirty_pools(self._journal_position))
        return self._journal_position

    def _update_maxima(self, changed_pools: list[SharedPool]) -> None:
        for pool in changed_pools:
            if (free := pool.free.get(self._resource_class)) is not None:
                self._free_by_pool[pool.index] = complex(
                    free, free / max(pool.capacity[self._resource_class], 1)
                )
        maxima = np.maximum.reduceat(self._free_by_pool[self._pool_indices], self._segment_offsets)
        self.free_amounts[:], self.free_fractions[:] = maxima.real, maxima.imag
        self._journal_position: int = self._pools.journal.end


class FreeCapacity:
    """Valid for one generation of the fleet's columns."""

    def __init__(self, fleet: Fleet) -> None:
        self._hosts, self._pools = fleet.hosts, fleet.pools
        self._zeros = np.zeros(fleet.hosts.size)
        self._max_free_pools: dict[str, MaxFreePool] = {}
        self._pooled_masks: dict[str, Mask] = {}
        self._used_pool_sets: list[PoolSet] | None = None
        self._max_unit_masks: dict[str, tuple[int, float, Mask]] = {}
        self._row_caches: dict[Hashable, RowCache] = {}
        self.pool_set_indices: Rows = np.zeros(fleet.hosts.size, np.intp)
        for key, pool_set_index in fleet.pools.pool_set_index_by_host.items():
            if key in fleet.hosts.row_by_key:
                self.pool_set_indices[fleet.hosts.row_by_key[key]] = pool_set_index
        # All hosts have the same pools, so a change in a pool affects all hosts equally.
        self.has_uniform_pools = len(np.unique(self.pool_set_indices[fleet.hosts.known])) <= 1

    def get_column(self, table: dict[str, Column], resource_class: str) -> Column:
        return table.get(resource_class, self._zeros)

    def get_row_cache(self, key: Hashable) -> RowCache:
        """Return the cache of the derived column `key`, which all requests share."""
        if key not in self._row_caches:
            self._row_caches[key] = RowCache(self._hosts)
        return self._row_caches[key]

    def get_pooled_mask(self, resource_class: str) -> Mask | None:
        """Return the hosts on which pools serve `resource_class`, or None if no pool does."""
        if resource_class in self._pools.served_classes and resource_class not in self._pooled_masks:
            is_served = [resource_class in pool_set.serving_pools for pool_set in self._pools.pool_sets]
            self._pooled_masks[resource_class] = np.array(is_served)[self.pool_set_indices]
        return self._pooled_masks.get(resource_class)

    def is_fully_pooled(self, resource_class: str) -> bool:
        """Return whether pools serve `resource_class` on every host that has a row."""
        if self._used_pool_sets is None:
            indices = np.unique(self.pool_set_indices[list(self._hosts.row_by_key.values())])
            self._used_pool_sets = [self._pools.pool_sets[index] for index in indices.tolist()]
        return all(resource_class in pool_set.serving_pools for pool_set in self._used_pool_sets)

    def check_max_unit(self, resource_class: str, amount: int, rows: Rows | slice) -> Mask:
        """Return which `rows` allow one instance `amount` of the class, or have pools that serve it."""
        max_units = self.get_column(self._hosts.max_unit, resource_class)
        # Most amounts are within the limit of every host that has the class, and share one mask.
        version, lowest_max_unit, mask = self._max_unit_masks.get(resource_class, (-1, 0.0, None))
        if mask is None or version != self._hosts.spec_version:
            mask = max_units > 0
            lowest_max_unit = float(np.where(mask, max_units, np.inf).min(initial=np.inf))
            self._max_unit_masks[resource_class] = self._hosts.spec_version, lowest_max_unit, mask
        passes: Mask = mask[rows] if amount <= lowest_max_unit else max_units[rows] >= amount
        pooled_mask = self.get_pooled_mask(resource_class)
        return passes if pooled_mask is None else passes | pooled_mask[rows]

    def get_max_free_pool(self, resource_class: str) -> MaxFreePool | None:
        if resource_class in self._pools.served_classes and resource_class not in self._max_free_pools:
            self._max_free_pools[resource_class] = MaxFreePool(self._pools, resource_class)
        return self._max_free_pools.get(resource_class)

    def build_free_reader(self, resource_class: str) -> ColumnReader:
        """Return a reader of the free amount. Where pools serve the class, it is the largest among them."""
        free = self.get_column(self._hosts.free, resource_class)
        if (max_free_pool := self.get_max_free_pool(resource_class)) is None:
            return free.take

        def read_values(rows: Rows) -> Column:
            max_free_pool.refresh()
            pool_values = max_free_pool.free_amounts[self.pool_set_indices[rows]]
            return np.where(np.isnan(pool_values), free.take(rows), pool_values)

        return read_values
