"""The one config document of a fleet. The engine checks what needs more than types."""

import re
from collections import Counter
from typing import Annotated, Any, Literal

from msgspec import Meta, field

from steelyard.messages import limits
from steelyard.messages.base import (
    Amount,
    HostNames,
    Name,
    Number,
    ResourceClass,
    Resources,
    Strict,
    Text,
    Traits,
)
from steelyard.messages.devices import DeviceEntries, DeviceHostPolicy, DevicePolicy, parse_device_weights
from steelyard.messages.numa import NumaRequest
from steelyard.messages.placing import PoolKind, Strategy
from steelyard.messages.reports import Inventory

NonNegative = Annotated[float, Meta(ge=0, le=1e18)]
Seconds = Annotated[float, Meta(gt=0, le=1e9)]
QuotaLimits = Annotated[dict[Name, Amount], Meta(max_length=limits.CLASSES_PER_ITEM)]
Items = Meta(max_length=limits.CONFIG_ITEMS)


class FilterScheduler(Strict, frozen=True):
    """A multiplier that is left out takes its weigher's default."""

    weight_classes: Traits | Text | None = None
    ram_weight_multiplier: Number | None = None
    cpu_weight_multiplier: Number | None = None
    disk_weight_multiplier: Number | None = None
    io_ops_weight_multiplier: Number | None = None
    num_instances_weight_multiplier: Number | None = None
    pci_weight_multiplier: NonNegative | None = None
    soft_affinity_weight_multiplier: NonNegative | None = None
    soft_anti_affinity_weight_multiplier: NonNegative | None = None
    cross_cell_move_weight_multiplier: Number | None = None
    build_failure_weight_multiplier: Number | None = None
    hypervisor_version_weight_multiplier: Number | None = None
    tag_weight_multiplier: Number | None = None
    device_weight_multiplier: Number | None = None
    fragmentation_weight_multiplier: Number | None = None
    host_subset_size: Annotated[int, Meta(ge=-limits.AMOUNT, le=limits.AMOUNT)] = 1
    pci_policy: Literal["best_fit", "spread"] = "best_fit"
    weigh_by: Literal["amount", "share"] = "amount"
    max_instances_per_host: Amount | None = None
    max_io_ops_per_host: Amount | None = None


class Metrics(Strict, frozen=True):
    weight_multiplier: Number | None = None
    weight_setting: Text = ""
    required: bool = True
    weight_of_unavailable: Number = -10000.0


class Scheduler(Strict, frozen=True):
    scoring: Literal["default", "nova"] = "default"
    packing: Literal["none", "defrag"] = "none"
    max_attempts: Annotated[int, Meta(ge=1, le=100)] = 3
    host_down_after_s: Seconds = 60.0
    claim_ttl_s: Seconds = 600.0
    build_failure_window_s: Seconds = 1800.0
    enable_new_hosts: bool = True


class Aggregate(Strict, frozen=True):
    """Hosts whose `<weigher>_weight_multiplier` metadata overrides the fleet's."""

    name: Name
    hosts: HostNames = ()
    metadata: Annotated[dict[Name, Text | Number], Meta(max_length=limits.LABELS)] = {}


class PoolInventory(Inventory, frozen=True, forbid_unknown_fields=True):
    """As a host's inventory, but a misspelt field is an error."""


class Pool(Strict, frozen=True):
    """Storage or a network that several hosts share."""

    name: Name
    kind: PoolKind
    inventory: Annotated[dict[ResourceClass, PoolInventory], Meta(max_length=limits.CLASSES_PER_ITEM)] = {}
    hosts: HostNames = ()
    on_request: bool = False


class Tag(Strict, frozen=True):
    """A label on hosts or pools, held by its members and by the hosts that meet `when`."""

    name: Name
    kind: Literal["host", "storage", "network"] = "host"
    default: Literal["prefer", "avoid", "exclude", "none"] = "none"
    members: HostNames = ()
    when: str | None = None
    on_request: bool = False
    enabled: bool = True


