"""The cached state of one compute node, from Nova's database and from Placement."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec import Struct

from steelyard.nova.cell_claims import CellClaim, apply_cell_claim
from steelyard.nova.pci import PciPool, PoolKey, get_pool_key
from steelyard.nova.placement_client import Allocations, Provider
from steelyard.openstack.host_cells import HostCell
from steelyard.openstack.request_spec import Aggregate, Flavor


class ComputeNode(Struct, frozen=True, kw_only=True):
    """A row of `compute_nodes`, under the names that `capabilities:` extra specs use."""

    uuid: str
    cell_uuid: str
    host: str
    hypervisor_hostname: str
    hypervisor_type: str = ""
    hypervisor_version: int = 0
    host_ip: str | None = None
    cpu_info: str = ""
    supported_instances: list[list[str]] = []
    vcpus_total: int
    vcpus_used: int = 0
    total_usable_ram_mb: int
    free_ram_mb: int
    total_usable_disk_gb: int
    free_disk_mb: int
    disk_mb_used: int = 0
    cpu_allocation_ratio: float = 1.0
    ram_allocation_ratio: float = 1.0
    disk_allocation_ratio: float = 1.0
    stats: dict[str, Any] = {}
    metrics: dict[str, float] = {}
    pci_pools: list[PciPool] = []
    numa_cells: tuple[HostCell, ...] = ()

    @property
    def is_bare_metal(self) -> bool:
        """Whether its provider has only a custom resource class."""
        return self.hypervisor_type == "ironic" or not self.total_usable_ram_mb

    def get_statistic(self, name: str) -> int:
        return int(self.stats.get(name, 0))

    def get_usage(self) -> tuple[int, ...]:
        """Return the fields that change when an instance is added or removed."""
        return self.vcpus_used, self.free_ram_mb, self.disk_mb_used, self.vcpus_total

    def get_free_hardware(self) -> Counter[str]:
        """Return the free amounts in the units of `HardwareClaim.size`."""
        return Counter(
            memory_mb=sum(cell.memory - cell.memory_usage for cell in self.numa_cells),
            devices=sum(pool["count"] for pool in self.pci_pools),
        )


class HardwareClaim(NamedTuple):
    """The NUMA cells and PCI devices of a claim."""

    cells: tuple[CellClaim, ...]
    device_counts: dict[PoolKey, int]

    @property
    def size(self) -> Counter[str]:
        return +Counter(
            memory_mb=sum(cell.guest_cell.memory for cell in self.cells),
            devices=sum(self.device_counts.values()),
        )


@dataclass
class Claim:
    """A claim that the node's row does not show yet. `claimed_at` is set once Placement commits it."""

    allocations: Allocations
    flavor: Flavor
    hardware: HardwareClaim | None = None
    claimed_at: float | None = None


