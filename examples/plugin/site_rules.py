"""One filter and one weigher. Each returns one value per candidate host, in order."""

import numpy as np
from numpy.typing import NDArray

from steelyard.engine.rules.plugins import Candidates
from steelyard.messages.placing import Ask


def licensed(hosts: Candidates, ask: Ask) -> list[bool]:
    """A request labelled `licence: X` needs a host whose label `licences` lists X."""
    required_licence = (ask.labels or {}).get("licence")
    return [
        required_licence is None or required_licence in (licences or "").split(",")
        for licences in hosts.label("licences")
    ]


def even_leftovers(hosts: Candidates, ask: Ask) -> NDArray[np.float64]:
    """Prefers the hosts that would be left with equal shares of their CPUs and their memory."""
    free_cpu_fraction, free_memory_fraction = (
        (hosts.free(resource_class) - (ask.resources or {}).get(resource_class, 0))
        / np.maximum(hosts.capacity(resource_class), 1)
        for resource_class in ("VCPU", "MEMORY_MB")
    )
    return -np.abs(free_cpu_fraction - free_memory_fraction)
