"""One host's NUMA nodes and their free capacity. A set of CPUs is a bitmask of their ids."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache

from steelyard.engine.state.numa_counters import (
    NODE_SUFFIX,
    OVERLAPPING_MEMORY,
    PAGES_SUFFIX,
    PINNED_PCPUS,
    build_node_counter_name,
    build_page_counter_name,
    build_pin_counter_name,
    compute_numa_usage,
    parse_counter_name,
)
from steelyard.messages.numa import NumaNode, NumaNodeView, NumaUse
from steelyard.messages.reports import Inventory

# The classes that a request divides over its nodes.
DIVIDED_CLASSES = ("VCPU", "PCPU", "MEMORY_MB")
# Base pages are 4, 16 or 64 KiB, depending on the architecture.
MAX_SMALL_PAGE_KB = 64


def build_cpu_mask(cpus: Iterable[int]) -> int:
    return sum(1 << cpu for cpu in set(cpus))


def list_cpus(cpu_mask: int) -> list[int]:
    """Return the ids in `cpu_mask`, in ascending order."""
    cpus = []
    while cpu_mask:
        lowest_bit = cpu_mask & -cpu_mask
        cpus.append(lowest_bit.bit_length() - 1)
        cpu_mask ^= lowest_bit
    return cpus


def compute_small_page_mb(usage: Mapping[str, int]) -> int:
    """Return the MiB that a host's counters `usage` hold outside huge pages."""
    small_mb = usage.get("MEMORY_MB", 0) + usage.get(OVERLAPPING_MEMORY, 0)
    for name, amount in usage.items():
        if name.endswith("#" + PAGES_SUFFIX) and int(parse_counter_name(name)[2]) > MAX_SMALL_PAGE_KB:
            small_mb -= amount
    return small_mb


def compute_excess_totals(
    usage: Mapping[str, int], other: Mapping[str, int], excess: Mapping[str, int]
) -> dict[str, int]:
    """Return what to add to `excess`, the counters of `usage` beyond `other`.

    Small pages and unpinned PCPU are differences of counters, so their excess is not that of the counters.
    """
    small_mb = max(compute_small_page_mb(usage) - compute_small_page_mb(other), 0)
    totals = {OVERLAPPING_MEMORY: small_mb - compute_small_page_mb(excess)}
    if PINNED_PCPUS in usage or PINNED_PCPUS in other:
        counts = [amounts.get("PCPU", 0) - amounts.get(PINNED_PCPUS, 0) for amounts in (usage, other, excess)]
        totals[PINNED_PCPUS] = counts[2] - max(counts[0] - counts[1], 0)
    return totals


class NodeState:
    """One node's capacity, and what is free of it. Free amounts are negative if it is over-full.

    `capacity` and `free` have VCPU and the attached classes. `pages_mb` and `free_pages_mb` are by page
    size in KiB, largest first. `overcommit_mb` is what the MEMORY_MB ratio adds to the small pages.
    `core_masks` has the dedicated threads of each core that has several.
    """

    __slots__ = (
        "_sizes_by_request",
        "capacity",
        "core_masks",
        "dedicated_mask",
        "free",
        "free_cpu_mask",
        "free_pages_mb",
        "id",
        "overcommit_mb",
        "pages_mb",
        "shared_cpu_count",
        "small_page_kb",
    )

    def __init__(self, node: NumaNode, small_page_kb: int, vcpu_ratio: float, memory_ratio: float) -> None:
        self.id, self.small_page_kb, self.shared_cpu_count = node.id, small_page_kb, len(node.shared_cpus)
        self.capacity = {name: total for name, total in node.resources.items() if name not in DIVIDED_CLASSES}
        self.capacity["VCPU"] = _apply_ratio(self.shared_cpu_count, vcpu_ratio)
        self.free = self.capacity.copy()
        self.dedicated_mask = self.free_cpu_mask = build_cpu_mask(node.dedicated_cpus)
        core_masks = (build_cpu_mask(core) & self.dedicated_mask for core in node.siblings)
        self.core_masks = tuple(sorted(mask for mask in core_masks if mask.bit_count() > 1))
        self.pages_mb = dict(sorted(((int(size), mb) for size, mb in node.memory_mb.items()), reverse=True))
        self.free_pages_mb = self.pages_mb.copy()
        small_mb = self.pages_mb.get(small_page_kb, 0)
        self.overcommit_mb = _apply_ratio(small_mb, memory_ratio) - small_mb
        self._sizes_by_request = _map_page_requests(tuple(self.pages_mb), small_page_kb)

    def list_page_sizes(self, requested: str | int | None) -> tuple[int, ...]:
        """Return the page sizes in KiB that a request's `page_size` accepts, largest first."""
        return self._sizes_by_request.get(requested, ())

    def count_whole_core_cpus(self) -> int:
        """Return the number of CPUs in the wholly free cores that have several threads."""
        return sum(core.bit_count() for core in self.core_masks if core & self.free_cpu_mask == core)

    def build_view(self) -> NumaNodeView:
        pinned_cpus = list_cpus(self.dedicated_mask & ~self.free_cpu_mask)
        used_pages_mb = {str(size): mb - self.free_pages_mb[size] for size, mb in self.pages_mb.items()}
        used = {name: total - self.free[name] for name, total in self.capacity.items()}
        memory_mb = sum(self.pages_mb.values()) + self.overcommit_mb
        return NumaNodeView(
            id=self.id,
            capacity=self.capacity | {"PCPU": self.dedicated_mask.bit_count(), "MEMORY_MB": memory_mb},
            used=used | {"PCPU": len(pinned_cpus), "MEMORY_MB": sum(used_pages_mb.values())},
            pinned_cpus=pinned_cpus,
            pages_mb={str(size): mb for size, mb in self.pages_mb.items()},
            used_pages_mb=used_pages_mb,
        )


