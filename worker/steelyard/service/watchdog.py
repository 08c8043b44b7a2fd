"""Detects that the process was suspended, as by SIGSTOP.

The broker may have closed its connections meanwhile, and delivered its messages to other workers.
"""

import asyncio
import time
from collections.abc import Callable

import structlog

log = structlog.get_logger()

_SUSPENSION_THRESHOLD_S = 2.0


class Watchdog:
    def __init__(self, on_resume: Callable[[], None]) -> None:
        self._on_resume = on_resume
        self._checked_at, self._cpu_s = time.monotonic(), time.process_time()

    def detect_suspension(self) -> None:
        now, cpu_s = time.monotonic(), time.process_time()
        elapsed_s, cpu_elapsed_s = now - self._checked_at, cpu_s - self._cpu_s
        self._checked_at, self._cpu_s = now, cpu_s
        if elapsed_s > _SUSPENSION_THRESHOLD_S and cpu_elapsed_s < elapsed_s / 20:
            log.warning("was_frozen", seconds=round(elapsed_s, 1))
            self._on_resume()

    async def run_forever(self) -> None:
        while True:
            self.detect_suspension()
            await asyncio.sleep(_SUSPENSION_THRESHOLD_S / 8)
