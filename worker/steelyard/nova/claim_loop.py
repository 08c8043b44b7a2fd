"""One select_destinations call, from the first ranking to the claim.

    select from cache --fits--> claim --committed--> reply
          |    ^                  | conflict: retry, querying Placement for each selected host
          |    +------------------+
          +--nothing fits--> sync the databases, query Placement --> retry, or reject

All instances of a request are claimed in one call, so a rejection or a crash leaves no partial claim.

Each claim is verified after it commits, and released and retried if that fails. Of two conflicting claims,
at least the later one sees the other. Two things need this: hard server groups, which Placement does not
know, and capacity, which Placement rechecks against a stale snapshot after a generation conflict.
"""

import asyncio
import random
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial

from steelyard.messages.errors import NoValidHost, Unavailable
from steelyard.nova.allocation_candidates import CandidateFinder
from steelyard.nova.claim_batcher import ClaimBatcher
from steelyard.nova.existing_allocations import (
    fetch_existing_allocations,
    find_existing_selection,
    merge_allocations,
)
from steelyard.nova.host_selector import HostSelection, HostSelector
from steelyard.nova.host_state import sum_allocations
from steelyard.nova.host_sync import HostSynchronizer
from steelyard.nova.placement_client import ClaimOutcome, Consumer, ConsumerAllocations
from steelyard.nova.request import SchedulingRequest, translate_request_spec
from steelyard.nova.server_groups import InstanceLocator
from steelyard.openstack.nova_conf import FILTER_BY_GROUP_POLICY
from steelyard.openstack.request_spec import RequestSpec
from steelyard.util.retry import retry_with_backoff

_MAX_ATTEMPTS = 100
# How long to wait for Placement to reveal the outcome of a claim whose response was lost.
_UNKNOWN_OUTCOME_TIMEOUT_S = 600.0
_GROUP_CONFLICT_GRACE_S = 3.0


