"""Counts how many more instances of each flavor fit in each zone."""

from collections.abc import Mapping
from typing import Any

from steelyard.client.base import Client
from steelyard.messages.base import Result
from steelyard.messages.rejections import format_rejections


class CapacityCount(Result):
    """`why_none` lists the rejections if `count` is 0. `gain` is what added hosts contribute."""

    count: int
    limited_by: str | None
    why_none: str | None = None
    bottlenecks: list[str] = []
    is_lower_bound: bool = False
    gain: int | None = None
    # A policy is among the rejections.
    depends_on_policy: bool = False


class FlavorCapacity(Result):
    """Zones that share a pool or a group limit each count it, so `total` may be less than their sum."""

    flavor: str
    total: CapacityCount
    zones: dict[str, CapacityCount]
    assumptions: list[str] = []


class CapacityTable(Result):
    zones: list[str]
    flavors: list[FlavorCapacity]

    def record_gains(self, baseline: CapacityTable) -> None:
        """Set each count's `gain` over the same count in `baseline`."""
        for row, baseline_row in zip(self.flavors, baseline.flavors, strict=True):
            row.total.gain = row.total.count - baseline_row.total.count
            for zone, capacity_count in row.zones.items():
                capacity_count.gain = capacity_count.count - baseline_row.zones[zone].count


async def query_capacity_count(client: Client, search: Mapping[str, Any]) -> CapacityCount:
    result = await client.capacity(**search)
    capacity_count = CapacityCount(
        result.count, result.limited_by, bottlenecks=result.bottlenecks, is_lower_bound=result.is_lower_bound
    )
    if not result.count:
        rejections = (await client.explain(instances=("capacity",), limit=0, **search)).rejections
        capacity_count.why_none = format_rejections(rejections) or "the fleet has no hosts"
        capacity_count.depends_on_policy = any(
            (item.source or "").startswith("policy") for item in rejections
        )
    return capacity_count


async def build_capacity_table(
    client: Client, searches: Mapping[str, Mapping[str, Any]], *, by_zone: bool
) -> CapacityTable:
    """Count each request of `searches`. Calls are sequential, so that no live worker is blocked."""
    zones = sorted((await client.get_status()).zones) if by_zone else []
    table = CapacityTable(zones, [])
    for flavor, search in searches.items():
        zone_counts = {zone: await query_capacity_count(client, {**search, "zone": zone}) for zone in zones}
        table.flavors.append(FlavorCapacity(flavor, await query_capacity_count(client, search), zone_counts))
    return table
