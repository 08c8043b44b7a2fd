"""The time of a decision under `scheduler.packing: defrag`, against one under the default config.

Two engines with the same heterogeneous fleet get the same calls, in alternating rounds: see engine.py.
"""

import argparse
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import product
from random import Random

from tests.benchmarks import workload
from tests.benchmarks.engine import measure_latencies, run_calls, start_driver
from tests.benchmarks.workload import Json

_CONFIGS = {}, {"scheduler": {"packing": "defrag"}}
_REQUESTS_PER_ROUND = 2_000
_MANY_FLAVORS = [
    {"VCPU": cpus, "MEMORY_MB": 1024 * cpus * gib_per_cpu, "DISK_GB": disk_gb}
    for cpus, gib_per_cpu, disk_gb in product((1, 2, 4, 8, 16), (1, 2, 4, 8), (20, 80))
]


def iter_scenarios(reports: list) -> Iterator[tuple[str, Json, Iterator[Json]]]:
    """Yield each scenario's name, config and requests."""
    random = Random(2)
    asks = ({"resources": flavor} for flavor in workload.generate_flavors(random))
    yield "Eight flavors", {}, asks
    yield "Eight flavors, with a storage pool in each zone", workload.build_zone_pools_config(reports), asks
    yield "40 flavors", {}, iter(lambda: {"resources": random.choice(_MANY_FLAVORS)}, None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=10_000)
    reports = workload.generate_fleet(parser.parse_args().hosts)
    with ExitStack() as stack:
        drivers = [stack.enter_context(start_driver([sys.executable, "-P"])) for _ in _CONFIGS]
        for driver in drivers:
            run_calls(driver, [("report_host", report) for report in reports])
        print("| Requests | Default, µs | Defrag, µs | Ratio |\n|---|---|---|---|")
        for name, scenario_config, asks in iter_scenarios(reports):
            for driver, config in zip(drivers, _CONFIGS, strict=True):
                run_calls(driver, [("set_config", {"config": scenario_config | config})])
            default_us, defrag_us = measure_latencies(drivers, asks, _REQUESTS_PER_ROUND)
            print(
                f"| {name} | {default_us:.0f} | {defrag_us:.0f} | {defrag_us / default_us:.2f} |", flush=True
            )


if __name__ == "__main__":
    main()
