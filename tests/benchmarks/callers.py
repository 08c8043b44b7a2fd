"""Callers that place and release through a live fleet, and count only responses that claimed a host."""

import asyncio
import statistics
import time
from collections import deque
from itertools import batched
from random import Random
from typing import NamedTuple

import steelyard
from steelyard.client.base import Client
from tests.benchmarks import workload

DEFAULT_CONCURRENCY = 512
_MAX_ACTIVE_CLAIMS = 2_000


class PlacementStats(NamedTuple):
    placed_per_s: float
    p50_ms: float
    p99_ms: float
    placed_count: int


async def measure_placements(
    url: str,
    duration_s: float,
    *,
    concurrency: int = DEFAULT_CONCURRENCY,
    use_batching: bool = True,
    release_batch_size: int = 1,
) -> PlacementStats:
    """Place for `duration_s`, releasing old instances `release_batch_size` per call, or never if it is 0."""
    random = Random()
    flavors, instance_ids = workload.generate_flavors(random), workload.generate_instance_ids(random)
    active_instances: deque[str] = deque()
    durations: list[float] = []

    async def run_caller(client: Client, deadline: float) -> None:
        while (started := time.perf_counter()) < deadline:
            [selection] = (
                await client.select_destinations(instances=(next(instance_ids),), resources=next(flavors))
            ).selections
            durations.append(time.perf_counter() - started)
            active_instances.append(selection.instance)
            if (
                release_batch_size
                and len(active_instances) >= min(_MAX_ACTIVE_CLAIMS, 4 * concurrency) + release_batch_size
            ):
                await client.release(
                    instances=tuple(active_instances.popleft() for _ in range(release_batch_size))
                )

    async with steelyard.connect(url, bundle=use_batching) as client:
        for phase_duration_s in (0.5, duration_s):
            durations.clear()
            started = time.perf_counter()
            await asyncio.gather(
                *(run_caller(client, started + phase_duration_s) for _ in range(concurrency))
            )
            elapsed = time.perf_counter() - started
        await release_instances(client, list(active_instances))
    percentiles = statistics.quantiles(durations, n=100, method="inclusive")
    return PlacementStats(
        len(durations) / elapsed, percentiles[49] * 1000, percentiles[98] * 1000, len(durations)
    )


async def release_instances(client: Client, instance_ids: list[str]) -> None:
    for batch in batched(instance_ids, 2_000, strict=False):
        await client.release(instances=batch)


async def measure_bulk_placement_ms(url: str, *, as_one_request: bool, repeat_count: int = 5) -> float:
    """The median time to place 1,000 instances of one flavor."""
    id_iterator, flavor, durations = workload.generate_instance_ids(Random()), workload.FLAVORS[2], []
    async with steelyard.connect(url) as client:
        for _ in range(repeat_count):
            instance_ids = [next(id_iterator) for _ in range(1_000)]
            requests = [tuple(instance_ids)] if as_one_request else [(name,) for name in instance_ids]
            started = time.perf_counter()
            await asyncio.gather(
                *(
                    client.select_destinations(instances=request_instances, resources=flavor)
                    for request_instances in requests
                )
            )
            durations.append(time.perf_counter() - started)
            await release_instances(client, instance_ids)
    return statistics.median(durations) * 1000
