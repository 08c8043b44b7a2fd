"""A client for the Placement API."""

import enum
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, ClassVar
from urllib.parse import urlencode

import msgspec
from msgspec import Struct

from steelyard.messages.errors import Unavailable
from steelyard.nova.service_client import ResourceNotFoundError, ServiceClient

MICROVERSION = "1.36"


class ProviderUsage(Struct, gc=False):
    capacity: int
    used: int


class Provider(Struct, gc=False):
    resources: dict[str, ProviderUsage]
    traits: frozenset[str]
    root_provider_uuid: str


class Allocation(Struct, frozen=True, gc=False):
    resources: dict[str, int]


Allocations = dict[str, Allocation]


class Candidate(Struct, frozen=True, gc=False):
    """An allocation request: the amounts from each provider, and the providers of each request group."""

    allocations: Allocations
    mappings: dict[str, list[str]]


class ProviderSummaries(Struct):
    provider_summaries: dict[str, Provider]

    def build_provider_trees(self) -> dict[str, dict[str, Provider]]:
        trees: dict[str, dict[str, Provider]] = defaultdict(dict)
        # Thousands of hosts have the same dozens of traits, so the sets are interned.
        interned_traits: dict[frozenset[str], frozenset[str]] = {}
        for uuid, provider in self.provider_summaries.items():
            provider.traits = interned_traits.setdefault(provider.traits, provider.traits)
            trees[provider.root_provider_uuid][uuid] = provider
        return dict(trees)


class AllocationCandidates(ProviderSummaries):
    allocation_requests: list[Candidate]


class ConsumerAllocations(Struct, frozen=True):
    """A consumer's allocations. `consumer_generation` is None for a new consumer."""

    allocations: Allocations = {}
    consumer_generation: int | None = None


class Consumer(Struct, frozen=True):
    allocations: Allocations
    consumer_generation: int | None
    project_id: str
    user_id: str


class _TraitsResponse(Struct):
    traits: frozenset[str]


class _ClassesResponse(Struct):
    resource_classes: list[dict[str, Any]]


class _UsagesResponse(Struct):
    usages: dict[str, int]


class _Inventory(Struct):
    total: int
    reserved: int
    allocation_ratio: float


class _InventoriesResponse(Struct):
    inventories: dict[str, _Inventory]


class _ProvidersResponse(Struct):
    resource_providers: list[dict[str, Any]]


class ClaimOutcome(enum.Enum):
    CLAIMED = enum.auto()
    # Insufficient capacity, or a deleted provider.
    REJECTED = enum.auto()
    # A consumer or provider generation conflict.
    CONFLICT = enum.auto()
    # Authentication or authorization failed.
    DENIED = enum.auto()
    # The response was lost, so the claim may or may not be committed.
    UNKNOWN = enum.auto()


class PlacementClient(ServiceClient):
    service_name = "Placement"
    headers: ClassVar[dict[str, str]] = {"OpenStack-API-Version": f"placement {MICROVERSION}"}

    async def fetch_provider_trees(
        self, resource_classes: Iterable[str], root_uuid: str | None = None
    ) -> dict[str, dict[str, Provider]]:
        """Return the trees, by root, that have any of `resource_classes` free. `root_uuid` selects one."""
        trees = {}
        for name in resource_classes:
            query = [("resources", f"{name}:1"), *([("in_tree", root_uuid)] if root_uuid else [])]
            response = await self._get_json(_build_candidates_path(query), ProviderSummaries)
            trees.update(response.build_provider_trees())
        return trees

    async def fetch_custom_classes(self) -> list[str]:
        response = await self._get_json("/resource_classes", _ClassesResponse)
        return [item["name"] for item in response.resource_classes if item["name"].startswith("CUSTOM_")]

    async def fetch_provider_classes(self, provider_uuid: str) -> set[str]:
        return await self._fetch_provider_items(provider_uuid, "inventories")

    async def fetch_provider_consumers(self, provider_uuid: str) -> set[str]:
        return await self._fetch_provider_items(provider_uuid, "allocations")

    async def fetch_provider_aggregates(self, provider_uuid: str) -> set[str]:
        return await self._fetch_provider_items(provider_uuid, "aggregates")

    async def is_overcommitted(
        self, provider_uuid: str, resource_classes: Iterable[str], cached: Provider | None
    ) -> bool:
        """Return whether usage exceeds capacity in any of `resource_classes`.

        The inventory is fetched only if `cached` does not show that the usage fits.
        """
        path, cached_usages = f"/resource_providers/{provider_uuid}", cached.resources if cached else {}
        try:
            usages = (await self._get_json(f"{path}/usages", _UsagesResponse)).usages
        except ResourceNotFoundError:
            return False
        suspect_classes = [
            name
            for name in usages.keys() & resource_classes
            if name not in cached_usages or usages[name] > cached_usages[name].capacity
        ]
        if not suspect_classes:
            return False
        inventories = (await self._get_json(f"{path}/inventories", _InventoriesResponse)).inventories
        return any(
            usages[name] > (inventory.total - inventory.reserved) * inventory.allocation_ratio
            for name in suspect_classes
            if (inventory := inventories.get(name))
        )

    async def _fetch_provider_items(self, provider_uuid: str, collection: str) -> set[str]:
        """Return the keys or elements of a provider's `collection`. It is empty if the provider is gone."""
        try:
            response = await self._get_json(f"/resource_providers/{provider_uuid}/{collection}", dict)
        except ResourceNotFoundError:
            return set()
        return set(response.get(collection, ()))

    async def fetch_allocation_candidates(self, query: list[tuple[str, str]]) -> AllocationCandidates:
        return await self._get_json(_build_candidates_path(query), AllocationCandidates)

    async def fetch_consumer_allocations(self, consumer_uuid: str) -> ConsumerAllocations:
        return await self._get_json(f"/allocations/{consumer_uuid}", ConsumerAllocations)

    async def fetch_traits(self) -> frozenset[str]:
        return (await self._get_json("/traits", _TraitsResponse)).traits

    async def fetch_provider_traits(self, provider_uuid: str) -> frozenset[str]:
        return (await self._get_json(f"/resource_providers/{provider_uuid}/traits", _TraitsResponse)).traits

    async def fetch_provider_uuids(self, root_uuid: str) -> list[str]:
        response = await self._get_json(f"/resource_providers?in_tree={root_uuid}", _ProvidersResponse)
        return [provider["uuid"] for provider in response.resource_providers]

    async def has_sharing_providers(self) -> bool:
        response = await self._get_json(
            "/resource_providers?required=MISC_SHARES_VIA_AGGREGATE", _ProvidersResponse
        )
        return bool(response.resource_providers)

    async def claim_resources(self, consumers: dict[str, Consumer]) -> ClaimOutcome:
        """Write the allocations of all `consumers` atomically."""
        try:
            response = await self._send_request("POST", "/allocations", json=msgspec.to_builtins(consumers))
        except Unavailable:
            return ClaimOutcome.UNKNOWN
        if response.status_code == 204:
            return ClaimOutcome.CLAIMED
        if response.status_code in (400, 409):
            return (
                ClaimOutcome.CONFLICT
                if "placement.concurrent_update" in response.text
                else ClaimOutcome.REJECTED
            )
        return ClaimOutcome.DENIED if response.status_code in (401, 403) else ClaimOutcome.UNKNOWN


def _build_candidates_path(query: list[tuple[str, str]]) -> str:
    return f"/allocation_candidates?{urlencode(query)}"
