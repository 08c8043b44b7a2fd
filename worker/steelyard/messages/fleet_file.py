"""A whole fleet in one file, for use without servers."""

from steelyard.messages.admin import ConfigDocument
from steelyard.messages.admission import CreateReservation
from steelyard.messages.base import (
    DeviceNames,
    HostName,
    Name,
    Positive,
    ResourceClass,
    Resources,
    Strict,
    Text,
)
from steelyard.messages.numa import NumaUse
from steelyard.messages.placing import Ask, Group
from steelyard.messages.reports import DeviceUses, HostReport, PoolUses


class FleetHost(HostReport, frozen=True, forbid_unknown_fields=True):
    """A host's report, with what only an operator or a clock could say about it."""

    up: bool = True
    enabled: bool | None = None
    reason: Text | None = None
    disabled_devices: DeviceNames = ()


class FleetGroup(Group, frozen=True):
    """The policy of a server group that instances name. Without `project` it applies in every project."""

    project: Name | None = None
    display_name: Text | None = None


class Assumption(Strict, frozen=True):
    """A guess or an ignored constraint, which plans print beside the figures that depend on it.

    It affects figures that involve one of `resources` or `flavors`, or all figures if both are empty.
    """

    text: Text
    resources: tuple[ResourceClass, ...] = ()
    flavors: tuple[Name, ...] = ()


class FleetBlocks(Strict, frozen=True):
    """`count` equal blocks of a reservation on one host, with what each holds there."""

    host: HostName
    count: Positive
    resources: Resources
    pool_by_class: dict[ResourceClass, Name] | None = None
    pools: PoolUses = ()
    devices: DeviceUses = ()
    numa: tuple[NumaUse, ...] = ()


class FleetReservation(CreateReservation, frozen=True):
    """Without `blocks` it is placed on the free capacity. `instances` are the ids that use `blocks`."""

    blocks: tuple[FleetBlocks, ...] | None = None
    instances: tuple[Name, ...] = ()


class FleetFile(Strict, frozen=True):
    config: ConfigDocument = {}
    hosts: tuple[FleetHost, ...] = ()
    groups: tuple[FleetGroup, ...] = ()
    assumptions: tuple[Assumption, ...] = ()
    # By instance id: what it requested when it was placed, which its moves keep.
    requests: dict[Name, Ask] = {}
    # Loaded in order, after the hosts' instances.
    reservations: tuple[FleetReservation, ...] = ()
