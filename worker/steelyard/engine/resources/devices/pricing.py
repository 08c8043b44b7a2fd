"""Values free capacity under the request histogram, in units of the fleet's largest device."""

from collections import Counter, defaultdict
from itertools import chain
from math import log1p, log2
from typing import Any, NamedTuple

import numpy as np

from steelyard.engine.resources.devices.bin_packing import (
    EPSILON,
    LEVELS,
    compute_usable_capacity,
    pack_fractions,
    quantize_fraction,
)
from steelyard.engine.resources.devices.requirements import DeviceRequirement, compute_amount_matrix
from steelyard.engine.state.columns import Mask
from steelyard.engine.state.device_states import StateBatch
from steelyard.engine.state.device_table import DeviceTable
from steelyard.engine.state.device_usage import Amounts, Columns, DeviceUsage, Floats, Indices
from steelyard.engine.state.request_histogram import DeviceHistogram
from steelyard.messages import limits

# Packing a small sample is unstable. At this size, the fit probability has equal weight.
_PRIOR_SAMPLE_SIZE = 10
# Independently of the histogram, one large gap is slightly more valuable than two small ones.
_LARGE_GAP_WEIGHT = 0.1
_LARGE_GAP_UNCERTAINTY_WEIGHT = 0.4
# The price increase of a device type with twice the mean demand.
_SCARCITY_WEIGHT = 0.3
_MAX_PRESSURE = 3.0
# The bonus for unused devices that together fit a multi-device job, times such jobs' share.
_MULTI_DEVICE_WEIGHT = 0.1
_MAX_SIZE_CLASSES = 8
_MAX_CACHED_VALUES = 8_192
_MAX_MODELS = 64
_MAX_MODEL_FILTERS = 64


class DeviceClass(NamedTuple):
    """`curves` has the value by counter and free level, and `full_value` is that of the whole device."""

    curves: list[list[float]]
    scarcity: float
    full_value: float


