"""ComputeCapabilitiesFilter and ImagePropertiesFilter."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import msgspec

from steelyard.messages.json_depth import decode_json
from steelyard.nova.host_state import ComputeNode, HostState
from steelyard.nova.predicate import HostPredicate, create_predicate
from steelyard.nova.settings import Settings
from steelyard.openstack.extra_specs_ops import (
    VersionTerms,
    matches_extra_spec,
    matches_version,
    parse_version_terms,
)
from steelyard.openstack.request_spec import RequestSpec, UnsupportedFeatureError

# Attributes of Nova's HostState: those that claims change, the node's static ones, and unsupported ones.
_HOST_ATTRIBUTES = {"free_disk_mb", "free_ram_mb", "nodename", "num_instances", "num_io_ops", "vcpus_used"}
_NODE_ATTRIBUTES = set(ComputeNode.__struct_fields__) - {"metrics", "numa_cells", "pci_pools"}
UNSUPPORTED_ATTRIBUTES = {
    "aggregates",
    "instances",
    "limits",
    "metrics",
    "numa_topology",
    "pci_stats",
    "service",
    "updated",
}
_SYNONYMS = {"i386": "i686", "i486": "i686", "i586": "i686", "amd64": "x86_64", "xapi": "xen"}


def iter_capability_predicates(spec: RequestSpec, settings: Settings) -> Iterator[HostPredicate]:
    for key, requirement in spec.flavor.extra_specs.items():
        if key == "hw:maxphysaddr_bits":
            key, requirement = "capabilities:cpu_info:maxphysaddr:bits", f">= {requirement}"
        is_scoped = key.startswith("capabilities:")
        if is_scoped or ":" not in key:
            path = tuple(key.removeprefix("capabilities:").split(":"))
            if path[0] in UNSUPPORTED_ATTRIBUTES:
                raise UnsupportedFeatureError(f"the extra spec {key}")
            yield create_predicate("has_capability", has_capability, path, requirement, is_scoped)


def has_capability(host: HostState, path: tuple[str, ...], requirement: str, is_scoped: bool) -> bool:
    """Compare the attribute at `path` with `requirement`. Unless `is_scoped`, a missing one passes."""
    name, *nested_keys = path
    if (value := get_host_attribute(host, name)) is None and name not in _NODE_ATTRIBUTES:
        value = host.node.stats.get(name)
    if value is None:
        return not is_scoped and name not in _NODE_ATTRIBUTES
    for key in nested_keys:
        value = _get_nested_value(value, key)
    return value is not None and matches_extra_spec(str(value), requirement)


def iter_image_predicates(spec: RequestSpec, settings: Settings) -> Iterator[HostPredicate]:
    image = spec.image_properties
    architecture = image.get("hw_architecture") or settings.default_architecture
    properties = filter(None, (architecture, image.get("img_hv_type"), image.get("hw_vm_mode")))
    # Nova checks the version and the address width only when one of these three is set.
    if required_properties := frozenset(_SYNONYMS.get(value, value) for value in properties):
        version = image.get("img_hv_requested_version")
        yield create_predicate(
            "runs_image", can_run_image, required_properties, parse_version_terms(version) if version else ()
        )
        if bits := image.get("hw_maxphysaddr_bits"):
            yield create_predicate("has_address_bits", has_address_bits, bits)


def can_run_image(host: HostState, required_properties: frozenset[str], version_terms: VersionTerms) -> bool:
    node = host.node
    if (
        node.hypervisor_version
        and version_terms
        and not matches_version(node.hypervisor_version, version_terms)
    ):
        return False
    return any(map(required_properties.issubset, node.supported_instances))


def has_address_bits(host: HostState, min_bits: int) -> bool:
    bits = _get_nested_value(_get_nested_value(host.node.cpu_info, "maxphysaddr"), "bits")
    return not bits or int(bits) >= min_bits


def get_host_attribute(host: HostState, name: str) -> Any:
    """Return the attribute `name` of Nova's HostState, or None."""
    if name in _HOST_ATTRIBUTES:
        return getattr(host, name)
    if name in _NODE_ATTRIBUTES:
        return getattr(host.node, name)
    return host.node.get_statistic(name) if name == "failed_builds" else None


def _get_nested_value(value: Any, key: str) -> Any:
    if isinstance(value, str):
        value = _parse_json(value)
    return value.get(key) if isinstance(value, dict) else None


@lru_cache(maxsize=256)
def _parse_json(text: str) -> Any:
    try:
        return decode_json(text)
    except msgspec.DecodeError:
        return None
