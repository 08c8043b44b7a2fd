"""The configs that a simulation compares, as overrides of the fleet's config."""

from collections.abc import Mapping
from typing import Any

from steelyard.messages.config import Config

CURRENT_CONFIG_NAME = "current"
_PACKING_WEIGHERS = ("ram", "cpu", "disk")


def merge_config(document: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `document` with each setting of `overrides` applied. A list is replaced whole."""
    merged = dict(document)
    for section, value in overrides.items():
        merged[section] = merged.get(section, {}) | value if isinstance(value, dict) else value
    return merged


def list_changes(document: Mapping[str, Any], overrides: Mapping[str, Any]) -> list[str]:
    """Return one line for each setting or list that `overrides` changes in `document`."""
    changes = []
    for section, value in overrides.items():
        if isinstance(value, dict):
            old_values = document.get(section, {})
            changes += [
                f"{section}.{key}: {old_values.get(key, 'default')} -> {new_value}"
                for key, new_value in value.items()
                if new_value != old_values.get(key)
            ]
        elif value != document.get(section, []):
            changes.append(f"{section}: replaced by {', '.join(item['name'] for item in value) or 'nothing'}")
    return changes


def build_default_configs(config: Config) -> dict[str, dict[str, Any]]:
    """Return the overrides for each standard placement policy that the fleet does not use."""
    current_policy = "pack" if (config.filter_scheduler.ram_weight_multiplier or 0) < 0 else "spread"
    reset = {}
    if config.scheduler.packing == "defrag":
        current_policy, reset = "defrag", {"scheduler": {"packing": "none"}}
    configs: dict[str, dict[str, Any]] = {
        policy: {
            "filter_scheduler": {f"{name}_weight_multiplier": sign for name in _PACKING_WEIGHERS},
            **reset,
        }
        for policy, sign in (("spread", 1.0), ("pack", -1.0))
    }
    configs["defrag"] = {"scheduler": {"packing": "defrag"}}
    del configs[current_policy]
    return configs
