"""Penalizes hosts with recent build failures."""

from steelyard.engine.rules.context import RequestContext
from steelyard.engine.weighers.base import RawWeights, Weigher


def build_raw_weights(context: RequestContext) -> RawWeights | None:
    return (
        RawWeights(context.fleet.hosts.failures, max_score=-1.0)
        if context.fleet.expiry_tracker.failing_hosts
        else None
    )


BUILD_FAILURE = Weigher(
    "build_failure", 1_000_000.0, build_raw_weights, "BuildFailureWeigher", is_strict=True
)
