"""Replaces a queue that accepts no consumer although the broker is healthy.

RabbitMQ can leave a quorum queue in that state permanently, for example if it is killed within a second
of creating the queue.
"""

import secrets

import structlog
from aio_pika.abc import AbstractConnection

from steelyard.messages import limits
from steelyard.messages.methods import EXCHANGE

log = structlog.get_logger()

# After this long, every message in the queue has expired.
STUCK_QUEUE_TIMEOUT_S: float = limits.MESSAGE_TTL_S


async def delete_queue_if_unused(connection: AbstractConnection, queue_name: str) -> None:
    """Delete the queue `queue_name` unless it has a consumer. The next declaration recreates it."""
    async with connection.channel(publisher_confirms=False) as channel:
        # One worker at a time: a slower one would delete the new queue while it has consumers.
        lock_queue = await channel.declare_queue(f"{queue_name}.lock", exclusive=True)
        # Fails in a cluster that has lost its majority. There the queue returns with the other nodes.
        probe_queue = await channel.declare_queue(
            f"{EXCHANGE}.trial.{secrets.token_hex(8)}",
            durable=True,
            arguments={"x-queue-type": "quorum", "x-expires": 60_000},
        )
        await channel.queue_delete(probe_queue.name)
        # Quorum queues do not support `if_unused`.
        if not (await channel.declare_queue(queue_name, passive=True)).declaration_result.consumer_count:
            log.warning("replacing_stuck_queue", queue=queue_name)
            await channel.queue_delete(queue_name)
        await channel.queue_delete(lock_queue.name)
