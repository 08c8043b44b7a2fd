"""Times every method through Python and AMQP, and every command: python -m tests.benchmarks.api_latency"""

import argparse
import asyncio
import gc
import re
import time
from pathlib import Path
from typing import NamedTuple

import uvloop

import steelyard
from steelyard.client.embedded import EmbeddedClient
from steelyard.messages.admin import SetConfig
from steelyard.messages.reports import HostReport
from steelyard.util.gc import pause_gc
from steelyard.util.jit import compile_functions
from tests.benchmarks import agent_load, workload
from tests.benchmarks.api_calls import time_calls
from tests.benchmarks.api_commands import time_commands
from tests.benchmarks.api_fleet import CONFIG, generate_reports
from tests.benchmarks.harness import BenchmarkHarness, start_harness

_NAME_WIDTH, _COLUMN_WIDTH = 52, 15
_SLOWEST_COUNT = 5


class FleetTimings(NamedTuple):
    """Milliseconds by operation. `live` includes the commands."""

    embedded: dict[str, float]
    live: dict[str, float]
    # Of the worker, when it has started.
    peak_memory_mib: float


def measure_latencies(harness: BenchmarkHarness, reports: list[HostReport]) -> FleetTimings:
    embedded_timings = _measure_embedded(reports)
    live_timings, peak_memory_mib = uvloop.run(_measure_live(harness, reports))
    live_timings |= time_commands(harness.stack.env, harness.redis.directory, reports[0])
    return FleetTimings(embedded_timings, live_timings, peak_memory_mib)


def _measure_embedded(reports: list[HostReport]) -> dict[str, float]:
    compile_functions()
    started_at = time.perf_counter()
    with pause_gc():
        service = workload.build_in_memory_service(reports)
    timings = {"every agent's first report": _get_elapsed_ms(started_at)}
    service.call_method("set_config", SetConfig(CONFIG))
    return timings | asyncio.run(time_calls(EmbeddedClient(service), reports))


async def _measure_live(
    harness: BenchmarkHarness, reports: list[HostReport]
) -> tuple[dict[str, float], float]:
    async with steelyard.connect(harness.url) as client:
        await client.set_config(config=CONFIG)
        started_at = time.perf_counter()
        await agent_load.report_hosts(client, reports)
        timings = {"every agent's first report": _get_elapsed_ms(started_at)}
        await asyncio.to_thread(harness.scale_workers, 0)
        started_at = time.perf_counter()
        await asyncio.to_thread(harness.scale_workers, 1)
        await client.select_destinations(instances=("first",), resources=workload.FLAVORS[0])
        timings["a worker's start, to its first response"] = _get_elapsed_ms(started_at)
        [worker] = harness.workers
        peak_kib = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{worker.pid}/status").read_text())[1])
        await asyncio.to_thread(harness.wait_for_writer_detection)
        timings |= await time_calls(client, reports)
    started_at = time.perf_counter()
    harness.sum_metrics("hosts")
    return timings | {"GET /metrics": _get_elapsed_ms(started_at)}, peak_kib / 1024


def _get_elapsed_ms(started_at: float) -> float:
    return (time.perf_counter() - started_at) * 1000


def print_latencies(host_counts: list[int], *, has_projects: bool = False) -> None:
    results: dict[int, FleetTimings] = {}
    try:
        for host_count in host_counts:
            with pause_gc():
                reports = generate_reports(host_count, has_projects=has_projects)
            # Collections in this process must not scan the reports.
            gc.freeze()
            with start_harness() as harness:
                results[host_count] = measure_latencies(harness, reports)
    finally:
        # A failure on a large fleet must not discard the results of the smaller ones.
        if results:
            _print_results(results)


def _print_results(results: dict[int, FleetTimings]) -> None:
    _print_row(
        "milliseconds", [f"{path} {host_count:,}" for host_count in results for path in ("Python", "AMQP")]
    )
    columns = [column for result in results.values() for column in (result.embedded, result.live)]
    for name in columns[-1]:
        _print_row(name, [f"{column[name]:,.2f}" if name in column else "" for column in columns])
    _print_row(
        "a started worker's peak memory, MiB",
        [cell for result in results.values() for cell in ("", f"{result.peak_memory_mib:,.0f}")],
    )
    timings = results[max(results)].live
    print(f"The slowest at {max(results):,} hosts, in seconds:")
    for name in sorted(timings, key=timings.__getitem__, reverse=True)[:_SLOWEST_COUNT]:
        _print_row(name, [f"{timings[name] / 1000:,.1f}"])


def _print_row(name: str, cells: list[str]) -> None:
    print(f"{name:<{_NAME_WIDTH}.{_NAME_WIDTH}}" + "".join(f"{cell:>{_COLUMN_WIDTH}}" for cell in cells))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("host_counts", nargs="*", type=int, default=[100, 10_000, 100_000], metavar="HOSTS")
    parser.add_argument("--projects", action="store_true", help="give the instances projects and groups")
    args = parser.parse_args()
    print_latencies(args.host_counts, has_projects=args.projects)


if __name__ == "__main__":
    main()
