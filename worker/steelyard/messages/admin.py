"""The requests of operators, and their responses."""

from typing import Annotated, Any

from msgspec import Meta

from steelyard.messages.base import DeviceNames, HostName, Name, PageSize, Result, Serial, Strict, Text
from steelyard.messages.numa import NumaNodeView, NumaUse
from steelyard.messages.reports import DeviceUse, PoolUse

# Kept as it was written, so that it reads back without every default filled in.
ConfigDocument = Annotated[dict[str, Any], Meta(description="A document in the shape of Config.")]


class Nothing(Strict, frozen=True):
    """The call takes no parameters."""


class GetConfig(Strict, frozen=True):
    """Return the current config, or an earlier `version` of it."""

    version: Serial | None = None


class SetConfig(Strict, frozen=True):
    config: ConfigDocument
    if_version: Serial | None = None
    # If the config is already this one, make no new version.
    if_changed: bool = False


class ConfigAccepted(Result):
    unknown_hosts: list[str]
    version: int


class StoredConfig(Result):
    config: ConfigDocument
    version: int


class GetHost(Strict, frozen=True):
    name: HostName


class ListHosts(Strict, frozen=True):
    after: Text | None = None
    limit: PageSize = 1_000


class SetHost(Strict, frozen=True):
    """`disabled_devices` replaces the list; `disable_devices` and `enable_devices` edit it."""

    name: HostName
    enabled: bool | None = None
    reason: Text | None = None
    disabled_devices: DeviceNames | None = None
    create: bool = False
    disable_devices: DeviceNames = ()
    enable_devices: DeviceNames = ()
    list_unchanged: bool = False


class RemoveHost(Strict, frozen=True):
    name: HostName
    force: bool = False


class DeviceAmounts(Result):
    slots: int
    cores: int
    memory_mb: int


class DeviceView(Result):
    id: str
    model: str
    healthy: bool
    enabled: bool
    size: DeviceAmounts
    used: DeviceAmounts


class HostView(Result):
    name: str
    up: bool
    enabled: bool
    reason: str | None
    zone: str | None
    cell: str | None
    rack: str | None
    traits: list[str]
    labels: dict[str, str]
    capacity: dict[str, int]
    used: dict[str, int]
    instance_count: int
    io_ops: int
    failed_builds: int
    tags: list[str]
    devices: list[DeviceView]
    disabled_devices: list[str]
    numa_nodes: list[NumaNodeView] = []


class HostPage(Result, omit_defaults=True):
    hosts: list[HostView]
    next: str | None = None


class ListClaims(Strict, frozen=True):
    """Lists by host, whole hosts at a time, until `limit` is reached. A caller must name a `project`."""

    host: HostName | None = None
    project: Name | None = None
    group: Name | None = None
    unlisted: bool = False
    after: Text | None = None
    limit: PageSize = 1_000
    instance: Name | None = None


class ClaimView(Result):
    """`state` is claimed, listed, source or destination."""

    instance: str
    host: str
    state: str
    claimed_at: float | None
    project: str | None
    group: str | None
    resources: dict[str, int]
    pools: tuple[PoolUse, ...]
    devices: tuple[DeviceUse, ...]
    numa: tuple[NumaUse, ...] = ()
    reservation: str | None = None
    # None unless the instance is preemptible.
    priority: int | None = None
    # The claims that wait for it to stop.
    preempted_by: tuple[str, ...] = ()
    # For the source of a move: whether its host's last report lists it. Otherwise None.
    is_reported: bool | None = None


class ClaimPage(Result, omit_defaults=True):
    claims: list[ClaimView]
    next: str | None = None


class ExportState(Strict, frozen=True):
    after: Text | None = None


class StatePage(Result, omit_defaults=True):
    """Stored records, for planning on a copy of the fleet. `records` is MessagePack."""

    now: float
    records: bytes
    next: str | None = None


class Usage(Result):
    capacity: int
    used: int


class DeviceTotals(Result):
    """The devices of one model. `available` ones are healthy and enabled, on a host that is up and enabled.

    `unused`, `memory_mb` and `cores` cover the available devices.
    """

    total: int
    unhealthy: int
    available: int
    unused: int
    memory_mb: Usage
    cores: Usage


class Status(Result):
    """`lost` says why the fleet is out of service, if it is. `resources` and `zones` cover up, enabled hosts.

    `duplicated` counts the instances that several hosts report. `duplicates` has the hosts of the first ten.
    """

    fleet: str | None
    lost: str | None
    config_version: int
    hosts: int
    up: int
    disabled: int
    instances: int
    resources: dict[str, Usage]
    pools: dict[str, dict[str, Usage]]
    devices: dict[str, DeviceTotals] = {}
    zones: dict[str, dict[str, Usage]] = {}
    duplicated: int = 0
    duplicates: dict[str, list[str]] = {}
