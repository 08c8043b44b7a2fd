"""One device and its usage."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from steelyard.engine.state.usage import get_device_counter_names
from steelyard.messages.reports import Device

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
Columns = Mapping[str, Floats]


class Amounts(NamedTuple):
    slots: int = 0
    cores: int = 0
    memory_mb: int = 0


# Takes a tuple, and is about twice as fast as calling the class.
build_amounts: Callable[[Iterable[int]], Amounts] = partial(tuple.__new__, Amounts)


class DeviceUsage:
    """An immutable snapshot of a device. `size` and `used` both exclude the device's `used_memory_mb`.

    `is_allocatable` is whether it is in service and has some of every counter free.
    """

    __slots__ = ("counter_names", "device", "enabled", "free", "is_allocatable", "size", "used")

    def __init__(self, device: Device, enabled: bool, size: Amounts, used: Amounts) -> None:
        self.device, self.enabled, self.size, self.used = device, enabled, size, used
        self.counter_names = get_device_counter_names(device.id)
        self.free = slots, cores, memory_mb = build_amounts(
            (size[0] - used[0], size[1] - used[1], size[2] - used[2])
        )
        has_memory = memory_mb > 0 or device.memory_mb == used[2] == 0
        self.is_allocatable = enabled and device.healthy and slots > 0 and cores > 0 and has_memory

    def replace_used(self, used: Amounts) -> DeviceUsage:
        return DeviceUsage(self.device, self.enabled, self.size, used)

    @property
    def is_in_service(self) -> bool:
        return self.enabled and self.device.healthy

    @property
    def is_unused(self) -> bool:
        return self.is_allocatable and not self.used.slots

    @property
    def numa_node(self) -> int:
        """Its NUMA node. Devices that name none count as being on the same one."""
        return -1 if self.device.numa is None else self.device.numa

    @property
    def total_used(self) -> Amounts:
        """The usage by instances plus `used_memory_mb`."""
        slots, cores, memory_mb = self.used
        return Amounts(slots, cores, memory_mb + self.device.used_memory_mb)

    @property
    def allocated_fraction(self) -> float:
        """The larger of the fractions of its cores and its memory that instances hold."""
        (_, used_cores, used_mb), (_, cores, memory_mb) = self.used, self.size
        return min(max(used_cores / (cores or 1), used_mb / (memory_mb or 1)), 1)

    @property
    def total(self) -> Amounts:
        return Amounts(self.size.slots, self.size.cores, self.device.memory_mb)


def build_unused_mask(devices: Iterable[DeviceUsage]) -> int:
    """Return a bitmask of the indices of the unused `devices`."""
    return sum(
        [
            1 << index
            for index, device_usage in enumerate(devices)
            if device_usage.is_allocatable and not device_usage.used[0]
        ]
    )


def compute_min_amounts(amounts: Iterable[Amounts]) -> Amounts:
    """Return the minimum of each counter."""
    return Amounts(*map(min, zip(*amounts, strict=True)))
