"""The percent of requested vCPUs that each placement policy refuses when a VM trace is replayed.

A trace is a CSV file, optionally compressed with xz, with the columns at, lifetime, vcpus and memory_mb.
Each episode starts with the fewest empty hosts whose summed capacity covers its peak demand, so every
refusal is due to fragmentation. A refused VM is dropped.
"""

import argparse
import csv
import lzma
import math
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np

from steelyard import NoValidHost
from steelyard.engine.api import Engine
from steelyard.messages.admin import SetConfig
from steelyard.messages.codec import convert_value
from steelyard.messages.numa import NumaRequest
from steelyard.messages.placing import Release, SelectDestinations
from steelyard.messages.reports import HostReport
from tests.engine.numa.hosts import build_node, build_numa_host
lazy from tests.benchmarks.vm_plot import plot_refusals

CONFIGS = {
    "spread": {},
    "pack": {"filter_scheduler": {"ram_weight_multiplier": -1, "cpu_weight_multiplier": -1}},
    "defrag": {"scheduler": {"packing": "defrag"}},
}
BEST_FIT = "best-fit"
# vCPUs and MiB.
Size = tuple[int, int]


class Event(NamedTuple):
    time: float
    is_arrival: bool
    vm_index: int
    size: Size


class Fleet(NamedTuple):
    """With `split_mb`, each host has two NUMA nodes, and a VM with more memory than that takes both."""

    host_sizes: Sequence[Size]
    split_mb: int | None = None

    def count_vm_nodes(self, size: Size) -> int:
        return 2 if self.split_mb is not None and size[1] > self.split_mb else 1


