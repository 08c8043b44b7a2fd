"""Allocates PCI devices from a compute node's pools, in the order that nova-compute does."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, Self

from steelyard.openstack.request_spec import PciRequest, is_true

# A row of `compute_nodes.pci_stats`: the tags, `numa_node` and the `count` of free devices.
PciPool = dict[str, Any]
PoolKey = tuple[tuple[str, Any], ...]

# Placement has matched these already.
_PLACEMENT_KEYS = {"resource_class", "traits", "rp_uuids"}
_EXPLICIT_ONLY_DEVICE_TYPES = ("type-PF", "vdpa")


class PciRequirement(NamedTuple):
    """A hashable PciRequest. A pool must have all the tags of one of `alternatives`."""

    device_count: int
    alternatives: tuple[tuple[tuple[str, str | None], ...], ...]
    numa_policy: str

    @classmethod
    def from_request(cls, request: PciRequest) -> Self:
        alternatives = tuple(
            tuple(sorted(item for item in tags.items() if item[0] not in _PLACEMENT_KEYS))
            for tags in request.spec
        )
        return cls(request.count, alternatives, request.numa_policy or "legacy")

    def list_values(self, key: str) -> list[str | None]:
        return [value for tags in self.alternatives for name, value in tags if name == key]

    @property
    def is_remote_managed(self) -> bool:
        return any(map(is_true, self.list_values("remote_managed")))


class NumaLocality(NamedTuple):
    """The host NUMA nodes of a guest, and all nodes on the same sockets."""

    node_ids: Collection[int]
    socket_node_ids: Collection[int]


def get_pool_key(pool: PciPool) -> PoolKey:
    return tuple(sorted(item for item in pool.items() if item[0] != "count"))


def allocate_pci_devices(
    pools: Sequence[PciPool],
    requirements: Sequence[PciRequirement],
    providers: Mapping[int, Counter[str]],
    locality: NumaLocality | None = None,
) -> list[int] | None:
    """Return the number of devices to take from each of `pools`, or None if a requirement does not fit.

    `providers` has, by requirement index, the device count on each provider that Placement selected.
    """
    free_counts = [pool["count"] for pool in pools]
    for requirement_index, requirement in enumerate(requirements):
        indices = [
            index for index, pool in enumerate(pools) if free_counts[index] and _has_tags(pool, requirement)
        ]
        if locality:
            indices = _filter_by_locality(indices, pools, free_counts, requirement, locality)
        remaining_count, provider_counts = requirement.device_count, providers.get(requirement_index)
        for index in indices:
            if _is_pool_usable(pools[index], requirement):
                limit = (
                    provider_counts[pools[index].get("rp_uuid", "")] if provider_counts else remaining_count
                )
                taken_count = min(free_counts[index], limit, remaining_count)
                free_counts[index] -= taken_count
                remaining_count -= taken_count
        if remaining_count:
            return None
    return [pool["count"] - free_count for pool, free_count in zip(pools, free_counts, strict=True)]


def _has_tags(pool: PciPool, requirement: PciRequirement) -> bool:
    return any(
        all(_normalize_tag(pool.get(key)) == _normalize_tag(value) for key, value in tags)
        for tags in requirement.alternatives
    )


def _normalize_tag(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _is_pool_usable(pool: PciPool, requirement: PciRequirement) -> bool:
    """Physical functions, vDPA and remote-managed devices serve only the requests that name them."""
    device_type = pool.get("dev_type")
    if device_type in _EXPLICIT_ONLY_DEVICE_TYPES and device_type not in requirement.list_values("dev_type"):
        return False
    return requirement.is_remote_managed or not is_true(pool.get("remote_managed"))


def _filter_by_locality(
    indices: list[int],
    pools: Sequence[PciPool],
    free_counts: list[int],
    requirement: PciRequirement,
    locality: NumaLocality,
) -> list[int]:
    """Return the pools in the narrowest scope that has enough devices and that `numa_policy` allows."""
    nearby_ids = [*locality.node_ids, None]
    wider_scopes: dict[str, list[Collection[int | None]]] = {
        "required": [],
        "socket": [locality.socket_node_ids],
    }
    for node_ids in (locality.node_ids, *wider_scopes.get(requirement.numa_policy, [nearby_ids])):
        scope_indices = [index for index in indices if pools[index].get("numa_node") in node_ids]
        if sum(free_counts[index] for index in scope_indices) >= requirement.device_count:
            return scope_indices
    if requirement.numa_policy != "preferred":
        return []
    return sorted(indices, key=lambda index: pools[index].get("numa_node") not in nearby_ids)
