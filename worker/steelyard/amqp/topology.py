"""The exchanges and queues, which workers declare."""

from aio_pika import ExchangeType
from aio_pika.abc import AbstractConnection
from pamqp.common import FieldTable

from steelyard.messages import limits
from steelyard.messages.events import EVENTS_EXCHANGE
from steelyard.messages.methods import ADMIN_KEY, EXCHANGE, HOST_KEY_PREFIX, SCHEDULE_KEY

CALLS_QUEUE = "steelyard.calls"
REPORTS_QUEUE = "steelyard.reports"
# Both an exchange and a queue: workers forward to it the requests that wait for capacity.
WAITING_QUEUE = "steelyard.waiting"
# Both an exchange and a queue: for messages that expired, overflowed or reached the delivery limit.
DEAD_LETTER_QUEUE = "steelyard.dead"
WORK_QUEUES = (CALLS_QUEUE, REPORTS_QUEUE, WAITING_QUEUE)
QUEUES = (*WORK_QUEUES, DEAD_LETTER_QUEUE)

_BINDINGS = {CALLS_QUEUE: (SCHEDULE_KEY, ADMIN_KEY), REPORTS_QUEUE: (HOST_KEY_PREFIX + "#",)}
_WORK_QUEUE_ARGUMENTS: FieldTable = {
    "x-queue-type": "quorum",
    "x-message-ttl": limits.MESSAGE_TTL_S * 1000,
    "x-max-length": 500_000,
    "x-max-length-bytes": 512 * 1024 * 1024,
    "x-delivery-limit": 20,
    "x-dead-letter-exchange": DEAD_LETTER_QUEUE,
}
_DEAD_LETTER_QUEUE_ARGUMENTS: FieldTable = {
    "x-queue-type": "quorum",
    "x-message-ttl": 24 * 3600 * 1000,
    "x-max-length": 10_000,
    "x-max-length-bytes": 64 * 1024 * 1024,
}


async def declare_topology(connection: AbstractConnection) -> None:
    # A failed declaration closes its channel, so it has one of its own.
    async with connection.channel(publisher_confirms=False) as channel:
        await channel.declare_exchange(DEAD_LETTER_QUEUE, ExchangeType.FANOUT, durable=True)
        await (
            await channel.declare_queue(
                DEAD_LETTER_QUEUE, durable=True, arguments=_DEAD_LETTER_QUEUE_ARGUMENTS
            )
        ).bind(DEAD_LETTER_QUEUE, "")
        await channel.declare_exchange(EVENTS_EXCHANGE, ExchangeType.TOPIC, durable=True)
        await channel.declare_exchange(WAITING_QUEUE, ExchangeType.FANOUT, durable=True)
        waiting_arguments: FieldTable = _WORK_QUEUE_ARGUMENTS | {"x-single-active-consumer": True}
        await (await channel.declare_queue(WAITING_QUEUE, durable=True, arguments=waiting_arguments)).bind(
            WAITING_QUEUE, ""
        )
        queues = [
            await channel.declare_queue(name, durable=True, arguments=_WORK_QUEUE_ARGUMENTS)
            for name in _BINDINGS
        ]
        # Last, because a message published before the bindings exist is dropped.
        await channel.declare_exchange(EXCHANGE, ExchangeType.TOPIC, durable=True)
        for queue in queues:
            for routing_key in _BINDINGS[queue.name]:
                await queue.bind(EXCHANGE, routing_key)
