"""The CPU time of an engine decision for pinned and plain guests, and under defrag, on one NUMA fleet.

Each claim is released 500 decisions later, outside the timing. Figures are medians of alternating runs.
"""

import argparse
import statistics
import time
from collections import deque
from collections.abc import Sequence
from itertools import batched, count
from random import Random

from steelyard.engine.api import Engine
from steelyard.messages.codec import convert_value
from steelyard.messages.placing import Release, SelectDestinations
from steelyard.messages.reports import HostReport
from steelyard.util.jit import compile_functions
from tests.engine.numa.hosts import GIB_PAGES, build_node, build_numa_host

_ACTIVE_CLAIMS, _DECISIONS_PER_RUN, _RUN_COUNT = 500, 1_000, 7
_BATCH_SIZE = 20
_CPU_COUNTS = (2, 4, 4, 8, 16)
_INSTANCE_IDS = map("instance-{}".format, count())
PLAIN = [{"resources": {"VCPU": cpus, "MEMORY_MB": 2048 * cpus}} for cpus in _CPU_COUNTS]
SCENARIOS = {"plain": PLAIN} | {
    name: [{"resources": {"PCPU": cpus, "MEMORY_MB": 2048 * cpus}, "numa": numa} for cpus in _CPU_COUNTS]
    for name, numa in {
        "pinned": {},
        "pinned, huge pages": {"page_size": "large"},
        "pinned, huge pages, two nodes": {"page_size": "large", "nodes": 2},
    }.items()
}


def build_requests(rng: Random, asks: Sequence[dict], request_count: int) -> list[SelectDestinations]:
    return [
        convert_value({"instances": [next(_INSTANCE_IDS)], **rng.choice(asks)}, SelectDestinations)
        for _ in range(request_count)
    ]


def build_engine(rng: Random, host_count: int) -> Engine:
    """Return an engine with two-node hosts of varied sizes, and two instances per host on average."""
    engine = Engine(seed=1)
    engine.advance_time(1.0)
    for index in range(host_count):
        memory_mb = {"4": 1024 * rng.randrange(96, 160), GIB_PAGES: 1024 * rng.randrange(64, 128)}
        dedicated = rng.choice([12, 16, 24])
        nodes = [
            build_node(node_id, shared=8, dedicated=dedicated, memory_mb=memory_mb) for node_id in range(2)
        ]
        engine.execute(
            "report_host", convert_value(build_numa_host(f"h{index}", *nodes, vcpu_ratio=4), HostReport)
        )
    for request in build_requests(rng, [ask for asks in SCENARIOS.values() for ask in asks], 2 * host_count):
        engine.execute("select_destinations", request)
    return engine


def measure_decision_us(engine: Engine, requests: Sequence[SelectDestinations]) -> float:
    batches, elapsed_s = list(batched(requests, _BATCH_SIZE, strict=True)), 0.0
    releases = deque(Release(tuple(request.instances[0] for request in batch)) for batch in batches)
    for index, batch in enumerate(batches):
        start_time = time.thread_time()
        for request in batch:
            engine.execute("select_destinations", request)
        if index >= _ACTIVE_CLAIMS // _BATCH_SIZE:
            elapsed_s += time.thread_time() - start_time
            engine.execute("release", releases.popleft())
    for release in releases:
        engine.execute("release", release)
    return elapsed_s / (len(requests) - _ACTIVE_CLAIMS) * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=10_000)
    compile_functions()
    rng = Random(1)
    engine = build_engine(rng, parser.parse_args().hosts)
    runs = {name: [] for name in SCENARIOS}
    for _ in range(_RUN_COUNT):
        for name, asks in SCENARIOS.items():
            runs[name].append(
                measure_decision_us(engine, build_requests(rng, asks, _ACTIVE_CLAIMS + _DECISIONS_PER_RUN))
            )
    engine.set_external_config({"scheduler": {"packing": "defrag"}})
    for name in ("plain", "pinned"):
        runs[f"{name}, under defrag"] = [
            measure_decision_us(
                engine, build_requests(rng, SCENARIOS[name], _ACTIVE_CLAIMS + _DECISIONS_PER_RUN)
            )
            for _ in range(_RUN_COUNT)
        ]
    print("| Guest | Decision, µs | Ratio to plain |\n|---|---|---|")
    for name, latencies_us in runs.items():
        latency_us = statistics.median(latencies_us)
        print(f"| {name} | {latency_us:.0f} | {latency_us / statistics.median(runs['plain']):.2f} |")


if __name__ == "__main__":
    main()
