"""NUMATopologyFilter and PciPassthroughFilter: the constraints that Placement does not track."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

from steelyard.nova.host_state import HardwareClaim, HostState
from steelyard.nova.numa_fitting import fit_guest
from steelyard.nova.pci import NumaLocality, PciPool, PciRequirement, allocate_pci_devices, get_pool_key
from steelyard.nova.settings import Settings
from steelyard.openstack.host_cells import HostCell
from steelyard.openstack.request_spec import GuestTopology, NetworkMetadata, RequestSpec


class HardwareRequest(NamedTuple):
    """Equal for all requests of one flavor, image and set of port types, so that results can be cached."""

    topology: GuestTopology | None
    pci_requirements: tuple[PciRequirement, ...]
    network_metadata: NetworkMetadata | None
    packs_cells: bool


def build_hardware_request(spec: RequestSpec, settings: Settings) -> HardwareRequest | None:
    """Return the part of `spec` that the enabled filters check, or None if there is none."""
    topology = spec.numa_topology if "NUMATopologyFilter" in settings.filters else None
    topology = topology if topology and topology.cells else None
    checks_pci = topology or "PciPassthroughFilter" in settings.filters
    requirements = tuple(map(PciRequirement.from_request, spec.list_pci_requests())) if checks_pci else ()
    if not (topology or requirements):
        return None
    return HardwareRequest(topology, requirements, spec.network_metadata, settings.packs_numa_cells)


def has_free_hardware(host: HostState, request: HardwareRequest, counts_claims: bool) -> bool:
    return fit_hardware(host, request, {}, counts_claims=counts_claims) is not None


def fit_hardware(
    host: HostState,
    request: HardwareRequest,
    providers: Mapping[int, Counter[str]],
    *,
    counts_claims: bool = True,
) -> HardwareClaim | None:
    """Return the cells and devices that `request` would take on `host`, or None if it does not fit.

    `providers` is as in `allocate_pci_devices`. `counts_claims` includes claims that are not yet reported.
    """
    node = host.node
    cells, pools = (host.numa_cells, host.pci_pools) if counts_claims else (node.numa_cells, node.pci_pools)

    @cache
    def allocate_devices(cell_ids: frozenset[int]) -> list[int] | None:
        locality = _build_locality(cells, cell_ids) if cell_ids else None
        return allocate_pci_devices(pools, request.pci_requirements, providers, locality)

    def accepts_cells(cell_ids: frozenset[int]) -> bool:
        has_devices = not request.pci_requirements or allocate_devices(cell_ids) is not None
        return has_devices and _has_network_affinity(cells, cell_ids, request.network_metadata)

    cell_claims = (
        fit_guest(
            _sort_cells(cells, pools, request, request.topology),
            request.topology,
            node.cpu_allocation_ratio,
            node.ram_allocation_ratio,
            accepts_cells,
        )
        if request.topology
        else ()
    )
    if cell_claims is None:
        return None
    if (device_counts := allocate_devices(frozenset(claim.cell_id for claim in cell_claims))) is None:
        return None
    return HardwareClaim(
        cell_claims,
        {get_pool_key(pool): count for pool, count in zip(pools, device_counts, strict=True) if count},
    )


def _sort_cells(
    cells: Sequence[HostCell], pools: Sequence[PciPool], request: HardwareRequest, topology: GuestTopology
) -> Sequence[HostCell]:
    """Return `cells` in nova-compute's order: by free PCI devices, then free CPUs, then free memory."""
    if len(cells) <= len(topology.cells):
        return cells
    is_shared = topology.cells[0].cpu_policy in (None, "shared")
    pci_sign, free_sign = -1 if request.pci_requirements else 1, 1 if request.packs_cells else -1
    return sorted(
        cells,
        key=lambda cell: (
            pci_sign * sum(pool["count"] for pool in pools if pool.get("numa_node") == cell.id),
            free_sign * (-cell.cpu_usage if is_shared else len(cell.free_cpus)),
            free_sign * (cell.memory - cell.memory_usage),
        ),
    )


def _build_locality(cells: Sequence[HostCell], cell_ids: frozenset[int]) -> NumaLocality:
    if any(cell.socket is None for cell in cells):
        return NumaLocality(cell_ids, ())
    sockets = {cell.socket for cell in cells if cell.id in cell_ids}
    return NumaLocality(cell_ids, {cell.id for cell in cells if cell.socket in sockets})


def _has_network_affinity(
    cells: Sequence[HostCell], cell_ids: frozenset[int], required: NetworkMetadata | None
) -> bool:
    """Return whether each network of `required` that the host binds to cells is on one of `cell_ids`."""
    if required is None:
        return True
    bound_networks: set[str | None] = set()
    local_networks: set[str | None] = set()
    for cell in cells:
        if cell.network_metadata:
            (local_networks if cell.id in cell_ids else bound_networks).update(cell.network_metadata.networks)
    return bound_networks.isdisjoint(required.networks - local_networks)
