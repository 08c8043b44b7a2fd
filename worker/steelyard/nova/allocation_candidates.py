"""Finds the allocation candidate for a request on a host.

A request for plain amounts is served from the cache. For traits, groups and child providers, Placement is
queried for that one host, so that its rules are not duplicated here.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator

from steelyard.nova.host_manager import HostManager
from steelyard.nova.host_state import HostState, compute_free_capacity, fits_capacity, sum_allocations
from steelyard.nova.placement_client import Allocation, Candidate, PlacementClient
from steelyard.nova.predicate import HostPredicate, create_predicate
from steelyard.nova.request import SchedulingRequest
from steelyard.openstack.resource_request import Query, ResourceRequest

# Up to this many per-host queries cost less than one query of all hosts.
MAX_PER_HOST_QUERIES = 8


class CandidateFinder:
    def __init__(
        self,
        request: SchedulingRequest,
        host_manager: HostManager,
        placement: PlacementClient,
        *,
        use_cache: bool,
    ) -> None:
        self._request, self._host_manager, self._placement = request, host_manager, placement
        self._use_cache = use_cache
        self._candidates: dict[HostState, list[Candidate]] = {}
        # The free capacity that Placement reported, and the part that this request has reserved.
        self._free_capacity: Counter[tuple[str, str]] = Counter()
        self._reserved: Counter[tuple[str, str]] = Counter()
        # Set once Placement has been queried for every host that the request could use.
        self.is_complete = False

    def get_candidate_hosts(self) -> set[HostState]:
        return {host for host, candidates in self._candidates.items() if candidates}

    async def fetch_candidates(self, hosts: list[HostState]) -> None:
        """Fetch all allocation candidates on `hosts`."""
        # An in_tree query excludes sharing providers.
        if len(hosts) > MAX_PER_HOST_QUERIES or (hosts and await self._placement.has_sharing_providers()):
            for resource_request in self._request.resource_requests:
                query = self._request.build_full_query(resource_request)
                await self._query_placement(resource_request, query, None)
        else:
            for host in hosts:
                await self._fetch_host_candidates(host)
        self.is_complete = True

    async def find_candidate(self, host: HostState, *, for_claim: bool) -> Candidate | None:
        """Return a candidate on `host`. Unless `for_claim`, cached traits are trusted."""
        if not (self.is_complete or host in self._candidates):
            resource_request = self._request.get_resource_request(host)
            is_cache_sufficient = self._use_cache and resource_request.has_only_resources()
            if (is_cache_sufficient or not for_claim) and (
                candidate := _build_root_candidate(resource_request, host)
            ):
                return candidate
            await self._fetch_host_candidates(host)
        fitting_candidates, free_capacity = (
            list(self._iter_fitting_candidates(host)),
            host.get_free_capacity(),
        )
        # Prefer a candidate that does not overlap other requests' pending claims.
        return min(
            fitting_candidates,
            key=lambda fitting_candidate: not fits_capacity(fitting_candidate.allocations, free_capacity),
            default=None,
        )

    def reserve_candidate(self, candidate: Candidate) -> None:
        self._reserved.update(sum_allocations([candidate.allocations]))

    def _iter_fitting_candidates(self, host: HostState) -> Iterator[Candidate]:
        for candidate in self._candidates.get(host, ()):
            amounts = sum_allocations([candidate.allocations])
            if all(
                amount + self._reserved[key] <= self._free_capacity[key] for key, amount in amounts.items()
            ) and (not self._request.enforced_hardware or self._request.fit_hardware(host, candidate)):
                yield candidate

    async def _fetch_host_candidates(self, host: HostState) -> None:
        uuid = host.node.uuid
        for resource_request in self._request.resource_requests:
            # Without a cached tree it is unknown which of the requests applies.
            if not host.providers or self._request.get_resource_request(host) is resource_request:
                # Placement scans all hosts for any group that lacks in_tree.
                in_tree = [
                    (f"in_tree{suffix}", uuid)
                    for suffix, group in resource_request.groups.items()
                    if not group.in_tree
                ]
                await self._query_placement(
                    resource_request, [*resource_request.build_query(), *in_tree], host
                )
        if not self._candidates.setdefault(host, []):
            self._host_manager.stale_host_uuids.add(uuid)

    async def _query_placement(
        self, resource_request: ResourceRequest, query: Query, target_host: HostState | None
    ) -> None:
        response = await self._placement.fetch_allocation_candidates(query)
        for key, free in compute_free_capacity(response.provider_summaries).items():
            self._free_capacity.setdefault(key, free)
        for root, providers in response.build_provider_trees().items():
            self._host_manager.update_provider_tree(root, providers)
        candidates_by_host = defaultdict(list)
        for candidate in response.allocation_requests:
            roots = (response.provider_summaries[uuid].root_provider_uuid for uuid in candidate.allocations)
            host = next(filter(None, map(self._host_manager.hosts.get, roots)), None)
            if (
                host
                and target_host in (None, host)
                and self._request.get_resource_request(host) is resource_request
            ):
                candidates_by_host[host].append(candidate)
        self._candidates.update(candidates_by_host)


def iter_provider_predicates(resource_request: ResourceRequest) -> Iterator[HostPredicate]:
    """Yield predicates on the cached providers, which avoid queries for hosts that cannot match."""
    for suffix, group in resource_request.groups.items():
        required, forbidden = frozenset(group.required_traits), frozenset(group.forbidden_traits)
        if suffix or required or forbidden:
            amounts = tuple(group.resources.items())
            yield create_predicate(
                "has_providers", has_matching_providers, amounts, required, forbidden, bool(suffix)
            )
        if group.in_tree:
            yield create_predicate("has_provider", has_provider, group.in_tree)


def build_pinning_predicate(pcpu_request: ResourceRequest, vcpu_request: ResourceRequest) -> HostPredicate:
    """Return a predicate on the CPUs and providers of whichever request suits the host's inventory."""
    pcpu_predicates, vcpu_predicates = (
        (
            create_predicate("has_cpus", has_free_amount, name, request.sum_resources().get(name, 0)),
            *iter_provider_predicates(request),
        )
        for request, name in ((pcpu_request, "PCPU"), (vcpu_request, "VCPU"))
    )
    return create_predicate("has_dedicated_cpus", has_dedicated_cpus, pcpu_predicates, vcpu_predicates)


