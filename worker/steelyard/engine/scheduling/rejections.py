"""Counts the hosts that each filter rejects."""

from collections.abc import Sequence

import msgspec
import numpy as np

from steelyard.engine.rules.base import SEARCH_LIMIT
from steelyard.engine.scheduling.pipeline import HostConstraints, Pipeline
from steelyard.messages.errors import InvalidRequest, NoValidHost
from steelyard.messages.rejections import Rejection, format_rejections


def collect_rejections(
    pipeline: Pipeline, constraints: HostConstraints, excluded_rows: Sequence[int] = ()
) -> list[Rejection]:
    """Count each host under the first filter that it fails. Sorted by count, with kind `named` last."""
    is_counted = pipeline.context.fleet.hosts.known.copy()
    is_counted[list(excluded_rows)] = False
    rows = np.flatnonzero(is_counted)
    rejections: dict[str, Rejection] = {}
    for host_filter in pipeline.list_filters(constraints):
        if not len(rows):
            break
        pass_mask = host_filter.evaluate(rows)
        if not pass_mask.all():
            rejected_rows, rows = rows[~pass_mask], rows[pass_mask]
            reason = host_filter.reason + (host_filter.detail(rejected_rows) if host_filter.detail else "")
            rejection = Rejection(
                host_filter.kind, 0, reason, host_filter.resource, host_filter.name, host_filter.source
            )
            rejections.setdefault(reason, rejection).count += len(rejected_rows)
    return sorted(rejections.values(), key=lambda rejection: (rejection.kind == "named", -rejection.count))


def list_undetermined(rejections: list[Rejection]) -> list[Rejection]:
    """Return the rejections of hosts that may in fact be valid."""
    return [
        rejection
        for rejection in rejections
        if rejection.name == SEARCH_LIMIT and rejection.kind in ("pool", "device", "numa")
    ]


def count_by_reason(rejections: list[Rejection]) -> dict[str, int]:
    """Return the `rejected` field of `explain` and NoValidHost."""
    return {rejection.reason: rejection.count for rejection in rejections}


def build_no_valid_host_error(
    pipeline: Pipeline, constraints: HostConstraints, message_suffix: str
) -> NoValidHost:
    """Raise InvalidRequest instead if a host might fit: NoValidHost means that none does."""
    rejections = collect_rejections(pipeline, constraints)
    if undetermined := list_undetermined(rejections):
        raise InvalidRequest(
            f"could not determine whether a host fits{message_suffix}: {format_rejections(undetermined)}; "
            "use fewer entries, or name their pools or devices",
            rejections=msgspec.to_builtins(rejections),
        )
    host_count = int(pipeline.context.fleet.hosts.known.sum())
    return NoValidHost(
        f"no host of {host_count:,} fits{message_suffix}: {format_rejections(rejections)}",
        cause=rejections[0].kind if rejections else "other",
        rejected=count_by_reason(rejections),
        rejections=msgspec.to_builtins(rejections),
    )