@dataclass(eq=False)
class HostState:
    node: ComputeNode
    # Whether its service is enabled and up.
    is_active: bool = False
    # Whether the API database knows its cell. Until then the conductor cannot build there.
    is_mapped: bool = False
    aggregates: list[Aggregate] = field(default_factory=list)
    # Its provider tree in Placement. Empty if the tree is full or has not been fetched.
    providers: dict[str, Provider] = field(default_factory=dict)
    claims: dict[str, Claim] = field(default_factory=dict)
    # Hardware usage that the node has reported, and that no claim has been matched with yet.
    unmatched_usage: Counter[str] = field(default_factory=Counter)

    @property
    def numa_cells(self) -> tuple[HostCell, ...]:
        """The node's cells, with the claims added."""
        cells = {cell.id: cell for cell in self.node.numa_cells}
        for claim in self.claims.values():
            for cell_claim in claim.hardware.cells if claim.hardware else ():
                if cell := cells.get(cell_claim.cell_id):
                    cells[cell.id] = apply_cell_claim(cell, cell_claim)
        return tuple(cells.values())

    @property
    def pci_pools(self) -> list[PciPool]:
        """The node's pools, less the claims."""
        claimed_counts: Counter[PoolKey] = Counter()
        for claim in self.claims.values():
            claimed_counts.update(claim.hardware.device_counts if claim.hardware else ())
        if not claimed_counts:
            return self.node.pci_pools
        return [
            pool | {"count": max(pool["count"] - claimed_counts[get_pool_key(pool)], 0)}
            for pool in self.node.pci_pools
        ]

    def has_inventory(self, resource_class: str) -> bool:
        return any(resource_class in provider.resources for provider in self.providers.values())

    def list_hardware_claims(self) -> list[tuple[str, HardwareClaim]]:
        """Return the committed claims that have NUMA cells or PCI devices, by instance, oldest first."""
        return [
            (instance, claim.hardware)
            for instance, claim in self.claims.items()
            if claim.hardware and claim.claimed_at is not None
        ]

    def delete_reported_claims(self, new_usage: Counter[str]) -> None:
        """Delete the hardware claims that account for `new_usage`, the growth in the node's row.

        The row names no instances, so claims are matched by size: an exact match first, then the oldest.
        """
        usage = self.unmatched_usage + new_usage
        for instance, hardware in sorted(self.list_hardware_claims(), key=lambda item: item[1].size != usage):
            if hardware.size <= usage:
                usage -= hardware.size
                del self.claims[instance]
        self.unmatched_usage = usage

    @property
    def nodename(self) -> str:
        return self.node.hypervisor_hostname

    @property
    def vcpus_used(self) -> int:
        return self.node.vcpus_used + sum(claim.flavor.vcpus for claim in self.claims.values())

    @property
    def free_ram_mb(self) -> int:
        return self.node.free_ram_mb - sum(claim.flavor.memory_mb for claim in self.claims.values())

    @property
    def free_disk_mb(self) -> int:
        flavors = [claim.flavor for claim in self.claims.values()]
        return self.node.free_disk_mb - 1024 * sum(
            (flavor.root_gb or 0) + (flavor.ephemeral_gb or 0) for flavor in flavors
        )

    @property
    def num_instances(self) -> int:
        return self.node.get_statistic("num_instances") + len(self.claims)

    @property
    def num_io_ops(self) -> int:
        return self.node.get_statistic("io_workload") + len(self.claims)

    def get_metadata_values(self, key: str) -> list[str]:
        """Return the value of `key` in each of the host's aggregates."""
        return [
            aggregate.metadata[key]
            for aggregate in self.aggregates
            if aggregate.metadata and key in aggregate.metadata
        ]

    def get_metadata_items(self, key: str) -> set[str]:
        """Return the items of those values, each parsed as a comma-separated list."""
        return {item.strip() for value in self.get_metadata_values(key) for item in value.split(",")}

    def get_metadata_keys(self) -> set[str]:
        return {key for aggregate in self.aggregates for key in aggregate.metadata or ()}

    def get_free_capacity(self) -> Counter[tuple[str, str]]:
        """Return the free amount by (provider, resource class), less the claims in flight."""
        pending = (claim.allocations for claim in self.claims.values() if claim.claimed_at is None)
        free_capacity = compute_free_capacity(self.providers)
        free_capacity.subtract(sum_allocations(pending))
        return free_capacity

    def update_usage(self, allocations: Allocations, sign: int) -> None:
        for (uuid, name), amount in sum_allocations([allocations]).items():
            if uuid in self.providers and (usage := self.providers[uuid].resources.get(name)):
                usage.used = max(usage.used + sign * amount, 0)


def compute_free_capacity(providers: dict[str, Provider]) -> Counter[tuple[str, str]]:
    return Counter(
        {
            (uuid, name): usage.capacity - usage.used
            for uuid, provider in providers.items()
            for name, usage in provider.resources.items()
        }
    )


def sum_allocations(claims: Iterable[Allocations]) -> Counter[tuple[str, str]]:
    total: Counter[tuple[str, str]] = Counter()
    for allocations in claims:
        for uuid, allocation in allocations.items():
            for name, amount in allocation.resources.items():
                total[uuid, name] += amount
    return total


def fits_capacity(allocations: Allocations, free_capacity: Counter[tuple[str, str]]) -> bool:
    return all(amount <= free_capacity[key] for key, amount in sum_allocations([allocations]).items())
