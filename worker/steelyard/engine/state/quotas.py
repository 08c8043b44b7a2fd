"""The counters of projects that have a quota."""

from collections.abc import Mapping
from typing import Final

from steelyard.engine.state.records import Instance
from steelyard.engine.state.usage import Counters, merge_max_usage

# Host keys are in lower case, so none starts like this.
PROJECT_PREFIX: Final = "PROJECT:"
INSTANCES_KEY: Final = "instances"
PREEMPTIBLE_KEY: Final = "preemptible_instances"
DEVICE_MEMORY_KEY: Final = "device_memory_mb"
# The limits of each project. A project has a counter for each of its limits, and no other.
QuotaLimits = Mapping[str, dict[str, int]]


def compute_quota_usage(instance: Instance, quota_limits: QuotaLimits) -> Counters:
    """Return what `instance` counts for its project: the larger of each amount if it is held twice."""
    usage: Counters = {}
    project = instance.project if instance.claimed_project is None else instance.claimed_project
    if project and (limits := quota_limits.get(project)) and not instance.duplicate_of:
        usage[PROJECT_PREFIX + project] = _compute_amounts(instance, limits)
    if instance.destination:
        merge_max_usage(usage, compute_quota_usage(instance.destination, quota_limits))
    return usage


def _compute_amounts(instance: Instance, limits: dict[str, int]) -> dict[str, int]:
    if instance.priority is not None:
        return {PREEMPTIBLE_KEY: 1} if PREEMPTIBLE_KEY in limits else {}
    amounts = {INSTANCES_KEY: 1} if INSTANCES_KEY in limits else {}
    for allocation in instance.allocations:
        held = allocation.resources
        if allocation.devices or allocation.pools:
            held = held | {DEVICE_MEMORY_KEY: sum([use.memory_mb for use in allocation.devices])}
            for pool_use in allocation.pools:
                held |= {name: held.get(name, 0) + amount for name, amount in pool_use.resources.items()}
        for key, amount in held.items():
            if key in limits and amount > amounts.get(key, 0):
                amounts[key] = amount
    return amounts