class HostTopology:
    """The `nodes` of a host whose VCPU and MEMORY_MB inventories have the given allocation ratios.

    `free_small_mb` is what all small-page instances together may still take; it is infinite on a
    host without huge pages. `unpinned_pcpus` is the allocated PCPU whose pins are unknown.
    """

    __slots__ = (
        "_pin_by_counter",
        "_pin_counts",
        "attached_classes",
        "free_small_mb",
        "node_by_id",
        "nodes",
        "small_page_kb",
        "unpinned_pcpus",
    )

    def __init__(self, nodes: Sequence[NumaNode], vcpu_ratio: float = 1.0, memory_ratio: float = 1.0) -> None:
        self.small_page_kb = min((int(size) for node in nodes for size in node.memory_mb), default=0)
        self.nodes = [
            NodeState(node, self.small_page_kb, vcpu_ratio, memory_ratio)
            for node in sorted(nodes, key=lambda node: node.id)
        ]
        self.node_by_id = {node.id: node for node in self.nodes}
        self.attached_classes = frozenset(name for node in self.nodes for name in node.capacity) - {"VCPU"}
        small_mb = sum(node.pages_mb.get(self.small_page_kb, 0) for node in self.nodes)
        has_huge_pages = small_mb < sum(sum(node.pages_mb.values()) for node in self.nodes)
        self.free_small_mb: float = _apply_ratio(small_mb, memory_ratio) if has_huge_pages else math.inf
        self.unpinned_pcpus = 0
        self._pin_by_counter = {
            build_pin_counter_name(cpu): (self.node_by_id[node.id], cpu)
            for node in nodes
            for cpu in node.dedicated_cpus
        }
        self._pin_counts: dict[str, int] = {}

    def add_uses(self, uses: Sequence[NumaUse], sign: int = 1) -> None:
        """Allocate (`sign` 1) or free (-1) the `uses` of one instance."""
        self.add_usage(compute_numa_usage(uses, 0), sign)
        self.free_small_mb -= sign * sum(use.resources.get("MEMORY_MB", 0) for use in uses)

    def add_usage(self, amounts: Mapping[str, int], sign: int) -> None:
        """Add `sign` x `amounts` to the host's counters. Those of unknown nodes and CPUs affect no node."""
        for name, amount in amounts.items():
            if pin := self._pin_by_counter.get(name):
                # Reports may pin one CPU twice.
                old_count = self._pin_counts.get(name, 0)
                count = self._pin_counts[name] = old_count + sign * amount
                if (old_count > 0) != (count > 0):
                    pin[0].free_cpu_mask ^= 1 << pin[1]
            elif name[0] != "#":
                self._add_to_counter(name, sign * amount)

    def iter_free_counters(self) -> Iterator[tuple[str, int]]:
        """Yield the name and free amount of each per-CPU and per-node counter, without memory overcommit."""
        for name in self._pin_by_counter:
            yield name, 1 - self._pin_counts.get(name, 0)
        for node in self.nodes:
            for size_kb, free_mb in node.free_pages_mb.items():
                yield build_page_counter_name(node.id, size_kb), free_mb
            for resource_class, free in node.free.items():
                yield build_node_counter_name(node.id, resource_class), free

    def _add_to_counter(self, name: str, amount: int) -> None:
        suffix, number, detail = parse_counter_name(name)
        if suffix == PAGES_SUFFIX:
            page_size_kb = max(int(detail), self.small_page_kb)
            if page_size_kb != self.small_page_kb:
                self.free_small_mb += amount
            if (node := self.node_by_id.get(number)) and page_size_kb in node.free_pages_mb:
                node.free_pages_mb[page_size_kb] -= amount
        elif suffix == NODE_SUFFIX:
            if (node := self.node_by_id.get(number)) and detail in node.free:
                node.free[detail] -= amount
        elif name == PINNED_PCPUS:
            self.unpinned_pcpus -= amount
        elif name == "PCPU":
            self.unpinned_pcpus += amount
        elif name in ("MEMORY_MB", OVERLAPPING_MEMORY):
            self.free_small_mb -= amount


@lru_cache(maxsize=256)
def _map_page_requests(
    sizes_kb: tuple[int, ...], small_page_kb: int
) -> dict[str | int | None, tuple[int, ...]]:
    small = tuple(size_kb for size_kb in sizes_kb if size_kb == small_page_kb)
    large = tuple(size_kb for size_kb in sizes_kb if size_kb != small_page_kb)
    return {
        None: small,
        "small": small,
        "large": large,
        "any": sizes_kb,
        **{size: (size,) for size in sizes_kb},
    }


def _apply_ratio(amount: int, ratio: float) -> int:
    return Inventory(amount, allocation_ratio=ratio).capacity
