"""The agents of a whole fleet, in one process: each host's heartbeats, and 100 full reports a second."""

import asyncio
import itertools
import multiprocessing
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.sharedctypes import Synchronized
from multiprocessing.synchronize import Event
from random import Random

import uvloop
from msgspec.structs import replace

import steelyard
from steelyard.client.base import Client
from steelyard.messages.reports import HEARTBEAT_INTERVAL_S, Heartbeat, HostReport
from tests.benchmarks import workload

REPORTS_PER_S = 100
_TICK_S = 0.01


async def report_hosts(client: Client, reports: list[HostReport]) -> None:
    pending_reports = iter(reports)

    async def send_reports() -> None:
        for report in pending_reports:
            await client.send("report_host", report)

    await asyncio.gather(*(send_reports() for _ in range(200)))


async def _run_agents(
    url: str, host_count: int, reported_event: Event, accepted_count: Synchronized[int]
) -> None:
    reports, random = workload.generate_fleet(host_count), Random(3)
    heartbeat_indices, in_flight = itertools.cycle(range(host_count)), set()

    def count_accepted(task: asyncio.Task) -> None:
        in_flight.discard(task)
        accepted_count.value += not task.exception() and task.result().outcome == "accepted"

    async with steelyard.connect(url) as client:
        await report_hosts(client, reports)
        reported_event.set()
        started, heartbeat_count, report_count = time.monotonic(), 0, 0
        while True:
            await asyncio.sleep(_TICK_S)
            elapsed, due_calls = time.monotonic() - started, []
            while heartbeat_count < elapsed * host_count / HEARTBEAT_INTERVAL_S:
                report, heartbeat_count = reports[next(heartbeat_indices)], heartbeat_count + 1
                due_calls.append(client.send("heartbeat", Heartbeat(report.name, report.boot, report.seq)))
            while report_count < elapsed * REPORTS_PER_S:
                index, report_count = random.randrange(host_count), report_count + 1
                metrics = reports[index].metrics | {"cpu.percent": round(random.random(), 2)}
                reports[index] = replace(reports[index], seq=(reports[index].seq or 0) + 1, metrics=metrics)
                due_calls.append(client.send("report_host", reports[index]))
            for task in map(asyncio.ensure_future, due_calls):
                in_flight.add(task)
                task.add_done_callback(count_accepted)


def _run_agent_process(*arguments: object) -> None:
    uvloop.run(_run_agents(*arguments))


@contextmanager
def run_agents(url: str, host_count: int) -> Iterator[Synchronized[int]]:
    """Report the fleet and keep its agents running. Yield the count of messages accepted afterwards."""
    context = multiprocessing.get_context("spawn")
    reported_event, accepted_count = context.Event(), context.Value("q", 0)
    process = context.Process(
        target=_run_agent_process, args=(url, host_count, reported_event, accepted_count)
    )
    process.start()
    try:
        while not reported_event.wait(1):
            if not process.is_alive():
                raise RuntimeError("the agents' process ended")
        yield accepted_count
    finally:
        process.terminate()
        process.join()
