"""Weighs I/O operations: recent claims, and instances in an I/O-intensive task state."""

from steelyard.engine.rules.context import RequestContext
from steelyard.engine.weighers.base import RawWeights, Weigher


def build_raw_weights(context: RequestContext) -> RawWeights:
    return RawWeights(
        context.fleet.hosts.io_ops, "from zero" if context.uses_nova_scoring else "from minimum"
    )


IO_OPS = Weigher("io_ops", -1.0, build_raw_weights, "IoOpsWeigher")
