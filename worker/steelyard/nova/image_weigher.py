"""ImagePropertiesWeigher: weighs a host by the instances on it that share the request's image properties."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from steelyard.openstack.request_spec import is_true

# Nova reads these older names of a property too.
_CURRENT_NAMES = {
    "architecture": "hw_architecture",
    "auto_disk_config": "hw_auto_disk_config",
    "hypervisor_type": "img_hv_type",
    "hypervisor_version_requires": "img_hv_requested_version",
    "owner_id": "img_owner_id",
    "vm_mode": "hw_vm_mode",
    "vmware_ostype": "os_distro",
}
# Matches the keys of `instance_system_metadata` that hold image properties.
METADATA_KEY_PATTERN = f"^image_(hw_|img_|os_|({'|'.join(_CURRENT_NAMES)})$)"


class ImagePropertyIndex:
    """Instance counts by image property, value and service host."""

    def __init__(self) -> None:
        self._counts: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
        self._properties_by_host: dict[str, set[tuple[str, str]]] = defaultdict(set)

    def replace_counts(self, host_names: Iterable[str], rows: Iterable[tuple[str, str, str, int]]) -> None:
        """Replace the counts of `host_names` with `rows` of (host, metadata key, value, instance count)."""
        for host_name in host_names:
            for name, value in self._properties_by_host.pop(host_name, ()):
                del self._counts[name][value][host_name]
                if not self._counts[name][value]:
                    del self._counts[name][value]
        for host_name, key, value, instance_count in rows:
            name = key.removeprefix("image_")
            name = _CURRENT_NAMES.get(name, name)
            self._counts[name][value][host_name] += instance_count
            self._properties_by_host[host_name].add((name, value))

    def compute_raw_weights(
        self, properties: Mapping[str, Any], property_weights: Mapping[str, float]
    ) -> dict[str, float]:
        """Return the raw weight by service host. If `property_weights` is empty, each property weighs 1."""
        weights: dict[str, float] = defaultdict(float)
        for name, requested in properties.items():
            property_weight = property_weights.get(name, 0.0) if property_weights else 1.0
            counts_by_value = self._counts.get(name, {})
            if isinstance(requested, bool):
                matches = [counts for value, counts in counts_by_value.items() if is_true(value) == requested]
            else:
                matches = [counts_by_value.get(str(requested), Counter())]
            for counts in matches:
                for host_name, instance_count in counts.items():
                    weights[host_name] += property_weight * instance_count
        return weights
