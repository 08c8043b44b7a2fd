"""Agents whose reports and heartbeats arrive late, out of order and more than once."""

import asyncio
import itertools
from collections.abc import Callable
from random import Random

from tests.soak import fleet
from tests.soak.fleet import Json
from tests.soak.rpc import RetryingClient

_MAX_INTERVAL_S = 1.0
# Between reading a host's state and sending it.
_MAX_STALENESS_S = 1.0
_MAX_DELAY_S = 4.0
_DELAY_PROBABILITY = _DUPLICATE_PROBABILITY = 0.15


class SimulatedAgent:
    def __init__(self, client: RetryingClient, host: str, rng: Random) -> None:
        self._client, self._host, self._rng = client, host, rng
        self._sequence_numbers = itertools.count()

    def read_report(self) -> Json:
        """Return a report of what runs on the host now."""
        report = fleet.build_report(self._host) | {"boot": "only", "seq": next(self._sequence_numbers)}
        if self._host in fleet.HOSTS_REPORTING_INSTANCES:
            running_instances = self._client.checker.running_by_host[self._host].items()
            report["instances"] = [{"id": name, "resources": amounts} for name, amounts in running_instances]
        return report

    async def send_current_report(self) -> None:
        await self._client.call_method("report_host", self.read_report())

    async def run_until_stopped(self, is_stopping: Callable[[], bool]) -> None:
        async with asyncio.TaskGroup() as delayed_messages:
            while not is_stopping():
                report = self.read_report()
                await asyncio.sleep(self._rng.uniform(0, _MAX_STALENESS_S))
                is_acknowledged = await self._send_unreliably("report_host", report, delayed_messages)
                await asyncio.sleep(self._rng.uniform(0, _MAX_INTERVAL_S))
                # The host may have changed since the report, as it may while a heartbeat is in transit.
                heartbeat = {key: report[key] for key in ("name", "boot", "seq")}
                receipt = await self._send_unreliably("heartbeat", heartbeat, delayed_messages)
                if is_acknowledged and receipt and receipt["outcome"] not in ("accepted", "stale"):
                    detail = f"a heartbeat of {self._host} was {receipt['outcome']}"
                    self._client.checker.record_violation("report lost", detail)

    async def _send_unreliably(self, method: str, params: Json, tasks: asyncio.TaskGroup) -> Json | None:
        """Return the receipt, or None if the message is delayed. A duplicate has its own message id."""

        async def send_later(kind: str) -> None:
            await asyncio.sleep(self._rng.uniform(0, _MAX_DELAY_S))
            await self._client.call_method(method, params)
            self._client.checker.step_counts[f"{kind} message"] += 1

        if self._rng.random() < _DUPLICATE_PROBABILITY:
            tasks.create_task(send_later("duplicated"))
        if self._rng.random() < _DELAY_PROBABILITY:
            tasks.create_task(send_later("delayed"))
            return None
        return await self._client.call_method(method, params)
