"""The agent's settings, from a file and from options."""

import socket
from typing import Annotated, Any

from msgspec import Meta, field

from steelyard.messages import limits
from steelyard.messages.base import Amount, HostName, Labels, Name, ResourceClass, Strict, Text, Traits
from steelyard.messages.codec import convert_value
from steelyard.messages.errors import InvalidRequest
from steelyard.util.cpu_lists import format_cpu_list, parse_cpu_list

MEASURED_CLASSES = ("VCPU", "MEMORY_MB", "DISK_GB", "SRIOV_NET_VF")


class InventorySettings(Strict, frozen=True):
    """Overrides of the measured inventory."""

    total: Amount | None = None
    reserved: Amount | None = None
    allocation_ratio: Annotated[float, Meta(ge=0, le=10_000)] | None = None
    max_unit: Amount | None = None


class Settings(Strict, frozen=True):
    name: HostName = field(default_factory=socket.gethostname)
    zone: Name | None = None
    cell: Name | None = None
    rack: Name | None = None
    traits: Traits = ()
    labels: Labels = {}
    inventory: Annotated[
        dict[ResourceClass, InventorySettings],
        Meta(max_length=limits.CLASSES_PER_ITEM - len(MEASURED_CLASSES)),
    ] = {}
    disk_path: Text = "/"
    libvirt: Name | None = None
    cpu_shared_set: Text | int = ""
    cpu_dedicated_set: Text | int = ""

    def __post_init__(self) -> None:
        if common_cpus := self.shared_cpus & self.dedicated_cpus:
            raise ValueError(f"cpu_shared_set and cpu_dedicated_set both have {format_cpu_list(common_cpus)}")

    @property
    def shared_cpus(self) -> frozenset[int]:
        return _parse_cpu_set(self.cpu_shared_set, "cpu_shared_set")

    @property
    def dedicated_cpus(self) -> frozenset[int]:
        return _parse_cpu_set(self.cpu_dedicated_set, "cpu_dedicated_set")

    @property
    def has_unknown_dedicated_cpus(self) -> bool:
        """Whether `inventory` has a PCPU total without a `cpu_dedicated_set`."""
        return not self.dedicated_cpus and bool(self.inventory.get("PCPU", InventorySettings()).total)


def build_settings(document: Any, flags: dict[str, Any]) -> Settings:
    """Return the settings in `document`, overridden by `flags`."""
    settings = convert_value(_merge_config({} if document is None else document, flags), Settings)
    for resource_class, overrides in settings.inventory.items():
        is_measured = resource_class in MEASURED_CLASSES or (
            resource_class == "PCPU" and settings.dedicated_cpus
        )
        if overrides.total is None and not is_measured:
            raise InvalidRequest(
                f"inventory.{resource_class} needs a total: the agent measures {', '.join(MEASURED_CLASSES)}"
            )
    return settings


def _parse_cpu_set(value: str | int, key: str) -> frozenset[int]:
    try:
        cpus = parse_cpu_list(str(value))
    except ValueError as error:
        raise ValueError(f"{key} {error}") from None
    if value != "" and not cpus:
        raise ValueError(f"{key} selects no CPU")
    return cpus


def _merge_config(base: Any, override: Any) -> Any:
    """Merge mappings and concatenate lists. A mistyped `base` is returned for validation to report."""
    if override is None:
        return base
    if isinstance(override, dict):
        if not isinstance(base, dict):
            return override if base is None else base
        return base | {
            key: _merge_config(base.get(key), value) for key, value in override.items() if value is not None
        }
    if isinstance(override, list) and base is not None:
        return base + override if isinstance(base, list) else base
    return override
