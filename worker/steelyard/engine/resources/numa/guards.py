"""The commit guards that keep a NUMA claim valid however workers race."""

from collections.abc import Sequence

from steelyard.engine.resources.numa.guest import GuestTopology
from steelyard.engine.resources.numa.nodes import get_available_mb
from steelyard.engine.state.numa_counters import (
    OVERLAPPING_MEMORY,
    build_node_counter_name,
    build_page_counter_name,
    build_pin_counter_name,
)
from steelyard.engine.state.numa_topology import HostTopology, build_cpu_mask, list_cpus
from steelyard.engine.state.transaction import Transaction
from steelyard.messages import limits
from steelyard.messages.numa import NumaUse


def guard_node_uses(
    transaction: Transaction, host_key: str, host: HostTopology, guest: GuestTopology, uses: Sequence[NumaUse]
) -> None:
    """Guard each pinned CPU, and the amounts that `uses` take from each node."""
    for guest_node, use in zip(guest.nodes, uses, strict=True):
        node, cpus = host.node_by_id[use.node], list(use.pinned_cpus)
        if guest_node.requires_siblings:
            pinned_mask = build_cpu_mask(cpus)
            # A core of which it takes only some threads must still be wholly free.
            cpus += list_cpus(sum(core for core in node.core_masks if core & pinned_mask) & ~pinned_mask)
        for cpu in cpus:
            transaction.guard_counter(host_key, build_pin_counter_name(cpu), allow_decrease=True)
        for name, amount in use.resources.items():
            if name == "MEMORY_MB" and use.page_size_kb:
                counter = build_page_counter_name(node.id, use.page_size_kb)
                free = get_available_mb(node, guest_node, use.page_size_kb)
            elif name != "PCPU":
                counter, free = build_node_counter_name(node.id, name), node.free[name]
            else:
                continue
            transaction.guard_counter(host_key, counter, max_increase=free - amount, allow_decrease=True)


def guard_small_pages(transaction: Transaction, host_key: str, host: HostTopology, small_mb: int) -> None:
    """Guard the host-wide limit on small pages, whose usage is MEMORY_MB minus the huge pages in use."""
    max_increase = int(host.free_small_mb) - small_mb
    transaction.guard_counter(host_key, "MEMORY_MB", max_increase=max_increase, allow_decrease=True)
    transaction.guard_counter(host_key, OVERLAPPING_MEMORY, allow_decrease=True)
    for node in host.nodes:
        for size_kb, free_mb in node.free_pages_mb.items():
            if size_kb != host.small_page_kb and free_mb < node.pages_mb[size_kb]:
                counter = build_page_counter_name(node.id, size_kb)
                transaction.guard_counter(host_key, counter, max_increase=limits.AMOUNT)
