"""The requests of callers, and their responses."""

from typing import Annotated, Literal

from msgspec import Meta

from steelyard.messages import limits
from steelyard.messages.base import HostNames, Labels, Name, Positive, Resources, Result, Strict, Text, Traits
from steelyard.messages.devices import DeviceEntries, DeviceHostPolicy, DevicePolicy, parse_device_weights
from steelyard.messages.numa import NumaRequest, NumaUse
from steelyard.messages.rejections import Rejection
from steelyard.messages.reports import DeviceUse, PoolUse

Strategy = Literal["prefer", "avoid", "exclude", "require"]
PoolKind = Literal["storage", "network"]
GroupPolicy = Literal["affinity", "anti-affinity", "soft-affinity", "soft-anti-affinity"]
Scope = Literal["host", "rack", "zone"]
InstanceIds = Annotated[tuple[Name, ...], Meta(max_length=limits.INSTANCES_PER_REQUEST)]


class Group(Strict, frozen=True):
    """A server group, named within its project."""

    name: Name
    policy: GroupPolicy
    scope: Scope = "host"
    max_members: Positive = 1


class PoolEntry(Strict, frozen=True):
    """Resources that a single pool of this kind must provide."""

    kind: PoolKind
    resources: Resources
    name: Name | None = None


class Ask(Strict, frozen=True, kw_only=True):
    """What each instance needs. A claim stores it, and a move keeps the fields that it does not override."""

    resources: Resources | None = None
    project: Name | None = None
    zone: Name | None = None
    labels: Labels | None = None
    required_traits: Traits | None = None
    forbidden_traits: Traits | None = None
    any_traits: Annotated[tuple[Traits, ...], Meta(max_length=limits.LABELS)] | None = None
    group: Group | None = None
    tags: Annotated[dict[Name, Strategy], Meta(max_length=limits.LABELS)] | None = None
    pools: Annotated[tuple[PoolEntry, ...], Meta(max_length=limits.POOL_ENTRIES)] | None = None
    devices: DeviceEntries | None = None
    init_devices: DeviceEntries | None = None
    device_policy: DevicePolicy | None = None
    device_host_policy: DeviceHostPolicy | None = None
    device_weights: Text | None = None
    numa: NumaRequest | None = None
    preemptible: bool | None = None
    priority: Annotated[int, Meta(ge=-limits.AMOUNT, le=limits.AMOUNT)] | None = None

    def __post_init__(self) -> None:
        if self.device_weights is not None:
            parse_device_weights(self.device_weights)


class Search(Ask, frozen=True, kw_only=True):
    """An ask, with the options that apply to this call only."""

    # One of the config's flavors, which gives defaults for the ask.
    flavor: Name | None = None
    force_hosts: HostNames = ()
    ignore_hosts: HostNames = ()
    allow_same_host: bool = False
    allow_cross_cell: bool = False
    dry_run: bool = False
    reservation: Name | None = None
    preempt: bool = False


class Capacity(Search, frozen=True, kw_only=True):
    """Count how many instances of this ask fit now."""

    def __post_init__(self) -> None:
        Ask.__post_init__(self)
        if self.resources is None and self.flavor is None:
            raise ValueError("resources: required, unless there is a flavor")


class SelectDestinations(Search, frozen=True, kw_only=True):
    """Choose and claim a host for each instance: all of them, or none."""

    instances: Annotated[tuple[Name, ...], Meta(min_length=1, max_length=limits.INSTANCES_PER_REQUEST)]
    move: bool = False
    # If no host is valid or a quota is exceeded, wait for capacity this long, within the message's lifetime.
    wait_s: Annotated[float, Meta(ge=0, le=3_600)] = 0

    def __post_init__(self) -> None:
        Ask.__post_init__(self)
        if len(self.instances) > 1 and len(set(self.instances)) < len(self.instances):
            raise ValueError("instances: an id is listed twice")
        if self.move and len(self.instances) > limits.MOVES_PER_REQUEST:
            raise ValueError(f"instances: a request may move {limits.MOVES_PER_REQUEST:,} at most")
        if self.resources is None and self.flavor is None and not self.move:
            raise ValueError("resources: required, unless there is a flavor or move is true")


class Explain(SelectDestinations, frozen=True, kw_only=True):
    """Rank the hosts for the first instance, and claim nothing."""

    limit: Annotated[int, Meta(ge=0, le=limits.HOSTS)] = 100


class Release(Strict, frozen=True):
    instances: InstanceIds
    list_unchanged: bool = False


class FinishMove(Strict, frozen=True):
    """End the move of `instance`, or those of all `instances` in one transaction."""

    instance: Name | None = None
    keep: Literal["source", "destination"] | None = None
    instances: InstanceIds = ()
    list_unchanged: bool = False

    def __post_init__(self) -> None:
        if self.keep is None:
            raise ValueError("keep: required")
        if (self.instance is None) == (not self.instances):
            raise ValueError("instance: give either it or instances")


class Selection(Result):
    instance: str
    host: str
    cell: str | None
    zone: str | None
    weight: float
    resources: dict[str, int]
    pools: tuple[PoolUse, ...]
    devices: tuple[DeviceUse, ...]
    alternates: list[str]
    numa: tuple[NumaUse, ...] = ()
    # The instances to stop and release before this one starts.
    preempted: tuple[str, ...] = ()


class Selections(Result):
    selections: list[Selection]


class DeviceScore(Result):
    """A device that could serve the first entry. `chosen` ones would be claimed."""

    id: str
    model: str
    score: float
    chosen: bool


class RankedHost(Result):
    """`weights` holds each weigher's score; `notes` names the tags, policies and group behind them."""

    host: str
    weight: float
    weights: dict[str, float]
    notes: list[str] = []
    pools: tuple[PoolUse, ...] = ()
    devices: list[DeviceScore] = []
    numa: tuple[NumaUse, ...] = ()
    preempted: tuple[str, ...] = ()


class Explanation(Result):
    ranked: list[RankedHost]
    rejected: dict[str, int]
    valid: int = 0
    rejections: list[Rejection] = []


class Count(Result):
    """`limited_by` is the main bottleneck, or `pools`, or the kind of rejection that leaves no host."""

    count: int
    limited_by: str | None = None
    # True if more than `count` may fit: the count depends on the order of placement, or reached a limit.
    is_lower_bound: bool = False
    # The limits whose increase would raise `count`; if no single one would, all that are tied.
    bottlenecks: list[str] = []


class Done(Result, omit_defaults=True):
    """The call succeeded. With `list_unchanged`, `unchanged` has the names on which it had no effect."""

    unchanged: tuple[str, ...] = ()
