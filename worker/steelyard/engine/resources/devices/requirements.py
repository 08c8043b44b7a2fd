"""The amounts that one entry of a request takes from a device."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from steelyard.engine.state.columns import Mask
from steelyard.engine.state.device_states import StateBatch
from steelyard.engine.state.device_usage import Amounts, DeviceUsage, Floats, build_amounts
from steelyard.engine.state.request_histogram import normalize_entry
from steelyard.messages.devices import DeviceEntry

# In binary floating point 32.3% of 1,000 falls just short of 323.
_PERCENT_TO_FRACTION = 0.01 * (1 + 2**-50)


class DeviceRequirement(NamedTuple):
    """An entry with its defaults filled in. Either `memory_mb` or `memory_percent` is 0."""

    device_count: int
    memory_mb: int
    memory_percent: float
    cores: int
    exclusive: bool
    same_numa: bool
    models: frozenset[str]
    exclude_models: frozenset[str]
    ids: frozenset[str]
    exclude_ids: frozenset[str]

    @classmethod
    def from_entry(cls, entry: DeviceEntry) -> DeviceRequirement:
        entry = normalize_entry(entry)
        return cls(
            device_count=entry.count,
            memory_mb=entry.memory_mb or 0,
            memory_percent=entry.memory_percent or 0.0,
            cores=entry.cores or 0,
            exclusive=entry.exclusive,
            same_numa=entry.same_numa,
            models=frozenset(entry.models),
            exclude_models=frozenset(entry.exclude_models),
            ids=frozenset(entry.ids),
            exclude_ids=frozenset(entry.exclude_ids),
        )

    def accepts_model(self, model: str) -> bool:
        if self.models and not _matches_model(self.models, model):
            return False
        return not (self.exclude_models and _matches_model(self.exclude_models, model))

    def compute_amounts(self, device_usage: DeviceUsage) -> Amounts | None:
        """Return the amounts blocked on the device, or None if ineligible. Exclusive blocks all slots."""
        device, (slots, cores, size_mb) = device_usage.device, device_usage.size
        _, memory_mb, percent, own_cores, exclusive, _, models, exclude_models, ids, exclude_ids = self
        if (
            not device_usage.is_allocatable
            or device.id in exclude_ids
            or (ids and device.id not in ids)
            or ((models or exclude_models) and not self.accepts_model(device.model))
        ):
            return None
        memory_mb = memory_mb or int(size_mb * percent * _PERCENT_TO_FRACTION)
        return build_amounts((slots, cores, memory_mb) if exclusive else (1, own_cores, memory_mb))

    def compute_remaining(self, device_usage: DeviceUsage) -> Amounts | None:
        """Return the device's free amounts after the entry, or None if it does not fit."""
        if required := self.compute_amounts(device_usage):
            (slots, cores, memory_mb), (own_slots, own_cores, own_memory_mb) = device_usage.free, required
            if slots >= own_slots and cores >= own_cores and memory_mb >= own_memory_mb:
                return build_amounts((slots - own_slots, cores - own_cores, memory_mb - own_memory_mb))
        return None

    def count_fits(self, device_usage: DeviceUsage) -> int:
        """Return how many times the entry fits on the device."""
        required = self.compute_amounts(device_usage)
        return (
            min(free // amount for free, amount in zip(device_usage.free, required, strict=True) if amount)
            if required
            else 0
        )

    def compute_amounts_by_size(self, size: Floats) -> Floats:
        """Return `compute_amounts` for each column of `size`."""
        return compute_amount_matrix([self], size)[:, :, 0]

    def check_fit(self, states: StateBatch) -> Mask:
        """Return a mask of the `states` that have enough free capacity and an accepted model."""
        fits: Mask = np.logical_and.reduce(self.compute_amounts_by_size(states.size) <= states.free)
        if self.models or self.exclude_models:
            fits &= np.array([self.accepts_model(model) for model in states.models])[states.model_indices]
        return fits

    def __str__(self) -> str:
        memory = f"{self.memory_mb:,} MB" if self.memory_mb else f"{self.memory_percent:g}% of the memory"
        words = [f"{self.device_count} x {memory}"]
        if self.cores and not self.exclusive:
            words.append(f"and {self.cores} cores")
        for prefix, names in (
            ("of", self.models),
            ("not of", self.exclude_models),
            ("on", self.ids),
            ("not on", self.exclude_ids),
        ):
            if names:
                words.append(f"{prefix} {join_first_items(sorted(names), ' or ')}")
        if self.exclusive:
            words.append("unshared")
        if self.same_numa:
            words.append("on one NUMA node")
        return " ".join(words)


def compute_amount_matrix(requirements: Sequence[DeviceRequirement], size: Floats) -> Floats:
    """Return the blocked amounts. Axes: counter, column of `size`, requirement."""
    fields = np.array(
        [
            (requirement.exclusive, requirement.cores, requirement.memory_mb, requirement.memory_percent)
            for requirement in requirements
        ],
        float,
    )
    exclusive, cores, memory_mb, percent = fields.reshape(-1, 4).T
    all_slots, all_cores, all_memory = size[:, :, None]
    return np.array(
        [
            np.where(exclusive, all_slots, 1),
            np.where(exclusive, all_cores, cores),
            memory_mb + np.floor(all_memory * percent * _PERCENT_TO_FRACTION),
        ]
    )


def join_first_items(items: Iterable[object], separator: str) -> str:
    """Join up to four `items`. Of more, join three and the count of the others."""
    texts = [str(item) for item in items]
    return separator.join(texts if len(texts) <= 4 else [*texts[:3], f"{len(texts) - 3} more"])


def _matches_model(names: frozenset[str], model: str) -> bool:
    normalized_model = _normalize_words(model)
    return any(words in normalized_model for words in map(_normalize_words, names) if words != "  ")


@lru_cache(maxsize=2_048)
def _normalize_words(text: str) -> str:
    return " " + " ".join(re.findall(r"[^\W_]+", text.casefold())) + " "
