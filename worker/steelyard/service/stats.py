"""A worker's counters, which monitoring exports."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field

LATENCY_BUCKETS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0)


@dataclass
class WorkerStats:
    # By method ("unknown" for an invalid one) and outcome ("ok" or the error's type).
    calls: Counter[tuple[str, str]] = field(default_factory=Counter)
    # By the kind of rule that rejected the most hosts.
    rejections: Counter[str] = field(default_factory=Counter)
    placed_instances: int = 0
    # Executions of calls on the mirror, and how many of them were retried.
    executed_calls: int = 0
    retried_calls: int = 0
    rejected_messages: int = 0
    expired_messages: int = 0
    store_errors: int = 0
    # Calls by time from delivery to reply: one non-cumulative count for each bucket, then the overflow.
    latency_counts: list[int] = field(default_factory=lambda: [0] * (len(LATENCY_BUCKETS_S) + 1))
    latency_sum_s: float = 0.0

    def observe_latency(self, latency_s: float, call_count: int) -> None:
        self.latency_counts[bisect_left(LATENCY_BUCKETS_S, latency_s)] += call_count
        self.latency_sum_s += latency_s * call_count
