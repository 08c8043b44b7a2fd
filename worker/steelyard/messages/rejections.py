"""Why hosts were filtered out, as data and as text."""

from collections.abc import Sequence
from typing import Literal

from steelyard.messages.base import Result

# In the order in which the filters run. A host is counted under the first filter that it fails.
RejectionKind = Literal[
    "named", "group", "reservation", "down", "disabled", "zone", "cell", "trait", "tag",
    "resource", "limit", "metric", "pool", "device", "numa", "plugin",
]  # fmt: skip

_SINGULAR_VERBS = {"are": "is", "have": "has"}
_MAX_LISTED_REJECTIONS = 8


class Rejection(Result, omit_defaults=True):
    """The number of hosts that one filter rejected.

    `resource` is the resource class involved, `name` the zone, trait, tag, group, setting, metric or
    plug-in, and `source` the origin of a tag's strategy. `reason` is the matching key of `rejected`.
    """

    kind: RejectionKind
    count: int
    reason: str
    resource: str | None = None
    name: str | None = None
    source: str | None = None


def format_rejections(rejections: Sequence[Rejection]) -> str:
    """Return text such as "3 lack VCPU, 1 is down". Rejections after the eighth are summed."""
    phrases = []
    for rejection in rejections[:_MAX_LISTED_REJECTIONS]:
        verb, _, remainder = rejection.reason.partition(" ")
        if rejection.count == 1:
            verb = _SINGULAR_VERBS.get(verb, verb + "s")
        phrases.append(f"{rejection.count:,} {verb} {remainder}")
    if unlisted_count := sum(rejection.count for rejection in rejections[_MAX_LISTED_REJECTIONS:]):
        phrases.append(f"{unlisted_count:,} fail other rules")
    return ", ".join(phrases)
