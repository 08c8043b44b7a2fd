"""The live client for scripts that have no event loop."""

import asyncio
import threading
from collections.abc import Coroutine, Iterator
from contextlib import AsyncExitStack, contextmanager
from typing import Any

from steelyard.client.base import Client
from steelyard.client.live import connect
from steelyard.messages.methods import RpcMethods


class BlockingClient(RpcMethods):
    """Thread-safe. Concurrent calls from several threads are batched."""

    def __init__(self, client: Client, loop: asyncio.AbstractEventLoop) -> None:
        self._client, self._loop = client, loop

    def call(self, method: str, params: Any = None) -> Any:
        return _run_coroutine(self._client.call(method, params), self._loop)

    def send(self, method: str, params: Any) -> Any:
        return _run_coroutine(self._client.send(method, params), self._loop)


def _run_coroutine[T](coroutine: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop) -> T:
    return asyncio.run_coroutine_threadsafe(coroutine, loop).result()


@contextmanager
def blocking(amqp_url: str | None = None, *, timeout: float = 30.0) -> Iterator[BlockingClient]:
    """As `connect`, with blocking methods. A background thread sends heartbeats between calls."""
    loop, exit_stack = asyncio.new_event_loop(), AsyncExitStack()
    thread = threading.Thread(target=loop.run_forever, name="steelyard", daemon=True)
    thread.start()
    try:
        yield BlockingClient(
            _run_coroutine(exit_stack.enter_async_context(connect(amqp_url, timeout=timeout)), loop), loop
        )
    finally:
        _run_coroutine(exit_stack.aclose(), loop)
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
