"""A durable exchange whose existence shows that a virtual host has served a fleet.

It outlives Redis, so a worker can tell a store that has lost its data from a first start.
"""

import aiormq
from aio_pika import ExchangeType
from aio_pika.abc import AbstractConnection

from steelyard.messages.methods import EXCHANGE

FLEET_MARKER_EXCHANGE = f"{EXCHANGE}.fleet"


async def declare_fleet_marker(connection: AbstractConnection) -> bool:
    async with connection.channel(publisher_confirms=False) as channel:
        await channel.declare_exchange(
            FLEET_MARKER_EXCHANGE, ExchangeType.FANOUT, durable=True, internal=True
        )
    return True


async def has_fleet_marker(connection: AbstractConnection) -> bool:
    try:
        async with connection.channel(publisher_confirms=False) as channel:
            await channel.declare_exchange(FLEET_MARKER_EXCHANGE, passive=True)
    except aiormq.ChannelNotFoundEntity:
        return False
    return True
