import asyncio

import pytest
from structlog.testing import capture_logs

from steelyard.util.retry import FailureLogger, retry_with_backoff, run_with_reconnect


async def test_retry_reports_each_retried_error_and_raises_the_last():
    errors, retried_errors = [KeyError(index) for index in range(5)], []
    remaining_errors = iter(errors)

    async def raise_next_error():
        raise next(remaining_errors)

    retry = retry_with_backoff(KeyError, min_delay_s=0.001, max_attempts=3, on_retry=retried_errors.append)
    with pytest.raises(KeyError) as raised:
        await retry(raise_next_error)
    assert (retried_errors, raised.value) == (errors[:2], errors[2])


async def test_reconnect_outlives_any_session_error_and_cancels_the_session_when_cancelled():
    outcomes, failures = [asyncio.CancelledError(), ValueError("lost")], []
    started, cancelled = asyncio.Event(), asyncio.Event()

    async def run_session():
        if outcomes:
            raise outcomes.pop(0)
        started.set()
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    task = asyncio.create_task(run_with_reconnect(run_session, failures.append))
    await started.wait()
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled() and cancelled.is_set()
    assert list(map(str, failures)) == ["lost"]


def test_failure_is_logged_once_for_each_reason_and_recovery_once():
    logger = FailureLogger(failure_event="down", recovery_event="up", cell="a")
    with capture_logs() as entries:
        logger.log_recovery()
        for reason in ("refused", "refused", "timeout"):
            logger.log_failure(reason)
        assert logger.is_failing
        logger.log_recovery()
        logger.log_recovery()
    assert [(entry["event"], entry["cell"], entry.get("error")) for entry in entries] == [
        ("down", "a", "refused"),
        ("down", "a", "timeout"),
        ("up", "a", None),
    ]
    assert logger.failure_duration_s == 0
