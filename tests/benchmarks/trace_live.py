"""Places Alibaba's GPU trace through live workers: python -m tests.benchmarks.trace_live DIRECTORY

Nodes are reported through RabbitMQ, and pods ask for CPU, memory and whole GPUs as PGPU. The check
for overbooking sums the responses, independently of Steelyard's counters.
"""

import argparse
import asyncio
import statistics
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path

import uvloop

import steelyard
from steelyard.client.base import Client
from tests.benchmarks import trace
from tests.benchmarks.harness import start_harness


def get_resources(item: trace.Node | trace.Pod) -> dict[str, int]:
    return {"VCPU": item.cpu_milli, "MEMORY_MB": item.memory_mib, "PGPU": item.gpu_count}


async def replay_trace(url: str, nodes: list[trace.Node], pods: list[trace.Pod], concurrency: int) -> bool:
    usage_by_host: defaultdict[str, Counter[str]] = defaultdict(Counter)
    pending_pods, rejected_pods, latencies = enumerate(pods), [], []

    async def run_caller(client: Client) -> None:
        for index, pod in pending_pods:
            sent_at = time.perf_counter()
            try:
                response = await client.select_destinations(
                    instances=(f"pod-{index}",), resources=get_resources(pod)
                )
                usage_by_host[response.selections[0].host].update(get_resources(pod))
            except steelyard.NoValidHost:
                rejected_pods.append(pod)
            latencies.append((time.perf_counter() - sent_at) * 1000)

    async with steelyard.connect(url) as client:
        inventories = {
            node.name: {name: {"total": total} for name, total in get_resources(node).items()}
            for node in nodes
        }
        await asyncio.gather(
            *(client.report_host(name=name, inventory=resources) for name, resources in inventories.items())
        )
        started = time.perf_counter()
        await asyncio.gather(*(run_caller(client) for _ in range(concurrency)))
        elapsed = time.perf_counter() - started

    free_by_node = [
        {name: total - usage_by_host[node.name][name] for name, total in get_resources(node).items()}
        for node in nodes
    ]
    overcommitted_count = sum(min(remaining.values()) < 0 for remaining in free_by_node)
    false_rejection_count = sum(
        any(
            all(remaining[name] >= amount for name, amount in get_resources(pod).items())
            for remaining in free_by_node
        )
        for pod in rejected_pods
    )
    percentiles = statistics.quantiles(latencies, n=100)
    print(
        f"{len(nodes):,} nodes: {len(pods) - len(rejected_pods):,} pods placed, {len(rejected_pods):,} "
        "refused"
    )
    print(
        f"{len(pods) / elapsed:,.0f} responses/s; p50 {percentiles[49]:.1f} ms, p99 {percentiles[98]:.1f} ms"
    )
    print(
        f"{sum(resources['PGPU'] for resources in usage_by_host.values()):,} of "
        f"{sum(node.gpu_count for node in nodes):,} GPUs allocated"
    )
    print(f"{overcommitted_count} nodes overbooked; {false_rejection_count} refused pods would fit somewhere")
    return not overcommitted_count and not false_rejection_count


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("directory", type=Path)
    parser.add_argument("--workers", type=int, default=3)
    parser.add_argument("--in-flight", type=int, default=256)
    args = parser.parse_args()
    nodes, pods = trace.read_nodes(args.directory, "all_node"), trace.read_pods(args.directory, "default")
    with start_harness(args.workers) as harness:
        sys.exit(not uvloop.run(replay_trace(harness.url, nodes, pods, args.in_flight)))


if __name__ == "__main__":
    main()
