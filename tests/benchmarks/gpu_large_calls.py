"""The CPU time of single large device calls, on hosts whose devices all differ in free memory."""

import argparse
import gc
import time
from random import Random

from steelyard.engine.api import Engine
from steelyard.messages.codec import convert_value
from steelyard.messages.methods import METHODS
from steelyard.messages.reports import HostReport
from steelyard.util.jit import compile_functions

SHARE = {"memory_mb": 8000, "cores": 10}
# Name: hosts, devices per host, whether they are linked, devices per instance, instances (0 for `capacity`).
SCENARIOS = {
    "shares": (10_000, 8, False, 1, 10_000),
    "linked-pairs": (2_000, 16, True, 2, 10_000),
    "linked-eights": (1_000, 16, True, 8, 10_000),
    "capacity": (500, 16, True, 8, 0),
}


def build_engine(host_count: int, device_count: int, has_links: bool) -> Engine:
    rng, engine = Random(1), Engine(seed=1)
    engine.advance_time(1.0)
    for host_index in range(host_count):
        devices = [
            {
                "id": f"d{index}",
                "memory_mb": 81_920,
                "used_memory_mb": rng.randrange(2_000),
                "links": {
                    f"d{other}": 100 if other // 4 == index // 4 else 10 for other in range(index * has_links)
                },
            }
            for index in range(device_count)
        ]
        report = {
            "name": f"h{host_index}",
            "inventory": {"VCPU": {"total": rng.randrange(128, 1025)}},
            "devices": devices,
        }
        engine.execute("report_host", convert_value(report, HostReport))
    return engine


def measure_call_s(engine: Engine, device_count: int, instance_count: int) -> tuple[float, str]:
    """Return the CPU time of one call, and a summary of its result."""
    params = {"resources": {"VCPU": 1}, "devices": [SHARE | {"count": device_count}]}
    method = "select_destinations" if instance_count else "capacity"
    if instance_count:
        params["instances"] = [f"i{index}" for index in range(instance_count)]
    request, start_time = convert_value(params, METHODS[method].params), time.thread_time()
    result = engine.execute(method, request)
    return time.thread_time() - start_time, f"{len(result.selections):,} placed" if instance_count else str(
        result
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenarios", nargs="+", default=list(SCENARIOS), choices=SCENARIOS)
    compile_functions()
    # A worker collects rarely, and the embedded client not at all during a large call.
    gc.disable()
    print("| Call | Hosts | CPU, s | Result |\n|---|---|---|---|")
    for name in parser.parse_args().scenarios:
        scenario = SCENARIOS[name]
        cpu_s, summary = measure_call_s(build_engine(*scenario[:3]), *scenario[3:])
        print(f"| {name} | {scenario[0]:,} | {cpu_s:.2f} | {summary} |", flush=True)


if __name__ == "__main__":
    main()
