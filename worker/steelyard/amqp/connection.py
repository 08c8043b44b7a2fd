"""Connects to the first node of a cluster that responds."""

import asyncio
import logging
import random
import socket
import struct
from collections import deque
from typing import Any

import aio_pika
import aiormq
from aiormq.connection import TransportFactory
from yarl import URL

from steelyard.amqp.reader import DeliveryReader
from steelyard.amqp.urls import format_address, get_port, parse_broker_urls
from steelyard.util.logs import format_error

# Raised when the broker is unreachable or unhealthy, or refuses an operation.
AMQP_ERRORS = (OSError, aiormq.AMQPError, aiormq.ChannelInvalidStateError, asyncio.IncompleteReadError)
CONNECT_TIMEOUT_S = 10
# A node that has not responded after this long is raced against the next.
_NEXT_NODE_DELAY_S = 1.0
_CLOSE_TIMEOUT_S = 1.0
_NO_LINGER = struct.pack("ii", 1, 0)

# Without a handler, a program that configures no logging prints a traceback for each lost connection.
for _library in ("aiormq", "aio_pika"):
    logging.getLogger(_library).addHandler(logging.NullHandler())


class NodeConnection(TransportFactory):
    """An aio-pika connection to the node at `url`, over a socket that `reader` and `transport` expose."""

    def __init__(self, url: URL) -> None:
        self.url, self.reader = url, DeliveryReader()
        self.transport: asyncio.Transport | None = None
        self.connection = aio_pika.Connection(url)
        self.connection.kwargs["transport_factory"] = self

    async def create(self, url: URL, **kwargs: Any) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        """Open the socket. Called by aiormq."""
        context_provider, loop = kwargs.pop("ssl_context_provider"), asyncio.get_running_loop()
        context = await context_provider.get_context() if url.scheme == "amqps" else None
        protocol = asyncio.StreamReaderProtocol(self.reader)
        self.transport, _ = await loop.create_connection(
            lambda: protocol, url.host or "", get_port(url), ssl=context, **kwargs
        )
        return self.reader, asyncio.StreamWriter(self.transport, protocol, self.reader, loop)

    def abort_connection(self) -> None:
        """Close the socket now, and discard what has not been sent."""
        if self.transport and not self.transport.is_closing():
            # Sends a reset, which also discards the kernel's buffer.
            self.transport.get_extra_info("socket").setsockopt(
                socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER
            )
        if self.transport:
            self.transport.abort()

    async def close(self) -> None:
        """Close the connection, without waiting long for a blocked or unresponsive broker."""
        close_task = asyncio.ensure_future(self.connection.close())
        close_task.add_done_callback(_ignore_outcome)
        try:
            await asyncio.wait([close_task], timeout=_CLOSE_TIMEOUT_S)
        finally:
            self.abort_connection()


class BrokerNodes:
    """The nodes that `url` lists, in a random order so that connections spread over the cluster."""

    def __init__(self, url: str) -> None:
        self.urls = parse_broker_urls(url)
        self._rotation = deque(random.sample(self.urls, len(self.urls)))

    def format_addresses(self) -> str:
        return ", ".join(map(format_address, self.urls))

    async def connect(self) -> NodeConnection:
        """Return a connection to some node. The next call tries that node last."""
        untried_urls, errors = self._rotation.copy(), {}
        attempts: dict[asyncio.Task[None], NodeConnection] = {}
        try:
            while untried_urls or attempts:
                if untried_urls:
                    node = NodeConnection(untried_urls.popleft())
                    attempts[asyncio.create_task(node.connection.connect(CONNECT_TIMEOUT_S))] = node
                timeout = _NEXT_NODE_DELAY_S if untried_urls else None
                done, _ = await asyncio.wait(attempts, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    node = attempts.pop(task)
                    error = ConnectionError("the connection closed") if task.cancelled() else task.exception()
                    if error is None:
                        self._rotation.rotate(-1 - self._rotation.index(node.url))
                        return node
                    node.abort_connection()
                    errors[format_address(node.url)] = error
        finally:
            for task, node in attempts.items():
                task.cancel()
                task.add_done_callback(_ignore_outcome)
                node.abort_connection()
        if len(errors) == 1:
            raise errors.popitem()[1]
        raise ConnectionError(
            "; ".join(f"{address}: {format_error(errors[address])}" for address in sorted(errors))
        )


def _ignore_outcome(task: asyncio.Future[None]) -> None:
    if not task.cancelled():
        task.exception()
