"""The fields of Nova's versioned objects that affect placement."""

from typing import Annotated, Any

from msgspec import Meta, Struct, field

from steelyard.messages import limits
from steelyard.messages.codec import convert_value
from steelyard.messages.errors import InvalidRequest
from steelyard.messages.placing import GroupPolicy

# Validated strictly because UUIDs are interpolated into URL paths.
Uuid = Annotated[str, Meta(pattern=r"\A[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\Z")]


class UnsupportedFeatureError(InvalidRequest):
    """The request uses a feature that is not supported. The message may be shown to a tenant."""


def is_true(value: object) -> bool:
    """Parse a boolean extra spec or tag as oslo.utils does."""
    return str(value).strip().lower() in {"1", "t", "true", "on", "y", "yes"}


class Flavor(Struct, frozen=True):
    vcpus: int
    memory_mb: int
    root_gb: int | None = 0
    ephemeral_gb: int | None = 0
    swap: int = 0
    name: str | None = None
    extra_specs: dict[str, str] = {}


class Image(Struct, frozen=True):
    id: str | None = None
    disk_format: str | None = None
    properties: dict[str, Any] = {}


class ServerGroup(Struct, frozen=True):
    uuid: str = ""
    policy: GroupPolicy | None = None
    members: list[Uuid] | None = None
    hosts: list[str] | None = None
    rules: dict[str, str] | None = field(name="_rules", default=None)


class CellReference(Struct, frozen=True):
    """A CellMapping without its other fields, which contain passwords."""

    uuid: str


class Destination(Struct, frozen=True):
    host: str | None = None
    node: str | None = None
    cell: CellReference | None = None
    allow_cross_cell_move: bool = False
    aggregates: list[str] | None = None
    forbidden_aggregates: list[str] | None = None


class RequestGroup(Struct):
    """Resources from one provider or, without `requester_id`, from any of the host's providers."""

    requester_id: str | None = None
    resources: dict[str, int] = {}
    required_traits: set[str] = set()
    forbidden_traits: set[str] = set()
    aggregates: list[list[str]] = []
    forbidden_aggregates: set[str] = set()
    in_tree: str | None = None

    def matches_traits(self, traits: frozenset[str]) -> bool:
        return self.required_traits <= traits and self.forbidden_traits.isdisjoint(traits)


class RequestLevelParams(Struct, frozen=True):
    root_required: set[str] = set()
    root_forbidden: set[str] = set()
    same_subtree: list[list[str]] = []


class PciRequest(Struct, frozen=True):
    count: int
    spec: list[dict[str, str | None]]
    request_id: str | None = None
    # None for the request of a port.
    alias_name: str | None = None
    numa_policy: str | None = None


class PciRequests(Struct, frozen=True):
    requests: list[PciRequest] = []


class GuestCell(Struct, frozen=True):
    """One NUMA node of a guest: an InstanceNUMACell."""

    memory: int
    # The guest's unpinned and pinned CPUs.
    cpuset: frozenset[int] = frozenset()
    pcpuset: frozenset[int] = frozenset()
    # In KiB, or negative for a symbolic size.
    pagesize: int | None = None
    cpu_policy: str | None = None
    cpu_thread_policy: str | None = None
    id: int | None = None

    @property
    def resources(self) -> dict[str, int]:
        return {"VCPU": len(self.cpuset), "PCPU": len(self.pcpuset), "MEMORY_MB": self.memory}


class GuestTopology(Struct, frozen=True):
    """An InstanceNUMATopology."""

    cells: tuple[GuestCell, ...]
    emulator_threads_policy: str | None = None


class NetworkMetadata(Struct, frozen=True):
    """The physical networks, and whether a tunneled one, that a guest uses or a NUMA cell is bound to."""

    physnets: frozenset[str] = frozenset()
    tunneled: bool = False

    @property
    def networks(self) -> set[str | None]:
        """The physical networks, and None for the tunnel."""
        return {*self.physnets, *([None] if self.tunneled else [])}


class NetworkRequest(Struct, frozen=True):
    network_id: str | None = None
    port_id: Uuid | None = None


class NetworkRequests(Struct, frozen=True):
    objects: list[NetworkRequest] = []


