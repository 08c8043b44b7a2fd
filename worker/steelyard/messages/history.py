"""Recorded decisions, and rejected messages."""

from typing import Literal

from steelyard.messages.base import HostName, Name, PageSize, Result, Strict, Text
from steelyard.messages.placing import Ask

# `moved` is the claim of a move's destination; `move_finished` or `move_abandoned` follows it.
Outcome = Literal[
    "placed",
    "moved",
    "refused",
    "released",
    "preempted",
    "adopted",
    "move_finished",
    "move_abandoned",
    "build_failed",
    "expired",
]


class Contender(Result):
    host: str
    weight: float
    weights: dict[str, float]


class Decision(Result):
    """`contenders` holds the winner and then the runners-up.

    `settled_by` is the weigher that did most to put the winner ahead of the next host; or
    `only host`, `tie` or `draw` (from `host_subset_size`); or `preemption`. `preempted_by` is the instance
    that a victim makes way for.
    """

    at: float
    instance: str
    outcome: Outcome
    ask: Ask | None = None
    host: str | None = None
    contenders: list[Contender] = []
    settled_by: str | None = None
    reason: str | None = None
    preempted_by: str | None = None
    # Only from `why`: the instance's events since, oldest first.
    later_events: list[Decision] = []


class Why(Strict, frozen=True):
    instance: Name


class History(Strict, frozen=True):
    """Newest first. Pass `next` back as `before` for older ones; a page may be short or empty."""

    instance: Name | None = None
    host: HostName | None = None
    project: Name | None = None
    outcome: Outcome | None = None
    before: Text | None = None
    limit: PageSize = 100


class HistoryPage(Result, omit_defaults=True):
    decisions: list[Decision]
    next: str | None = None


class SetAside(Result):
    at: float
    routing_key: str
    reason: str
    excerpt: str


class SetAsideList(Result):
    messages: list[SetAside]