class Prices:
    """`resources_per_device` is the amount of each resource class requested per allocated device."""

    def __init__(self, histogram: DeviceHistogram, capacity: Columns, has_devices: Mask) -> None:
        requirements = [DeviceRequirement.from_entry(entry) for entry in histogram.entries.counts]
        device_counts = np.array([requirement.device_count for requirement in requirements], np.intp)
        counts = device_counts * np.array(list(histogram.entries.counts.values()), float)
        self._sizes = _find_common_sizes(histogram)
        # Axes: counter, size class, requirement.
        fractions = compute_amount_matrix(requirements, self._sizes) / np.maximum(self._sizes, 1)[:, :, None]
        fits = fractions.max(axis=0) <= 1
        dominant_fractions = np.minimum(fractions[1:].max(axis=0), 1)
        largest_index = int(self._sizes[2].argmax())
        demand = counts * dominant_fractions[largest_index]

        curves, required_devices = zip(
            *(_build_value_curves(fractions[:, index, fit], counts[fit]) for index, fit in enumerate(fits)),
            strict=True,
        )
        self._curves = np.array(curves)
        self._gap_weight = _LARGE_GAP_WEIGHT + _LARGE_GAP_UNCERTAINTY_WEIGHT * _compute_uncertainty(counts)
        # A smaller device's value is inversely proportional to the fraction that requests take of it.
        used_fractions = (fits * dominant_fractions) @ counts
        memory_ratios = np.maximum(self._sizes[2], 1) / max(self._sizes[2, largest_index], 1)
        self._full_values = np.divide(
            fits @ demand, used_fractions, out=memory_ratios, where=used_fractions > 0
        )
        self._scarcity = self._compute_scarcities(histogram, requirements, fits, demand)
        self.multi_device_bonus = _compute_multi_device_bonus(
            device_counts, demand * [requirement.exclusive for requirement in requirements], demand.sum()
        )
        self.resources_per_device = _estimate_resources_per_device(
            histogram, max(required_devices[largest_index], demand.sum()), capacity, has_devices
        )
        self._curve_lists: list[list[list[float]]] = self._curves.tolist()
        self._log_sizes = np.log1p(self._sizes).T.tolist()
        self._classification_cache: dict[tuple[str, Amounts], DeviceClass] = {}
        self._value_cache: dict[tuple[str, Amounts, Amounts], float] = {}

    def classify_states(self, states: StateBatch) -> tuple[Indices, Floats]:
        """Return the size class and the scarcity of each of `states`.

        Scarcity is above 1 for device types that many requests depend on, and below 1 for the others.
        """
        size_class, default_scarcity = self._find_size_classes(states.size), np.ones(self._sizes.shape[1])
        by_model = np.array([self._scarcity.get(model, default_scarcity) for model in states.models])
        return size_class, by_model[states.model_indices, size_class]

    def compute_values(self, size_class: Indices, size: Floats, free: Floats) -> Floats:
        """Return the value of devices with `free` of `size`. The scarcest counter determines it."""
        fraction = np.divide(free, size, out=np.ones(size.shape), where=size > 0).clip(0, 1)
        levels = quantize_fraction(fraction)
        base_value = self._curves.take((size_class * 3 + np.arange(3)[:, None]) * (LEVELS + 1) + levels).min(
            axis=0
        )
        values: Floats = self._add_gap_bonus(base_value, levels[1:].min(axis=0)) * self._full_values.take(
            size_class
        )
        values[fraction.min(axis=0) == 0] = 0
        return values

    def compute_device_value(self, model: str, size: Amounts, free: Amounts) -> float:
        """Return `compute_values` times scarcity for one device, without array overhead."""
        key = (model, size, free)
        value = self._value_cache.get(key)
        if value is None:
            if len(self._value_cache) >= _MAX_CACHED_VALUES:
                self._value_cache.clear()
                self._classification_cache.clear()
            value = self._value_cache[key] = self._compute_uncached_value(model, size, free)
        return value

    def classify_device(self, model: str, size: Amounts) -> DeviceClass:
        """The scalar form of `classify_states`."""
        device_class = self._classification_cache.get((model, size))
        if device_class is None:
            slots, cores, memory_mb = map(log1p, size)
            distances = [
                abs(slots - common[0]) + abs(cores - common[1]) + abs(memory_mb - common[2])
                for common in self._log_sizes
            ]
            size_class = distances.index(min(distances))
            device_class = self._classification_cache[model, size] = DeviceClass(
                self._curve_lists[size_class],
                self._scarcity[model].item(size_class) if model in self._scarcity else 1.0,
                self._full_values.item(size_class),
            )
        return device_class

    def score_device(self, device_usage: DeviceUsage, remaining: Amounts) -> float:
        """Return the change in the value of a device if its free amounts become `remaining`."""
        model, size = device_usage.device.model, device_usage.size
        return self.compute_device_value(model, size, remaining) - self.compute_device_value(
            model, size, device_usage.free
        )

    def _compute_uncached_value(self, model: str, size: Amounts, free: Amounts) -> float:
        (slot_curve, core_curve, memory_curve), scarcity, full_value = self.classify_device(model, size)
        (free_slots, free_cores, free_mb), (all_slots, all_cores, all_mb) = free, size
        if free_slots <= 0 < all_slots or free_cores <= 0 < all_cores or free_mb <= 0 < all_mb:
            return 0.0
        slots = int(free_slots / all_slots * LEVELS + EPSILON) if 0 < free_slots < all_slots else LEVELS
        cores = int(free_cores / all_cores * LEVELS + EPSILON) if 0 < free_cores < all_cores else LEVELS
        memory = int(free_mb / all_mb * LEVELS + EPSILON) if 0 < free_mb < all_mb else LEVELS
        base_value = min(slot_curve[slots], core_curve[cores], memory_curve[memory])
        value: float = self._add_gap_bonus(base_value, min(cores, memory)) * (scarcity * full_value)
        return value

    def _add_gap_bonus(self, base_value: Any, free_level: Any) -> Any:
        return (base_value + self._gap_weight * (free_level / LEVELS) ** 2) / (1 + self._gap_weight)

    def _find_size_classes(self, size: Floats) -> Indices:
        """Return the index of the common size nearest to each column of `size`."""
        distance = np.abs(np.log1p(size)[:, None] - np.log1p(self._sizes)[:, :, None]).sum(axis=0)
        nearest: Indices = distance.argmin(axis=0)
        return nearest

    def _compute_scarcities(
        self, histogram: DeviceHistogram, requirements: list[DeviceRequirement], fits: Mask, demand: Floats
    ) -> dict[str, Floats]:
        """Return scarcity by model and size class, spreading each demand over its eligible devices."""
        device_type_counts = histogram.device_types.counts
        if not (device_type_counts and demand.any()):
            return {}
        supply: dict[str, list[float]] = defaultdict(lambda: [0.0] * len(fits))
        size_classes = self._find_size_classes(
            np.fromiter(chain.from_iterable(size for _, size in device_type_counts), float).reshape(-1, 3).T
        )
        for ((model, _), count), size_class in zip(
            device_type_counts.items(), size_classes.tolist(), strict=True
        ):
            supply[model][size_class] += count * self._full_values.item(size_class)
        models = sorted(supply, key=lambda model: (-sum(supply[model]), model))[:_MAX_MODELS]
        supply_matrix = np.array([supply[model] for model in models])
        accepts = _build_acceptance_matrix(requirements, demand, models)
        eligible_supply = ((accepts @ supply_matrix) * fits.T).sum(axis=1)
        demand_per_supply = np.divide(
            demand, eligible_supply, out=np.zeros(len(demand)), where=eligible_supply > 0
        )
        pressure = accepts.T @ (fits * demand_per_supply).T * supply_matrix.sum() / demand.sum()
        factors = 1 + _SCARCITY_WEIGHT * (np.minimum(pressure, _MAX_PRESSURE) - 1)
        return dict(zip(models, factors.round(9), strict=True))


