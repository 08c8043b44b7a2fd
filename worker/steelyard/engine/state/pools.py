"""Shared storage and networks: which hosts have which, and what is free in them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from steelyard.engine.state.columns import Journal
from steelyard.engine.state.records import HostAllocation
from steelyard.messages.base import normalize_host_name
from steelyard.messages.config import Pool
from steelyard.messages.reports import PoolUse

# Host keys are in lower case, so none starts like this.
POOL_PREFIX = "POOL:"


class SharedPool:
    def __init__(self, pool: Pool, index: int) -> None:
        inventory = {name: item for name, item in pool.inventory.items() if item.total}
        self.name, self.index = pool.name, index
        self.kind = pool.kind
        self.on_request = pool.on_request
        self.capacity = {name: item.capacity for name, item in inventory.items()}
        self.max_unit = {name: item.effective_max_unit for name, item in inventory.items()}
        self.limits = {name: item.capacity - item.used for name, item in inventory.items()}
        self.free = dict(self.limits)
        self.pool_set_indices: list[int] = []


class PoolSet:
    """The pools of a host, in the config's order. Hosts with the same pools share one pool set."""

    def __init__(self, pools: Sequence[SharedPool]) -> None:
        self.pools = pools
        # The pools that serve a class in place of the host's own inventory.
        self.serving_pools: dict[str, list[SharedPool]] = {}
        for pool in pools:
            if not pool.on_request:
                for name in pool.capacity:
                    self.serving_pools.setdefault(name, []).append(pool)


class PoolTable:
    def __init__(self, pools: Sequence[Pool] = ()) -> None:
        self.by_index = [SharedPool(pool, index) for index, pool in enumerate(pools)]
        self.by_name = {pool.name: pool for pool in self.by_index}
        pool_names_by_host: defaultdict[str, list[str]] = defaultdict(list)
        for pool in pools:
            for key in {normalize_host_name(name) for name in pool.hosts}:
                pool_names_by_host[key].append(pool.name)
        index_by_names: dict[tuple[str, ...], int] = {(): 0}
        self.pool_set_index_by_host = {
            key: index_by_names.setdefault(tuple(names), len(index_by_names))
            for key, names in pool_names_by_host.items()
        }
        self.pool_sets = [PoolSet([self.by_name[name] for name in names]) for names in index_by_names]
        for index, pool_set in enumerate(self.pool_sets):
            for shared_pool in pool_set.pools:
                shared_pool.pool_set_indices.append(index)
        self.served_classes = {name for pool_set in self.pool_sets for name in pool_set.serving_pools}
        # Its rows are pool indices.
        self.journal = Journal(len(pools))

    @staticmethod
    def build_counter_key(pool: str) -> str:
        return POOL_PREFIX + pool

    def get_pool_set(self, host: str) -> PoolSet:
        return self.pool_sets[self.pool_set_index_by_host.get(host, 0)]

    def find_serving_pool(self, allocation: HostAllocation, resource_class: str) -> str | None:
        """Return the pool that is charged for `resource_class` of the allocation, or None."""
        serving_pools = self.get_pool_set(allocation.host).serving_pools.get(resource_class)
        if not serving_pools:
            return None
        selected_pool = allocation.pool_by_class and allocation.pool_by_class.get(resource_class)
        return selected_pool if selected_pool and selected_pool in self.by_name else serving_pools[0].name

    def extract_pool_usage(
        self, allocation: HostAllocation, local_usage: dict[str, int]
    ) -> Iterator[tuple[str, str, int]]:
        """Yield each pool, class and amount; remove from `local_usage` the classes that pools serve."""
        for resource_class in allocation.resources:
            if pool := self.find_serving_pool(allocation, resource_class):
                yield pool, resource_class, local_usage.pop(resource_class)
        for use in allocation.pools:
            for resource_class, amount in use.resources.items():
                yield (
                    self.resolve_pool_name(allocation.host, use.name, resource_class),
                    resource_class,
                    amount,
                )

    def resolve_pool_name(self, host: str, pool: str, resource_class: str) -> str:
        """Return `pool`, or if it is not in the config, the first pool that serves the class on `host`."""
        serving_pools = self.get_pool_set(host).serving_pools.get(resource_class)
        return serving_pools[0].name if serving_pools and pool not in self.by_name else pool

    def update_usage(self, owner: str, counters: dict[str, int]) -> None:
        if pool := self.by_name.get(owner.removeprefix(POOL_PREFIX)):
            pool.free = {name: limit - counters.get(name, 0) for name, limit in pool.limits.items()}
            self.journal.mark_dirty(pool.index)

    def get_dirty_pools(self, position: int) -> list[SharedPool]:
        indices = self.journal.get_dirty_rows(position)
        return self.by_index if indices is None else [self.by_index[index] for index in set(indices)]


def extract_pool_amount(
    uses: tuple[PoolUse, ...], pool: str, resource_class: str
) -> tuple[int, tuple[PoolUse, ...]]:
    """Return the amount of the class in the last matching use of `pool` (or 0), and `uses` without it."""
    for index in reversed(range(len(uses))):
        use = uses[index]
        if use.name == pool and resource_class in use.resources:
            remaining = {
                other_class: amount
                for other_class, amount in use.resources.items()
                if other_class != resource_class
            }
            return use.resources[resource_class], (
                *uses[:index],
                *([PoolUse(use.name, remaining)] if remaining else ()),
                *uses[index + 1 :],
            )
    return 0, uses
