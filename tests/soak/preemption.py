"""Preemptible instances, and the requests that take their capacity, on a few hosts."""

import asyncio
import itertools
from collections.abc import Callable
from random import Random

from tests.soak import fleet
from tests.soak.fleet import Json
from tests.soak.rpc import RetryingClient

_MAX_LIFETIME_S = 2.0


class PreemptionLoad:
    def __init__(self, is_stopping: Callable[[], bool]) -> None:
        self._is_stopping = is_stopping
        self._instance_ids = map("spot{}".format, itertools.count())
        self._running_selections: dict[str, Json] = {}
        # Instances whose response has not arrived, though another response may already name them as victims.
        self._requested_ids: set[str] = set()

    async def run_caller(self, client: RetryingClient, rng: Random) -> None:
        checker = client.checker
        while not self._is_stopping():
            instance_id, is_preemptor = next(self._instance_ids), rng.random() < 0.3
            request = {
                "instances": [instance_id],
                "resources": {"VCPU": 8 if is_preemptor else rng.choice((2, 4))},
                "force_hosts": fleet.PREEMPTION_HOSTS,
                "preempt" if is_preemptor else "preemptible": True,
            }
            self._requested_ids.add(instance_id)
            if selection := await client.select_destination(request):
                for victim_id in selection.get("preempted", ()):
                    await self._delete_instance(client, victim_id)
                    checker.step_counts["preemption"] += 1
                if instance_id in self._requested_ids:
                    self._running_selections[instance_id] = selection
                    checker.record_claim(request, selection)
                    checker.record_running(selection["host"], instance_id, request["resources"])
                    await asyncio.sleep(rng.uniform(0, _MAX_LIFETIME_S))
            await self._delete_instance(client, instance_id)

    async def _delete_instance(self, client: RetryingClient, instance_id: str) -> None:
        self._requested_ids.discard(instance_id)
        if selection := self._running_selections.pop(instance_id, None):
            client.checker.record_deletion(selection)
        await client.call_method("release", {"instances": [instance_id]}, instance_id)
