"""Which hosts can receive a running guest from a given host."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import NamedTuple

import numpy as np

from steelyard.engine.api import FleetView, Mask

_ARCHITECTURE_ALIASES = {"amd64": "x86_64", "x86": "x86_64", "arm64": "aarch64"}
_VENDOR_TRAIT_PREFIXES = {
    "intel": ("HW_CPU_X86_INTEL_", "HW_CPU_X86_VMX"),
    "amd": ("HW_CPU_X86_AMD_", "HW_CPU_X86_SVM", "HW_CPU_AMD_"),
}


class Incompatibility(NamedTuple):
    """The hosts in `mask` differ from the source. If `is_live_only`, a cold move can still use them."""

    reason: str
    mask: Mask
    is_live_only: bool


class _Platform(NamedTuple):
    """An empty `architecture` or `vendor`, or a `hypervisor_version` of 0, is unknown and matches any."""

    architecture: str = ""
    vendor: str = ""
    features: frozenset[str] = frozenset()
    hypervisor_version: int = 0
    device_models: frozenset[str] = frozenset()


class CompatibilityIndex:
    def __init__(self, view: FleetView) -> None:
        code_by_platform = {_Platform(): 0}
        self._model_by_device: dict[tuple[int, str], str] = {}
        models_by_row: dict[int, frozenset[str]] = {}
        for row in np.flatnonzero(view.has_devices).tolist():
            if (host := view.get_host(row)) and (spec := host.spec):
                models_by_row[row] = frozenset(device.model for device in spec.devices)
                self._model_by_device |= {(row, device.id): device.model for device in spec.devices}

        @cache
        def get_code(
            traits: frozenset[str], labels: tuple[str, str], version: int, models: frozenset[str]
        ) -> int:
            platform = _Platform(*_parse_cpu(sorted(traits), *labels), version, models)
            return code_by_platform.setdefault(platform, len(code_by_platform))

        self._codes = np.array(
            [
                get_code(
                    view.get_traits(row),
                    _get_cpu_labels(view.get_labels(row)),
                    version,
                    models_by_row.get(row, frozenset()),
                )
                for row, version in enumerate(view.hypervisor_versions.astype(int).tolist())
            ],
            np.intp,
        )
        self._platforms = list(code_by_platform)
        self.device_models = frozenset(self._model_by_device.values())
        self.list_incompatibilities = cache(self._list_incompatibilities)

    def get_platform_code(self, row: int) -> int:
        """Return a number that is equal for hosts with the same CPU, hypervisor version and GPU models."""
        return self._codes.item(row)

    def get_device_model(self, row: int, device_id: str) -> str:
        return self._model_by_device.get((row, device_id), "")

    def _list_incompatibilities(self, platform_code: int, models: frozenset[str]) -> list[Incompatibility]:
        """Return the rules that exclude some host, for a guest that uses devices of `models`."""
        source = self._platforms[platform_code]
        rules: list[tuple[str, Callable[[_Platform], bool], bool]] = [
            (
                "have another CPU architecture",
                lambda other: _is_different(source.architecture, other.architecture),
                False,
            ),
            (
                f"lack GPU model {' and '.join(sorted(models))}",
                lambda other: bool(models - other.device_models),
                False,
            ),
            ("have another CPU vendor", lambda other: _is_different(source.vendor, other.vendor), True),
            ("lack CPU features of the source", lambda other: bool(source.features - other.features), True),
            (
                "have an older hypervisor",
                lambda other: 0 < other.hypervisor_version < source.hypervisor_version,
                True,
            ),
        ]
        return [
            Incompatibility(reason, mask, is_live_only)
            for reason, predicate, is_live_only in rules
            if (mask := np.fromiter(map(predicate, self._platforms), bool)[self._codes]).any()
        ]


def _is_different(source_value: str, other_value: str) -> bool:
    return bool(source_value and other_value) and source_value != other_value


def _get_cpu_labels(labels: Mapping[str, str]) -> tuple[str, str]:
    return labels.get("cpu_arch") or labels.get("kubernetes.io/arch", ""), labels.get("cpu_vendor", "")


def _parse_cpu(traits: list[str], architecture: str, vendor: str) -> tuple[str, str, frozenset[str]]:
    """Return the architecture, vendor and features. Labels take precedence over os-traits names."""
    features = frozenset(trait for trait in traits if trait.startswith("HW_CPU_")) - {"HW_CPU_HYPERTHREADING"}
    candidates = [
        architecture,
        *(trait.removeprefix("HW_ARCH_") for trait in traits if trait.startswith("HW_ARCH_")),
        *(name for name in ("X86", "AARCH64") for trait in features if trait.startswith(f"HW_CPU_{name}_")),
    ]
    architecture = next(filter(None, candidates), "").lower()
    vendor = vendor.lower()
    for name, prefixes in _VENDOR_TRAIT_PREFIXES.items():
        if name in vendor or (not vendor and any(trait.startswith(prefixes) for trait in features)):
            vendor = name
    return _ARCHITECTURE_ALIASES.get(architecture, architecture), vendor, features