def has_dedicated_cpus(
    host: HostState, pcpu_predicates: tuple[HostPredicate, ...], vcpu_predicates: tuple[HostPredicate, ...]
) -> bool:
    predicates = pcpu_predicates if host.has_inventory("PCPU") else vcpu_predicates
    return all(predicate.accepts_host(host) for predicate in predicates)


def has_free_amount(host: HostState, resource_class: str, amount: int) -> bool:
    return amount <= sum(
        free for (_, name), free in host.get_free_capacity().items() if name == resource_class
    )


def has_provider(host: HostState, uuid: str) -> bool:
    return uuid in host.providers


def has_matching_providers(
    host: HostState,
    amounts: tuple[tuple[str, int], ...],
    required: frozenset[str],
    forbidden: frozenset[str],
    requires_single_provider: bool,
) -> bool:
    usable_providers = [
        provider for provider in host.providers.values() if forbidden.isdisjoint(provider.traits)
    ]
    if requires_single_provider:
        usable_providers = [provider for provider in usable_providers if required <= provider.traits]
    if not all(any(trait in provider.traits for provider in usable_providers) for trait in required):
        return False
    return all(
        any(
            (usage := usable_provider.resources.get(name)) and usage.capacity - usage.used >= amount
            for usable_provider in usable_providers
        )
        for name, amount in amounts
    )


def _build_root_candidate(resource_request: ResourceRequest, host: HostState) -> Candidate | None:
    group, uuid = resource_request.groups.get(""), host.node.uuid
    root = host.providers.get(uuid)
    if (
        not (root and group)
        or len(resource_request.groups) > 1
        or group.aggregates
        or group.forbidden_aggregates
    ):
        return None
    allocations = {uuid: Allocation(group.resources)}
    is_feasible = group.matches_traits(root.traits) and fits_capacity(allocations, host.get_free_capacity())
    return Candidate(allocations, {"": [uuid]}) if is_feasible else None
