"""Concurrent workers: the share of decisions that are retried, and the effect of `host_subset_size`."""

import asyncio
import statistics
from random import Random

import uvloop

import steelyard
from steelyard.client.base import Client
from tests.benchmarks import agent_load, callers, workload
from tests.benchmarks.harness import BenchmarkHarness, start_harness
from tests.benchmarks.throughput import Measurements

_PACKING_MULTIPLIERS = {f"{weigher}_weight_multiplier": -1.0 for weigher in ("ram", "cpu", "disk")} | {
    "io_ops_weight_multiplier": 0
}
_SUBSET_HOST_COUNT, _SUBSET_INSTANCE_COUNT = 1_000, 8_000


class RetryCounter:
    """Retried decisions, as a percentage of placements and releases. Heartbeats do not dilute it."""

    def __init__(self, harness: BenchmarkHarness) -> None:
        self._harness = harness
        self._initial_counts = self._read_counts()

    def get_retry_percent(self) -> float:
        retry_count, call_count = (
            current - initial
            for current, initial in zip(self._read_counts(), self._initial_counts, strict=True)
        )
        return 100 * retry_count / call_count

    def _read_counts(self) -> tuple[float, float]:
        call_count = self._harness.sum_metrics('calls_total{method="(?:select_destinations|release)"')
        return self._harness.sum_metrics("decisions_redone_total"), call_count


def measure_worker_counts(host_count: int, repeat_count: int) -> Measurements:
    measurements = {}
    with start_harness() as harness, agent_load.run_agents(harness.url, host_count):
        for worker_count in (1, 2, 4, 8):
            harness.scale_workers(worker_count)
            harness.wait_for_writer_detection()
            retry_counter = RetryCounter(harness)
            measurements[f"{worker_count}: placed a second"] = uvloop.run(
                callers.measure_placements(harness.url, 2 * repeat_count)
            ).placed_per_s
            measurements[f"{worker_count}: % retried"] = retry_counter.get_retry_percent()
            if worker_count == 4:
                measurements["4: ms for 1,000 in one request, under contention"] = uvloop.run(
                    _measure_contended_bulk_placement(harness.url)
                )
    return measurements


async def _measure_contended_bulk_placement(url: str) -> float:
    return (
        await asyncio.gather(
            callers.measure_bulk_placement_ms(url, as_one_request=True), callers.measure_placements(url, 3)
        )
    )[0]


def measure_subset_sizes() -> Measurements:
    """Four workers place the same instances on the same empty fleet, spreading and then packing."""
    measurements = {}
    with start_harness(4) as harness:
        for name, weights in (("spread", {}), ("pack", _PACKING_MULTIPLIERS)):
            for subset_size in (1, 5, 20):
                retry_counter = RetryCounter(harness)
                used_host_count, free_memory_stdev = uvloop.run(
                    _fill_fleet(harness.url, weights | {"host_subset_size": subset_size})
                )
                measurements[f"{name}, {subset_size}: % retried"] = retry_counter.get_retry_percent()
                measurements[f"{name}, {subset_size}: hosts in use"] = used_host_count
                measurements[f"{name}, {subset_size}: deviation of free memory, GiB"] = free_memory_stdev
    return measurements


async def _fill_fleet(url: str, settings: dict) -> tuple[int, float]:
    random = Random(4)
    flavors, instance_ids = workload.generate_flavors(random), workload.generate_instance_ids(random)
    requested = {next(instance_ids): next(flavors) for _ in range(_SUBSET_INSTANCE_COUNT)}
    pending_requests = iter(requested.items())

    async def run_caller(client: Client) -> None:
        for name, flavor in pending_requests:
            await client.select_destinations(instances=(name,), resources=flavor)

    async with steelyard.connect(url) as client:
        await client.set_config(config={"filter_scheduler": settings})
        await agent_load.report_hosts(client, workload.generate_fleet(_SUBSET_HOST_COUNT, utilization=0))
        await asyncio.gather(*(run_caller(client) for _ in range(callers.DEFAULT_CONCURRENCY)))
        hosts = (await client.list_hosts()).hosts
        await callers.release_instances(client, list(requested))
    free_memory_gib = [(host.capacity["MEMORY_MB"] - host.used["MEMORY_MB"]) / 1024 for host in hosts]
    return sum(host.instance_count > 0 for host in hosts), statistics.pstdev(free_memory_gib)