class Policy(Strict, frozen=True):
    """Gives a tag a strategy for the requests that meet `when`."""

    name: Name
    tag: Name
    strategy: Strategy
    when: str = "true"
    priority: Annotated[int, Meta(ge=-limits.AMOUNT, le=limits.AMOUNT)] = 0
    enabled: bool = True


class Devices(Strict, frozen=True):
    policy: DevicePolicy = "defrag"
    host_policy: DeviceHostPolicy = "binpack"
    weights: Text = "slot=1,core=1,memory=1"

    def __post_init__(self) -> None:
        parse_device_weights(self.weights, "weights")


class Flavor(Strict, frozen=True):
    """A named size, for the command line and planning."""

    name: Name
    resources: Resources
    required_traits: Traits = ()
    forbidden_traits: Traits = ()
    devices: DeviceEntries = ()
    numa: NumaRequest | None = None

    def apply_defaults(self, fields: dict[str, Any]) -> dict[str, Any]:
        """The fields of an Ask, with the flavor's values as defaults."""
        return fields | {
            "resources": self.resources | (fields.get("resources") or {}),
            "labels": {"flavor": self.name} | (fields.get("labels") or {}),
            "required_traits": (*self.required_traits, *(fields.get("required_traits") or ())) or None,
            "forbidden_traits": (*self.forbidden_traits, *(fields.get("forbidden_traits") or ())) or None,
            "devices": fields.get("devices") or self.devices or None,
            "numa": self.numa if fields.get("numa") is None else fields["numa"],
        }


class Quota(Strict, frozen=True):
    """A key of `limits` is a resource class, `instances`, `preemptible_instances` or `device_memory_mb`."""

    project: Name
    limits: QuotaLimits

    def __post_init__(self) -> None:
        for key in self.limits:
            if not re.fullmatch("[A-Z][A-Z0-9_]*|instances|preemptible_instances|device_memory_mb", key):
                raise ValueError(
                    f"limits: {key!r} is not a resource class such as VCPU, nor instances, "
                    "preemptible_instances or device_memory_mb"
                )


class Plugin(Strict, frozen=True):
    """Enables an installed filter or weigher."""

    name: Name
    weight_multiplier: Number | None = None


class Config(Strict, frozen=True):
    filter_scheduler: FilterScheduler = field(default_factory=FilterScheduler)
    metrics: Metrics = field(default_factory=Metrics)
    scheduler: Scheduler = field(default_factory=Scheduler)
    aggregates: Annotated[tuple[Aggregate, ...], Items] = ()
    pools: Annotated[tuple[Pool, ...], Items] = ()
    tags: Annotated[tuple[Tag, ...], Items] = ()
    policies: Annotated[tuple[Policy, ...], Items] = ()
    devices: Devices = field(default_factory=Devices)
    flavors: Annotated[tuple[Flavor, ...], Items] = ()
    plugins: Annotated[tuple[Plugin, ...], Meta(max_length=64)] = ()
    quotas: Annotated[tuple[Quota, ...], Items] = ()

    def __post_init__(self) -> None:
        conditions = [tag.when or "" for tag in self.tags] + [policy.when for policy in self.policies]
        if sum(map(len, conditions)) > limits.TOTAL_CONDITION_CHARACTERS:
            raise ValueError(
                f"when: all conditions may have {limits.TOTAL_CONDITION_CHARACTERS:,} characters"
            )
        for project, count in Counter(quota.project for quota in self.quotas).most_common(1):
            if count > 1:
                raise ValueError(f"quotas: the project {project!r} is listed twice")
        for section in ("aggregates", "pools", "tags", "policies", "flavors", "plugins"):
            seen_names: set[str] = set()
            for item in getattr(self, section):
                if item.name in seen_names:
                    raise ValueError(f"{section}: the name {item.name!r} is used twice")
                seen_names.add(item.name)
