"""Compares the placement policies on one workload, in memory."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import steelyard
from steelyard.demo.workload import InstanceProfile
from steelyard.messages.errors import NoValidHost
from steelyard.messages.fleet_file import FleetFile
from steelyard.messages.reports import HostReport

POLICY_CONFIGS: dict[str, dict[str, Any]] = {
    "spread (the default)": {},
    "pack": {"filter_scheduler": {"ram_weight_multiplier": -1, "cpu_weight_multiplier": -1}},
    "defrag": {"scheduler": {"packing": "defrag"}},
}


class FillResult(NamedTuple):
    """The state of a fleet at its first rejection."""

    placed_count: int
    memory_utilization: float


async def fill_hosts(
    hosts: Sequence[HostReport], arrivals: Sequence[tuple[str, InstanceProfile]], config: dict[str, Any]
) -> FillResult:
    """Place `arrivals` on empty `hosts` under `config`, until one is rejected."""
    async with steelyard.embedded(FleetFile(config), seed=0) as client:
        for host in hosts:
            await client.send("report_host", host)
        for name, profile in arrivals:
            try:
                await client.select_destinations(instances=(name,), **profile.ask)
            except NoValidHost:
                break
        status = await client.get_status()
    memory = status.resources["MEMORY_MB"]
    return FillResult(status.instances, memory.used / memory.capacity)
