"""Translates a RequestSpec into predicates, aggregates and a Placement query."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from steelyard.messages.errors import NoValidHost
from steelyard.nova.filters import FILTERS, TENANT_KEY
from steelyard.nova.hardware import HardwareRequest, build_hardware_request, fit_hardware, has_free_hardware
from steelyard.nova.host_manager import HostManager
from steelyard.nova.host_state import HardwareClaim, HostState
from steelyard.nova.pci import PciRequirement
from steelyard.nova.placement_client import Candidate
from steelyard.nova.predicate import HostPredicate, create_predicate
from steelyard.nova.settings import Settings
from steelyard.openstack import traits as features
from steelyard.openstack.nova_conf import REBUILD_FILTERS
from steelyard.openstack.numa_topology import get_cpu_policy
from steelyard.openstack.request_spec import (
    Aggregate,
    Destination,
    PciRequest,
    RequestSpec,
)
from steelyard.openstack.resource_request import (
    Query,
    ResourceRequest,
    build_aggregates_query,
    build_resource_request,
    format_traits_parameter,
)

_OWNER_NOVA_MIN_SERVICE_VERSION = 73


@dataclass
class SchedulingRequest:
    spec: RequestSpec
    # The filters of nova.conf that apply to it.
    filters: list[str]
    predicates: list[HostPredicate]
    # The hosts that it names, if it names any.
    requested_hosts: set[HostState] | None
    ignored_hosts: set[HostState]
    resource_request: ResourceRequest = field(default_factory=ResourceRequest)
    # For a guest with dedicated CPUs: the request for hosts that report them as VCPU.
    fallback_request: ResourceRequest | None = None
    # A host must be in one aggregate of each set.
    aggregates: list[set[str]] = field(default_factory=list)
    forbidden_aggregates: set[str] = field(default_factory=set)
    hardware: HardwareRequest | None = None

    @property
    def preferred_cell(self) -> str | None:
        destination = self.spec.requested_destination
        return destination.cell.uuid if destination and destination.cell else None

    @property
    def resource_requests(self) -> list[ResourceRequest]:
        return [self.resource_request, *filter(None, [self.fallback_request])]

    @property
    def enforced_hardware(self) -> HardwareRequest | None:
        """A forced host skips the filters, although its hardware is still counted where it fits."""
        return self.hardware if self.filters else None

    def get_resource_request(self, host: HostState) -> ResourceRequest:
        if self.fallback_request and not host.has_inventory("PCPU"):
            return self.fallback_request
        return self.resource_request

    def build_full_query(self, resource_request: ResourceRequest) -> Query:
        """Return the query that Nova would send to Placement for `resource_request`, without `limit`."""
        root_traits = format_traits_parameter(resource_request.root_required, resource_request.root_forbidden)
        query = [*resource_request.build_query(), ("root_required", root_traits)]
        if "" in resource_request.groups:
            query += build_aggregates_query("", self.aggregates, self.forbidden_aggregates)
        return query

    def fit_hardware(self, host: HostState, candidate: Candidate) -> HardwareClaim | None:
        """Return the NUMA cells and PCI devices for `candidate`, or None if they do not fit on `host`."""
        providers = {
            index: Counter(candidate.mappings[suffix][0] for suffix in suffixes)
            for index, pci_request in enumerate(self.spec.list_pci_requests())
            if (suffixes := _list_pci_suffixes(pci_request, candidate.mappings))
        }
        return self.hardware and fit_hardware(host, self.hardware, providers)


def is_rebuild(spec: RequestSpec) -> bool:
    return spec.get_hint("_nova_check_type") == ["rebuild"]


def translate_request_spec(
    spec: RequestSpec,
    settings: Settings,
    host_manager: HostManager,
    network_aggregates: Iterable[set[str]] = (),
) -> SchedulingRequest:
    """`network_aggregates` is the result of the routed-networks prefilter."""
    filters = list(_select_filters(spec, settings))
    destination = spec.requested_destination or Destination()
    predicates = [
        predicate for name in filters if name in FILTERS for predicate in FILTERS[name](spec, settings)
    ]
    required_cell = (
        destination.cell.uuid if destination.cell and not destination.allow_cross_cell_move else None
    )
    # An instance may still move within a disabled cell.
    excluded_cells = host_manager.unreachable_cells | (
        set() if required_cell else host_manager.disabled_cells
    )
    predicates.append(
        create_predicate("is_in_open_cell", is_in_available_cell, required_cell, frozenset(excluded_cells))
    )
    request = SchedulingRequest(
        spec,
        filters,
        predicates,
        _find_requested_hosts(spec, destination, host_manager),
        host_manager.get_hosts_by_name(spec.ignore_hosts or ()),
    )
    if is_rebuild(spec):
        return request
    service_version = host_manager.min_service_version
    request.resource_request = build_resource_request(spec, service_version)
    if settings.allows_pcpu_fallback and get_cpu_policy(spec) == "dedicated":
        request.fallback_request = build_resource_request(spec, service_version, translate_pinning=False)
    for resource_request in request.resource_requests:
        _add_prefilter_traits(resource_request, spec, settings, host_manager)
    request.aggregates += network_aggregates
    _add_aggregates(request, settings, host_manager.aggregates.values())
    request.hardware = build_hardware_request(spec, settings)
    if hardware := request.enforced_hardware:
        name = "fits_numa_topology" if hardware.topology else "has_pci_devices"
        predicates.append(create_predicate(name, has_free_hardware, hardware, True))
    return request


def is_in_available_cell(host: HostState, required_cell: str | None, excluded_cells: frozenset[str]) -> bool:
    return (
        host.is_mapped
        and required_cell in (None, host.node.cell_uuid)
        and host.node.cell_uuid not in excluded_cells
    )


def _select_filters(spec: RequestSpec, settings: Settings) -> Iterable[str]:
    if is_rebuild(spec):
        return (name for name in settings.filters if name in REBUILD_FILTERS)
    is_forced = (spec.force_hosts or spec.force_nodes) and not spec.get_hint("_nova_check_type")
    return () if is_forced else settings.filters


def _find_requested_hosts(
    spec: RequestSpec, destination: Destination, host_manager: HostManager
) -> set[HostState] | None:
    host_sets = [
        host_manager.get_hosts_by_name(names)
        for names in (spec.force_hosts, destination.host and [destination.host])
        if names
    ]
    for nodes in (spec.force_nodes, destination.node and [destination.node]):
        if nodes:
            candidate_hosts = host_sets[0] if host_sets else host_manager.hosts.values()
            host_sets.append({host for host in candidate_hosts if host.nodename in nodes})
    return set.intersection(*host_sets) if host_sets else None


def _list_pci_suffixes(pci_request: PciRequest, suffixes: Iterable[str]) -> list[str]:
    """Return those of `suffixes` that name the request groups of an alias, under `pci_in_placement`."""
    prefix = f"{pci_request.request_id}-"
    return [suffix for suffix in suffixes if pci_request.alias_name and suffix.startswith(prefix)]


def _add_prefilter_traits(
    resource_request: ResourceRequest, spec: RequestSpec, settings: Settings, host_manager: HostManager
) -> None:
    required = resource_request.root_required
    has_owner_trait = host_manager.min_service_version >= _OWNER_NOVA_MIN_SERVICE_VERSION
    if has_owner_trait:
        required.add("OWNER_NOVA")
    for pci_request in spec.list_pci_requests():
        if not pci_request.alias_name and PciRequirement.from_request(pci_request).is_remote_managed:
            required.add("COMPUTE_REMOTE_MANAGED_PORTS")
        # Cyborg's devices may have the same resource class.
        for suffix in _list_pci_suffixes(pci_request, resource_request.groups) if has_owner_trait else ():
            resource_request.groups[suffix].required_traits.add("OWNER_NOVA")
    for enabled, get_traits in (
        (settings.match_image_type, features.get_image_type_traits),
        (settings.match_image_devices, features.get_image_device_traits),
    ):
        # Each of these prefilters does nothing if any of its traits does not exist.
        if enabled and (traits := get_traits(spec)) <= host_manager.known_traits:
            required.update(traits)


def _add_aggregates(request: SchedulingRequest, settings: Settings, aggregates: Iterable[Aggregate]) -> None:
    spec, metadata = request.spec, list(_iter_metadata(aggregates))
    requested_zone = spec.availability_zone and spec.availability_zone.lower()
    zone_aggregates = {
        uuid for uuid, key, value in metadata if (key, value) == ("availability_zone", requested_zone)
    }
    if zone_aggregates:
        request.aggregates.append(zone_aggregates)
    if settings.limit_tenants:
        tenant_aggregates = {
            uuid
            for uuid, key, value in metadata
            if key.startswith(TENANT_KEY) and value == spec.project_id.lower()
        }
        if tenant_aggregates:
            request.aggregates.append(tenant_aggregates)
        elif settings.require_tenant_aggregate:
            raise NoValidHost("no aggregate names the project")
    if settings.isolate_aggregates:
        requested_trait_keys = {
            f"trait:{trait}" for trait in request.resource_request.collect_required_traits()
        }
        request.forbidden_aggregates = {
            uuid
            for uuid, key, value in metadata
            if key.startswith("trait:") and value == "required" and key not in requested_trait_keys
        }


def _iter_metadata(aggregates: Iterable[Aggregate]) -> Iterator[tuple[str, str, str]]:
    """Yield (aggregate UUID, key, lowercase value). Nova's prefilters compare case-insensitively."""
    for aggregate in aggregates:
        for key, value in (aggregate.metadata or {}).items():
            yield aggregate.uuid, key, value.lower()
