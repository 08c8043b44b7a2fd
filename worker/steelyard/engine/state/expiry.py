"""State that changes with time alone: hosts go down, failures expire, claims stop counting as I/O."""

import math

import numpy as np

from steelyard.engine.state.host_table import HostTable
from steelyard.engine.state.records import HostStatus
from steelyard.messages.config import Scheduler

# Claims expire in steps of a tenth of a second.
_STEPS_PER_S = 10


class ExpiryTracker:
    def __init__(self, hosts: HostTable) -> None:
        self.now = 0.0
        self._hosts = hosts
        self._settings = Scheduler()
        self._next_expiry = math.inf
        self.failing_hosts: dict[int, HostStatus] = {}
        # Unlisted claims, by step and row. Those up to the horizon have expired.
        self._claim_counts: dict[int, dict[int, int]] = {}
        self._horizon = 0

    def apply_settings(self, settings: Scheduler) -> None:
        self._settings = settings
        self._next_expiry = -math.inf
        self.advance_time(self.now)

    def advance_time(self, now: float) -> None:
        self.now = now
        if now >= self._next_expiry:
            self._expire_hosts_and_failures()
        horizon = math.floor((now - self._settings.claim_ttl_s) * _STEPS_PER_S)
        if horizon != self._horizon:
            self._move_horizon(horizon)

    def update_liveness(self, row: int, status: HostStatus | None) -> None:
        hosts = self._hosts
        hosts.last_heartbeat_at[row] = last_heartbeat_at = status.last_heartbeat_at if status else 0.0
        down_at = last_heartbeat_at + self._settings.host_down_after_s
        is_up = bool(last_heartbeat_at) and down_at > self.now
        if is_up:
            self._next_expiry = min(self._next_expiry, down_at)
        if is_up != hosts.up.item(row):
            self._set_liveness(row, is_up)
        if row in self.failing_hosts or (status and (status.failed_at or status.reported_failure_count)):
            self._count_failures(row, status or HostStatus())

    def count_claim(self, row: int, claimed_at: float, sign: int) -> None:
        step = math.ceil(claimed_at * _STEPS_PER_S)
        counts_by_row = self._claim_counts.get(step)
        if counts_by_row is None:
            counts_by_row = self._claim_counts[step] = {}
        counts_by_row[row] = count = counts_by_row.get(row, 0) + sign
        if not count:
            del counts_by_row[row]
            if not counts_by_row:
                del self._claim_counts[step]
        if step <= self._horizon:
            self._hosts.io_ops[row] -= sign

    def _set_liveness(self, row: int, is_up: bool) -> None:
        self._hosts.up[row] = is_up
        self._hosts.spec_version += 1
        self._hosts.journal.mark_dirty(row)

    def _expire_hosts_and_failures(self) -> None:
        hosts = self._hosts
        down_at = hosts.last_heartbeat_at + self._settings.host_down_after_s
        is_up = (hosts.last_heartbeat_at > 0) & (down_at > self.now)
        for row in np.flatnonzero(is_up != hosts.up).tolist():
            self._set_liveness(row, bool(is_up[row]))
        self._next_expiry = float(down_at[is_up].min(initial=math.inf))
        for row, status in list(self.failing_hosts.items()):
            self._count_failures(row, status)

    def _count_failures(self, row: int, status: HostStatus) -> None:
        hosts, window_s = self._hosts, self._settings.build_failure_window_s
        failures = [(status.reported_failures_increased_at, status.reported_failure_count)]
        failures += [(timestamp, 1) for timestamp in status.failed_at.values()]
        recent_failures = [
            (timestamp + window_s, count)
            for timestamp, count in failures
            if count and timestamp + window_s > self.now
        ]
        hosts.failures[row] = sum(count for _, count in recent_failures)
        hosts.journal.mark_dirty(row)
        had_failing_hosts = bool(self.failing_hosts)
        if recent_failures:
            self._next_expiry = min(self._next_expiry, min(recent_failures)[0])
        # Expired failures count again if build_failure_window_s is raised.
        if status.failed_at or status.reported_failure_count:
            self.failing_hosts[row] = status
        else:
            self.failing_hosts.pop(row, None)
        hosts.generation += had_failing_hosts != bool(self.failing_hosts)

    def _move_horizon(self, horizon: int) -> None:
        sign = 1 if horizon > self._horizon else -1
        crossed_steps = range(min(horizon, self._horizon) + 1, max(horizon, self._horizon) + 1)
        self._horizon = horizon
        for step in crossed_steps if len(crossed_steps) < len(self._claim_counts) else self._claim_counts:
            if step in crossed_steps:
                for row, count in self._claim_counts.get(step, {}).items():
                    self._hosts.io_ops[row] -= sign * count
                    self._hosts.journal.mark_dirty(row)