class EngineScheduler:
    def __init__(self, fleet: Fleet, config: dict) -> None:
        self._fleet, self._engine = fleet, Engine(seed=0)
        self._engine.advance_time(1.0)
        # Every claim would count as an I/O operation, since no report confirms it.
        weights = {"io_ops_weight_multiplier": 0} | config.get("filter_scheduler", {})
        self._engine.execute("set_config", SetConfig(config | {"filter_scheduler": weights}))
        for index, (vcpus, memory_mb) in enumerate(fleet.host_sizes):
            memory = {"4": memory_mb // 2}
            nodes = [
                build_node(node_id, shared=vcpus // 2, dedicated=0, threads=1, memory_mb=memory)
                for node_id in range(2)
            ]
            report = build_numa_host(f"h{index}", *nodes) | (
                {"numa_nodes": []} if fleet.split_mb is None else {}
            )
            self._engine.execute("report_host", convert_value(report, HostReport))

    def place_vm(self, vm_index: int, size: Size) -> bool:
        numa = (
            None if self._fleet.split_mb is None else NumaRequest(self._fleet.count_vm_nodes(size), "small")
        )
        request = SelectDestinations(
            instances=(str(vm_index),), resources={"VCPU": size[0], "MEMORY_MB": size[1]}, numa=numa
        )
        try:
            self._engine.execute("select_destinations", request)
        except NoValidHost:
            return False
        return True

    def release_vm(self, vm_index: int) -> None:
        self._engine.execute("release", Release((str(vm_index),)))


class BestFitScheduler:
    """The baseline: it takes the host, or the NUMA node, with the least free capacity that fits."""

    def __init__(self, fleet: Fleet) -> None:
        node_count = 1 if fleet.split_mb is None else 2
        # Axes: host, node, class.
        self._free = np.repeat(np.array(fleet.host_sizes, float)[:, None] / node_count, node_count, axis=1)
        self._fleet, self._scale, self._placements = fleet, self._free.max(axis=(0, 1)), {}

    def place_vm(self, vm_index: int, size: Size) -> bool:
        node_count = self._fleet.count_vm_nodes(size)
        part, candidates = np.divide(size, node_count), self._free.reshape(-1, node_count, 2)
        costs = np.where(
            (candidates >= part).all(axis=(1, 2)), (candidates / self._scale).sum(axis=(1, 2)), np.inf
        )
        if costs.min() == np.inf:
            return False
        nodes = candidates[costs.argmin()]
        nodes -= part
        self._placements[vm_index] = nodes, part
        return True

    def release_vm(self, vm_index: int) -> None:
        nodes, part = self._placements.pop(vm_index, (0, 0))
        nodes += part


def iter_episodes(path: Path, window_size: int | None, stride: int) -> Iterator[list[Event]]:
    """Yield the events of each window of `window_size` VMs, or of the whole trace, in order of time."""
    with (lzma.open if path.suffix == ".xz" else open)(path, "rt", newline="") as file:
        vms = sorted(csv.DictReader(file), key=lambda row: float(row["at"]))
    window_size = min(window_size or len(vms), len(vms))
    for offset in range(0, len(vms) - window_size + 1, stride):
        events = []
        for index, vm in enumerate(vms[offset : offset + window_size]):
            size, arrival_time = (int(vm["vcpus"]), int(vm["memory_mb"])), float(vm["at"])
            events.append(Event(arrival_time, True, index, size))
            if vm["lifetime"]:
                departure_time = max(
                    arrival_time + float(vm["lifetime"]), math.nextafter(arrival_time, math.inf)
                )
                events.append(Event(departure_time, False, index, size))
        yield sorted(events)


def list_minimal_hosts(events: Sequence[Event], host_sizes: Sequence[Size]) -> list[Size]:
    """Return the fewest hosts, cycling through `host_sizes`, that together cover the peak demand."""
    peak_demand = np.cumsum(
        [np.multiply(event.size, 1 if event.is_arrival else -1) for event in events], axis=0
    ).max(axis=0)
    hosts = list(islice(cycle(host_sizes), len(events)))
    return hosts[: (np.cumsum(hosts, axis=0) >= peak_demand).all(axis=1).argmax() + 1]


def measure_refusals(events: Sequence[Event], fleet: Fleet, policy: str) -> float:
    """Return the percent of the requested vCPUs that `policy` refuses."""
    scheduler = BestFitScheduler(fleet) if policy == BEST_FIT else EngineScheduler(fleet, CONFIGS[policy])
    refused_vcpus = 0
    for event in events:
        if not event.is_arrival:
            scheduler.release_vm(event.vm_index)
        elif not scheduler.place_vm(event.vm_index, event.size):
            refused_vcpus += event.size[0]
    return 100 * refused_vcpus / sum(event.size[0] for event in events if event.is_arrival)


def parse_host_sizes(text: str) -> list[Size]:
    return [(int(vcpus), 1024 * int(gib)) for vcpus, gib in (item.split("x") for item in text.split(","))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="+", type=Path)
    parser.add_argument(
        "--hosts", nargs="+", required=True, help="vCPUs x GiB, cycled: 80x180 or 64x128,64x256"
    )
    parser.add_argument("--policies", nargs="+", default=[*CONFIGS, BEST_FIT], choices=[*CONFIGS, BEST_FIT])
    parser.add_argument("--window", type=int, help="VMs per episode (default: a whole file)")
    parser.add_argument("--stride", type=int, default=5_000, help="VMs between the starts of episodes")
    parser.add_argument(
        "--split-mb", type=int, help="give hosts two NUMA nodes, and VMs above this memory both"
    )
    parser.add_argument("--plot", type=Path, help="draw the results to this file; needs matplotlib")
    args = parser.parse_args()

    episodes = [events for path in args.traces for events in iter_episodes(path, args.window, args.stride)]
    percents: dict[str, dict[str, float]] = {}
    print("| Hosts | Policy | vCPUs refused, % |\n|---|---|---|")
    for hosts in args.hosts:
        fleets = [
            Fleet(list_minimal_hosts(events, parse_host_sizes(hosts)), args.split_mb) for events in episodes
        ]
        for policy in args.policies:
            percent = fmean(measure_refusals(*pair, policy) for pair in zip(episodes, fleets, strict=True))
            percents.setdefault(policy, {})[hosts] = percent
            print(f"| {hosts} | {policy} | {percent:.3f} |", flush=True)
    if args.plot:
        plot_refusals(percents, args.plot)


if __name__ == "__main__":
    main()
