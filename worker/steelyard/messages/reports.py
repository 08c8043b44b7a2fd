"""The messages of agents, and their responses."""

from decimal import Decimal
from typing import Annotated, Literal

from msgspec import Meta

from steelyard.messages import limits
from steelyard.messages.base import (
    Amount,
    HostName,
    Labels,
    Lenient,
    Name,
    Number,
    ResourceClass,
    Resources,
    Result,
    Serial,
    Text,
    Traits,
)
from steelyard.messages.numa import NumaNodes, NumaUses, validate_numa_nodes

HEARTBEAT_INTERVAL_S = 15.0


class Inventory(Lenient, frozen=True):
    """One resource class. `used` is the usage that does not belong to listed instances."""

    total: Amount
    reserved: Amount = 0
    allocation_ratio: Annotated[float, Meta(ge=0, le=10_000)] = 1.0
    used: Amount = 0
    max_unit: Amount | None = None

    @property
    def capacity(self) -> int:
        unreserved = max(self.total - self.reserved, 0)
        if self.allocation_ratio % 1 == 0:
            return unreserved * int(self.allocation_ratio)
        # In binary floating point 100 * 1.15 falls just short of 115.
        return int(unreserved * Decimal(repr(self.allocation_ratio)))

    @property
    def effective_max_unit(self) -> int:
        """The most that one instance may take."""
        return self.total if self.max_unit is None else self.max_unit


class Device(Lenient, frozen=True):
    """A shareable accelerator."""

    id: Name
    memory_mb: Amount
    model: Text = ""
    cores: Amount = 100
    slots: Amount = 10
    used_memory_mb: Amount = 0
    healthy: bool = True
    numa: Annotated[int, Meta(ge=-1, le=4_096)] | None = None
    links: Annotated[dict[Name, Number], Meta(max_length=limits.DEVICES_PER_HOST)] = {}


class PoolUse(Lenient, frozen=True):
    name: Name
    resources: Resources


class DeviceUse(Lenient, frozen=True, omit_defaults=False):
    """One slot on a device."""

    id: Name
    memory_mb: Amount = 0
    cores: Amount = 0


PoolUses = Annotated[tuple[PoolUse, ...], Meta(max_length=limits.POOL_ENTRIES + limits.CLASSES_PER_ITEM)]
DeviceUses = Annotated[
    tuple[DeviceUse, ...], Meta(max_length=limits.DEVICE_ENTRIES * limits.DEVICES_PER_HOST)
]


class ListedInstance(Lenient, frozen=True):
    """An instance as its host sees it. What is left out is kept from the claim.

    With `partial`, so are the classes that `resources` does not name. Only plans read `name` (the
    server's display name), `flavor` and `pinned_zone` (empty if not pinned, null if unknown).
    With `is_missing`, it is gone but may return: it keeps what it holds on the host, and is not adopted.
    """

    id: Name
    resources: Resources | None = None
    task_state: Text | None = None
    project: Name | None = None
    group: Name | None = None
    pools: PoolUses | None = None
    devices: DeviceUses | None = None
    partial: bool = False
    name: Text | None = None
    flavor: Name | None = None
    pinned_zone: Text | None = None
    numa: NumaUses | None = None
    is_missing: bool = False


class HostReport(Lenient, frozen=True):
    """A host's whole state. Without `instances` it says nothing about instances."""

    name: HostName
    inventory: Annotated[dict[ResourceClass, Inventory], Meta(max_length=limits.CLASSES_PER_ITEM)]
    zone: Name | None = None
    cell: Name | None = None
    rack: Name | None = None
    traits: Traits = ()
    labels: Labels = {}
    metrics: Annotated[dict[Name, Number], Meta(max_length=limits.METRICS)] = {}
    hypervisor_version: Amount = 0
    failed_builds: Amount = 0
    devices: Annotated[tuple[Device, ...], Meta(max_length=limits.DEVICES_PER_HOST)] = ()
    instances: Annotated[tuple[ListedInstance, ...], Meta(max_length=limits.INSTANCES_PER_HOST)] | None = None
    boot: Name | None = None
    seq: Serial | None = None
    fleet: Name | None = None
    numa_nodes: NumaNodes = ()

    def __post_init__(self) -> None:
        for field, items in (("devices", self.devices), ("instances", self.instances or ())):
            if len({item.id for item in items}) < len(items):
                raise ValueError(f"{field}: an id is listed twice")
        if self.numa_nodes:
            validate_numa_nodes(self.numa_nodes)

    @property
    def host_name(self) -> str:
        return self.name


class Heartbeat(Lenient, frozen=True):
    """Has every effect of repeating the report with this `boot` and `seq`."""

    name: HostName
    boot: Name | None = None
    seq: Serial | None = None
    fleet: Name | None = None

    @property
    def host_name(self) -> str:
        return self.name


class BuildFailure(Lenient, frozen=True):
    host: HostName
    instance: Name
    cause: Literal["host", "request"] = "host"

    @property
    def host_name(self) -> str:
        return self.host


Outcome = Literal["accepted", "stale", "unknown_report", "replaced_boot"]


class Receipt(Result):
    """The outcome of a report or heartbeat, and the fleet id for the agent to persist.

    `unknown_report`: send a full report. `replaced_boot`: send one under a new boot.
    `stale`: a later report of this boot arrived first; no action is needed.
    """

    outcome: Outcome
    fleet: str | None = None
