"""Caches a function of each device of one host."""

from collections.abc import Callable, Sequence

from steelyard.engine.state.device_usage import DeviceUsage


class DeviceCache[T]:
    """Holds the values of the last host. A packing policy fills one host at a time, and each instance
    changes only some of its devices.
    """

    def __init__(self) -> None:
        self._devices: Sequence[DeviceUsage] = ()
        self._values: list[T] = []
        self._version: object = None

    def get_values(
        self,
        devices: Sequence[DeviceUsage],
        compute_value: Callable[[DeviceUsage], T],
        version: object = None,
    ) -> list[T]:
        """Return `compute_value` of each of `devices`. It must be the same function while `version` is equal.

        Neither `devices` nor the result may be modified.
        """
        if version != self._version or len(devices) != len(self._devices):
            self._values = [compute_value(usage) for usage in devices]
        elif devices is not self._devices:
            self._values = [
                value if usage is old_usage else compute_value(usage)
                for usage, old_usage, value in zip(devices, self._devices, self._values, strict=True)
            ]
        self._devices, self._version = devices, version
        return self._values
