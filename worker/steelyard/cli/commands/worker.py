"""`steelyard worker`."""

from contextlib import AsyncExitStack
from typing import Annotated

import typer
lazy import uvloop

from steelyard.messages.errors import InvalidRequest
lazy from steelyard.monitoring.server import serve_metrics
lazy from steelyard.service.worker import open_worker
lazy from steelyard.util import logs

app = typer.Typer()

RedisUrlOption = Annotated[
    str | None,
    typer.Option("--redis-url", envvar="STEELYARD_REDIS_URL", metavar="URL", help="The fleet's Redis."),
]
RedisPrefixOption = Annotated[
    str,
    typer.Option("--redis-prefix", envvar="STEELYARD_REDIS_PREFIX", help="The prefix of the Redis keys."),
]


@app.command("worker")
def run_worker(
    amqp_url: Annotated[
        str | None, typer.Option(envvar="STEELYARD_AMQP_URL", metavar="URL", help="The fleet's broker.")
    ] = None,
    redis_url: RedisUrlOption = None,
    redis_prefix: RedisPrefixOption = "steelyard",
    metrics_port: Annotated[
        int | None, typer.Option(min=1, max=65_535, help="Serve /metrics, /livez and /readyz on this port.")
    ] = None,
    metrics_address: Annotated[str, typer.Option(help="The address on which to serve them.")] = "127.0.0.1",
) -> None:
    """Serve calls and reports until SIGTERM. To scale, start more.

    Examples:
      steelyard worker --amqp-url amqp://localhost/ --redis-url redis://localhost/
    """

    if not amqp_url or not redis_url:
        raise InvalidRequest("a worker needs STEELYARD_AMQP_URL and STEELYARD_REDIS_URL, or their flags")
    logs.configure_logging()

    async def serve_requests() -> None:
        async with AsyncExitStack() as exit_stack:
            scheduler_worker = await exit_stack.enter_async_context(
                open_worker(amqp_url, redis_url, redis_prefix)
            )
            if metrics_port:
                await exit_stack.enter_async_context(
                    serve_metrics(scheduler_worker, metrics_address, metrics_port)
                )
            await scheduler_worker.run_until_stopped()

    uvloop.run(serve_requests())
