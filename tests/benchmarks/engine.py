"""Times the engine alone: python -m tests.benchmarks.engine [--baseline CHECKOUT] [HOSTS...]

A decision covers a request's ranking, claim, guards, history and response. Each claim is released 500
decisions later, outside the timing. Each figure is the median of five rounds' means. With `--baseline`, the
engine in CHECKOUT/.venv gets the same calls, in alternating rounds.
"""

import argparse
import json
import statistics
import subprocess
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from random import Random
from typing import Any

import msgspec

from tests.benchmarks import workload
from tests.benchmarks.workload import Json

Call = tuple[str, Any]

_MAX_ACTIVE_CLAIMS = 500
_ROUND_COUNT = 5
_GROUP_COUNT = 20_000


def start_driver(python_command: list[str]) -> subprocess.Popen[bytes]:
    script = Path(__file__).with_name("engine_driver.py")
    return subprocess.Popen([*python_command, script], stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def run_calls(driver: subprocess.Popen[bytes], calls: list[Call]) -> list[float]:
    """Return the durations of the `select_destinations` calls among `calls`."""
    driver.stdin.write(msgspec.json.encode(calls) + b"\n")
    driver.stdin.flush()
    durations = json.loads(driver.stdout.readline())
    return [
        duration
        for (method, _), duration in zip(calls, durations, strict=True)
        if method == "select_destinations"
    ]


def measure_latencies(
    drivers: list[subprocess.Popen[bytes]], asks: Iterator[Json], request_count: int
) -> list[float]:
    """Return the mean decision time of each of `drivers`, in microseconds."""
    instance_ids, active_ids = workload.generate_instance_ids(Random()), deque[str]()
    round_means = []
    for _ in range(1 + _ROUND_COUNT):
        calls: list[Call] = []
        for _ in range(request_count):
            active_ids.append(next(instance_ids))
            calls.append(("select_destinations", {"instances": [active_ids[-1]], **next(asks)}))
            if len(active_ids) > _MAX_ACTIVE_CLAIMS:
                calls.append(("release", {"instances": [active_ids.popleft()]}))
        round_means.append([statistics.fmean(run_calls(driver, calls)) * 1e6 for driver in drivers])
    for driver in drivers:
        run_calls(driver, [("release", {"instances": list(active_ids)})])
    # The first round is the warm-up.
    return [statistics.median(means) for means in zip(*round_means[1:], strict=True)]


def iter_scenarios(host_count: int) -> Iterator[tuple[str, list[Call], Iterator[Json], int]]:
    """Yield each scenario's name, setup calls, requests, and number of requests per round."""
    random = Random(2)
    reports = workload.generate_fleet(host_count, instances_per_host=10 if host_count > 10_000 else None)
    asks = ({"resources": flavor} for flavor in workload.generate_flavors(random))
    yield "mixed flavors", [("report_host", report) for report in reports], asks, 2_000
    new_asks = (
        {"resources": ask["resources"] | {"MEMORY_MB": random.randrange(512, 65_536)}} for ask in asks
    )
    yield "every request new", [], new_asks, 500
    pools_config = workload.build_zone_pools_config(reports)
    yield "a storage pool in each zone", [("set_config", {"config": pools_config})], asks, 2_000
    if host_count == 10_000:
        setup_calls: list[Call] = [("set_config", {"config": workload.build_rules_config(reports, random)})]
        for index in range(_GROUP_COUNT):
            member = {"instances": [f"member-{index}"], "resources": workload.FLAVORS[0]}
            setup_calls.append(("select_destinations", member | workload.build_group_fields(index)))
        group_asks = (ask | workload.build_group_fields(random.randrange(_GROUP_COUNT)) for ask in asks)
        yield "tags, policies, aggregates, groups", setup_calls, group_asks, 2_000


def print_latencies(host_counts: list[int], baseline: Path | None = None) -> None:
    interpreters = [[sys.executable, "-P"]]
    if baseline:
        # -I ignores PYTHONPATH, which may name this version's compiled build.
        interpreters.append([str(baseline / ".venv/bin/python"), "-I"])
    for host_count in host_counts:
        with ExitStack() as stack:
            drivers = [stack.enter_context(start_driver(python)) for python in interpreters]
            for name, setup_calls, asks, request_count in iter_scenarios(host_count):
                for driver in drivers:
                    for start in range(0, len(setup_calls), 1_000):
                        run_calls(driver, setup_calls[start : start + 1_000])
                latency, *baselines = measure_latencies(drivers, asks, request_count)
                comparison = (
                    f"   baseline {baselines[0]:>7.1f} µs   ratio {latency / baselines[0]:.2f}"
                    if baselines
                    else ""
                )
                print(
                    f"{host_count:>7,} hosts  {name:<36} decision {latency:>7.1f} µs{comparison}", flush=True
                )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=Path, help="a checkout of another version, with its .venv")
    parser.add_argument("hosts", type=int, nargs="*", default=[100, 10_000, 100_000])
    arguments = parser.parse_args()
    print_latencies(arguments.hosts, arguments.baseline)
