"""Runs a worker with injected hooks, configured by the same variables as `steelyard worker`."""

import os

import uvloop

from steelyard.service.hooks import WorkerHooks
from steelyard.service.worker import open_worker
from steelyard.util.logs import configure_logging


def run_hooked_worker(hooks: WorkerHooks) -> None:
    async def serve_requests() -> None:
        settings = (os.environ[f"STEELYARD_{name}"] for name in ("AMQP_URL", "REDIS_URL", "REDIS_PREFIX"))
        async with open_worker(*settings, hooks) as worker:
            await worker.run_until_stopped()

    configure_logging()
    uvloop.run(serve_requests())
