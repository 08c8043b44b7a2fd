"""Adds pods, dynamically allocated devices and taints to Kubernetes nodes."""

import math
from collections import Counter, defaultdict
from decimal import Decimal
from typing import Any

import msgspec
from msgspec.structs import replace

from steelyard.importers.exports import Exports, Host, Pod
from steelyard.importers.merge.host_index import HostIndex
from steelyard.importers.sources.kubernetes_gpus import GPU_CLASSES, has_gpu_labels
from steelyard.messages.base import normalize_host_name
from steelyard.messages.reports import DeviceUse


def add_pods(exports: Exports, host_index: HostIndex) -> None:
    nodes = host_index.match_names([node.name for node in exports.nodes.values()])
    pods_by_node: dict[str, dict[str, Pod]] = defaultdict(dict)
    for pod_id, pod in sorted(exports.pods.items()):
        pods_by_node[pod.node][pod_id] = pod
    for name, host in nodes.items():
        host.devices = host.devices or list(exports.dra_devices[normalize_host_name(name)].values())
        has_gpus = host.devices or any(
            resource == "PGPU" or "NVIDIA" in resource for resource in host.inventory
        )
        if has_gpu_labels(host) and not has_gpus:
            exports.notes.add_assumption(
                "Labels show GPUs that no resource advertises, as under DRA, so none is imported on",
                name,
                remedy="Add `kubectl get resourceslices,resourceclaims -A -o json`.",
            )
        _add_node_pods(host, pods_by_node.pop(name, {}), exports)
    if pods_by_node:
        exports.notes.add_note("Skipped the pods of nodes that are not imported", *pods_by_node)
    if nodes and not exports.pods:
        exports.notes.add_assumption(
            "There is no pod list, so the Kubernetes nodes are assumed to be empty.",
            remedy="Add `kubectl get pods -A -o json`.",
        )
    if nodes:
        exports.notes.add_note("Pod limits and huge pages of Kubernetes nodes are ignored.")
    for pod_id, name in exports.dra_consumers.items():
        if pod_id not in exports.dra_allocations:
            exports.notes.add_assumption(
                "No resource claim gives the devices of",
                name,
                remedy="Add `kubectl get resourceclaims -A -o json`.",
            )


def build_taint_tags(exports: Exports, host_index: HostIndex) -> list[dict[str, Any]]:
    """Return a tag for each taint. A request tolerates a taint by naming its tag."""
    tags = []
    for (key, is_hard_taint), nodes in sorted(exports.taints.items()):
        hosts = host_index.match_names([node for node in nodes if normalize_host_name(node) in exports.nodes])
        if members := sorted({host.name for host in hosts.values()}):
            if is_hard_taint:
                tags.append({"name": key, "default": "exclude", "on_request": True, "members": members})
                exports.notes.add_note(
                    "Taints are tags; only a request that prefers or requires one may use its nodes", key
                )
                if any(host.instances for host in hosts.values()):
                    exports.notes.add_assumption(
                        "Tolerations are ignored, so plans move no pod to a node tainted with", key
                    )
            else:
                tags.append({"name": f"avoid-{key}", "default": "avoid", "members": members})
    return tags


def _add_node_pods(host: Host, pods: dict[str, Pod], exports: Exports) -> None:
    """List `pods` as instances of `host`. Those that cannot move, and have no GPU, become its `used`."""
    exact_usage: dict[str, Decimal] = defaultdict(Decimal)
    # Devices that are named in an annotation or a claim come first, so that no other pod is assigned them.
    known_uses = {
        pod_id: _list_known_uses(host, pod, exports.dra_allocations.get(pod_id, set()))
        for pod_id, pod in pods.items()
    }
    used_slots = Counter(use.id for uses in known_uses.values() for use in uses)
    for pod_id, pod in sorted(pods.items(), key=lambda item: item[1].is_movable):
        gpu_count = math.ceil(sum(pod.requests.get(name, 0) for name in GPU_CLASSES))
        device_uses = known_uses[pod_id] or _assign_devices(host, gpu_count, used_slots, exports)
        resources = {}
        for resource, amount in (pod.requests | {"PGPU": Decimal(gpu_count)}).items():
            if resource in host.inventory:
                # Rounding the running total, not each request, keeps the node's usage within one unit.
                previous_usage, exact_usage[resource] = exact_usage[resource], exact_usage[resource] + amount
                if rounded_amount := math.ceil(exact_usage[resource]) - math.ceil(previous_usage):
                    resources[resource] = rounded_amount
                if resource == "VCPU" and amount % 1:
                    exports.notes.add_assumption(
                        "Fractional CPU requests are rounded up or down; each node's sum is rounded up.",
                        resources=[resource],
                    )
        if pod.is_movable or device_uses:
            host.instances.append(
                {
                    "id": pod_id,
                    "name": pod.name,
                    "project": pod.namespace,
                    "resources": resources,
                    "devices": msgspec.to_builtins(device_uses) or None,
                    "group": pod.group,
                    "pinned_zone": pod.pinned_zone,
                }
            )
        else:
            for resource, used in resources.items():
                host.inventory[resource] = replace(
                    host.inventory[resource], used=host.inventory[resource].used + used
                )


def _list_known_uses(host: Host, pod: Pod, claimed_ids: set[str]) -> list[DeviceUse]:
    device_ids = {device.id for device in host.devices}
    claimed = [
        DeviceUse(device.id, device.memory_mb, device.cores)
        for device in host.devices
        if device.id in claimed_ids
    ]
    return claimed + [use for use in pod.device_uses if use.id in device_ids]


def _assign_devices(host: Host, count: int, used_slots: Counter[str], exports: Exports) -> list[DeviceUse]:
    """Take `count` slots on the least used devices. A pod does not record which ones it was given."""
    uses = []
    for _ in range(min(count, len(host.devices) * 16)):
        device = min(
            host.devices,
            key=lambda gpu: (used_slots[gpu.id] >= gpu.slots, not gpu.healthy, used_slots[gpu.id]),
        )
        used_slots[device.id] += 1
        if device.slots > 1:
            uses.append(DeviceUse(device.id, device.memory_mb // device.slots))
            exports.notes.add_assumption(
                "Pods are assumed to be spread over shared GPUs, with equal shares of memory, on", host.name
            )
        else:
            uses.append(DeviceUse(device.id, device.memory_mb, device.cores))
    return uses
