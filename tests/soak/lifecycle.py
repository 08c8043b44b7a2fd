"""The steps in an instance's life, as a cloud carries them out: on the hosts, and through Steelyard."""

import asyncio
from collections.abc import Mapping
from random import Random

from tests.soak import fleet
from tests.soak.agents import SimulatedAgent
from tests.soak.fleet import Json
from tests.soak.rpc import RetryingClient


class SimulatedInstance:
    """A placed instance. Each step on a host takes up to `max_step_s`, during which the agents may report.

    It never returns to a host or to a size: a report carries no time, so a stale listing from its first
    stay could not be told from a current one.
    """

    def __init__(
        self, client: RetryingClient, request: Json, selection: Json, rng: Random, max_step_s: float
    ) -> None:
        self._client, self._checker, self._rng, self._max_step_s = client, client.checker, rng, max_step_s
        self._request, self._selection = request, selection
        self._visited_hosts = [selection["host"]]
        self._is_resized = False
        self._checker.record_claim(request, selection)

    @property
    def instance_id(self) -> str:
        return self._selection["instance"]

    @property
    def host(self) -> str:
        return self._selection["host"]

    @property
    def is_movable(self) -> bool:
        """Whether it has no pool, device, group, quota or reservation."""
        return self._request.get("project") in (fleet.OWNER_PROJECT, "other")

    async def start_instance(self) -> None:
        await self._wait_for_host()
        self._checker.record_running(self.host, self.instance_id, self._request["resources"])
        await self._wait_for_host()

    async def repeat_request(self) -> None:
        selection = await self._client.select_destination(self._request)
        if not selection or any(
            selection[key] != self._selection[key] for key in ("host", "pools", "devices")
        ):
            self._checker.record_violation("claim lost", f"a retry of {self._selection} returned {selection}")

    async def move_instance(self, keep: str) -> None:
        request = {"instances": [self.instance_id], "move": True, "ignore_hosts": self._visited_hosts}
        if not (destination := await self._client.select_destination(request)):
            return
        self._visited_hosts.append(destination["host"])
        self._checker.record_claim(self._request, destination)
        await self._wait_for_host()
        self._checker.record_running(destination["host"], self.instance_id, self._request["resources"])
        await self._wait_for_host()
        if keep == "destination":
            self._selection, destination = destination, self._selection
        self._checker.record_release(destination)
        await self._finish_move("move", keep)

    async def resize_instance(self, keep: str) -> None:
        old_request, old_vcpus = self._request, self._request["resources"]["VCPU"]
        resources = {"VCPU": self._rng.choice([vcpus for vcpus in (1, 2, 4, 8) if vcpus != old_vcpus])}
        request = {"instances": [self.instance_id], "resources": resources, "force_hosts": [self.host]}
        if self._is_resized or not await self._client.select_destination(
            request | {"move": True, "allow_same_host": True}
        ):
            return
        self._is_resized, new_request = True, old_request | {"resources": resources}
        self._replace_claim(new_request if resources["VCPU"] > old_vcpus else old_request)
        await self._wait_for_host()
        self._checker.record_running(self.host, self.instance_id, resources)
        await self._wait_for_host()
        self._replace_claim(new_request if keep == "destination" else old_request)
        self._checker.record_running(self.host, self.instance_id, self._request["resources"])
        await self._finish_move("growth" if resources["VCPU"] > old_vcpus else "shrink", keep)

    async def replace_with_adopted_instance(self, agents: Mapping[str, SimulatedAgent]) -> None:
        """Give this instance's capacity to one that Steelyard learns of only from a report."""
        if self.host not in fleet.HOSTS_REPORTING_INSTANCES:
            return
        old_id = self.instance_id
        self._checker.record_running(self.host, f"adopted-{old_id}", self._request["resources"])
        self._checker.record_deletion(self._selection)
        # The fleet owes it capacity once a report has listed it.
        await agents[self.host].send_current_report()
        self._selection = self._selection | {"instance": f"adopted-{old_id}"}
        self._checker.record_claim(self._request, self._selection)
        await self._client.call_method("release", {"instances": [old_id]}, old_id)
        self._checker.record_step(self.instance_id, "adoption")
        await self._wait_for_host()

    async def delete_instance(self, *, has_failed: bool = False) -> None:
        self._checker.record_deletion(self._selection)
        if has_failed:
            params = {"host": self.host, "instance": self.instance_id}
            await self._client.call_method("report_build_failure", params, self.instance_id)
        await self._client.call_method("release", {"instances": [self.instance_id]}, self.instance_id)

    def _replace_claim(self, request: Json) -> None:
        self._request = request
        self._checker.record_resize(request, self._selection)

    async def _finish_move(self, step: str, keep: str) -> None:
        params = {"instance": self.instance_id, "keep": keep}
        await self._client.call_method("finish_move", params, self.instance_id)
        self._checker.record_step(self.instance_id, step if keep == "destination" else f"abandoned {step}")
        await self._wait_for_host()

    async def _wait_for_host(self) -> None:
        if self._max_step_s:
            await asyncio.sleep(self._rng.uniform(0, self._max_step_s))
