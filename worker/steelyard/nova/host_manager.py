"""The host cache. Every update goes through it, so that the engine stays in sync."""

from collections import defaultdict
from collections.abc import Collection, Iterable

import structlog

from steelyard.nova.engine_adapter import EngineAdapter
from steelyard.nova.host_state import Claim, ComputeNode, HostState, compute_free_capacity
from steelyard.nova.image_weigher import ImagePropertyIndex
from steelyard.nova.placement_client import Provider
from steelyard.nova.settings import Settings
from steelyard.openstack.request_spec import Aggregate, RequestSpec

log = structlog.get_logger()

_CLAIM_TTL_S = 60.0
# Longer, because Placement does not guard NUMA cells or PCI pools, and builds may queue on the node.
_HARDWARE_CLAIM_TTL_S = 300.0


class HostManager:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.engine = EngineAdapter(settings)
        # By the compute node's UUID, which is also its root provider's.
        self.hosts: dict[str, HostState] = {}
        self.aggregates: dict[int, Aggregate] = {}
        self.disabled_cells: set[str] = set()
        self.unreachable_cells: set[str] = set()
        self.known_traits: frozenset[str] = frozenset()
        # The version of the oldest nova-compute service, which determines the traits that hosts report.
        self.min_service_version = 0
        # Hosts whose usage in Placement has probably changed.
        self.stale_host_uuids: set[str] = set()
        # Hosts that have hardware claims, and on which Placement has since released capacity.
        self.hosts_to_audit: set[HostState] = set()
        self.image_properties = ImagePropertyIndex()
        self._hosts_by_name: dict[str, list[HostState]] = defaultdict(list)
        self._aggregates_by_host: dict[str, list[Aggregate]] = {}
        self._hosts_with_claims: dict[str, HostState] = {}

    def get_hosts_by_name(self, names: Iterable[str]) -> set[HostState]:
        """Return the compute nodes of the service hosts `names`."""
        return {host for name in names for host in self._hosts_by_name.get(name.lower(), ())}

    def compute_image_weights(self, spec: RequestSpec) -> dict[str, float]:
        """Return the nonzero raw weights of ImagePropertiesWeigher, by compute node UUID."""
        weights = self.image_properties.compute_raw_weights(
            spec.image_properties, self._settings.image_property_weights
        )
        return {
            host.node.uuid: weight
            for name, weight in weights.items()
            for host in self._hosts_by_name.get(name.lower(), ())
        }

    def update_nodes(self, nodes: Iterable[ComputeNode]) -> None:
        has_new_host = False
        for node in nodes:
            host = self.hosts.get(node.uuid)
            if host and host.node == node:
                continue
            if host is None or host.node.host != node.host:
                host, has_new_host = self._add_host(node), True
            elif host.node.get_usage() != node.get_usage():
                self.stale_host_uuids.add(node.uuid)
                self._delete_plain_claims(host)
            host.delete_reported_claims(host.node.get_free_hardware() - node.get_free_hardware())
            host.node = node
            self.engine.update_host(host)
        if has_new_host:
            self.engine.configure_multipliers(self.hosts.values())

    def remove_nodes(self, uuids: Iterable[str]) -> None:
        for uuid in uuids:
            if host := self.hosts.pop(uuid, None):
                self._hosts_by_name[host.node.host.lower()].remove(host)
                self.engine.remove_host(host)

    def update_service_status(self, hosts: Iterable[HostState], active_host_names: Collection[str]) -> None:
        for host in hosts:
            if host.is_active != (host.node.host in active_host_names):
                host.is_active = not host.is_active
                # Disabling a service also sets a trait.
                self.stale_host_uuids.add(host.node.uuid)
                self.engine.update_host(host)

    def mark_cell_unreachable(self, cell_uuid: str, cause: Exception) -> None:
        """Exclude the cell and, like Nova, continue with the others."""
        if cell_uuid not in self.unreachable_cells:
            self.unreachable_cells.add(cell_uuid)
            log.warning("cell_unreachable", cell=cell_uuid, cause=str(cause))

    def update_host_mappings(self, mapped_host_names: Collection[str]) -> None:
        for host in self.hosts.values():
            if host.is_mapped != (host.node.host in mapped_host_names):
                host.is_mapped = not host.is_mapped
                self.engine.update_host(host)

    def set_aggregates(self, aggregates: Iterable[Aggregate]) -> None:
        aggregates_by_id = {aggregate.id: aggregate for aggregate in aggregates}
        if aggregates_by_id == self.aggregates:
            return
        self.aggregates, self._aggregates_by_host = aggregates_by_id, {}
        for aggregate in aggregates_by_id.values():
            for name in aggregate.hosts or ():
                self._aggregates_by_host.setdefault(name, []).append(aggregate)
        for host in self.hosts.values():
            previous_aggregates, host.aggregates = (
                host.aggregates,
                self._aggregates_by_host.get(host.node.host, []),
            )
            if [(item.uuid, item.metadata) for item in previous_aggregates] != [
                (item.uuid, item.metadata) for item in host.aggregates
            ]:
                self.engine.update_host(host)
        self.engine.configure_multipliers(self.hosts.values())

    def update_provider_tree(self, uuid: str, providers: dict[str, Provider]) -> None:
        host = self.hosts.get(uuid)
        if host is None or host.providers == providers:
            return
        if compute_free_capacity(providers) - compute_free_capacity(host.providers):
            # Capacity was released, possibly one of this process's claims.
            self._delete_plain_claims(host)
            if host.list_hardware_claims():
                self.hosts_to_audit.add(host)
        host.providers = providers
        self.engine.update_host(host)

    def begin_claim(self, host: HostState, instance: str, claim: Claim) -> None:
        if not host.list_hardware_claims():
            host.unmatched_usage.clear()
        host.claims[instance] = claim
        self._update_engine_host(host)

    def end_claim(self, host: HostState, instance: str, claimed_at: float | None) -> None:
        """Record that Placement committed the claim at `claimed_at`, or discard the claim if that is None."""
        if claimed_at is None:
            host.claims.pop(instance, None)
        elif claim := host.claims.get(instance):
            claim.claimed_at = claimed_at
            host.update_usage(claim.allocations, 1)
            self._hosts_with_claims[host.node.uuid] = host
        self._update_engine_host(host)

    def on_instance_deleted(self, host_name: str, instance: str) -> None:
        for host in self.get_hosts_by_name([host_name]):
            self.stale_host_uuids.add(host.node.uuid)
            if (claim := host.claims.get(instance)) and claim.claimed_at is not None:
                host.update_usage(host.claims.pop(instance).allocations, -1)
                self.engine.update_host(host)

    def expire_claims(self, now: float) -> None:
        """Delete the claims that are past their TTL. They were probably released, as after a failed build."""
        for uuid, host in list(self._hosts_with_claims.items()):
            expired_instances = [
                instance
                for instance, claim in host.claims.items()
                if claim.claimed_at is not None
                and now - claim.claimed_at > (_HARDWARE_CLAIM_TTL_S if claim.hardware else _CLAIM_TTL_S)
            ]
            if expired_instances:
                self.delete_claims(host, expired_instances)
            if not host.claims:
                del self._hosts_with_claims[uuid]

    def delete_claims(self, host: HostState, instances: Iterable[str]) -> None:
        for instance in instances:
            host.claims.pop(instance, None)
        self._update_engine_host(host)

    def _add_host(self, node: ComputeNode) -> HostState:
        self.remove_nodes([node.uuid])
        host = self.hosts[node.uuid] = HostState(node, aggregates=self._aggregates_by_host.get(node.host, []))
        self._hosts_by_name[node.host.lower()].append(host)
        self.stale_host_uuids.add(node.uuid)
        return host

    def _update_engine_host(self, host: HostState) -> None:
        """Update the engine, unless `host` was removed while a claim on it was in flight."""
        if self.hosts.get(host.node.uuid) is host:
            self.engine.update_host(host)

    def _delete_plain_claims(self, host: HostState) -> None:
        """Delete the committed claims that have no hardware, and so only affect weights and limits."""
        host.claims = {
            instance: claim
            for instance, claim in host.claims.items()
            if claim.claimed_at is None or claim.hardware
        }
