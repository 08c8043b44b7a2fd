"""Weighs the number of instances on a host."""

from steelyard.engine.rules.context import RequestContext
from steelyard.engine.weighers.base import RawWeights, Weigher


def build_raw_weights(context: RequestContext) -> RawWeights:
    return RawWeights(context.fleet.hosts.instances)


NUM_INSTANCES = Weigher("num_instances", 0.0, build_raw_weights, "NumInstancesWeigher")
