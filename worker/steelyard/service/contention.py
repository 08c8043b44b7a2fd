"""Chooses, from the config and a worker's recent conflicts, whether it takes the lease before it decides."""

from typing import Final

from steelyard.messages.config import Config
from steelyard.store.redis_store import LeaseMode

# Workers take turns once this share of recent decisions has conflicted, as when an aggregate packs.
_SERIAL_CONFLICT_RATIO: Final = 0.05
_SERIAL_MIN_CONFLICTS: Final = 8
_WINDOW_DECISIONS: Final = 1_000


class ContentionTracker:
    def __init__(self) -> None:
        self.consecutive_conflicts = 0
        self._decision_count = 0
        self._conflict_count = 0

    def record_commit(self, decision_count: int, conflict_count: int) -> None:
        self.consecutive_conflicts = self.consecutive_conflicts + 1 if conflict_count else 0
        if self._decision_count > _WINDOW_DECISIONS:
            self._decision_count = self._conflict_count = 0
        self._decision_count += decision_count
        self._conflict_count += conflict_count

    def record_stale_batch(self) -> None:
        self.consecutive_conflicts += 1

    def choose_lease_mode(self, config: Config, is_slow: bool) -> LeaseMode:
        """Return the mode for a batch that writes. A slow one is too expensive to retry twice."""
        if _is_packing(config):
            return "acquire"
        if self._conflict_count >= max(_SERIAL_MIN_CONFLICTS, _SERIAL_CONFLICT_RATIO * self._decision_count):
            self._decision_count = self._conflict_count = 0
            return "serialize"
        # A call that keeps conflicting, such as one for a thousand instances, gets the store to itself.
        return "acquire" if self.consecutive_conflicts >= (1 if is_slow else 2) else "follow"


def _is_packing(config: Config) -> bool:
    """Return whether the weighers prefer full hosts, so that every worker would choose the same one."""
    weights = config.filter_scheduler
    return (
        config.scheduler.packing == "defrag"
        or (weights.ram_weight_multiplier or 0) < 0
        or (weights.cpu_weight_multiplier or 0) < 0
    )
