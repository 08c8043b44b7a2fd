"""How much of the trace's GPUs each policy allocates as demand rises to 130% and nothing departs.

This is the experiment of Weng et al., "Beware of Fragmentation" (USENIX ATC 2023).
"""

import argparse
import asyncio
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from random import Random
from statistics import fmean, pstdev

import numpy as np

from steelyard.engine.resources.devices.bin_packing import pack_fractions
from tests.benchmarks.gpu_cluster import CONFIGS, create_empty_cluster
from tests.benchmarks.trace import MILLI_PER_GPU, POD_LISTS, Node, Pod, read_nodes, read_pods

MAX_DEMAND_PERCENT = 130

# Allocation in percent, by demand in whole percents.
Curve = dict[int, float]


def generate_arrivals(pods: Sequence[Pod], capacity: int, rng: Random) -> list[Pod]:
    """Return `pods` shuffled, then truncated or padded with random copies to MAX_DEMAND_PERCENT."""
    limit, arrivals = capacity * MAX_DEMAND_PERCENT / 100, rng.sample(pods, len(pods))
    demand = sum(pod.total_gpu_milli for pod in pods)
    if demand > limit:
        while demand > limit:
            demand -= arrivals.pop().total_gpu_milli
        return arrivals
    while demand + (pod := rng.choice(pods)).gpu_milli <= limit:
        arrivals.append(pod)
        demand += pod.total_gpu_milli
    return arrivals


async def fill_cluster(nodes: Sequence[Node], pods: Sequence[Pod], policy: str, seed: int) -> Curve:
    allocations, offered_demand = defaultdict(list), 0
    async with create_empty_cluster(nodes, policy, seed) as cluster:
        for index, pod in enumerate(generate_arrivals(pods, cluster.capacity, Random(seed))):
            await cluster.submit_pod(str(index), pod)
            offered_demand += pod.total_gpu_milli
            allocations[round(100 * offered_demand / cluster.capacity)].append(cluster.allocated)
        return {demand: 100 * fmean(samples) / cluster.capacity for demand, samples in allocations.items()}


def compute_optimal_utilization(pods: Sequence[Pod]) -> float:
    """Return the percent utilization of an optimal offline packing of the GPU shares alone."""
    fractions, counts = np.array([(pod.gpu_milli / MILLI_PER_GPU, pod.gpu_count) for pod in pods]).T
    return 100 * (fractions @ counts) / pack_fractions(fractions, counts).device_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="the trace's directory of CSV files")
    parser.add_argument("--lists", nargs="+", default=POD_LISTS)
    parser.add_argument("--policies", nargs="+", default=list(CONFIGS), choices=CONFIGS)
    parser.add_argument("--seeds", nargs="+", type=int, default=range(42, 52))
    parser.add_argument("--plot", type=Path, help="draw the first list to this file; needs matplotlib")
    args = parser.parse_args()

    nodes = read_nodes(args.trace)
    print("| List | Policy | At 100% | At 130% (sd) |\n|---|---|---|---|")
    for name in args.lists:
        pods, means = read_pods(args.trace, name), {}
        for policy in args.policies:
            curves = [asyncio.run(fill_cluster(nodes, pods, policy, seed)) for seed in args.seeds]
            mean = means[policy] = {
                demand: fmean(curve[demand] for curve in curves) for demand in range(MAX_DEMAND_PERCENT + 1)
            }
            standard_deviation = pstdev(curve[MAX_DEMAND_PERCENT] for curve in curves)
            print(
                f"| {name} | {policy} | {mean[100]:.2f} | {mean[MAX_DEMAND_PERCENT]:.2f} "
                f"({standard_deviation:.2f}) |",
                flush=True,
            )
        print(f"| {name} | packed offline | | {compute_optimal_utilization(pods):.2f} |")
        if args.plot and name == args.lists[0]:
            from tests.benchmarks.gpu_plot import plot_allocation_curves

            plot_allocation_curves(name, means, args.plot)


if __name__ == "__main__":
    main()
