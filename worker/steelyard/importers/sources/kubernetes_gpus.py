"""Reads a node's NVIDIA GPUs. `nvidia.com/gpu` may count shares, so they come from labels and annotations."""

import math
import re

import msgspec
from msgspec.structs import replace

from steelyard.importers.exports import Exports, Host, to_custom_class
from steelyard.importers.notes import ImportNotes
from steelyard.importers.sources.kubernetes_objects import (
    Metadata,
    ResourceClaim,
    ResourceSlice,
    parse_quantity,
)
from steelyard.messages import limits
from steelyard.messages.base import normalize_host_name
from steelyard.messages.errors import InvalidRequest
from steelyard.messages.json_depth import check_json_depth
from steelyard.messages.reports import Device, DeviceUse, Inventory

GPU_RESOURCE = "nvidia.com/gpu"
# The device plugin's renameByDefault option advertises shares under the second name.
GPU_CLASSES = (to_custom_class(GPU_RESOURCE), to_custom_class(f"{GPU_RESOURCE}.shared"))
_DRA_DRIVER = "gpu.nvidia.com"
# HAMi's annotations, under its current and former domains.
_NODE_ANNOTATION_PATTERN = re.compile(r"(hami\.io|hami\.sh|4pd\.io)/node-nvidia-register")
_POD_ANNOTATION_PATTERN = re.compile(r"(hami\.io|hami\.sh|4pd\.io)/(vgpu-)?devices-allocated")
_HAMI_USE_PATTERN = re.compile(r"([^,:;\[\s]+)(?:\[[^\]]*\])?,[^,:;]*,([0-9]{1,9}),([0-9]{1,9})")


class HamiDevice(msgspec.Struct):
    """HAMi omits zero values, so a device without `health` is unhealthy."""

    id: str
    count: int = 0
    devmem: int = 0
    devcore: int = 0
    type: str = ""
    numa: int = 0
    health: bool = False
    index: int = 0
    mode: str = ""


def add_gpus(host: Host, metadata: Metadata, notes: ImportNotes) -> None:
    """Replace the GPU resources in the inventory of `host` with devices, or else with PGPU."""
    advertised = [host.inventory.pop(name) for name in GPU_CLASSES if name in host.inventory]
    share_count, allocatable_count = (
        sum(gpus.total for gpus in advertised),
        sum(gpus.capacity for gpus in advertised),
    )
    labels = metadata.labels or {}
    if annotation := _find_annotation(metadata, _NODE_ANNOTATION_PATTERN):
        devices = _parse_hami_devices(annotation)
    elif (memory_mb := _parse_int_label(labels, "memory")) and share_count:
        gpu_count, slot_count = _count_gpus(host.name, labels, share_count, notes)
        model = labels.get(f"{GPU_RESOURCE}.product", "")
        devices = [
            HamiDevice(f"gpu{index}", slot_count, memory_mb, 100, model, health=True)
            for index in range(gpu_count)
        ]
    else:
        if share_count:
            host.inventory["PGPU"] = Inventory(share_count, reserved=share_count - allocatable_count)
            notes.add_assumption(
                f"No label gives GPU memory, so {GPU_RESOURCE}, which may count shares, becomes PGPU on",
                host.name,
                remedy="NVIDIA's GPU feature discovery adds the labels.",
                resources=["PGPU"],
            )
        return
    for device in devices:
        is_allocatable = not advertised or allocatable_count >= device.count
        allocatable_count -= device.count * device.health
        if device.health and not is_allocatable:
            notes.add_note("GPUs that are not allocatable are imported as unhealthy on", host.name)
        gpu = Device(device.id, device.devmem, device.type, device.devcore, device.count)
        gpu = replace(gpu, healthy=device.health and is_allocatable, numa=device.numa if annotation else None)
        if device.mode == "mig":
            gpu = replace(gpu, slots=1)
            notes.add_assumption(
                "GPUs in HAMi's MIG mode have fixed profiles, so each serves one instance on", host.name
            )
        host.devices.append(gpu)


