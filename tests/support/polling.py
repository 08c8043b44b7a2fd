"""Polls a condition until it holds."""

import asyncio
import inspect
import time
from collections.abc import Callable
from typing import Any

TIMEOUT_S = 120.0
_POLL_INTERVAL_S = 0.02


def wait_until(
    condition: Callable[[], Any], description: str = "a condition", timeout: float = TIMEOUT_S
) -> Any:
    """Return the first true result of `condition`. Raise TimeoutError after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout:g} s for {description}")
        time.sleep(_POLL_INTERVAL_S)
    return result


async def wait_until_async(
    condition: Callable[[], Any], description: str = "a condition", timeout: float = TIMEOUT_S
) -> Any:
    """As `wait_until`, without blocking the event loop. `condition` may return an awaitable."""
    try:
        async with asyncio.timeout(timeout):
            while True:
                result = condition()
                if result := await result if inspect.isawaitable(result) else result:
                    return result
                await asyncio.sleep(_POLL_INTERVAL_S)
    except TimeoutError as error:
        error.add_note(f"while waiting up to {timeout:g} s for {description}")
        raise
