"""The fields of Kubernetes objects that an import reads."""

import re
from decimal import Decimal
from typing import Any

from msgspec import Struct, field

from steelyard.importers.exports import to_custom_class
from steelyard.messages.base import Name
from steelyard.messages.errors import InvalidRequest

Quantity = str | int | float

ZONE_LABEL = "topology.kubernetes.io/zone"
# resource name: (resource class, the resource's units per unit of the class)
_RESOURCE_CLASSES = {
    "cpu": ("VCPU", 1),
    "memory": ("MEMORY_MB", 2**20),
    "ephemeral-storage": ("DISK_GB", 2**30),
}
_SUFFIX_MULTIPLIERS = {
    **{suffix: Decimal(1000) ** power for power, suffix in enumerate(["n", "u", "m", "", *"kMGTPE"], -3)},
    **{f"{letter}i": Decimal(1024) ** power for power, letter in enumerate("KMGTPE", 1)},
}
_QUANTITY_PATTERN = re.compile(r"([0-9]{1,20}(?:\.[0-9]{1,9})?(?:[eE][-+]?[0-9]{1,2})?)(\w*)")


class _Object(Struct, rename="camel", gc=False):
    pass


class OwnerReference(_Object):
    kind: str


class Metadata(_Object):
    name: Name
    namespace: str = "default"
    uid: str | None = None
    labels: dict[str, str] | None = None
    annotations: dict[str, str] | None = None
    owner_references: list[OwnerReference] | None = None


class Taint(_Object):
    key: str
    effect: str


class NodeSpec(_Object):
    unschedulable: bool = False
    taints: list[Taint] | None = None


class NodeCondition(_Object):
    type: str
    status: str


class NodeStatus(_Object):
    """A node that has never reported has none of these."""

    capacity: dict[str, Quantity] | None = None
    allocatable: dict[str, Quantity] | None = None
    conditions: list[NodeCondition] | None = None


class Node(_Object):
    metadata: Metadata
    status: NodeStatus = field(default_factory=NodeStatus)
    spec: NodeSpec = field(default_factory=NodeSpec)


class Requirements(_Object):
    requests: dict[str, Quantity] | None = None
    limits: dict[str, Quantity] | None = None


class Container(_Object):
    resources: Requirements = field(default_factory=Requirements)
    restart_policy: str | None = None


class LabelSelector(_Object):
    match_labels: dict[str, str] = {}
    match_expressions: list[dict[str, Any]] = []


class PodAffinityTerm(_Object):
    topology_key: str
    label_selector: LabelSelector = field(default_factory=LabelSelector)


class AffinityRules[T](_Object):
    required: T | None = field(default=None, name="requiredDuringSchedulingIgnoredDuringExecution")


class Affinity(_Object):
    node_affinity: AffinityRules[dict[str, Any]] = field(default_factory=AffinityRules)
    pod_affinity: AffinityRules[list[PodAffinityTerm]] = field(default_factory=AffinityRules)
    pod_anti_affinity: AffinityRules[list[PodAffinityTerm]] = field(default_factory=AffinityRules)


class PodSpec(_Object):
    node_name: str | None = None
    containers: list[Container] = []
    init_containers: list[Container] = []
    resources: Requirements = field(default_factory=Requirements)
    overhead: dict[str, Quantity] | None = None
    node_selector: dict[str, str] = {}
    affinity: Affinity = field(default_factory=Affinity)
    topology_spread_constraints: list[dict[str, Any]] = []
    volumes: list[dict[str, Any]] = []
    resource_claims: list[dict[str, Any]] = []


class PodStatus(_Object):
    phase: str = ""


class Pod(_Object):
    metadata: Metadata
    spec: PodSpec
    status: PodStatus = field(default_factory=PodStatus)


class SliceDevice(_Object):
    """Before version v1beta2 of the API, the other fields are under `basic`."""

    name: str = ""
    basic: SliceDevice | None = None
    attributes: dict[str, dict[str, Any]] = {}
    capacity: dict[str, dict[str, Any]] = {}
    consumes_counters: list[Any] = []


class ResourceSliceSpec(_Object):
    driver: str
    node_name: str | None = None
    devices: list[SliceDevice] | None = None


class ResourceSlice(_Object):
    spec: ResourceSliceSpec


class AllocationResult(_Object):
    driver: str
    device: str
    admin_access: bool | None = None


class AllocatedDevices(_Object):
    results: list[AllocationResult] = []


class Allocation(_Object):
    devices: AllocatedDevices = field(default_factory=AllocatedDevices)


class ClaimConsumer(_Object):
    uid: str


class ResourceClaimStatus(_Object):
    allocation: Allocation = field(default_factory=Allocation)
    reserved_for: list[ClaimConsumer] = []


class ResourceClaim(_Object):
    status: ResourceClaimStatus = field(default_factory=ResourceClaimStatus)


def convert_resources(quantities: dict[str, Quantity] | None) -> dict[str, Decimal]:
    """Convert `quantities` to unrounded amounts by resource class. Pod counts and huge pages are omitted."""
    amounts = {}
    for resource, quantity in (quantities or {}).items():
        if resource in _RESOURCE_CLASSES or "/" in resource:
            resource_class, unit = _RESOURCE_CLASSES.get(resource) or (to_custom_class(resource), 1)
            amounts[resource_class] = parse_quantity(quantity, resource) / unit
    return amounts


def parse_quantity(quantity: object, resource: str) -> Decimal:
    match = _QUANTITY_PATTERN.fullmatch(str(quantity))
    if match is None or match[2] not in _SUFFIX_MULTIPLIERS:
        raise InvalidRequest(f"{resource[:80]}: {str(quantity)[:40]!r} is not a Kubernetes quantity")
    return Decimal(match[1]) * _SUFFIX_MULTIPLIERS[match[2]]
