"""Batches the claims of concurrent requests, because Placement's per-call cost limits throughput."""

import asyncio
from collections import deque
from typing import NamedTuple

from steelyard.nova.placement_client import ClaimOutcome, Consumer, PlacementClient

_MAX_CONCURRENT_REQUESTS = 3
_MAX_CONSUMERS_PER_REQUEST = 50


class _PendingClaim(NamedTuple):
    consumers: dict[str, Consumer]
    outcome: asyncio.Future[ClaimOutcome]


class ClaimBatcher:
    """A batch is the claims submitted while every sender was busy, so batching adds no latency."""

    def __init__(self, placement: PlacementClient) -> None:
        self._placement = placement
        self._pending: deque[_PendingClaim] = deque()
        self._claim_submitted = asyncio.Event()

    async def submit_claim(self, consumers: dict[str, Consumer]) -> ClaimOutcome:
        """Claim for all of `consumers` atomically, and return the outcome."""
        pending_claim = _PendingClaim(consumers, asyncio.get_running_loop().create_future())
        self._pending.append(pending_claim)
        self._claim_submitted.set()
        return await asyncio.shield(pending_claim.outcome)

    async def run_senders(self) -> None:
        async with asyncio.TaskGroup() as task_group:
            for _ in range(_MAX_CONCURRENT_REQUESTS):
                task_group.create_task(self._send_batches())

    async def _send_batches(self) -> None:
        while True:
            while not self._pending:
                self._claim_submitted.clear()
                await self._claim_submitted.wait()
            await self._send_batch(self._pop_batch())

    def _pop_batch(self) -> list[_PendingClaim]:
        batch = [self._pending.popleft()]
        consumer_uuids = set(batch[0].consumers)
        while (
            self._pending
            and len(consumer_uuids) < _MAX_CONSUMERS_PER_REQUEST
            and consumer_uuids.isdisjoint(self._pending[0].consumers)
        ):
            batch.append(self._pending.popleft())
            consumer_uuids.update(batch[-1].consumers)
        return batch

    async def _send_batch(self, batch: list[_PendingClaim]) -> None:
        consumers = {
            uuid: consumer for pending_claim in batch for uuid, consumer in pending_claim.consumers.items()
        }
        outcome = await self._placement.claim_resources(consumers)
        # One invalid claim fails the whole call, so retry them individually.
        if len(batch) > 1 and outcome in (ClaimOutcome.REJECTED, ClaimOutcome.CONFLICT):
            for pending_claim in batch:
                await self._send_batch([pending_claim])
            return
        for pending_claim in batch:
            pending_claim.outcome.set_result(outcome)
