"""Fits a guest's NUMA topology to a compute node with the engine, under Nova's accounting rules."""

import math
from collections.abc import Callable, Sequence
from itertools import permutations

from steelyard.engine import api as engine
from steelyard.messages.numa import NumaNode, NumaUse
from steelyard.nova.cell_claims import CellClaim, compute_pinned_cpus
from steelyard.openstack.host_cells import HostCell, MemoryPages
from steelyard.openstack.numa_topology import get_page_size
from steelyard.openstack.request_spec import GuestTopology

_SMALL_PAGE_KB = 4
_MAX_REPLAYED_PERMUTATIONS = 5_040

CellSetPredicate = Callable[[frozenset[int]], bool]


def fit_guest(
    cells: Sequence[HostCell],
    topology: GuestTopology,
    cpu_ratio: float,
    ram_ratio: float,
    accepts_cells: CellSetPredicate,
) -> tuple[CellClaim, ...] | None:
    """Return where nova-compute will place each cell of `topology`, or None if it will fail.

    `cells` are in nova-compute's order of preference. `accepts_cells` constrains the set of cell ids.
    """
    first_cell = topology.cells[0]
    cells = [cell for cell in cells if cell.mempages or not first_cell.pagesize]
    if len(cells) < len(topology.cells):
        return None
    host = engine.HostTopology([_build_node(cell) for cell in cells])
    host.free_small_mb = math.inf
    nodes = [host.node_by_id[cell.id] for cell in cells]
    for node, cell in zip(nodes, cells, strict=True):
        _set_free_cpus(node, cell, topology, cpu_ratio)
        _set_free_memory(node, cell, topology, ram_ratio)
    guest_nodes = tuple(
        engine.GuestNode(
            vcpus=len(cell.cpuset),
            pcpus=len(cell.pcpuset),
            memory_mb=cell.memory,
            page_size=get_page_size(cell),
            requires_siblings=cell.cpu_thread_policy in ("require", "isolate"),
            has_emulator_cpu=not index and topology.emulator_threads_policy == "isolate",
        )
        for index, cell in enumerate(topology.cells)
    )
    is_replayed = math.perm(len(nodes), len(guest_nodes)) <= _MAX_REPLAYED_PERMUTATIONS
    # The engine prunes as if more cells never hurt, which Nova's greedy PCI allocation does not guarantee.
    uses = engine.fit_topology(
        host,
        engine.GuestTopology(guest_nodes),
        nodes=nodes,
        accepts_nodes=None if is_replayed else accepts_cells,
    )
    if uses and is_replayed:
        guest_ids = [index if cell.id is None else cell.id for index, cell in enumerate(topology.cells)]
        uses = _replay_compute_search(nodes, list(guest_nodes), guest_ids, accepts_cells)
    if uses is None:
        return None
    claims = tuple(
        CellClaim(use.node, cell, use.page_size_kb, guest_node.has_emulator_cpu)
        for use, cell, guest_node in zip(uses, topology.cells, guest_nodes, strict=True)
    )
    first_host_cell = next(cell for cell in cells if cell.id == claims[0].cell_id)
    # With an isolated emulator, `isolate` may choose a partly used core, which nova-compute cannot record.
    return claims if compute_pinned_cpus(first_host_cell, claims[0]) <= first_host_cell.free_cpus else None


def _list_pages(cell: HostCell) -> Sequence[MemoryPages]:
    pages_per_mb = 1024 // _SMALL_PAGE_KB
    return cell.mempages or [
        MemoryPages(_SMALL_PAGE_KB, cell.memory * pages_per_mb, cell.memory_usage * pages_per_mb)
    ]


def _build_node(cell: HostCell) -> NumaNode:
    memory_mb = {str(pages.size_kb): pages.total * pages.size_kb // 1024 for pages in _list_pages(cell)}
    return NumaNode(cell.id, shared_cpus=cell.cpuset, memory_mb=memory_mb)


def _build_cpu_mask(cpus: Sequence[int] | set[int]) -> int:
    return sum(1 << cpu for cpu in cpus)


def _set_free_cpus(node: engine.NodeState, cell: HostCell, topology: GuestTopology, cpu_ratio: float) -> None:
    node.free["VCPU"] = int(len(cell.cpuset) * cpu_ratio) - cell.cpu_usage
    node.free_cpu_mask = _build_cpu_mask(cell.free_cpus)
    thread_policy = topology.cells[0].cpu_thread_policy
    if thread_policy in ("require", "isolate"):
        # To the engine, the CPUs that the policy allows are one free core.
        usable_cpus = max(cell.iter_pinning_options(thread_policy), key=len, default=[])
        node.core_masks = (_build_cpu_mask(usable_cpus),)
        if thread_policy == "isolate":
            node.free_cpu_mask = _build_cpu_mask([core[0] for core in cell.list_free_cores()])


def _set_free_memory(
    node: engine.NodeState, cell: HostCell, topology: GuestTopology, ram_ratio: float
) -> None:
    """Nova applies `ram_ratio` to a cell's whole memory, and only to guests that have shared CPUs."""
    guest_cell = topology.cells[0]
    counts_used_pages = guest_cell.pagesize or guest_cell.cpu_policy in ("dedicated", "mixed")
    for pages in _list_pages(cell):
        free_count = pages.total - pages.used - pages.reserved if counts_used_pages else pages.total
        free_mb = free_count * pages.size_kb // 1024
        if guest_cell.cpu_policy != "dedicated":
            free_mb = min(free_mb, int(cell.memory * ram_ratio) - cell.memory_usage)
        node.free_pages_mb[pages.size_kb] = free_mb


def _replay_compute_search(
    nodes: Sequence[engine.NodeState],
    guest_nodes: list[engine.GuestNode],
    guest_ids: list[int],
    accepts_cells: CellSetPredicate,
) -> tuple[NumaUse, ...] | None:
    """Return the assignment that nova-compute's search ends with, if that is valid.

    That search is incomplete, because failed attempts leave state behind: a guest cell keeps the first page
    size that fitted, and results are cached under the id of the host cell that it last fitted on. A host
    where the search misses every valid assignment would fail the build. Modifies the two lists.
    """
    cached_results: dict[tuple[int, int], bool] = {}
    # By guest cell: the host cell whose CPUs it is pinned to. A cache hit does not pin it again.
    pinned_nodes: dict[int, engine.NodeState] = {}

    def try_assignment(index: int, node: engine.NodeState) -> bool:
        guest_node, cache_key = guest_nodes[index], (node.id, guest_ids[index])
        if cache_key not in cached_results:
            memory_only = engine.GuestNode(0, 0, guest_node.memory_mb, guest_node.page_size)
            if isinstance(guest_node.page_size, str) and (use := engine.fit_node(node, memory_only)):
                guest_nodes[index] = guest_node._replace(page_size=use.page_size_kb)
            cached_results[cache_key] = engine.fit_node(node, guest_node) is not None
            if cached_results[cache_key] and guest_node.pcpus:
                pinned_nodes[index] = node
        if cached_results[cache_key]:
            guest_ids[index] = node.id
        return cached_results[cache_key]

    for selected in permutations(nodes, len(guest_nodes)):
        if all(try_assignment(index, node) for index, node in enumerate(selected)) and accepts_cells(
            frozenset(node.id for node in selected)
        ):
            uses = tuple(filter(None, map(engine.fit_node, selected, guest_nodes, strict=True)))
            has_stale_pins = any(selected[index] is not node for index, node in pinned_nodes.items())
            return None if has_stale_pins or len(uses) < len(selected) else uses
    return None
