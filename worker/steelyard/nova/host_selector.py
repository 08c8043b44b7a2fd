"""Selects a host for each instance of a request, and its alternates."""

import asyncio
from dataclasses import replace
from typing import NamedTuple

from steelyard.engine.api import HostRanking
from steelyard.nova.allocation_candidates import (
    MAX_PER_HOST_QUERIES,
    CandidateFinder,
    build_pinning_predicate,
    iter_provider_predicates,
)
from steelyard.nova.engine_adapter import HostQuery
from steelyard.nova.filters import CLAIM_DEPENDENT_PREDICATES
from steelyard.nova.hardware import has_free_hardware
from steelyard.nova.host_manager import HostManager
from steelyard.nova.host_state import Claim, HostState
from steelyard.nova.placement_client import Candidate
from steelyard.nova.predicate import create_predicate
from steelyard.nova.request import SchedulingRequest
from steelyard.nova.server_groups import AffinityConstraints

_SELECTIONS_PER_YIELD = 25


class HostSelection(NamedTuple):
    instance: str
    host: HostState
    candidate: Candidate


class HostSelector:
    """One attempt at a request. Each selection is a pending claim until `HostManager.end_claim`."""

    def __init__(
        self,
        request: SchedulingRequest,
        affinity: AffinityConstraints,
        host_manager: HostManager,
        candidate_finder: CandidateFinder,
    ) -> None:
        self.request = request
        self.affinity, self._host_manager, self._candidate_finder = affinity, host_manager, candidate_finder
        self._rejected_hosts: set[HostState] = set()
        self._ranking: HostRanking | None = None
        self._image_weights = host_manager.compute_image_weights(request.spec)

    def find_eligible_hosts(self) -> list[HostState]:
        """Return the hosts that pass the filters, ignoring Placement and this process's claims."""
        query = self._build_host_query(self.affinity)
        predicates = [
            predicate
            for predicate in query.predicates
            if predicate.function not in CLAIM_DEPENDENT_PREDICATES
        ]
        if hardware := self.request.enforced_hardware:
            predicates.append(create_predicate("has_hardware", has_free_hardware, hardware, False))
        return self._host_manager.engine.filter_hosts(replace(query, predicates=predicates))

    def select_host_without_claim(self) -> HostState | None:
        ranking = self._host_manager.engine.rank_hosts(self._build_host_query(self.affinity))
        return ranking.best_host if ranking else None

    def count_rejections(self) -> dict[str, int]:
        """Return the number of hosts rejected for the first instance, by reason."""
        return self._host_manager.engine.count_rejections(self._build_resource_query(self.affinity))

    async def select_hosts(
        self, instances: list[str], existing_selections: dict[str, HostSelection]
    ) -> list[HostSelection] | None:
        """Return a selection for each of `instances`, or None if any of them fits on no host."""
        selections: list[HostSelection] = []
        affinity, is_complete = self.affinity, False
        try:
            for instance in instances:
                selection = existing_selections.get(instance) or await self._select_host(instance, affinity)
                if selection is None:
                    return None
                selections.append(selection)
                affinity = affinity.copy_with_member(selection.host.node.host)
                if not len(selections) % _SELECTIONS_PER_YIELD:
                    await asyncio.sleep(0)
            if len(selections) > 1 or existing_selections:
                self._ranking = self._rank_hosts(affinity)
            is_complete = True
            return selections
        finally:
            for selection in () if is_complete else selections:
                if selection.instance not in existing_selections:
                    self._host_manager.end_claim(selection.host, selection.instance, None)

    async def select_alternates(
        self, selections: list[HostSelection], count_per_cell: int
    ) -> dict[str, list[tuple[HostState, Candidate]]]:
        """Return, for each cell in `selections`, its best `count_per_cell` unselected hosts."""
        selected_hosts = {selection.host for selection in selections}
        alternates_by_cell: dict[str, list[tuple[HostState, Candidate]]] = {
            host.node.cell_uuid: [] for host in selected_hosts
        }
        remaining_count, miss_count = count_per_cell * len(alternates_by_cell), 0
        for host in self._ranking.iter_hosts() if self._ranking and remaining_count else ():
            cell_alternates = alternates_by_cell.get(host.node.cell_uuid)
            if host in selected_hosts or cell_alternates is None or len(cell_alternates) == count_per_cell:
                continue
            if candidate := await self._candidate_finder.find_candidate(host, for_claim=False):
                cell_alternates.append((host, candidate))
                remaining_count -= 1
            else:
                miss_count += 1
            if not remaining_count or miss_count > MAX_PER_HOST_QUERIES:
                break
        return alternates_by_cell

    async def _select_host(self, instance: str, affinity: AffinityConstraints) -> HostSelection | None:
        while self._candidate_finder.is_complete or len(self._rejected_hosts) <= MAX_PER_HOST_QUERIES:
            self._ranking = self._rank_hosts(affinity)
            if self._ranking is None:
                break
            host = self._ranking.best_host
            candidate = await self._candidate_finder.find_candidate(host, for_claim=True)
            hardware = self.request.fit_hardware(host, candidate) if candidate else None
            if candidate and (hardware or not self.request.enforced_hardware):
                self._candidate_finder.reserve_candidate(candidate)
                self._host_manager.begin_claim(
                    host, instance, Claim(candidate.allocations, self.request.spec.flavor, hardware)
                )
                return HostSelection(instance, host, candidate)
            self._rejected_hosts.add(host)
        return None

    def _rank_hosts(self, affinity: AffinityConstraints) -> HostRanking | None:
        query = self._build_resource_query(affinity)
        if self._candidate_finder.is_complete:
            candidate_hosts = self._candidate_finder.get_candidate_hosts()
            allowed_hosts = (
                candidate_hosts if query.allowed_hosts is None else candidate_hosts & set(query.allowed_hosts)
            )
            query = replace(
                query, allowed_hosts=allowed_hosts, predicates=self.request.predicates, resources={}
            )
        query.image_weights = self._image_weights
        return self._host_manager.engine.rank_hosts(
            replace(query, excluded_hosts={*query.excluded_hosts, *self._rejected_hosts})
        )

    def _build_resource_query(self, affinity: AffinityConstraints) -> HostQuery:
        resource_request, fallback_request = self.request.resource_request, self.request.fallback_request
        resources = resource_request.sum_resources()
        if fallback_request:
            resources.pop("PCPU", None)
            provider_predicates = [build_pinning_predicate(resource_request, fallback_request)]
        else:
            provider_predicates = list(iter_provider_predicates(resource_request))
        return replace(
            self._build_host_query(affinity),
            predicates=[*self.request.predicates, *provider_predicates],
            resources=resources,
            required_traits=resource_request.root_required,
            forbidden_traits=resource_request.root_forbidden,
        )

    def _build_host_query(self, affinity: AffinityConstraints) -> HostQuery:
        request, get_hosts_by_name = self.request, self._host_manager.get_hosts_by_name
        allowed_hosts = request.requested_hosts
        if (required_names := affinity.get_required_hosts()) is not None:
            allowed_hosts = (
                get_hosts_by_name(required_names)
                if allowed_hosts is None
                else allowed_hosts & get_hosts_by_name(required_names)
            )
        query = HostQuery(
            request.predicates,
            allowed_hosts,
            request.ignored_hosts | get_hosts_by_name(affinity.get_excluded_hosts()),
            aggregates=request.aggregates,
            forbidden_aggregates=request.forbidden_aggregates,
            preferred_cell=request.preferred_cell,
        )
        if affinity.policy in ("soft-affinity", "soft-anti-affinity"):
            query.soft_policy = affinity.policy
            query.member_counts = {
                host: member_count
                for name, member_count in affinity.member_counts.items()
                for host in get_hosts_by_name([name])
            }
        return query
