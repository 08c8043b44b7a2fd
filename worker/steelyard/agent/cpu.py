"""CPU metrics with the names of Nova's CPU monitor, debounced so that most polls cause no report."""

from time import monotonic

import psutil

WINDOW_S = 60.0
CHANGE_THRESHOLD = 0.05


class CpuMetrics:
    """Fractions of CPU time over the last window. The first reading covers the time since boot."""

    def __init__(self) -> None:
        self._frequency = _read_frequency()
        self._cpu_times = _read_cpu_times()
        self._window_start = monotonic()
        self._fractions = _compute_fractions(self._cpu_times)

    def read_metrics(self) -> dict[str, float]:
        if monotonic() - self._window_start >= WINDOW_S:
            self._close_window()
        return self._fractions | self._frequency

    def _close_window(self) -> None:
        previous_times, self._cpu_times = self._cpu_times, _read_cpu_times()
        self._window_start = monotonic()
        # The kernel's iowait counter can go backwards.
        fractions = _compute_fractions(
            {mode: max(self._cpu_times[mode] - previous_times[mode], 0) for mode in previous_times}
        )
        if any(abs(fractions[name] - self._fractions[name]) >= CHANGE_THRESHOLD for name in fractions):
            self._fractions = fractions


def _read_cpu_times() -> dict[str, float]:
    """Return CPU seconds by mode, grouped as libvirt groups them for Nova."""
    times = psutil.cpu_times()._asdict()
    modes = {
        "user": ("user", "nice"),
        "kernel": ("system", "irq", "softirq"),
        "iowait": ("iowait",),
        "idle": ("idle",),
    }
    return {mode: sum(times.get(counter, 0.0) for counter in counters) for mode, counters in modes.items()}


def _compute_fractions(cpu_times: dict[str, float]) -> dict[str, float]:
    total_seconds = sum(cpu_times.values()) or 1.0
    fractions = {
        f"cpu.{mode}.percent": round(seconds / total_seconds, 2) for mode, seconds in cpu_times.items()
    }
    busy_seconds = cpu_times["user"] + cpu_times["kernel"] + cpu_times["iowait"]
    return {"cpu.percent": round(busy_seconds / total_seconds, 2), **fractions}


def _read_frequency() -> dict[str, float]:
    """Return the maximum frequency in MHz, or the current (volatile) one if the maximum is unknown."""
    frequencies = psutil.cpu_freq()
    return {"cpu.frequency": round(frequencies.max or frequencies.current)} if frequencies else {}
