"""Fits one guest node to one host node."""

from math import ceil

from steelyard.engine.resources.numa.guest import GuestNode
from steelyard.engine.state.numa_topology import NodeState, list_cpus
from steelyard.messages import limits
from steelyard.messages.numa import NumaUse


def find_shortage(node: NodeState, guest_node: GuestNode) -> str | None:
    """Return the first of VCPU, PCPU and MEMORY_MB that `node` lacks for `guest_node`, or None."""
    if (vcpus := guest_node.vcpus) and (vcpus > node.shared_cpu_count or vcpus > node.free["VCPU"]):
        return "VCPU"
    if guest_node.pcpus + guest_node.has_emulator_cpu > node.free_cpu_mask.bit_count() or (
        guest_node.requires_siblings and guest_node.pcpus > node.count_whole_core_cpus()
    ):
        return "PCPU"
    if guest_node.memory_mb and select_page_size(node, guest_node) is None:
        return "MEMORY_MB"
    return None


def fit_node(node: NodeState, guest_node: GuestNode) -> NumaUse | None:
    """Return the pages and CPUs that `guest_node` would take on `node`, or None. Ignores `attached`."""
    return None if find_shortage(node, guest_node) else build_node_use(node, guest_node)


def build_node_use(node: NodeState, guest_node: GuestNode) -> NumaUse:
    """Return the result of `fit_node` for a `node` that is known to fit."""
    pinned_mask, emulator_cpu = _select_cpus(node, node.free_cpu_mask, guest_node)
    resources = {}
    if guest_node.vcpus:
        resources["VCPU"] = guest_node.vcpus
    if pinned_mask:
        resources["PCPU"] = pinned_mask.bit_count()
    if guest_node.memory_mb:
        resources["MEMORY_MB"] = guest_node.memory_mb
    page_size_kb = select_page_size(node, guest_node) if guest_node.memory_mb else None
    return NumaUse(node.id, resources, page_size_kb, tuple(list_cpus(pinned_mask)), emulator_cpu)


def count_node_fits(node: NodeState, guest_node: GuestNode) -> int:
    """Return how many times `guest_node` fits on `node`, one after another. Ignores `attached`."""
    count = limits.INSTANCES_PER_HOST
    if guest_node.vcpus:
        if guest_node.vcpus > node.shared_cpu_count:
            return 0
        count = min(count, node.free["VCPU"] // guest_node.vcpus)
    if pin_count := guest_node.pcpus + guest_node.has_emulator_cpu:
        count = min(count, node.free_cpu_mask.bit_count() // pin_count)
    if guest_node.memory_mb:
        sizes_kb = node.list_page_sizes(guest_node.page_size)
        count = min(count, sum([_count_page_fits(node, guest_node, size_kb) for size_kb in sizes_kb]))
    if guest_node.requires_siblings and guest_node.pcpus:
        free_mask = node.free_cpu_mask
        thread_counts = [core.bit_count() for core in _list_whole_cores(node, free_mask)]
        if len(set(thread_counts)) == 1:
            return max(min(count, len(thread_counts) // ceil(guest_node.pcpus / thread_counts[0])), 0)
        for placed_count in range(count):
            if sum(core.bit_count() for core in _list_whole_cores(node, free_mask)) < guest_node.pcpus:
                return placed_count
            free_mask ^= _select_cpus(node, free_mask, guest_node)[0]
    return max(count, 0)


def select_page_size(node: NodeState, guest_node: GuestNode) -> int | None:
    """Return the largest page size in KiB that `guest_node` accepts and `node` has enough of, or None."""
    for size_kb in node.list_page_sizes(guest_node.page_size):
        if _count_page_fits(node, guest_node, size_kb) > 0:
            return size_kb
    return None


def get_available_mb(node: NodeState, guest_node: GuestNode, size_kb: int) -> int:
    """Return the MiB in pages of `size_kb` that instances like `guest_node` may still take together."""
    return node.free_pages_mb[size_kb] + (node.overcommit_mb if guest_node.may_overcommit_memory else 0)


def _count_page_fits(node: NodeState, guest_node: GuestNode, size_kb: int) -> int:
    memory_mb = guest_node.memory_mb
    if memory_mb > node.pages_mb[size_kb] or memory_mb * 1024 % size_kb:
        return 0
    return max(get_available_mb(node, guest_node, size_kb), 0) // memory_mb


def _list_whole_cores(node: NodeState, free_mask: int) -> list[int]:
    return [core for core in node.core_masks if core & free_mask == core]


def _select_cpus(node: NodeState, free_mask: int, guest_node: GuestNode) -> tuple[int, int | None]:
    """Return the mask of the CPUs in `free_mask` to pin, and the emulator's CPU among them."""
    pinned_mask = _take_cpus(node, free_mask, guest_node.pcpus, guest_node.requires_siblings)
    if not guest_node.has_emulator_cpu:
        return pinned_mask, None
    emulator_mask = _take_cpus(node, free_mask ^ pinned_mask, 1, False)
    return pinned_mask | emulator_mask, emulator_mask.bit_length() - 1


def _take_cpus(node: NodeState, free_mask: int, count: int, requires_siblings: bool) -> int:
    """Return a mask of `count` CPUs: whole cores first, then single threads, splitting a core last."""
    taken_mask, whole_cores = 0, []
    for core in node.core_masks:
        if not count:
            return taken_mask
        if core & free_mask == core:
            if core.bit_count() <= count:
                taken_mask |= core
                count -= core.bit_count()
            else:
                whole_cores.append(core)
    if count and not requires_siblings:
        single_mask = free_mask & ~taken_mask & ~sum(whole_cores)
        siblings = (core & single_mask for core in node.core_masks) if count > 1 else ()
        whole_cores[:0] = [*(mask for mask in siblings if mask.bit_count() > 1), single_mask]
    for candidate_mask in whole_cores:
        remaining_mask = candidate_mask & ~taken_mask
        while count and remaining_mask:
            taken_mask |= remaining_mask & -remaining_mask
            remaining_mask &= remaining_mask - 1
            count -= 1
    return taken_mask
