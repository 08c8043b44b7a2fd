"""Reads the output of `kubectl get -o json`: nodes, pods, resource slices and resource claims."""

import math
from collections.abc import Callable
from typing import Any

from steelyard.formats.text import prefix_errors
from steelyard.importers.exports import Exports, Host
from steelyard.importers.sources import kubernetes_gpus, kubernetes_pods
from steelyard.importers.sources.kubernetes_objects import (
    ZONE_LABEL,
    Node,
    NodeCondition,
    NodeStatus,
    Pod,
    ResourceClaim,
    ResourceSlice,
    convert_resources,
)
from steelyard.messages import limits
from steelyard.messages.base import normalize_host_name
from steelyard.messages.codec import convert_value
from steelyard.messages.reports import Inventory

# These only repeat that a node is cordoned or not ready.
_STATE_TAINTS = {f"node.kubernetes.io/{state}" for state in ("unschedulable", "unreachable", "not-ready")}


def read_objects(document: dict[str, Any], exports: Exports) -> bool:
    """Read an object or a list of them, and return whether it is empty or has a known kind."""
    items = document["items"] if isinstance(document.get("items"), list) else [document]
    # The API server's own lists, such as a NodeList, omit the kind of their items.
    default_kind, has_known_kind = str(document.get("kind")).removesuffix("List"), False
    for index, item in enumerate(items):
        kind = str(item.get("kind", default_kind) if isinstance(item, dict) else default_kind).lower()
        if kind in _READERS:
            object_type, read_object = _READERS[kind]
            with prefix_errors(f"items[{index}]"):
                parsed_object: Any = convert_value(item, object_type)
            read_object(parsed_object, exports)
            has_known_kind = True
    return has_known_kind or (not items and "apiVersion" in document)


def _read_node(node: Node, exports: Exports) -> None:
    name, labels = node.metadata.name, node.metadata.labels or {}
    if len(labels) > limits.LABELS:
        exports.notes.add_note(f"Only the first {limits.LABELS} labels are imported for", name)
    with prefix_errors(name[:80]):
        host = Host(
            name,
            inventory=_build_inventory(node.status),
            zone=labels.get(ZONE_LABEL) or None,
            up=NodeCondition("Ready", "True") in (node.status.conditions or ()),
            enabled=not node.spec.unschedulable,
            reason="cordoned" if node.spec.unschedulable else None,
            labels=dict(sorted(labels.items())[: limits.LABELS]),
        )
        kubernetes_gpus.add_gpus(host, node.metadata, exports.notes)
    exports.store_item(exports.nodes, normalize_host_name(name), host)
    for taint in node.spec.taints or ():
        if taint.key not in _STATE_TAINTS:
            exports.taints[taint.key, taint.effect != "PreferNoSchedule"].append(name)


def _build_inventory(status: NodeStatus) -> dict[str, Inventory]:
    """Capacity that is not allocatable is reserved. Both are rounded down."""
    allocatable = convert_resources(status.capacity if status.allocatable is None else status.allocatable)
    return {
        resource: Inventory(total, reserved=max(total - math.floor(allocatable.get(resource, 0)), 0))
        for resource, capacity in convert_resources(status.capacity).items()
        if (total := math.floor(capacity)) or resource in kubernetes_gpus.GPU_CLASSES
    }


_READERS: dict[str, tuple[type, Callable[[Any, Exports], None]]] = {
    "node": (Node, _read_node),
    "pod": (Pod, kubernetes_pods.read_pod),
    "resourceslice": (ResourceSlice, kubernetes_gpus.read_resource_slice),
    "resourceclaim": (ResourceClaim, kubernetes_gpus.read_resource_claim),
}
