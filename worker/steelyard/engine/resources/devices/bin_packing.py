"""Values a device's free capacity, given the distribution of requested share sizes.

Packing the shares into the fewest devices is the cutting-stock problem. The dual of its linear
program prices each size so that no device holds a total above 1. A size that leaves an unusable
gap costs more than its size; one that fits into other sizes' gaps costs less.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from steelyard.engine.state.device_usage import Floats, Indices

# Shares are quantized to this many levels per device.
LEVELS = 100
_MAX_SIZES = 24
_MAX_PIVOTS = 100
EPSILON = 1e-9


class Packing(NamedTuple):
    """The value of each free level (1 for a whole device), and the devices that the shares need."""

    value_by_level: Floats
    device_count: float


def quantize_fraction(fraction: Floats) -> Indices:
    """Return the level of each `fraction`, rounded down so that three thirds fit one device."""
    return (fraction * LEVELS + EPSILON).astype(np.intp)


def pack_fractions(fractions: Floats, counts: Floats) -> Packing:
    by_level = np.bincount(quantize_fraction(fractions), counts, LEVELS + 1)
    by_level[0] = 0
    if not by_level.any():
        return Packing(np.linspace(0, 1, LEVELS + 1), float(fractions @ counts))
    volume = by_level * np.arange(LEVELS + 1)
    sizes = np.sort(np.argsort(-volume, kind="stable")[: min(np.count_nonzero(volume), _MAX_SIZES)])
    if volume[sizes].sum() < 0.8 * volume.sum():
        # With this many distinct sizes, the shares fill each other's gaps.
        return Packing(np.linspace(0, 1, LEVELS + 1), float(fractions @ counts))
    value_by_level = _compute_dual_prices(tuple(sizes.tolist()), tuple(by_level[sizes].tolist()))
    return Packing(value_by_level, float(value_by_level @ by_level))


def compute_usable_capacity(fractions: Floats, counts: Floats) -> Floats:
    """Return, per free level, the gap times the probability that a request fits in it."""
    fit_probability: Floats = (
        np.bincount(quantize_fraction(fractions), counts, LEVELS + 1).cumsum() / counts.sum()
    )
    return fit_probability * np.arange(LEVELS + 1) / LEVELS


@lru_cache(maxsize=16)
def _compute_dual_prices(sizes: tuple[int, ...], counts: tuple[float, ...]) -> Floats:
    """Return the value per level, by simplex with column generation from single-size patterns."""
    size = np.array(sizes)
    inverse = np.diag(1 / (LEVELS // size))
    pattern_counts = inverse @ counts
    for _ in range(_MAX_PIVOTS):
        value_by_level, best_pattern = _compute_knapsack_values(sizes, inverse.sum(axis=0).tolist())
        if value_by_level[LEVELS] < 1 + EPSILON:
            break
        direction = inverse @ np.bincount(best_pattern, minlength=len(size))
        leaving_index = np.where(
            direction > EPSILON, pattern_counts / np.maximum(direction, EPSILON), np.inf
        ).argmin()
        pivot = direction[leaving_index]
        direction[leaving_index] -= 1
        direction /= pivot
        inverse -= np.outer(direction, inverse[leaving_index])
        pattern_counts -= direction * pattern_counts[leaving_index]
    return np.divide(value_by_level, value_by_level[LEVELS]).round(9).astype(float)


def _compute_knapsack_values(sizes: tuple[int, ...], prices: list[float]) -> tuple[list[float], list[int]]:
    """Return the maximum value per level at `prices`, and the best pattern for a whole device."""
    value_by_level = [0.0] * (LEVELS + 1)
    last_item = [-1] * (LEVELS + 1)
    for index, (size, price) in enumerate(zip(sizes, prices, strict=True)):
        if price > value_by_level[size] + EPSILON:
            for free_level in range(size, LEVELS + 1):
                if (candidate_value := value_by_level[free_level - size] + price) > value_by_level[
                    free_level
                ]:
                    value_by_level[free_level], last_item[free_level] = candidate_value, index
    pattern, free_level = [], LEVELS
    while last_item[free_level] >= 0:
        pattern.append(last_item[free_level])
        free_level -= sizes[last_item[free_level]]
    return value_by_level, pattern
