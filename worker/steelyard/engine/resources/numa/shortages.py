"""Determines what a host lacks for a guest that does not fit, for rejections and for prefiltering."""

import numpy as np

from steelyard.engine.resources.numa.fitting import drop_attached_classes, find_nodes, has_perfect_matching
from steelyard.engine.resources.numa.guest import GuestNode, GuestTopology
from steelyard.engine.resources.numa.nodes import find_shortage, get_available_mb
from steelyard.engine.state.columns import Column
from steelyard.engine.state.numa_topology import DIVIDED_CLASSES, HostTopology, NodeState

_MAX_DESCRIBED_NODES = 4


def find_lacking_class(host: HostTopology, guest: GuestTopology) -> str | None:
    """Return the first class that prevents `guest` from fitting on `host`, or None if it fits."""
    shortages = [[find_shortage(node, guest_node) for node in host.nodes] for guest_node in guest.nodes]
    for index, name in enumerate(DIVIDED_CLASSES):
        classes = DIVIDED_CLASSES[: index + 1]
        candidates = [
            [
                node
                for node, shortage in zip(host.nodes, node_shortages, strict=True)
                if shortage not in classes
            ]
            for node_shortages in shortages
        ]
        if not has_perfect_matching(candidates):
            return name
    if find_nodes(host, drop_attached_classes(guest), host.nodes) is None:
        return "MEMORY_MB"
    names = guest.list_attached_classes()
    for index, name in enumerate(names):
        if find_nodes(host, drop_attached_classes(guest, names[: index + 1]), host.nodes) is None:
            return name
    return None


def screen_hosts(node_summaries: Column, guest: GuestTopology) -> Column:
    """Return, per host, 1 + the index in DIVIDED_CLASSES of what it lacks, or 0 if it may fit.

    `node_summaries` is from `NumaTable.get_node_summaries`. The nodes of `guest` must be identical.
    """
    _, pcpus, small_mb, huge_mb, vcpus, whole_core_pcpus = node_summaries
    guest_node = guest.nodes[0]
    if guest_node.page_size in (None, "small"):
        memory_mb = small_mb
    else:
        memory_mb = huge_mb if guest_node.page_size == "large" else np.maximum(small_mb, huge_mb)
    has_vcpus = vcpus >= guest_node.vcpus
    has_cpus = has_vcpus & (pcpus >= guest_node.pcpus + guest_node.has_emulator_cpu)
    if guest_node.requires_siblings:
        has_cpus &= whole_core_pcpus >= guest_node.pcpus
    masks = (has_vcpus, has_cpus, has_cpus & (memory_mb >= guest_node.memory_mb))
    return np.select([mask.sum(axis=0) < len(guest.nodes) for mask in masks], [1.0, 2.0, 3.0])


def describe_nodes(host: HostTopology, guest: GuestTopology) -> str:
    """Return what each node lacks for the largest node of `guest`, such as "node 0 has 1 of 2 PCPU"."""
    guest_node = max(
        guest.nodes, key=lambda node: (node.pcpus + node.has_emulator_cpu + node.vcpus, node.memory_mb)
    )
    phrases = [
        f"node {node.id} has {shortage}"
        for node in host.nodes
        if (shortage := _describe_shortage(host, node, guest, guest_node))
    ]
    if len(phrases) > _MAX_DESCRIBED_NODES:
        phrases[_MAX_DESCRIBED_NODES:] = ["..."]
    if not phrases and host.free_small_mb < guest.memory_mb:
        return f"all nodes together have {max(host.free_small_mb, 0):,} MB of small pages free"
    return "; ".join(phrases) or "the nodes with enough CPUs and memory lack the devices"


def _describe_shortage(
    host: HostTopology, node: NodeState, guest: GuestTopology, guest_node: GuestNode
) -> str | None:
    match find_shortage(node, guest_node):
        case "VCPU":
            return f"{max(min(node.shared_cpu_count, node.free['VCPU']), 0)} of {guest_node.vcpus} VCPU"
        case "PCPU" if guest_node.requires_siblings and node.count_whole_core_cpus() < guest_node.pcpus:
            return f"{node.count_whole_core_cpus()} of {guest_node.pcpus} PCPU in free multi-thread cores"
        case "PCPU":
            return (
                f"{node.free_cpu_mask.bit_count()} of {guest_node.pcpus + guest_node.has_emulator_cpu} PCPU"
            )
        case "MEMORY_MB":
            return _describe_memory_shortage(node, guest_node)
    for name, amount in guest_node.attached + guest.attached:
        if name in host.attached_classes and (free := max(node.free.get(name, 0), 0)) < amount:
            return f"{free:,} of {amount:,} {name}"
    return None


def _describe_memory_shortage(node: NodeState, guest_node: GuestNode) -> str:
    pages = [
        (min(get_available_mb(node, guest_node, size_kb), node.pages_mb[size_kb]), size_kb)
        for size_kb in node.list_page_sizes(guest_node.page_size)
    ]
    if not pages:
        page_size = guest_node.page_size or "small"
        return f"no {page_size:,} KiB pages" if isinstance(page_size, int) else f"no {page_size} pages"
    free_mb, size_kb = max(pages)
    if free_mb >= guest_node.memory_mb:
        return f"{size_kb:,} KiB pages, of which {guest_node.memory_mb:,} MB is not a multiple"
    return f"{max(free_mb, 0):,} of {guest_node.memory_mb:,} MB in {size_kb:,} KiB pages"
