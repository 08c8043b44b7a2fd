"""The registry of built-in weighers. docs/extending.md describes how to add one."""

from steelyard.engine.weighers.build_failure import BUILD_FAILURE
from steelyard.engine.weighers.cross_cell_move import CROSS_CELL_MOVE
from steelyard.engine.weighers.device import DEVICE
from steelyard.engine.weighers.fragmentation import FRAGMENTATION
from steelyard.engine.weighers.free_resources import CPU, DISK, RAM
from steelyard.engine.weighers.hypervisor_version import HYPERVISOR_VERSION
from steelyard.engine.weighers.io_ops import IO_OPS
from steelyard.engine.weighers.metrics import METRICS
from steelyard.engine.weighers.num_instances import NUM_INSTANCES
from steelyard.engine.weighers.pci import PCI
from steelyard.engine.weighers.soft_affinity import SOFT_AFFINITY, SOFT_ANTI_AFFINITY
from steelyard.engine.weighers.tag import TAG

WEIGHERS = (
    RAM,
    CPU,
    DISK,
    IO_OPS,
    NUM_INSTANCES,
    PCI,
    SOFT_AFFINITY,
    SOFT_ANTI_AFFINITY,
    METRICS,
    CROSS_CELL_MOVE,
    BUILD_FAILURE,
    HYPERVISOR_VERSION,
    TAG,
    DEVICE,
    FRAGMENTATION,
)