def has_gpu_labels(host: Host) -> bool:
    return host.labels.get(f"{GPU_RESOURCE}.count", "0") != "0" or any(
        host.labels.get(label) == "true"
        for label in (f"{GPU_RESOURCE}.present", "feature.node.kubernetes.io/pci-10de.present")
    )


def parse_hami_uses(metadata: Metadata) -> list[DeviceUse]:
    """Parse a pod's annotation, which has `id,type,memory,cores:` for each device of each container."""
    uses = _HAMI_USE_PATTERN.finditer(_find_annotation(metadata, _POD_ANNOTATION_PATTERN)[:65_536])
    return [DeviceUse(use[1], int(use[2]), int(use[3])) for use in uses]


def read_resource_slice(resource_slice: ResourceSlice, exports: Exports) -> None:
    spec = resource_slice.spec
    if spec.driver != _DRA_DRIVER or not spec.node_name:
        exports.notes.add_note("Skipped the resource slices of the drivers", spec.driver)
        return
    for device in spec.devices or ():
        details = device.basic or device
        device_type, model = (
            str(details.attributes.get(name, {}).get("string", "")) for name in ("type", "productName")
        )
        # A MIG device that consumes counters is a possible partition of a GPU that is also listed.
        if device_type == "gpu" or (device_type == "mig" and not details.consumes_counters):
            memory_mb = math.floor(
                parse_quantity(details.capacity.get("memory", {}).get("value", 0), "memory") / 2**20
            )
            exports.dra_devices[normalize_host_name(spec.node_name)][device.name] = Device(
                device.name, memory_mb, model, slots=1
            )


def read_resource_claim(claim: ResourceClaim, exports: Exports) -> None:
    """Charge the claim's devices to its first consumer. Other consumers share them."""
    for consumer in claim.status.reserved_for[:1]:
        exports.dra_allocations[consumer.uid].update(
            result.device
            for result in claim.status.allocation.devices.results
            if result.driver == _DRA_DRIVER and not result.admin_access
        )


def _count_gpus(
    node_name: str, labels: dict[str, str], share_count: int, notes: ImportNotes
) -> tuple[int, int]:
    """Return the number of physical GPUs behind `share_count` advertised units, and the units per GPU."""
    slot_count, labeled_count = _parse_int_label(labels, "replicas") or 1, _parse_int_label(labels, "count")
    if labeled_count and share_count > labeled_count * slot_count:
        slot_count = share_count // labeled_count
        notes.add_note(
            f"{GPU_RESOURCE} exceeds the label {GPU_RESOURCE}.count, so it is read as shares on", node_name
        )
        return min(labeled_count, limits.DEVICES_PER_HOST), slot_count
    return min(math.ceil(share_count / slot_count), limits.DEVICES_PER_HOST), slot_count


def _find_annotation(metadata: Metadata, key_pattern: re.Pattern[str]) -> str:
    """Return the matching annotation with the most recent domain, which sorts as hami.io, hami.sh, 4pd.io."""
    keys = sorted(
        filter(key_pattern.fullmatch, metadata.annotations or ()), key=lambda key: (key[0].isdigit(), key)
    )
    return metadata.annotations[keys[0]].strip() if metadata.annotations and keys else ""


def _parse_hami_devices(text: str) -> list[HamiDevice]:
    """Parse JSON, or the older `id,count,memory,cores,type,numa,health[,index,mode]:` for each device."""
    try:
        if text.startswith("["):
            check_json_depth(text)
            return msgspec.json.decode(text, type=list[HamiDevice])
        records = [record.split(",") for record in text.split(":") if record]
        if any(len(record) < 7 for record in records):
            raise ValueError
        fields = [dict(zip(HamiDevice.__struct_fields__, record, strict=False)) for record in records]
        return msgspec.convert(fields, list[HamiDevice], strict=False)
    except msgspec.DecodeError, ValueError:
        raise InvalidRequest("HAMi's node-nvidia-register annotation is not a list of devices") from None


def _parse_int_label(labels: dict[str, str], name: str) -> int:
    text = labels.get(f"{GPU_RESOURCE}.{name}", "0")
    if not (text.isdecimal() and len(text) < 10):
        raise InvalidRequest(f"the label {GPU_RESOURCE}.{name} is not an integer")
    return int(text)
