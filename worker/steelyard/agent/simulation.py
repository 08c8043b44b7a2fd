"""Runs synthetic hosts in one process, and keeps them out of real fleets."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import batched
from typing import NoReturn

import structlog

from steelyard.agent import main_loop
from steelyard.agent.fleet_id import FleetId
from steelyard.agent.reporter import Reporter
from steelyard.agent.synthetic_hosts import SIMULATED_LABEL
from steelyard.client.base import Client
from steelyard.client.paging import iter_pages
from steelyard.messages.errors import Conflict, NotFound, Unavailable
from steelyard.messages.reports import HostReport
from steelyard.util.retry import FailureLogger

log = structlog.get_logger()

STARTS_PER_SECOND = 1_000
MAX_CALLS_IN_FLIGHT = 500
SHUTDOWN_GRACE_PERIOD_S = 1.0


async def require_synthetic_fleet(client: Client) -> None:
    """Raise unless every host of the fleet, if it has any, is an synthetic one."""
    if data_loss_message := (await client.get_status()).lost:
        raise Unavailable(data_loss_message)
    async for page in iter_pages(client.list_hosts):
        for host in page.hosts:
            if host.labels.get(SIMULATED_LABEL) != "true":
                raise Conflict(f"this fleet has a real host, {host.name!r}, so synthetic hosts are refused")


async def report_hosts_once(client: Client, hosts: Sequence[HostReport]) -> None:
    await require_synthetic_fleet(client)
    await _call_for_each_host(hosts, lambda host: Reporter(client, FleetId()).send_report(host))


async def run_simulation(amqp_url: str, hosts: Sequence[HostReport]) -> NoReturn:
    """Raises Conflict as soon as the fleet has a real host, after removing the synthetic hosts."""
    # Not saved: a trial must neither replace a real agent's id nor bring its own to the next trial.
    fleet_id, failure_logger = FleetId(), FailureLogger.for_operation("reporting")

    async def run_host(client: Client, index: int) -> NoReturn:
        async def get_report() -> HostReport:
            return hosts[index]

        await asyncio.sleep(index / STARTS_PER_SECOND)
        await main_loop.run_report_loop(Reporter(client, fleet_id), get_report, failure_logger)

    async with main_loop.connect_with_retry(amqp_url) as client:
        guard = _RealHostGuard(client)
        while not await guard.check_fleet():
            await main_loop.sleep_with_jitter(main_loop.RECONNECT_INTERVAL_S)
        log.info("simulating", hosts=len(hosts))
        tasks = [asyncio.create_task(run_host(client, index)) for index in range(len(hosts))]
        try:
            conflict = await guard.wait_for_real_host()
        finally:
            for task in tasks:
                task.cancel()
        # Reports still in flight would register their hosts again.
        await asyncio.sleep(SHUTDOWN_GRACE_PERIOD_S)
        await _call_for_each_host(hosts, partial(_remove_host, client))
        raise conflict


async def _remove_host(client: Client, host: HostReport) -> None:
    with suppress(NotFound):
        await client.remove_host(name=host.name, force=True)


async def _call_for_each_host(
    hosts: Sequence[HostReport], operation: Callable[[HostReport], Awaitable[None]]
) -> None:
    for batch in batched(hosts, MAX_CALLS_IN_FLIGHT, strict=False):
        await asyncio.gather(*map(operation, batch))


class _RealHostGuard:
    """Rescans the fleet for real hosts whenever the host count changes."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._failure_logger = FailureLogger.for_operation("checking for real hosts")
        self._last_checked_status: tuple[str | None, int] | None = None

    async def wait_for_real_host(self) -> Conflict:
        try:
            while True:
                await main_loop.sleep_with_jitter(main_loop.POLL_INTERVAL_S)
                await self.check_fleet()
        except Conflict as conflict:
            return conflict

    async def check_fleet(self) -> bool:
        """Return False if the workers are unavailable. Raises Conflict if the fleet has a real host."""
        try:
            status = await self._client.get_status()
            if (status.fleet, status.hosts) != self._last_checked_status:
                await require_synthetic_fleet(self._client)
                self._last_checked_status = (status.fleet, status.hosts)
        except Unavailable as error:
            self._failure_logger.log_failure(str(error))
            return False
        self._failure_logger.log_recovery()
        return True
