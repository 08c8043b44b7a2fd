"""Serves /metrics, /livez and /readyz.

It runs on the worker's event loop, so a scrape needs no lock and a blocked loop fails the probes.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from http import HTTPStatus
from typing import NoReturn

from aiohttp import web
from aiohttp.http import HttpProcessingError
from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, disable_created_metrics
from prometheus_client.aiohttp import make_aiohttp_handler

from steelyard.messages.errors import InvalidRequest
from steelyard.monitoring.metrics import WorkerMetrics
from steelyard.service.worker import Worker

_IDLE_TIMEOUT_S = 10.0
_LAG_SAMPLE_INTERVAL_S = 0.25
_LAG_BUCKETS_S = (0.005, 0.025, 0.1, 0.25, 1.0, 5.0)


@asynccontextmanager
async def serve_metrics(worker: Worker, address: str, port: int) -> AsyncIterator[None]:
    """Serve the endpoints of `worker` on `address` and `port` for the duration of the block."""
    logging.getLogger("aiohttp.server").addFilter(_is_server_error)
    disable_created_metrics()  # type: ignore[no-untyped-call]
    registry = CollectorRegistry()
    registry.register(WorkerMetrics(worker))
    ProcessCollector(registry=registry)
    lag_histogram = Histogram(
        "steelyard_event_loop_lag_seconds",
        "Delay of a timer on the event loop.",
        buckets=_LAG_BUCKETS_S,
        registry=registry,
    )
    # Any method is accepted, because load balancers probe with HEAD or OPTIONS and nothing changes state.
    application = web.Application()
    application.router.add_route("*", "/metrics", make_aiohttp_handler(registry))
    application.router.add_route("*", "/livez", partial(_handle_probe, worker.is_alive))
    application.router.add_route("*", "/readyz", partial(_handle_probe, worker.is_ready))
    runner = web.AppRunner(
        application, access_log=None, keepalive_timeout=_IDLE_TIMEOUT_S, shutdown_timeout=1
    )
    await runner.setup()
    lag_task = asyncio.create_task(_measure_event_loop_lag(lag_histogram))
    try:
        await _start_listening(runner, address, port)
        yield
    finally:
        lag_task.cancel()
        await runner.cleanup()


async def _start_listening(runner: web.AppRunner, address: str, port: int) -> None:
    try:
        await web.TCPSite(runner, address, port).start()
    except OSError as error:
        raise InvalidRequest(f"cannot serve metrics on {address}:{port}: {error.strerror or error}") from None


async def _handle_probe(is_healthy: Callable[[], bool], request: web.Request) -> web.Response:
    if is_healthy():
        return web.Response(text="yes\n")
    return web.Response(text="no\n", status=HTTPStatus.SERVICE_UNAVAILABLE)


def _is_server_error(record: logging.LogRecord) -> bool:
    """False for the traceback that aiohttp logs for each malformed request."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))


async def _measure_event_loop_lag(lag_histogram: Histogram) -> NoReturn:
    while True:
        expected_at = time.monotonic() + _LAG_SAMPLE_INTERVAL_S
        await asyncio.sleep(_LAG_SAMPLE_INTERVAL_S)
        lag_histogram.observe(max(time.monotonic() - expected_at, 0))
