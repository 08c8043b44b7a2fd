"""The fleet's NUMA nodes, as a topology per host and as arrays over all hosts."""

from collections.abc import Mapping

import numpy as np

from steelyard.engine.state.columns import Column, Rows, grow_column
from steelyard.engine.state.numa_topology import HostTopology, NodeState
from steelyard.engine.state.records import HostSpec
from steelyard.messages.numa import NumaNodeView

_SUMMARY_LENGTH = 6


class NumaTable:
    """`free_small_mb` is each topology's attribute of that name, and infinite for other hosts."""

    def __init__(self) -> None:
        self.topologies: dict[int, HostTopology] = {}
        self.huge_page_rows: set[int] = set()
        self.node_counts: Column = np.zeros(0)
        self.free_small_mb: Column = np.zeros(0)
        # Axes: the values of `_summarize_node`, node, host. Updated on demand.
        self._node_summaries: Column = np.zeros((0, 0, 0))
        self._max_node_count = 0
        self._stale_rows: set[int] = set()

    def grow_columns(self, size: int) -> None:
        self.node_counts = grow_column(self.node_counts, size)
        self.free_small_mb = grow_column(self.free_small_mb, size, np.inf)

    def update_host(self, row: int, spec: HostSpec, counters: Mapping[str, int]) -> bool:
        """Rebuild the host's topology. Return whether the fleet gained or lost NUMA or huge pages."""
        if not spec.numa_nodes and row not in self.topologies:
            return False
        old_features = bool(self.topologies), bool(self.huge_page_rows)
        self.topologies.pop(row, None)
        self.huge_page_rows.discard(row)
        self.node_counts[row], self.free_small_mb[row] = len(spec.numa_nodes), np.inf
        self._stale_rows.add(row)
        if spec.numa_nodes:
            self._max_node_count = max(self._max_node_count, len(spec.numa_nodes))
            vcpu_ratio, memory_ratio = (
                spec.inventory[name].allocation_ratio if name in spec.inventory else 1.0
                for name in ("VCPU", "MEMORY_MB")
            )
            topology = self.topologies[row] = HostTopology(spec.numa_nodes, vcpu_ratio, memory_ratio)
            if "PCPU" in spec.inventory:
                topology.unpinned_pcpus = spec.inventory["PCPU"].used
            if topology.free_small_mb < np.inf:
                self.huge_page_rows.add(row)
            self.add_usage(row, counters, 1)
        return old_features != (bool(self.topologies), bool(self.huge_page_rows))

    def add_usage(self, row: int, amounts: Mapping[str, int], sign: int) -> None:
        """Add (`sign` 1) or subtract (-1) `amounts` of the host's counters."""
        if topology := self.topologies.get(row):
            topology.add_usage(amounts, sign)
            self.free_small_mb[row] = topology.free_small_mb
            self._stale_rows.add(row)

    def build_views(self, row: int) -> list[NumaNodeView]:
        return [node.build_view() for node in self.topologies[row].nodes] if row in self.topologies else []

    def get_node_summaries(self, rows: Rows) -> Column:
        """Return the values of `_summarize_node` by value, node and host; -1 where there is no node."""
        dimensions = (_SUMMARY_LENGTH, self._max_node_count, len(self.node_counts))
        if self._node_summaries.shape != dimensions:
            self._node_summaries, self._stale_rows = np.full(dimensions, -1.0), set(self.topologies)
        for row in self._stale_rows:
            self._node_summaries[:, :, row] = -1
            if topology := self.topologies.get(row):
                self._node_summaries.T[row, : len(topology.nodes)] = [*map(_summarize_node, topology.nodes)]
        self._stale_rows.clear()
        return self._node_summaries.take(rows, axis=2)


def _summarize_node(node: NodeState) -> tuple[int, ...]:
    """Return the free VCPU, PCPU, small and huge MiB; then the most VCPU and whole-core PCPU of one guest."""
    huge_mb = (free_mb for size_kb, free_mb in node.free_pages_mb.items() if size_kb != node.small_page_kb)
    return (
        max(node.free["VCPU"], 0),
        node.free_cpu_mask.bit_count(),
        max(node.free_pages_mb.get(node.small_page_kb, 0) + node.overcommit_mb, 0),
        max([0, *huge_mb]),
        max(min(node.shared_cpu_count, node.free["VCPU"]), 0),
        node.count_whole_core_cpus(),
    )
