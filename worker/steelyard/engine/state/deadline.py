"""The CPU time limit of one call. The engine has no clock, so the caller injects one."""

from collections.abc import Callable

from steelyard.messages import limits
from steelyard.messages.errors import InvalidRequest


class DeadlineExceededError(InvalidRequest):
    """The call used up its CPU time. It is an InvalidRequest, because a retry would fail the same way."""


class Deadline:
    """Loops whose length depends on the request or the fleet call `check_expiry` in every iteration.

    Time counts from a call's first check, so a call without such a loop never reads the clock.
    """

    def __init__(self, cpu_clock: Callable[[], float] | None = None) -> None:
        """`cpu_clock` returns CPU seconds, as `time.thread_time` does. With None, nothing expires."""
        self._cpu_clock, self._timeout_s = cpu_clock, 0.0
        self._is_running = False
        self._expires_at: float | None = None

    @property
    def is_final(self) -> bool:
        """Whether the call has the full time. With less, the caller runs it again if it expires."""
        return self._timeout_s >= limits.CALL_CPU_TIMEOUT_S

    def start_call(self, timeout_s: float) -> None:
        self._is_running, self._timeout_s, self._expires_at = True, timeout_s, None

    def add_instance_allowance(self) -> None:
        """Extend a final deadline for one placed instance."""
        if self._expires_at is not None and self.is_final:
            self._expires_at += limits.CPU_TIMEOUT_PER_INSTANCE_S

    def end_call(self) -> None:
        self._is_running = False

    def check_expiry(self) -> None:
        """Raise DeadlineExceededError if the running call is out of time. Costs one read of the clock."""
        if self._cpu_clock is None or not self._is_running:
            return
        if self._expires_at is None:
            self._expires_at = self._cpu_clock() + self._timeout_s
        elif self._cpu_clock() > self._expires_at:
            raise DeadlineExceededError(
                f"the call exceeded its limit of {self._timeout_s:g} s of CPU time and was rolled back: "
                "split it into calls with fewer instances, pool entries or device entries",
                deadline_exceeded=True,
            )