@dataclass
class ClaimLoop:
    spec: RequestSpec
    instances: list[str]
    user_id: str
    network_aggregates: list[set[str]]
    locator: InstanceLocator
    synchronizer: HostSynchronizer
    claim_batcher: ClaimBatcher
    # Whether an earlier delivery of this request may have claimed.
    may_have_claimed: bool
    _existing_allocations: dict[str, ConsumerAllocations] = field(default_factory=dict)
    _conflict_count: int = 0

    async def select_and_claim_hosts(self) -> tuple[list[HostSelection], HostSelector]:
        # An evacuated instance keeps its claim on the host that it must leave.
        if self.may_have_claimed or self.spec.ignore_hosts:
            await self._refresh_allocations()
        is_exhaustive = False
        for _ in range(_MAX_ATTEMPTS):
            selector = await self._create_selector(is_exhaustive)
            existing_selections = await self._find_existing_selections(selector)
            selections = await selector.select_hosts(self.instances, existing_selections)
            new_selections = [item for item in selections or () if item.instance not in existing_selections]
            if selections and await self._claim_selections(selector.request, new_selections):
                if await self._verify_capacity(new_selections) and await self._verify_group_policy(
                    selector, selections, bool(existing_selections)
                ):
                    return selections, selector
                await self._release_selections(selections, existing_selections)
            if not selections and is_exhaustive and not await self._detect_concurrent_claim():
                raise NoValidHost("no host passes all filters", rejected=selector.count_rejections())
            is_exhaustive = not selections
        raise Unavailable(f"Placement accepted no claim in {_MAX_ATTEMPTS} attempts")

    async def _create_selector(self, is_exhaustive: bool) -> HostSelector:
        synchronizer = self.synchronizer
        if is_exhaustive:
            await synchronizer.sync_databases()
        request = translate_request_spec(
            self.spec, synchronizer.settings, synchronizer.host_manager, self.network_aggregates
        )
        affinity = await self.locator.build_affinity_constraints(request, self.instances)
        candidate_finder = CandidateFinder(
            request, synchronizer.host_manager, synchronizer.placement, use_cache=not self._conflict_count
        )
        selector = HostSelector(request, affinity, synchronizer.host_manager, candidate_finder)
        if is_exhaustive:
            await candidate_finder.fetch_candidates(selector.find_eligible_hosts())
            await synchronizer.audit_hardware_claims()
        return selector

    async def _claim_selections(self, request: SchedulingRequest, selections: list[HostSelection]) -> bool:
        claimed_at = None
        try:
            # As in Nova, disabling a service takes effect immediately.
            hosts = {selection.host for selection in selections}
            if "ComputeFilter" in request.filters and not await self.synchronizer.confirm_hosts_active(hosts):
                return False
            outcome = (
                await self.claim_batcher.submit_claim(self._build_consumers(selections))
                if selections
                else ClaimOutcome.CLAIMED
            )
            if outcome is ClaimOutcome.CLAIMED:
                claimed_at = time.monotonic()
                return True
        finally:
            for selection in selections:
                self.synchronizer.host_manager.end_claim(selection.host, selection.instance, claimed_at)
        if outcome is ClaimOutcome.DENIED:
            raise Unavailable("Placement does not let [placement]'s user call POST /allocations")
        self._conflict_count += 1
        self.may_have_claimed |= outcome is ClaimOutcome.UNKNOWN
        if outcome is not ClaimOutcome.REJECTED:
            await self._refresh_allocations_with_retry()
        return False

    async def _verify_capacity(self, selections: list[HostSelection]) -> bool:
        """Return whether every provider of the claimed `selections` is within its capacity."""
        placement, classes = self.synchronizer.placement, defaultdict[str, set[str]](set)
        for uuid, name in sum_allocations(selection.candidate.allocations for selection in selections):
            classes[uuid].add(name)
        checks = {
            uuid: partial(placement.is_overcommitted, uuid, classes[uuid], host.providers.get(uuid))
            for _, host, candidate in selections
            for uuid in candidate.allocations
        }
        return not any(await asyncio.gather(*map(_retry_while_unavailable, checks.values())))

    async def _verify_group_policy(
        self, selector: HostSelector, selections: list[HostSelection], may_have_replied: bool
    ) -> bool:
        """Return whether the claimed `selections` are consistent with the other members' allocations."""
        if selector.affinity.policy not in FILTER_BY_GROUP_POLICY:
            return True

        async def is_consistent() -> bool:
            affinity = await _retry_while_unavailable(
                partial(self.locator.build_affinity_constraints, selector.request, self.instances)
            )
            return not affinity.is_violated_by(selection.host.node.host for selection in selections)

        if await is_consistent():
            return True
        if not may_have_replied:
            return False
        # The caller may be using this claim already, so let a later claim be released first.
        await asyncio.sleep(_GROUP_CONFLICT_GRACE_S)
        return await is_consistent()

    async def _release_selections(
        self, selections: list[HostSelection], existing_selections: dict[str, HostSelection]
    ) -> None:
        """Undo the claims, keeping an evacuation's allocations on its source, and then back off."""
        placement = self.synchronizer.placement
        kept_allocations = {}
        for instance, host, candidate in selections:
            previous = self._existing_allocations.get(instance, ConsumerAllocations()).allocations
            released_uuids = candidate.allocations if instance in existing_selections else ()
            kept_allocations[instance] = {
                uuid: allocation for uuid, allocation in previous.items() if uuid not in released_uuids
            }
            self.synchronizer.host_manager.on_instance_deleted(host.node.host, instance)

        async def write_allocations() -> None:
            await self._refresh_allocations()
            consumers = {
                instance: Consumer(
                    kept_allocations[instance],
                    existing.consumer_generation,
                    self.spec.project_id,
                    self.user_id,
                )
                for instance, existing in self._existing_allocations.items()
            }
            if consumers and await placement.claim_resources(consumers) is not ClaimOutcome.CLAIMED:
                raise Unavailable("Placement did not release a claim that conflicts with another")

        await _retry_while_unavailable(write_allocations)
        self._conflict_count += 1
        await self._refresh_allocations_with_retry()

    async def _refresh_allocations_with_retry(self) -> None:
        await asyncio.sleep(random.uniform(0, min(0.02 * 2**self._conflict_count, 2.0)))
        await _retry_while_unavailable(self._refresh_allocations)

    async def _detect_concurrent_claim(self) -> bool:
        """Return whether another process, which may have crashed, has claimed for this same request."""
        first_consumer = await self.synchronizer.placement.fetch_consumer_allocations(self.instances[0])
        return bool(first_consumer.allocations) and await self._refresh_allocations()

    async def _refresh_allocations(self) -> bool:
        """Fetch the instances' allocations, and return whether they changed."""
        previous_allocations, self._existing_allocations = (
            self._existing_allocations,
            await fetch_existing_allocations(self.synchronizer.placement, self.instances),
        )
        return self._existing_allocations != previous_allocations

    async def _find_existing_selections(self, selector: HostSelector) -> dict[str, HostSelection]:
        if not self._existing_allocations:
            return {}
        host_manager, placement = self.synchronizer.host_manager, self.synchronizer.placement
        # An evacuated instance may hold claims on the hosts of earlier evacuations, which are down.
        is_from_this_request = self.may_have_claimed and not self.spec.ignore_hosts
        eligible_hosts = set(
            host_manager.hosts.values() if is_from_this_request else selector.find_eligible_hosts()
        )
        selections = {}
        for instance, existing in self._existing_allocations.items():
            hosts = [host_manager.hosts[uuid] for uuid in existing.allocations if uuid in host_manager.hosts]
            for host in eligible_hosts.intersection(hosts):
                other_hosts = [other_host for other_host in hosts if other_host is not host]
                for resource_request in selector.request.resource_requests:
                    if selection := await find_existing_selection(
                        placement, resource_request, instance, existing, host, other_hosts
                    ):
                        selections[instance] = selection
        return selections

    def _build_consumers(self, selections: list[HostSelection]) -> dict[str, Consumer]:
        consumers = {}
        for selection in selections:
            existing = self._existing_allocations.get(selection.instance, ConsumerAllocations())
            allocations = merge_allocations(existing, selection.candidate.allocations)
            generation = existing.consumer_generation
            consumers[selection.instance] = Consumer(
                allocations, generation, self.spec.project_id, self.user_id
            )
        return consumers


async def _retry_while_unavailable[T](function: Callable[[], Awaitable[T]]) -> T:
    """Retry `function` for a long time, because rejecting the request now could leak a claim."""
    retry = retry_with_backoff(
        Unavailable, min_delay_s=0.5, max_delay_s=2.0, timeout_s=_UNKNOWN_OUTCOME_TIMEOUT_S
    )
    try:
        async for attempt in retry:
            with attempt:
                result = await function()
    except Unavailable as error:
        raise Unavailable(f"{error}; the instances may have been left with claims") from None
    return result
