"""Histograms of the instances in the fleet, from which the `defrag` policies derive their prices."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from msgspec import Raw

from steelyard.engine.state.device_usage import Amounts, DeviceUsage
from steelyard.engine.state.numa_topology import MAX_SMALL_PAGE_KB
from steelyard.engine.state.records import HostAllocation, Instance
from steelyard.messages.devices import DeviceEntry
from steelyard.messages.reports import DeviceUse

# Prices are recomputed when the counts have changed by this fraction of their total.
_SIZE_DRIFT_TOLERANCE = 0.1
# New prices invalidate the cost of every host, so each host beyond a small fleet adds to the tolerance.
_SMALL_FLEET_HOSTS, _MIN_DRIFT_PER_HOST = 2_000, 0.1
_DRIFT_TOLERANCE = 0.25


class DriftCounter[K: Hashable]:
    """Counts by key, and their L1 distance from the counts at the last `reset_drift`."""

    def __init__(self, tolerance: float = _DRIFT_TOLERANCE) -> None:
        self._tolerance = tolerance
        self.counts: dict[K, int] = {}
        self._deltas: dict[K, int] = {}
        self._drift = 0
        self._max_drift = 0.0
        self.has_drifted = False

    def add_count(self, key: K, amount: int) -> None:
        _increment_count(self.counts, key, amount)
        # Beyond the tolerance, further drift is irrelevant.
        if not self.has_drifted:
            delta = _increment_count(self._deltas, key, amount)
            self._drift += abs(delta) - abs(delta - amount)
            self.has_drifted = self._drift > self._max_drift

    def reset_drift(self, min_drift: float) -> None:
        self._deltas.clear()
        self.has_drifted = False
        self._drift, self._max_drift = 0, max(self._tolerance * sum(self.counts.values()), min_drift)


class RequestHistogram:
    """A set of counters, and a cache for the prices that are derived from them.

    The counts depend only on the stored records, so a new worker has the same as the others.
    """

    def __init__(self, *counters: DriftCounter[Any]) -> None:
        self._counters = counters
        self._prices: Any = None

    def get_prices[T](self, build_prices: Callable[[], T], host_count: int) -> T:
        """Return the cached result of `build_prices`, which is called again once a counter has drifted."""
        for counter in self._counters:
            if counter.has_drifted:
                self._prices = None
        if self._prices is None:
            for counter in self._counters:
                counter.reset_drift(max(host_count - _SMALL_FLEET_HOSTS, 0) * _MIN_DRIFT_PER_HOST)
            self._prices = build_prices()
        prices: T = self._prices
        return prices

    def invalidate_prices(self) -> None:
        self._prices = None


class InstanceSize(NamedTuple):
    """`resources` is sorted by class. `node_count` is 0 for an instance without a NUMA topology."""

    resources: tuple[tuple[str, int], ...]
    node_count: int = 0
    has_huge_pages: bool = False

    @classmethod
    def from_allocation(cls, allocation: HostAllocation) -> InstanceSize:
        resources, numa = tuple(allocation.resources.items()), allocation.numa
        if not numa:
            return _intern_size(resources)
        return _intern_size(resources, len(numa), (numa[0].page_size_kb or 0) > MAX_SMALL_PAGE_KB)


@lru_cache(maxsize=1_024)
def _intern_size(
    resources: tuple[tuple[str, int], ...], node_count: int = 0, has_huge_pages: bool = False
) -> InstanceSize:
    """A shared tuple is sorted and hashed only once."""
    return InstanceSize(tuple(sorted(resources)), node_count, has_huge_pages)


class SizeHistogram(RequestHistogram):
    """Counts the fleet's instances by size. `new_sizes` has those that appeared since a reader cleared it."""

    def __init__(self) -> None:
        self.sizes: DriftCounter[InstanceSize] = DriftCounter(_SIZE_DRIFT_TOLERANCE)
        self.new_sizes: set[InstanceSize] = set()
        super().__init__(self.sizes)

    def count_instance(self, size: InstanceSize, sign: int) -> None:
        if size not in self.sizes.counts and not self.sizes.has_drifted:
            self.new_sizes.add(size)
        self.sizes.add_count(size, sign)
        if size not in self.sizes.counts:
            self.new_sizes.discard(size)


class DeviceHistogram(RequestHistogram):
    """Counts the instances that hold devices, and the device types in service."""

    def __init__(self) -> None:
        self.entries: DriftCounter[DeviceEntry] = DriftCounter()
        self.device_types: DriftCounter[tuple[str, Amounts]] = DriftCounter()
        self.instance_count = 0
        # Instances by resource class and amount.
        self.resources: DriftCounter[tuple[str, int]] = DriftCounter()
        super().__init__(self.entries, self.device_types, self.resources)

    def count_instance(
        self, encoded_ask: Raw, resources: Mapping[str, int], uses: Sequence[DeviceUse], sign: int
    ) -> None:
        for entry in _decode_entries(bytes(encoded_ask)) or _infer_entries(uses):
            self.entries.add_count(entry, sign)
        self.instance_count += sign
        for name, amount in resources.items():
            if amount:
                self.resources.add_count((name, amount), sign)

    def count_devices(self, devices: Iterable[DeviceUsage], sign: int) -> None:
        for device_usage in devices:
            if device_usage.is_in_service:
                self.device_types.add_count((device_usage.device.model, device_usage.size), sign)


def normalize_entry(entry: DeviceEntry) -> DeviceEntry:
    """Return `entry` with its defaults filled in, so that equivalent entries compare equal."""
    percent = None if entry.memory_mb else entry.memory_percent or 100.0
    cores = entry.cores if entry.cores is not None else 100 if percent == 100 else 0
    exclusive = entry.exclusive or cores == 100
    return DeviceEntry(
        count=entry.count,
        memory_mb=entry.memory_mb,
        memory_percent=percent,
        cores=100 if exclusive else cores,
        exclusive=exclusive,
        same_numa=entry.same_numa and entry.count > 1,
        models=_normalize_names(entry.models),
        exclude_models=_normalize_names(entry.exclude_models),
        ids=_normalize_names(entry.ids),
        exclude_ids=_normalize_names(entry.exclude_ids),
    )


def _normalize_names(names: tuple[str, ...]) -> tuple[str, ...]:
    return names and tuple(sorted(set(names)))


@lru_cache(maxsize=32)
def _decode_entries(encoded_ask: bytes) -> tuple[DeviceEntry, ...]:
    ask = Instance((), Raw(encoded_ask)).decode_ask()
    return tuple(map(normalize_entry, ask.devices or ask.init_devices or ())) if ask else ()


def _infer_entries(uses: Sequence[DeviceUse]) -> list[DeviceEntry]:
    """Return the entries that would produce `uses`, for an adopted instance."""
    use_counts = Counter((use.memory_mb, min(use.cores, 100)) for use in uses)
    return [
        normalize_entry(DeviceEntry(count=count, memory_mb=max(memory_mb, 1), cores=cores))
        for (memory_mb, cores), count in use_counts.items()
    ]


def _increment_count[K: Hashable](counts: dict[K, int], key: K, amount: int) -> int:
    count = counts.pop(key, 0) + amount
    if count:
        counts[key] = count
    return count
