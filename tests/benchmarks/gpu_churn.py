"""Mean GPU allocation while pods come and go, before and after the mix of pods changes.

Pods arrive at random, at a rate that would fill the fleet exactly, and live for a random time with
a mean of 1. One that is refused is dropped. The first list gives way to the second halfway through
the time that is measured.
"""

import argparse
import asyncio
import heapq
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from random import Random
from statistics import fmean

from tests.benchmarks.gpu_cluster import create_empty_cluster
from tests.benchmarks.trace import Node, Pod, read_nodes, read_pods

WARMUP_END_TIME, WORKLOAD_CHANGE_TIME, END_TIME = 3, 6, 9
WORKLOAD_TRANSITIONS = (
    ("default", "gpushare100"),
    ("gpushare100", "multigpu50"),
    ("multigpu50", "default"),
    ("cpu250", "gpuspec33"),
)


async def simulate_churn(
    nodes: Sequence[Node], pod_lists: Sequence[Sequence[Pod]], policy: str, seed: int
) -> tuple[float, float]:
    rng, now, names = Random(seed), 0.0, map(str, count())
    departures: list[tuple[float, str]] = []
    allocations: tuple[list[int], list[int]] = ([], [])
    async with create_empty_cluster(nodes, policy, seed) as cluster:
        rates = [cluster.capacity / fmean(pod.total_gpu_milli for pod in pods) for pods in pod_lists]
        while now < END_TIME:
            phase = now >= WORKLOAD_CHANGE_TIME
            now += rng.expovariate(rates[phase])
            while departures and departures[0][0] < now:
                await cluster.release_pod(heapq.heappop(departures)[1])
            if now >= WARMUP_END_TIME:
                allocations[phase].append(cluster.allocated)
            name, pod, lifetime = next(names), rng.choice(pod_lists[phase]), rng.expovariate(1)
            if await cluster.submit_pod(name, pod):
                heapq.heappush(departures, (now + lifetime, name))
        before, after = (100 * fmean(samples) / cluster.capacity for samples in allocations)
        return before, after


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="the trace's directory of CSV files")
    parser.add_argument("--policies", nargs="+", default=["defrag", "binpack"])
    parser.add_argument("--seeds", nargs="+", type=int, default=range(42, 45))
    parser.add_argument("--every", type=int, default=4, help="use one node in this many (default: 4)")
    args = parser.parse_args()

    nodes = read_nodes(args.trace)[:: args.every]
    print("| Lists | Policy | Before the change | After |\n|---|---|---|---|")
    for names in WORKLOAD_TRANSITIONS:
        pod_lists = [read_pods(args.trace, name) for name in names]
        for policy in args.policies:
            runs = [asyncio.run(simulate_churn(nodes, pod_lists, policy, seed)) for seed in args.seeds]
            before, after = map(fmean, zip(*runs, strict=True))
            print(f"| {', then '.join(names)} | {policy} | {before:.2f} | {after:.2f} |", flush=True)


if __name__ == "__main__":
    main()
