"""Retries with exponential backoff, and logging of a persistent failure without one line per attempt."""

import asyncio
import math
import time
from collections.abc import Callable, Coroutine
from typing import Any

import structlog
from tenacity import (
    AsyncRetrying,
    RetryCallState,
    retry_if_exception_type,
    stop_after_attempt,
    stop_after_delay,
    wait_random_exponential,
)

log = structlog.get_logger()

# After a session that lasted this long, the next backoff starts again from its minimum.
_STABLE_SESSION_S = 1.0


def retry_with_backoff(
    errors: type[BaseException] | tuple[type[BaseException], ...],
    *,
    min_delay_s: float = 0.025,
    max_delay_s: float = 1.0,
    max_attempts: int | None = None,
    timeout_s: float = math.inf,
    on_retry: Callable[[BaseException], object] = lambda error: None,
) -> AsyncRetrying:
    """Return a retry policy: call it as `await policy(coroutine_function, *args)`.

    An attempt that raises one of `errors` is passed to `on_retry`, and retried after a random delay
    between `min_delay_s` and an upper bound that doubles up to `max_delay_s`. The last error is raised
    after `max_attempts` attempts, or if an attempt fails more than `timeout_s` after the first began.
    """

    def report_error(state: RetryCallState) -> None:
        if state.outcome and (error := state.outcome.exception()):
            on_retry(error)

    stop = stop_after_delay(timeout_s)
    return AsyncRetrying(
        retry=retry_if_exception_type(errors),
        wait=wait_random_exponential(multiplier=2 * min_delay_s, min=min_delay_s, max=max_delay_s),
        stop=stop if max_attempts is None else stop | stop_after_attempt(max_attempts),
        before_sleep=report_error,
        reraise=True,
    )


async def run_with_reconnect(
    run_session: Callable[[], Coroutine[Any, Any, None]], on_failure: Callable[[BaseException], None]
) -> None:
    """Run `run_session` again whenever it ends, until cancelled, and pass its errors to `on_failure`.

    Each session runs in its own task, because aiormq may end a call on a lost connection with any
    exception, including CancelledError.
    """

    async def run_attempt() -> None:
        started_at, session = time.monotonic(), asyncio.create_task(run_session())
        try:
            await asyncio.wait([session])
        finally:
            session.cancel()
            await asyncio.wait([session])
            error = None if session.cancelled() else session.exception()
        if error:
            on_failure(error)
        if time.monotonic() - started_at < _STABLE_SESSION_S:
            raise ConnectionError

    while True:
        await retry_with_backoff(ConnectionError)(run_attempt)


class FailureLogger:
    """Logs a persistent failure when it starts, when its reason changes and when it ends.

    `failure_event` is a warning with the reason under the key `reason_key`. `recovery_event` is optional.
    Both carry `context`.
    """

    def __init__(
        self,
        *,
        failure_event: str,
        recovery_event: str | None = None,
        reason_key: str = "error",
        **context: object,
    ) -> None:
        self._failure_event, self._recovery_event = failure_event, recovery_event
        self._reason_key, self._context = reason_key, context
        self._last_reason: str | None = None
        self._failing_since = 0.0

    @classmethod
    def for_operation(cls, operation: str) -> FailureLogger:
        """Return a logger of the events "`operation` failed" and "`operation` works again"."""
        return cls(
            failure_event=f"{operation} failed",
            recovery_event=f"{operation} works again",
            reason_key="reason",
        )

    @property
    def is_failing(self) -> bool:
        return self._last_reason is not None

    @property
    def failure_duration_s(self) -> float:
        """Seconds since the first of the consecutive failures; 0 after a recovery."""
        return time.monotonic() - self._failing_since if self.is_failing else 0.0

    def log_failure(self, reason: object) -> None:
        if not self.is_failing:
            self._failing_since = time.monotonic()
        if str(reason) != self._last_reason:
            self._last_reason = str(reason)
            log.warning(self._failure_event, **self._context, **{self._reason_key: self._last_reason})

    def log_recovery(self) -> None:
        if self.is_failing and self._recovery_event:
            log.info(self._recovery_event, **self._context)
        self._last_reason = None
