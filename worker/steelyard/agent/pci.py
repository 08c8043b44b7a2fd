"""Reads PCI devices from sysfs."""

from collections import Counter
from pathlib import Path

PCI_DEVICES_DIRECTORY = Path("/sys/bus/pci/devices")
NETWORK_INTERFACES_DIRECTORY = Path("/sys/class/net")
_NETWORK_CLASS = "0x02"


def count_virtual_functions() -> Counter[int]:
    """Return the number of enabled virtual functions of network devices, by NUMA node."""
    counts: Counter[int] = Counter()
    for numvfs_path in PCI_DEVICES_DIRECTORY.glob("*/sriov_numvfs"):
        if numvfs_path.with_name("class").read_text().startswith(_NETWORK_CLASS):
            counts[read_numa_node(numvfs_path.parent.name) or 0] += int(numvfs_path.read_text())
    return counts


def read_numa_node(address: str) -> int | None:
    """Return the NUMA node of the PCI device at `address`, or None if sysfs has none."""
    return _read_device_node(PCI_DEVICES_DIRECTORY / address)


def read_interface_numa_node(interface: str) -> int | None:
    return _read_device_node(NETWORK_INTERFACES_DIRECTORY / interface / "device")


def _read_device_node(device_directory: Path) -> int | None:
    path = device_directory / "numa_node"
    # The kernel writes -1 on a machine without NUMA, where all devices are on one node.
    return max(int(path.read_text()), 0) if path.exists() else None
