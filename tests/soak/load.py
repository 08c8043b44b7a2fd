"""The callers, the operator and the auditor."""

import asyncio
import itertools
from collections import deque
from collections.abc import Mapping
from random import Random

from tests.soak import fleet
from tests.soak.agents import SimulatedAgent
from tests.soak.lifecycle import SimulatedInstance
from tests.soak.rpc import RetryingClient

_MAX_CLAIMS_PER_CALLER = 2
_MAX_STEP_S = 1.0
_EDIT_INTERVAL_S = 2.0
_AUDIT_INTERVAL_S = 0.2
_KEEP_CHOICES = ("source", "destination")


class LoadGenerator:
    def __init__(self, agents: Mapping[str, SimulatedAgent]) -> None:
        self.is_stopping = False
        self._agents = agents
        self._instance_ids = map("vm{}".format, itertools.count())
        self._config_version = 0

    async def run_fast_caller(self, client: RetryingClient, rng: Random) -> None:
        """Keep the fleet nearly full of instances that are mostly released before they start."""
        instances: deque[SimulatedInstance] = deque()
        while not self.is_stopping:
            if new_instance := await self._place_instance(client, rng, max_step_s=0):
                instances.append(new_instance)
            if len(instances) > _MAX_CLAIMS_PER_CALLER or (
                instances and not new_instance and rng.random() < 0.2
            ):
                instance, sample = instances.popleft(), rng.random()
                if sample < 0.1:
                    await instance.repeat_request()
                elif sample < 0.15 and instance.is_movable:
                    await instance.move_instance(rng.choice(_KEEP_CHOICES))
                await instance.delete_instance(has_failed=sample > 0.999)

    async def run_slow_caller(self, client: RetryingClient, rng: Random) -> None:
        """Take instances through steps that last about as long as reports are stale."""
        while not self.is_stopping:
            if not (instance := await self._place_instance(client, rng, _MAX_STEP_S)):
                continue
            await instance.start_instance()
            await instance.repeat_request()
            for _ in range(3 * instance.is_movable):
                await rng.choice((instance.move_instance, instance.resize_instance))(
                    rng.choice(_KEEP_CHOICES)
                )
            if instance.is_movable:
                await instance.replace_with_adopted_instance(self._agents)
            await instance.delete_instance()

    async def run_auditor(self, client: RetryingClient, rng: Random) -> None:
        """Detect usage that the fleet has stopped counting, even if no later request takes the capacity."""
        while not self.is_stopping:
            host = rng.choice(fleet.HOSTS)
            initial_vcpus = client.checker.get_claimed_vcpus(host)
            claims = (await client.call_method("list_claims", {"host": host}))["claims"]
            client.checker.check_usage(host, initial_vcpus, claims)
            await asyncio.sleep(_AUDIT_INTERVAL_S)

    async def run_operator(self, client: RetryingClient, rng: Random) -> None:
        while not self.is_stopping:
            host = rng.choice(fleet.HOSTS)
            await client.call_method("set_host", {"name": host, "enabled": False})
            await self.set_config(client, rng.choice((1, 5)))
            await asyncio.sleep(_EDIT_INTERVAL_S)
            await client.call_method("set_host", {"name": host, "enabled": True})

    async def set_config(self, client: RetryingClient, subset_size: int) -> None:
        """Nobody else edits the config, so each edit must raise its version by one."""
        checker = client.checker
        initial_unavailable_count = checker.outcomes["Unavailable"]
        response = await client.call_method("set_config", {"config": fleet.build_config(subset_size)})
        version_delta, self._config_version = response["version"] - self._config_version, response["version"]
        if version_delta < 1 or (
            version_delta > 1 and initial_unavailable_count == checker.outcomes["Unavailable"]
        ):
            checker.record_violation(
                "not exactly once", f"one edit raised the config's version by {version_delta}"
            )

    async def _place_instance(
        self, client: RetryingClient, rng: Random, max_step_s: float
    ) -> SimulatedInstance | None:
        request = fleet.generate_request(rng) | {"instances": [next(self._instance_ids)]}
        selection = await client.select_destination(request)
        return SimulatedInstance(client, request, selection, rng, max_step_s) if selection else None
