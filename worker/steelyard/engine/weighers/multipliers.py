"""Resolves the enabled weighers and each host's multipliers from the config."""

import math
from typing import NamedTuple

import numpy as np

from steelyard.engine.state.columns import Column
from steelyard.engine.state.host_table import HostTable
from steelyard.engine.weighers import WEIGHERS
from steelyard.engine.weighers.base import Weigher
from steelyard.engine.weighers.fragmentation import FRAGMENTATION
from steelyard.messages.base import normalize_host_name
from steelyard.messages.config import Config
from steelyard.messages.errors import InvalidRequest

_SUFFIX = "_weight_multiplier"
_NON_NEGATIVE_KEYS = {f"{name}{_SUFFIX}" for name in ("pci", "soft_affinity", "soft_anti_affinity")}


class Multiplier(NamedTuple):
    weigher: Weigher
    fleet_default: float
    # By host key: the lowest that the host's aggregates set.
    overrides: dict[str, float]

    def resolve_for_hosts(self, hosts: HostTable) -> float | Column | None:
        """Return a column, a scalar if no host has an override, or None if all multipliers are 0."""
        overrides_by_row = {
            hosts.row_by_key[key]: value for key, value in self.overrides.items() if key in hosts.row_by_key
        }
        if not overrides_by_row:
            return self.fleet_default or None
        column = np.full(hosts.size, self.fleet_default)
        column[list(overrides_by_row)] = list(overrides_by_row.values())
        return column if column[hosts.known].any() else None


def build_multipliers(config: Config, plugin_multipliers: dict[Weigher, float]) -> list[Multiplier]:
    fleet_defaults = {
        weigher: _get_fleet_multiplier(weigher, config)
        for weigher in _list_enabled_weighers(config)
        if weigher is not FRAGMENTATION or config.scheduler.packing == "defrag"
    } | plugin_multipliers
    overrides = _parse_aggregate_overrides(
        config, {f"{weigher.name}{_SUFFIX}" for weigher in (*WEIGHERS, *plugin_multipliers)}
    )
    return [
        Multiplier(weigher, value, overrides[weigher.name + _SUFFIX])
        for weigher, value in fleet_defaults.items()
    ]


def _get_fleet_multiplier(weigher: Weigher, config: Config) -> float:
    configured: float | None = getattr(config.filter_scheduler, weigher.name + _SUFFIX, None)
    if weigher.name == "metrics":
        configured = config.metrics.weight_multiplier
    if configured is None and config.scheduler.scoring == "nova":
        configured = weigher.nova_multiplier
    return weigher.multiplier if configured is None else float(configured)


def _list_enabled_weighers(config: Config) -> list[Weigher]:
    weight_classes = config.filter_scheduler.weight_classes
    if weight_classes is None:
        return list(WEIGHERS)
    weighers_by_name = {weigher.name: {weigher} for weigher in WEIGHERS}
    weighers_by_name |= {weigher.nova_class: {weigher} for weigher in WEIGHERS if weigher.nova_class}
    weighers_by_name["all_weighers"] = set(WEIGHERS)
    enabled_weighers = {weigher for weigher in WEIGHERS if weigher.nova_class is None}
    for class_path in filter(
        None, map(str.strip, weight_classes.split(",") if isinstance(weight_classes, str) else weight_classes)
    ):
        name = (
            class_path.rpartition(".")[2] if class_path.startswith("nova.scheduler.weights.") else class_path
        )
        if name not in weighers_by_name:
            names = ", ".join(weigher.name for weigher in WEIGHERS)
            raise InvalidRequest(f"filter_scheduler.weight_classes: {class_path!r} is none of {names}")
        enabled_weighers |= weighers_by_name[name]
    return [weigher for weigher in WEIGHERS if weigher in enabled_weighers]


def _parse_aggregate_overrides(config: Config, keys: set[str]) -> dict[str, dict[str, float]]:
    overrides: dict[str, dict[str, float]] = {key: {} for key in keys}
    for aggregate in config.aggregates:
        for key, text in aggregate.metadata.items():
            path = f"aggregates.{aggregate.name}.metadata.{key}"
            if key not in keys:
                # Other keys are site-specific metadata, but one like this is a misspelled multiplier.
                if "_weight_mul" in key and key != "image_props" + _SUFFIX:
                    raise InvalidRequest(f"{path}: no weigher has this key")
                continue
            value = _parse_multiplier(path, text, min_value=0 if key in _NON_NEGATIVE_KEYS else -1e18)
            for host in map(normalize_host_name, aggregate.hosts):
                overrides[key][host] = min(value, overrides[key].get(host, math.inf))
    return overrides


def _parse_multiplier(path: str, text: str | float, min_value: float) -> float:
    try:
        if min_value <= float(text) <= 1e18:
            return float(text)
    except ValueError:
        pass
    raise InvalidRequest(f"{path}: expected a number{'' if min_value else ', not negative'}, got {text!r}")
