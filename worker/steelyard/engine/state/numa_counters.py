"""The counters that NUMA usage adds to a host. Each name ends in a suffix that identifies its kind."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

from steelyard.messages.numa import NumaUse

PIN_SUFFIX, PAGES_SUFFIX, NODE_SUFFIX, TOTAL_SUFFIX = ("pin", "pages", "node", "numa")
# The part of the host's PCPU counter whose pins are known.
PINNED_PCPUS = f"pinned_pcpus#{TOTAL_SUFFIX}"
# Memory held in two kinds of pages but counted once in MEMORY_MB, as in a resize in place or a preemption.
OVERLAPPING_MEMORY = f"overlapping_mb#{TOTAL_SUFFIX}"


@lru_cache(maxsize=8_192)
def build_pin_counter_name(cpu: int) -> str:
    return f"{cpu}#{PIN_SUFFIX}"


def build_page_counter_name(node_id: int, page_size_kb: int | None) -> str:
    return f"{node_id}:{page_size_kb or 0}#{PAGES_SUFFIX}"


def build_node_counter_name(node_id: int, resource_class: str) -> str:
    return f"{node_id}:{resource_class}#{NODE_SUFFIX}"


@lru_cache(maxsize=16_384)
def parse_counter_name(name: str) -> tuple[str, int, str]:
    """Return the suffix, the node id, and the page size or class of a per-node counter."""
    prefix, _, suffix = name.rpartition("#")
    if suffix not in (PAGES_SUFFIX, NODE_SUFFIX):
        return "", 0, ""
    number, _, detail = prefix.partition(":")
    return suffix, int(number), detail


def compute_numa_usage(uses: Sequence[NumaUse], pcpu_count: int) -> dict[str, int]:
    """Return the counters of an allocation that holds `uses` and `pcpu_count` PCPU in all."""
    usage = {build_pin_counter_name(cpu): 1 for use in uses for cpu in use.pinned_cpus}
    if usage and pcpu_count:
        usage[PINNED_PCPUS] = min(len(usage), pcpu_count)
    for use in uses:
        for resource_class, amount in use.resources.items():
            if amount and resource_class != "PCPU":
                name = (
                    build_page_counter_name(use.node, use.page_size_kb)
                    if resource_class == "MEMORY_MB"
                    else build_node_counter_name(use.node, resource_class)
                )
                usage[name] = usage.get(name, 0) + amount
    return usage


def compute_merged_totals(*usages: Mapping[str, int]) -> dict[str, int]:
    """Return the totals that are not simply the maximum, when a host holds the larger of all `usages`."""
    totals = {}
    if any(PINNED_PCPUS in usage for usage in usages):
        unpinned_count = max(usage.get("PCPU", 0) - usage.get(PINNED_PCPUS, 0) for usage in usages)
        totals[PINNED_PCPUS] = max(usage.get("PCPU", 0) for usage in usages) - unpinned_count
    if page_counters := {name for usage in usages for name in usage if name.endswith("#" + PAGES_SUFFIX)}:
        bound_mb = sum(max(usage.get(name, 0) for usage in usages) for name in page_counters)
        unbound_mb = max(
            usage.get("MEMORY_MB", 0)
            + usage.get(OVERLAPPING_MEMORY, 0)
            - sum(usage.get(name, 0) for name in page_counters)
            for usage in usages
        )
        overlapping_mb = bound_mb + unbound_mb - max(usage.get("MEMORY_MB", 0) for usage in usages)
        if overlapping_mb > 0:
            totals[OVERLAPPING_MEMORY] = overlapping_mb
    return totals
