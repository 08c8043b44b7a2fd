"""Reports a host periodically, and survives outages of the broker and the workers."""

import asyncio
import random
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any, NoReturn

import structlog

import steelyard
from steelyard.agent.fleet_id import FleetId
from steelyard.agent.machine import Machine
from steelyard.agent.reporter import Reporter
from steelyard.client.base import Client
from steelyard.messages.errors import Error, Unavailable
from steelyard.messages.reports import HEARTBEAT_INTERVAL_S, HostReport
from steelyard.util.retry import FailureLogger, retry_with_backoff

log = structlog.get_logger()

POLLS_PER_HEARTBEAT = 3
POLL_INTERVAL_S = HEARTBEAT_INTERVAL_S / POLLS_PER_HEARTBEAT
RECONNECT_INTERVAL_S = 2.0
# The client retries unanswered calls. After this timeout the agent polls again instead.
RESPONSE_TIMEOUT_S = HEARTBEAT_INTERVAL_S

ReportCollector = Callable[[], Awaitable[HostReport | None]]


async def run_agent(amqp_url: str, machine: Machine, fleet_id: FleetId) -> NoReturn:
    async with connect_with_retry(amqp_url) as client:
        await run_report_loop(
            Reporter(client, fleet_id), machine.collect_report, FailureLogger.for_operation("reporting")
        )


async def run_report_loop(
    reporter: Reporter, collect_report: ReportCollector, failure_logger: FailureLogger
) -> NoReturn:
    """Report each change, and send a heartbeat after POLLS_PER_HEARTBEAT polls without one."""
    polls_until_heartbeat = 0
    while True:
        state = await collect_report()
        polls_until_heartbeat -= 1
        if state is not None and (polls_until_heartbeat <= 0 or not reporter.is_reported(state)):
            try:
                await reporter.send_report(state)
            except Error as error:
                failure_logger.log_failure(str(error))
            else:
                failure_logger.log_recovery()
                polls_until_heartbeat = POLLS_PER_HEARTBEAT
        await sleep_with_jitter(POLL_INTERVAL_S)


@asynccontextmanager
async def connect_with_retry(amqp_url: str) -> AsyncIterator[Client]:
    """Wait for the broker. Once connected, the client reconnects by itself."""
    failure_logger = FailureLogger.for_operation("connecting")
    async with AsyncExitStack() as stack:
        async for attempt in retry_with_backoff(
            Unavailable,
            min_delay_s=RECONNECT_INTERVAL_S / 2,
            max_delay_s=RECONNECT_INTERVAL_S,
            on_retry=failure_logger.log_failure,
        ):
            with attempt:
                client = await stack.enter_async_context(
                    steelyard.connect(amqp_url, timeout=RESPONSE_TIMEOUT_S)
                )
        log.info("connected")
        yield client


async def sleep_with_jitter(seconds: float) -> None:
    """Sleep for about `seconds`. The jitter desynchronizes agents that started together."""
    await asyncio.sleep(seconds * random.uniform(0.8, 1.2))


async def run_until_signal(coroutine: Coroutine[Any, Any, object]) -> None:
    task = asyncio.create_task(coroutine)
    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(stop_signal, task.cancel)
    with suppress(asyncio.CancelledError):
        await task
