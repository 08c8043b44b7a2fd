"""Reads NVIDIA GPUs through NVML."""

from collections.abc import Callable
from contextlib import suppress
from itertools import combinations
from typing import Any

import psutil
import pynvml
from msgspec.structs import replace

from steelyard.agent import pci
from steelyard.messages.reports import Device
from steelyard.util.retry import FailureLogger

DeviceHandle = Any

NVLINK_SCORE = 100.0
# Scores by the nearest common PCI ancestor of two GPUs; a path between sockets scores 0.
PCI_SCORES = {
    pynvml.NVML_TOPOLOGY_INTERNAL: 50.0,
    pynvml.NVML_TOPOLOGY_SINGLE: 40.0,
    pynvml.NVML_TOPOLOGY_MULTIPLE: 30.0,
    pynvml.NVML_TOPOLOGY_HOSTBRIDGE: 20.0,
    pynvml.NVML_TOPOLOGY_NODE: 10.0,
}


_failure_logger = FailureLogger.for_operation("reading a GPU")


def read_gpus() -> list[Device]:
    """Return the responsive GPUs. NVML is shut down afterwards, since an open handle blocks a GPU reset."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded:
        return []
    try:
        devices_with_handles, failures = [], []
        for index in range(pynvml.nvmlDeviceGetCount()):
            try:
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                devices_with_handles.append((_read_device(handle), handle))
            except pynvml.NVMLError as error:
                failures.append(f"GPU {index}: NVML error {error.value} ({type(error).__name__})")
        if failures:
            _failure_logger.log_failure("; ".join(failures))
        else:
            _failure_logger.log_recovery()
        return _add_link_scores(devices_with_handles)
    finally:
        pynvml.nvmlShutdown()


def _read_device(handle: DeviceHandle) -> Device:
    """Return the GPU, identified by UUID because indices shift when a GPU fails."""
    device = Device(
        id=pynvml.nvmlDeviceGetUUID(handle),
        model=pynvml.nvmlDeviceGetName(handle),
        memory_mb=0,
        numa=_read_numa_node(handle),
        healthy=_is_healthy(handle),
    )
    try:
        memory = _query_if_supported(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
        total_bytes = (memory or pynvml.nvmlDeviceGetMemoryInfo(handle)).total
    except pynvml.NVMLError_NoPermission:
        # A GPU in MIG mode shows its memory only to a privileged process.
        return replace(device, healthy=False)
    except pynvml.NVMLError_NotSupported:
        # Unified memory, as on GB10. The host's memory cannot be divided again, so the GPU is not shared.
        return replace(device, memory_mb=psutil.virtual_memory().total // 2**20, slots=1)
    # Only the driver's reservation: measured usage belongs to instances, which are already counted.
    reserved_bytes = memory.reserved if memory else 0
    return replace(device, memory_mb=total_bytes // 2**20, used_memory_mb=reserved_bytes // 2**20)


def _read_numa_node(handle: DeviceHandle) -> int | None:
    pci_info = pynvml.nvmlDeviceGetPciInfo(handle)
    return pci.read_numa_node(f"{pci_info.domain:04x}:{pci_info.bus:02x}:{pci_info.device:02x}.0")


def _is_healthy(handle: DeviceHandle) -> bool:
    """Return False if a memory repair is pending or has failed, or if MIG partitions the GPU."""
    *_, remap_pending, remap_failed = _query_if_supported(pynvml.nvmlDeviceGetRemappedRows, handle) or (0, 0)
    retirement_pending = _query_if_supported(pynvml.nvmlDeviceGetRetiredPagesPendingStatus, handle)
    is_mig_enabled, _ = _query_if_supported(pynvml.nvmlDeviceGetMigMode, handle) or (0, 0)
    return not (remap_pending or remap_failed or retirement_pending or is_mig_enabled)


def _add_link_scores(devices_with_handles: list[tuple[Device, DeviceHandle]]) -> list[Device]:
    links: dict[str, dict[str, float]] = {device.id: {} for device, _ in devices_with_handles}
    for (device, handle), (peer, peer_handle) in combinations(devices_with_handles, 2):
        with suppress(pynvml.NVMLError):
            if score := _get_link_score(handle, peer_handle):
                links[device.id][peer.id] = score
    return [replace(device, links=links[device.id]) for device, _ in devices_with_handles]


def _get_link_score(handle: DeviceHandle, peer_handle: DeviceHandle) -> float | None:
    nvlink_status = _query_if_supported(
        pynvml.nvmlDeviceGetP2PStatus, handle, peer_handle, pynvml.NVML_P2P_CAPS_INDEX_NVLINK
    )
    if nvlink_status == pynvml.NVML_P2P_STATUS_OK:
        return NVLINK_SCORE
    return PCI_SCORES.get(pynvml.nvmlDeviceGetTopologyCommonAncestor(handle, peer_handle))


def _query_if_supported[T](query: Callable[..., T], *arguments: object) -> T | None:
    """Return `query(*arguments)`, or None if the GPU or its driver does not support it."""
    try:
        return query(*arguments)
    except pynvml.NVMLError_NotSupported, pynvml.NVMLError_FunctionNotFound:
        return None
