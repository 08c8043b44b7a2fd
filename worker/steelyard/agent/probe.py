"""Queries a source that may fail or hang, such as libvirt, a GPU driver or a network file system."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread

from steelyard.util.retry import FailureLogger

TIMEOUT_S = 10.0


class Probe[T]:
    def __init__(self, source_name: str, query: Callable[[], T]) -> None:
        self._query = query
        self._failure_logger = FailureLogger.for_operation(f"reading {source_name}")
        self._thread: Thread | None = None

    async def read_value(self) -> T | None:
        """Return the query's result, or None on failure or timeout. A late result is stale, and discarded."""
        if self._thread is not None and self._thread.is_alive():
            return None
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()
        # Not an executor's thread: the process could not exit while that thread hung.
        self._thread = Thread(target=self._run_query, args=(future,), daemon=True)
        self._thread.start()
        try:
            value = await asyncio.wait_for(asyncio.wrap_future(future), TIMEOUT_S)
        except Exception as error:
            self._failure_logger.log_failure(str(error) or f"no response in {TIMEOUT_S:g} s")
            return None
        finally:
            if future.done():
                self._thread = None
        self._failure_logger.log_recovery()
        return value

    def _run_query(self, future: Future[T]) -> None:
        try:
            future.set_result(self._query())
        except Exception as error:
            future.set_exception(error)
