"""The time of one embedded `select_destinations` call while the trace's default list fills the fleet."""

import argparse
import asyncio
from collections.abc import Sequence
from pathlib import Path
from random import Random

import numpy as np

from tests.benchmarks.gpu_cluster import CONFIGS, create_empty_cluster
from tests.benchmarks.trace import Node, Pod, read_nodes, read_pods


async def measure_latencies_us(nodes: Sequence[Node], pods: Sequence[Pod], policy: str) -> list[float]:
    async with create_empty_cluster(nodes, policy, seed=42) as cluster:
        for index, pod in enumerate(Random(42).sample(pods, len(pods))):
            await cluster.submit_pod(str(index), pod)
        return [seconds * 1e6 for seconds in cluster.latencies_s]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="the trace's directory of CSV files")
    parser.add_argument("--policies", nargs="+", default=["defrag", "binpack"], choices=CONFIGS)
    parser.add_argument("--copies", nargs="+", type=int, default=[1, 10], help="of the nodes and the pods")
    args = parser.parse_args()

    print("| Nodes | Policy | Placements | Mean, µs | Median | 99th percentile |\n|---|---|---|---|---|---|")
    for copies in args.copies:
        original_nodes, pods = read_nodes(args.trace), read_pods(args.trace, "default") * copies
        nodes = [
            node._replace(name=f"{node.name}-{copy}") for node in original_nodes for copy in range(copies)
        ]
        for policy in args.policies:
            latencies_us = asyncio.run(measure_latencies_us(nodes, pods, policy))
            statistics = (len(latencies_us), np.mean(latencies_us), *np.percentile(latencies_us, [50, 99]))
            print(f"| {len(nodes):,} | {policy} |", *(f"{value:,.0f} |" for value in statistics), flush=True)


if __name__ == "__main__":
    main()
