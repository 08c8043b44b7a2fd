"""The resource allocators, in the order in which they allocate."""

from steelyard.engine.resources.devices import DeviceAllocator
from steelyard.engine.resources.inventory import InventoryAllocator
from steelyard.engine.resources.numa.allocator import NumaAllocator, SmallPageAllocator
from steelyard.engine.resources.pools import PoolAllocator
from steelyard.engine.rules.context import ResourceAllocator

ALLOCATOR_TYPES: tuple[type[ResourceAllocator], ...] = (
    InventoryAllocator,
    PoolAllocator,
    SmallPageAllocator,
    NumaAllocator,
    DeviceAllocator,
)
