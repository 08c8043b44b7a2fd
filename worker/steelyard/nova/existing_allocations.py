"""Allocations that a request's instances already have: an evacuation's source, or a redelivered claim."""

import asyncio
from collections import Counter

from steelyard.nova.host_selector import HostSelection
from steelyard.nova.host_state import HostState, fits_capacity, sum_allocations
from steelyard.nova.placement_client import (
    Allocation,
    Allocations,
    Candidate,
    ConsumerAllocations,
    PlacementClient,
)
from steelyard.openstack.resource_request import ResourceRequest


async def fetch_existing_allocations(
    placement: PlacementClient, instances: list[str]
) -> dict[str, ConsumerAllocations]:
    results = await asyncio.gather(*map(placement.fetch_consumer_allocations, instances))
    return {
        instance: existing
        for instance, existing in zip(instances, results, strict=True)
        if existing.allocations
    }


async def find_existing_selection(
    placement: PlacementClient,
    resource_request: ResourceRequest,
    instance: str,
    existing: ConsumerAllocations,
    host: HostState,
    other_hosts: list[HostState],
) -> HostSelection | None:
    """Return `existing` as a selection of `host` if, ignoring `other_hosts`, it equals the request."""
    other_provider_uuids = {
        uuid
        for other_host in other_hosts
        for uuid in await placement.fetch_provider_uuids(other_host.node.uuid)
    }
    host_allocations = {
        uuid: allocation
        for uuid, allocation in existing.allocations.items()
        if uuid not in other_provider_uuids
    }
    if sum(
        (Counter(provider_allocation.resources) for provider_allocation in host_allocations.values()),
        Counter(),
    ) != Counter(resource_request.sum_resources()):
        return None
    providers = (
        {*host_allocations, *await placement.fetch_provider_uuids(host.node.uuid)}
        if resource_request.groups.keys() - {""}
        else ()
    )
    mappings = compute_group_mappings(
        resource_request,
        host_allocations,
        {uuid: await placement.fetch_provider_traits(uuid) for uuid in sorted(providers)},
    )
    return HostSelection(instance, host, Candidate(host_allocations, mappings)) if mappings else None


def merge_allocations(existing: ConsumerAllocations, new_allocations: Allocations) -> Allocations:
    """Return both sets of allocations, because a claim replaces all that its consumer has."""
    merged: Allocations = {}
    for (uuid, name), amount in (
        sum_allocations([existing.allocations]) | sum_allocations([new_allocations])
    ).items():
        merged.setdefault(uuid, Allocation({})).resources[name] = amount
    return merged


def compute_group_mappings(
    resource_request: ResourceRequest, claim: Allocations, traits_by_provider: dict[str, frozenset[str]]
) -> dict[str, list[str]]:
    """Return the providers of each request group, which Placement does not store, or {} if none fit."""
    remaining = sum_allocations([claim])
    mappings: dict[str, list[str]] = {}

    def assign_groups(suffixes: list[str]) -> bool:
        if not suffixes:
            return True
        group = resource_request.groups[suffixes[0]]
        for uuid, provider_traits in traits_by_provider.items():
            group_allocations = {uuid: Allocation(group.resources)}
            is_assigned = resource_request.group_policy == "isolate" and [uuid] in mappings.values()
            if (
                group.matches_traits(provider_traits)
                and not is_assigned
                and fits_capacity(group_allocations, remaining)
            ):
                remaining.subtract(sum_allocations([group_allocations]))
                mappings[suffixes[0]] = [uuid]
                if assign_groups(suffixes[1:]):
                    return True
                del mappings[suffixes[0]]
                remaining.update(sum_allocations([group_allocations]))
        return False

    if assign_groups([suffix for suffix in resource_request.groups if suffix]) and (
        remaining_providers := {uuid for uuid, _ in +remaining}
    ):
        mappings[""] = sorted(remaining_providers)
    return mappings