def get_prices(device_table: DeviceTable, capacity: Columns) -> Prices:
    """Return the cached prices. Computing them takes milliseconds, so only drift invalidates them."""
    histogram = device_table.histogram
    return histogram.get_prices(
        lambda: Prices(histogram, capacity, device_table.has_devices), device_table.host_count
    )


def _compute_uncertainty(counts: Floats) -> float:
    return _PRIOR_SAMPLE_SIZE / (_PRIOR_SAMPLE_SIZE + float(counts.sum()))


def _find_common_sizes(histogram: DeviceHistogram) -> Floats:
    """Return one column per common size. Memory sizes within a few percent count as one."""
    buckets: dict[tuple[int, int, int], list[Any]] = {}
    for (_, size), count in histogram.device_types.counts.items():
        bucket = buckets.setdefault((size[0], size[1], round(16 * log2(size[2] + 1))), [0, size])
        bucket[0] += count
        if size > bucket[1]:
            bucket[1] = size
    ranked = sorted(buckets.values(), reverse=True)
    return np.array([size for _, size in ranked[:_MAX_SIZE_CLASSES]] or [Amounts(1, 1, 1)], float).T


def _build_value_curves(fractions: Floats, counts: Floats) -> tuple[Floats, float]:
    """Return the value per counter and free level, and the devices that the tightest counter needs."""
    packings = [pack_fractions(fraction, counts) for fraction in fractions]
    max_device_count = max(packing.device_count for packing in packings)
    if not max_device_count:
        return np.array([np.ones(LEVELS + 1), packings[1].value_by_level, packings[2].value_by_level]), 0.0
    curves = np.ones((len(fractions), LEVELS + 1))
    for counter, (value_by_level, device_count) in enumerate(packings):
        if device_count:
            blend = value_by_level + _compute_uncertainty(counts) * (
                compute_usable_capacity(fractions[counter], counts) - value_by_level
            )
            # A counter consumed at half the rate of the tightest one lasts twice as long.
            curves[counter] = blend * max_device_count / device_count
    return curves, max_device_count


def _build_acceptance_matrix(
    requirements: list[DeviceRequirement], demand: Floats, models: list[str]
) -> Floats:
    """Return 1 per requirement and model that it accepts. Rare model filters accept any model."""
    indices_by_filter: dict[tuple[frozenset[str], frozenset[str]], list[int]] = {}
    for index, requirement in enumerate(requirements):
        indices_by_filter.setdefault((requirement.models, requirement.exclude_models), []).append(index)
    accepts = np.ones((len(requirements), len(models)))
    for indices in sorted(indices_by_filter.values(), key=lambda indices: -demand[indices].sum())[
        :_MAX_MODEL_FILTERS
    ]:
        accepts[indices] = [requirements[indices[0]].accepts_model(model) for model in models]
    return accepts


def _compute_multi_device_bonus(
    device_counts: Indices, exclusive_demand: Floats, total_demand: float
) -> Floats:
    """Return the value of a host's unused devices beyond their sum, indexed by their number."""
    by_count = np.bincount(device_counts, exclusive_demand, 2)[2:] / (total_demand or 1)
    counts = np.arange(2, len(by_count) + 2)
    unused_counts = np.arange(limits.DEVICES_PER_HOST + 1)[:, None]
    bonus: Floats = _MULTI_DEVICE_WEIGHT * (unused_counts // counts * counts) @ by_count
    return bonus


def _estimate_resources_per_device(
    histogram: DeviceHistogram, device_count: float, capacity: Columns, has_devices: Mask
) -> dict[str, float]:
    if device_count:
        consumer_counts: Counter[str] = Counter()
        consumed: Counter[str] = Counter()
        for (name, amount), count in histogram.resources.counts.items():
            consumer_counts[name] += count
            consumed[name] += count * amount
        return {
            name: consumed[name] / device_count
            for name in consumed
            if 2 * consumer_counts[name] > histogram.instance_count
        }
    # With an empty histogram, assume that a device needs half of its host's resources per device.
    device_count = 2 * max(sum(histogram.device_types.counts.values()), 1)
    total_capacity = {
        name: capacity[name][has_devices].sum() for name in ("MEMORY_MB", "VCPU") if name in capacity
    }
    return {name: amount / device_count for name, amount in total_capacity.items() if amount}
