"""Mirrors the host cache into the engine, which filters and weighs it.

Nova weighs what compute nodes report, but allocates from Placement. So each host has two inventories:
the plain classes, which only weighers read, and Placement's under a prefix, which requests consume.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from steelyard.engine.api import WEIGHERS, Engine, HostRanking, SelectionConstraints
from steelyard.messages.placing import Ask, GroupPolicy
from steelyard.messages.reports import HostReport, Inventory
from steelyard.nova.host_state import HostState
from steelyard.nova.predicate import HostPredicate
from steelyard.nova.settings import Settings

_PLACEMENT_PREFIX = "PLACEMENT_"
# The engine's clock never advances: liveness and build failures come from Nova's database.
_FIXED_TIMESTAMP = 1.0
_IMAGE_MULTIPLIER_KEY = "image_props_weight_multiplier"
_MULTIPLIER_KEYS = {
    _IMAGE_MULTIPLIER_KEY,
    *(f"{weigher.name}_weight_multiplier" for weigher in WEIGHERS if weigher.nova_class),
}


@dataclass
class HostQuery:
    """The hard constraints and the preferences of one selection."""

    predicates: Sequence[HostPredicate]
    allowed_hosts: Collection[HostState] | None = None
    excluded_hosts: Collection[HostState] = ()
    resources: Mapping[str, int] = field(default_factory=dict)
    required_traits: Collection[str] = ()
    forbidden_traits: Collection[str] = ()
    aggregates: Sequence[Collection[str]] = ()
    forbidden_aggregates: Collection[str] = ()
    preferred_cell: str | None = None
    soft_policy: GroupPolicy | None = None
    member_counts: Mapping[HostState, int] = field(default_factory=dict)
    image_weights: Mapping[str, float] = field(default_factory=dict)

    def to_engine_arguments(self) -> tuple[Ask, SelectionConstraints]:
        """Aggregates are expressed as traits named by their UUIDs."""
        ask = Ask(
            resources={_PLACEMENT_PREFIX + name: amount for name, amount in self.resources.items()},
            required_traits=tuple(sorted(self.required_traits)),
            forbidden_traits=tuple(sorted([*self.forbidden_traits, *self.forbidden_aggregates])),
            any_traits=tuple(tuple(sorted(options)) for options in self.aggregates),
        )
        return ask, SelectionConstraints(
            predicates=self.predicates,
            allowed_hosts=None if self.allowed_hosts is None else _get_host_keys(self.allowed_hosts),
            excluded_hosts=_get_host_keys(self.excluded_hosts),
            preferred_cell=self.preferred_cell,
            soft_policy=self.soft_policy,
            member_counts={host.node.uuid: count for host, count in self.member_counts.items()},
        )


class EngineAdapter:
    def __init__(self, settings: Settings) -> None:
        self._weigher_config = settings.weigher_config
        self._image_multiplier = settings.image_weight_multiplier
        self._engine = Engine()
        self._engine.advance_time(_FIXED_TIMESTAMP)
        self.configure_multipliers(())

    def configure_multipliers(self, hosts: Iterable[HostState]) -> None:
        """Apply the weight multipliers in the aggregate metadata of `hosts`."""
        hosts_by_multiplier: dict[tuple[str, float], list[str]] = {}
        for host in hosts:
            for key in _MULTIPLIER_KEYS & host.get_metadata_keys():
                # Like Nova, fall back to nova.conf if any of the host's values is not a number.
                with suppress(ValueError):
                    min_multiplier = min(map(float, host.get_metadata_values(key)))
                    if abs(min_multiplier) <= 1e18 and (
                        min_multiplier >= 0 or not key.startswith(("pci", "soft"))
                    ):
                        hosts_by_multiplier.setdefault((key, min_multiplier), []).append(host.node.uuid)
        aggregates = [
            {"name": f"{key}={value}", "hosts": uuids, "metadata": {key: value}}
            for (key, value), uuids in hosts_by_multiplier.items()
            if key != _IMAGE_MULTIPLIER_KEY
        ]
        self._image_multiplier_by_host = {
            uuid: value
            for (key, value), uuids in hosts_by_multiplier.items()
            if key == _IMAGE_MULTIPLIER_KEY
            for uuid in uuids
        }
        self._engine.set_external_config({**self._weigher_config, "aggregates": aggregates})

    def update_host(self, host: HostState) -> None:
        node = host.node
        root = host.providers.get(node.uuid)
        report = HostReport(
            name=node.uuid,
            inventory=_build_inventory(host),
            cell=node.cell_uuid,
            traits=(*(root.traits if root else ()), *(aggregate.uuid for aggregate in host.aggregates)),
            metrics=node.metrics,
            hypervisor_version=node.hypervisor_version,
            failed_builds=node.get_statistic("failed_builds"),
        )
        self._engine.set_external_host(
            report, host, instance_count=host.num_instances, io_ops=host.num_io_ops
        )

    def remove_host(self, host: HostState) -> None:
        self._engine.remove_external_host(host.node.uuid)

    def rank_hosts(self, query: HostQuery) -> HostRanking | None:
        ask, constraints = query.to_engine_arguments()
        if query.image_weights:
            constraints.add_weigher(
                "image_props", query.image_weights, self._image_multiplier, self._image_multiplier_by_host
            )
        return self._engine.select_hosts(ask, constraints)

    def filter_hosts(self, query: HostQuery) -> list[HostState]:
        return self._engine.filter_hosts(*query.to_engine_arguments())

    def count_rejections(self, query: HostQuery) -> dict[str, int]:
        """Return the number of rejected hosts by reason."""
        counts: Counter[str] = Counter()
        for rejection in self._engine.list_rejections(*query.to_engine_arguments()):
            reason = rejection.reason
            if resource := rejection.resource:
                reason = reason.replace(resource, resource.removeprefix(_PLACEMENT_PREFIX))
            elif rejection.kind == "trait":
                reason = reason.replace("trait", "trait or aggregate", 1)
            counts[reason] += rejection.count
        return dict(counts)


def _get_host_keys(hosts: Iterable[HostState]) -> list[str]:
    return [host.node.uuid for host in hosts]


def _build_inventory(host: HostState) -> dict[str, Inventory]:
    node = host.node
    free: Counter[str] = Counter()
    capacity: Counter[str] = Counter()
    for (uuid, name), amount in host.get_free_capacity().items():
        if uuid in host.providers and (usage := host.providers[uuid].resources.get(name)):
            capacity[name] += usage.capacity
            free[name] += max(amount, 0)
    # Placement's summaries omit max_unit, which nova-compute sets to the total.
    max_units = {
        "VCPU": node.vcpus_total,
        "MEMORY_MB": node.total_usable_ram_mb,
        "DISK_GB": node.total_usable_disk_gb,
    }
    return {
        "VCPU": Inventory(node.vcpus_total, allocation_ratio=node.cpu_allocation_ratio, used=host.vcpus_used),
        "MEMORY_MB": Inventory(max(host.free_ram_mb, 0)),
        "DISK_GB": Inventory(max(host.free_disk_mb, 0)),
        "PCI_DEVICE": Inventory(sum(pool["count"] for pool in host.pci_pools)),
        **{
            _PLACEMENT_PREFIX + name: Inventory(total, used=total - free[name], max_unit=max_units.get(name))
            for name, total in capacity.items()
        },
    }
