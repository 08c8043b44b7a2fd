"""Packs, spreads or defragments devices."""

from steelyard.engine.resources.devices import DeviceAllocator
from steelyard.engine.rules.context import RequestContext
from steelyard.engine.weighers.base import RawWeights, Weigher


def build_raw_weights(context: RequestContext) -> RawWeights | None:
    device_allocator = context.get_allocator(DeviceAllocator)
    if device_allocator is None or not device_allocator.is_weigher_enabled:
        return None
    if device_allocator.uses_defrag:
        return RawWeights(device_allocator.compute_costs, "cost", refresh=device_allocator.get_prices)
    return RawWeights(
        device_allocator.compute_utilization, cache_key=("device utilization", device_allocator.host_sign)
    )


DEVICE = Weigher("device", 10.0, build_raw_weights)
