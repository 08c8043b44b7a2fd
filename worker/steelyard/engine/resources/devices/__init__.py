"""Shareable accelerators: fitting, device selection and host scoring."""

from steelyard.engine.resources.devices.allocator import DeviceAllocator
from steelyard.engine.resources.devices.defrag import compute_stranded_capacity

__all__ = ["DeviceAllocator", "compute_stranded_capacity"]
