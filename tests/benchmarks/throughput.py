"""Throughput and latency of one worker and of the bare echo, in alternating runs."""

import statistics
from collections import defaultdict

import uvloop

import steelyard
from tests.benchmarks import agent_load, callers, echo_peer, workload
from tests.benchmarks.harness import BenchmarkHarness, start_harness

_DURATION_S = 3
MODES = {
    "one call a message": {"use_batching": False},
    "one call a message, ten to a release": {"use_batching": False, "release_batch_size": 10},
    "bundled": {},
    "bundled, ten to a release": {"release_batch_size": 10},
}
_CLAIMS_ONLY_MODES = {
    "one call a message": {"use_batching": False, "release_batch_size": 0},
    "bundled": {"release_batch_size": 0},
}

Measurements = dict[str, float]


def _measure_interleaved(
    harness: BenchmarkHarness, modes: dict[str, dict], repeat_count: int
) -> Measurements:
    """Return the median of each measurement over `repeat_count` runs."""
    samples = defaultdict(list)
    for _ in range(repeat_count):
        echo = uvloop.run(echo_peer.run_benchmark(harness.url, callers.DEFAULT_CONCURRENCY, 2))
        serial_stats = uvloop.run(callers.measure_placements(harness.url, 2, concurrency=1))
        measurements = {
            "echo": echo["calls_per_s"],
            "echo p50": echo["lone_p50_ms"],
            "echo p99": echo["lone_p99_ms"],
        }
        measurements |= {"lone p50": serial_stats.p50_ms, "lone p99": serial_stats.p99_ms}
        for name, options in modes.items():
            measurements[name] = uvloop.run(
                callers.measure_placements(harness.url, _DURATION_S, **options)
            ).placed_per_s
        for name, value in measurements.items():
            samples[name].append(value)
    return {name: statistics.median(values) for name, values in samples.items()}


async def _report_fleet(url: str, host_count: int) -> None:
    async with steelyard.connect(url) as client:
        await client.set_config(config={"scheduler": {"host_down_after_s": 3_600}})
        await agent_load.report_hosts(client, workload.generate_fleet(host_count))


def measure_claims_only(host_count: int, repeat_count: int) -> Measurements:
    """No releases and no agents: the minimal load of a scheduler."""
    with start_harness() as harness:
        uvloop.run(_report_fleet(harness.url, host_count))
        return _measure_interleaved(harness, _CLAIMS_ONLY_MODES, repeat_count)


def measure_realistic_load(host_count: int, repeat_count: int) -> Measurements:
    """Every claim is released again, and all agents run, during the echo too."""
    with start_harness() as harness, agent_load.run_agents(harness.url, host_count):
        measurements = _measure_interleaved(harness, MODES, repeat_count)
        measurements["1,000 in one request"] = uvloop.run(
            callers.measure_bulk_placement_ms(harness.url, as_one_request=True)
        )
        measurements["1,000 bundled calls"] = uvloop.run(
            callers.measure_bulk_placement_ms(harness.url, as_one_request=False)
        )
        return measurements


def measure_cpu_costs(host_count: int, repeat_count: int) -> Measurements:
    """Microseconds of CPU for a claim and its release, and the throughput that the history costs."""
    with start_harness() as harness:
        uvloop.run(_report_fleet(harness.url, host_count))
        measurements, rates = {}, defaultdict(list)
        for name in ("one call a message", "bundled"):
            cpu_before, placed_count = (
                harness.get_cpu_seconds(),
                harness.sum_metrics("instances_placed_total"),
            )
            uvloop.run(callers.measure_placements(harness.url, 5, **MODES[name]))
            placed_count = harness.sum_metrics("instances_placed_total") - placed_count
            measurements |= {
                f"{name}: {component}": (cpu_after - cpu_before[component]) / placed_count * 1e6
                for component, cpu_after in harness.get_cpu_seconds().items()
            }
        for module in ("tests.benchmarks.without_history", "steelyard") * 2 * repeat_count:
            harness.scale_workers(0)
            harness.scale_workers(1, module)
            harness.wait_for_writer_detection()
            rates[module].append(
                uvloop.run(callers.measure_placements(harness.url, _DURATION_S)).placed_per_s
            )
        without_history, with_history = map(statistics.median, rates.values())
        return measurements | {"history, % of the rate": 100 * (1 - with_history / without_history)}
