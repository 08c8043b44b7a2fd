"""Counts how many more instances of each configured flavor fit, within a CPU budget for each scrape."""

import time
from contextlib import suppress

from steelyard.engine.api import Engine
from steelyard.messages.errors import Error
from steelyard.messages.placing import Capacity

MAX_FLAVORS = 200
_CPU_BUDGET_S = 0.05
_FLAVOR_CPU_TIMEOUT_S = 0.5


class FlavorCounter:
    """Each refresh recounts the least recently counted flavors, and keeps the others' cached counts."""

    def __init__(self) -> None:
        # In the order in which they were counted. None if the count failed.
        self._counts: dict[str, int | None] = {}

    def refresh_counts(self, engine: Engine) -> dict[str, int]:
        """Return the remaining count by flavor name, for a request that names nothing but the flavor."""
        flavors = {flavor.name: flavor for flavor in engine.fleet.config.flavors[:MAX_FLAVORS]}
        counts = self._counts = {name: count for name, count in self._counts.items() if name in flavors}
        deadline = time.thread_time() + _CPU_BUDGET_S
        for name in [*(name for name in flavors if name not in counts), *counts]:
            counts.pop(name, None)
            counts[name] = None
            with suppress(Error):
                request = Capacity(**flavors[name].apply_defaults({}))
                counts[name] = engine.execute("capacity", request, None, _FLAVOR_CPU_TIMEOUT_S).count
            if time.thread_time() >= deadline:
                break
        return {name: count for name, count in counts.items() if count is not None}
