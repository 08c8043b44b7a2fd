"""Weighs the hypervisor version. A positive multiplier prefers newer ones."""

from steelyard.engine.rules.context import RequestContext
from steelyard.engine.weighers.base import RawWeights, Weigher


def build_raw_weights(context: RequestContext) -> RawWeights:
    return RawWeights(context.fleet.hosts.hypervisor_version)


HYPERVISOR_VERSION = Weigher(
    "hypervisor_version", 0.0, build_raw_weights, "HypervisorVersionWeigher", nova_multiplier=1.0
)
