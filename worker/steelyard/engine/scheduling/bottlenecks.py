"""Finds the limits whose increase would raise a capacity count."""

from collections import defaultdict

import numpy as np

from steelyard.engine.rules.base import Filter, apply_filters
from steelyard.engine.scheduling.capacity import FitCounts
from steelyard.engine.scheduling.pipeline import HostConstraints, Pipeline
from steelyard.engine.state.columns import Mask

_LIMIT_NAMES = {"device": "devices", "pool": "pools"}
# These depend on the free amounts, so they count only on hosts that nothing else limits.
_DERIVED_LIMITS = ("numa", "tags")


def find_bottlenecks(pipeline: Pipeline, constraints: HostConstraints, fit_counts: FitCounts) -> list[str]:
    """Return the limits that alone stop some host from taking another instance, most frequent first.

    If every host is stopped by several, return all of those. `fit_counts` covers the valid hosts.
    """
    context, hosts = pipeline.context, pipeline.context.fleet.hosts
    masks: dict[str, Mask] = defaultdict(lambda: np.zeros(hosts.size, bool))
    for allocator in context.allocators:
        bounds = allocator.count_fits(fit_counts.rows, fit_counts.counts + 1)
        for name, counts in bounds.counts_by_limit.items():
            masks[name][fit_counts.rows] |= counts <= fit_counts.counts
    if context.tag_plan.dynamic_filter_fields:
        masks["tags"][fit_counts.rows] = True

    # A host that takes no instance now counts too, if only its usage or its size rules it out.
    usage_filters, fixed_filters = list[Filter](), list(constraints.filters)
    for host_filter in pipeline.list_filters(HostConstraints()):
        is_fixed = host_filter.kind in ("metric", "plugin", "tag") or host_filter.is_static
        (fixed_filters if is_fixed and host_filter.kind != "resource" else usage_filters).append(host_filter)
    is_invalid = hosts.known.copy()
    is_invalid[fit_counts.rows] = False
    for name in context.resources.keys() - context.fleet.pools.served_classes:
        is_invalid &= context.free_capacity.get_column(hosts.capacity, name) > 0
    rows = apply_filters(np.flatnonzero(is_invalid), fixed_filters)
    for host_filter in usage_filters if len(rows) else ():
        own_name = {"resource": host_filter.resource, "limit": host_filter.name}.get(host_filter.kind)
        masks[own_name or _LIMIT_NAMES.get(host_filter.kind, host_filter.kind)][rows] |= ~host_filter.passes(
            rows
        )

    for name in _DERIVED_LIMITS:
        if name in masks:
            masks[name] &= ~np.any(
                [mask for other, mask in masks.items() if other not in (name, "tags")], axis=0
            )
    is_single = np.sum(list(masks.values()), axis=0) == 1
    host_counts = {
        name: int((mask & is_single if is_single.any() else mask).sum()) for name, mask in masks.items()
    }
    return sorted(filter(host_counts.get, host_counts), key=lambda name: -host_counts[name])