class RequestSpec(Struct, frozen=True):
    flavor: Flavor
    project_id: str
    user_id: str | None = None
    image: Image | None = None
    is_bfv: bool = False
    availability_zone: str | None = None
    numa_topology: GuestTopology | None = None
    pci_requests: PciRequests | None = None
    network_metadata: NetworkMetadata | None = None
    requested_networks: NetworkRequests | None = None
    instance_group: ServerGroup | None = None
    ignore_hosts: list[str] | None = None
    force_hosts: list[str] | None = None
    force_nodes: list[str] | None = None
    requested_destination: Destination | None = None
    requested_resources: list[RequestGroup] | None = None
    request_level_params: RequestLevelParams = field(default_factory=RequestLevelParams)
    scheduler_hints: dict[str, list[str]] | None = None

    def get_hint(self, name: str) -> list[str]:
        return (self.scheduler_hints or {}).get(name, [])

    def list_pci_requests(self) -> list[PciRequest]:
        return self.pci_requests.requests if self.pci_requests else []

    def get_feature(self, key: str) -> Any:
        """Return the extra spec `key`, else its image property. Nova's API rejects conflicting values."""
        return self.flavor.extra_specs.get(key) or self.image_properties.get(key.replace(":", "_"))

    @property
    def image_properties(self) -> dict[str, Any]:
        return self.image.properties if self.image else {}


class SelectArguments(Struct, frozen=True):
    spec_obj: RequestSpec
    instance_uuids: Annotated[list[Uuid], Meta(min_length=1, max_length=limits.INSTANCES_PER_REQUEST)]
    return_objects: bool = False
    return_alternates: bool = False

    def __post_init__(self) -> None:
        if len(set(self.instance_uuids)) < len(self.instance_uuids):
            raise ValueError("instance_uuids: a UUID is listed twice")


class Aggregate(Struct, frozen=True):
    id: int
    uuid: str = ""
    hosts: list[str] | None = None
    metadata: dict[str, str] | None = None


# A later Nova may add constraints to these objects. Each value is the struct and the fields safe to ignore.
_CONSTRAINT_OBJECTS: dict[str, tuple[type[Struct], set[str]]] = {
    "RequestSpec": (
        RequestSpec,
        {"id", "instance_uuid", "limits", "num_instances", "retry", "security_groups"},
    ),
    "Destination": (Destination, set()),
    "RequestGroup": (RequestGroup, {"provider_uuids", "use_same_provider"}),
    "RequestLevelParams": (RequestLevelParams, set()),
}
_VERSION_1_OBJECTS = {
    *_CONSTRAINT_OBJECTS,
    "Aggregate",
    "Flavor",
    "ImageMeta",
    "ImageMetaProps",
    "InstanceGroup",
    "InstanceNUMACell",
    "InstanceNUMATopology",
    "InstancePCIRequest",
}


def parse_arguments[T](value: Any, target_type: type[T]) -> T:
    """Convert the RPC arguments `value` to `target_type`, or raise InvalidRequest."""
    return convert_value(unwrap_versioned_objects(value), target_type)


def unwrap_versioned_objects(value: Any) -> Any:
    """Return `value` with each versioned object replaced by a dict of its fields."""
    if isinstance(value, list):
        return [unwrap_versioned_objects(item) for item in value]
    if not isinstance(value, dict):
        return value
    if isinstance(fields := value.get("nova_object.data"), dict):
        _validate_versioned_object(
            str(value.get("nova_object.name")), str(value.get("nova_object.version")), fields
        )
        value = fields
    return {key: unwrap_versioned_objects(item) for key, item in value.items()}


def _validate_versioned_object(name: str, version: str, fields: dict[str, Any]) -> None:
    if name in _VERSION_1_OBJECTS and not version.startswith("1."):
        raise UnsupportedFeatureError(f"version {version} of {name}")
    if name in _CONSTRAINT_OBJECTS:
        struct, ignored_fields = _CONSTRAINT_OBJECTS[name]
        for key, value in fields.items():
            if value and key not in ignored_fields and key not in struct.__struct_fields__:
                raise UnsupportedFeatureError(f"the field {key} of {name}")
