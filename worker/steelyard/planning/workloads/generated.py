"""A seeded workload of the fleet's flavors, at a rate scaled to its free capacity."""

from random import Random

from steelyard.engine.api import Engine
from steelyard.messages.config import Flavor
from steelyard.messages.errors import InvalidRequest
from steelyard.messages.placing import Ask, Capacity
from steelyard.planning.utilization import COMMON_CLASSES
from steelyard.planning.workloads.model import Arrival, Workload

_MEAN_LIFETIME_S = 86_400
# By default the stream lasts this many lifetimes, within these numbers of arrivals.
_DEFAULT_LIFETIME_COUNT, _MIN_DEFAULT_ARRIVALS, _MAX_DEFAULT_ARRIVALS = 7, 200, 50_000
_DEFAULT_FLAVORS = [
    Flavor(f"{cpus}c{memory}g", {"VCPU": cpus, "MEMORY_MB": memory * 1024})
    for cpus, memory in ((1, 2), (2, 8), (4, 8), (8, 32), (16, 64))
]


def generate_workload(
    engine: Engine, arrival_count: int | None, load: float, seed: int, project: str | None
) -> Workload:
    """Return Poisson arrivals with a mean lifetime of a day, which request `load` times the free capacity."""
    flavors, notes = engine.view.config.flavors or _DEFAULT_FLAVORS, []
    if not engine.view.config.flavors:
        notes.append("The config has no flavors, so sizes from 1 to 16 vCPUs are used.")
    # Flavors with devices use other hosts than plain ones, so each group divides its own capacity.
    flavor_groups: dict[bool, list[tuple[Ask, int]]] = {}
    unplaceable_flavors = []
    for flavor in flavors:
        fields = flavor.apply_defaults({"project": project})
        if fit_count := engine.execute("capacity", Capacity(**fields)).count:
            has_only_common_resources = not flavor.devices and flavor.resources.keys() <= {*COMMON_CLASSES}
            flavor_groups.setdefault(has_only_common_resources, []).append((Ask(**fields), fit_count))
        else:
            unplaceable_flavors.append(flavor.name)
    if not flavor_groups:
        raise InvalidRequest(
            "no flavor fits any host; `steelyard capacity` says why, and --empty frees the hosts"
        )
    if unplaceable_flavors:
        notes.append(
            f"Omitted, since they fit no host (`steelyard capacity` says why): "
            f"{', '.join(unplaceable_flavors)}."
        )
    asks = [ask for flavor_group in flavor_groups.values() for ask, _ in flavor_group]
    concurrent_counts = [
        load * fit_count / len(flavor_group)
        for flavor_group in flavor_groups.values()
        for _, fit_count in flavor_group
    ]
    arrival_count = arrival_count or min(
        max(round(_DEFAULT_LIFETIME_COUNT * sum(concurrent_counts)), _MIN_DEFAULT_ARRIVALS),
        _MAX_DEFAULT_ARRIVALS,
    )
    if arrival_count < 2 * sum(concurrent_counts):
        notes.append(
            f"The run ends before the load is reached, which takes about "
            f"{3 * sum(concurrent_counts):,.0f} arrivals."
        )
    random, timestamp, stream = Random(seed), 0.0, []
    for ask in random.choices(asks, concurrent_counts, k=arrival_count):
        stream.append(Arrival(timestamp, ask, random.expovariate(1 / _MEAN_LIFETIME_S)))
        timestamp += random.expovariate(sum(concurrent_counts) / _MEAN_LIFETIME_S)
    return Workload(f"generated with seed {seed}, for {load:.0%} of the free capacity", stream, notes=notes)
