"""Converts the scheduler settings of nova.conf to a Steelyard config."""

import re
from typing import Any

from steelyard.formats.text import prefix_errors
from steelyard.messages.codec import convert_value
from steelyard.messages.config import Config, FilterScheduler
from steelyard.messages.errors import InvalidRequest
from steelyard.openstack.oslo_config import NovaConf

__all__ = ["NovaConf", "build_scheduler_config", "get_enabled_filters"]

_FILTER_SCHEDULER_SECTION = "filter_scheduler"
_DEFAULT_FILTERS = (
    "ComputeFilter",
    "ComputeCapabilitiesFilter",
    "ImagePropertiesFilter",
    "ServerGroupAntiAffinityFilter",
    "ServerGroupAffinityFilter",
)
# The filter that enforces each hard server group policy.
FILTER_BY_GROUP_POLICY = {
    "affinity": "ServerGroupAffinityFilter",
    "anti-affinity": "ServerGroupAntiAffinityFilter",
}
# Filters whose rule the engine always applies.
BUILT_IN_FILTERS = {
    "AllHostsFilter",
    "AvailabilityZoneFilter",
    "ComputeFilter",
    *FILTER_BY_GROUP_POLICY.values(),
}
# filter: (the option that sets its limit, Nova's default)
FILTER_LIMITS = {
    "NumInstancesFilter": ("max_instances_per_host", 50),
    "IoOpsFilter": ("max_io_ops_per_host", 8),
}
# The only filters that Nova runs for a rebuild.
REBUILD_FILTERS = {"ImagePropertiesFilter", "AggregateImagePropertiesIsolation", "IsolatedHostsFilter"}
# Every filter that Nova ships.
NOVA_FILTERS = {
    *_DEFAULT_FILTERS,
    *BUILT_IN_FILTERS,
    *FILTER_LIMITS,
    *REBUILD_FILTERS,
    "AggregateInstanceExtraSpecsFilter",
    "AggregateIoOpsFilter",
    "AggregateMultiTenancyIsolation",
    "AggregateNumInstancesFilter",
    "AggregateTypeAffinityFilter",
    "DifferentHostFilter",
    "JsonFilter",
    "MetricsFilter",
    "NUMATopologyFilter",
    "PciPassthroughFilter",
    "SameHostFilter",
    "SimpleCIDRAffinityFilter",
} - {"AvailabilityZoneFilter"}
_PREFILTERS = (
    "enable_isolated_aggregate_filtering",
    "image_metadata_prefilter",
    "limit_tenants_to_placement_aggregate",
    "placement_aggregate_required_for_tenants",
    "query_placement_for_image_type_support",
    "query_placement_for_routed_network_aggregates",
)
# [DEFAULT] key before the Ocata release: (section, key)
_RENAMED_OPTIONS = {
    "scheduler_default_filters": (_FILTER_SCHEDULER_SECTION, "enabled_filters"),
    "scheduler_weight_classes": (_FILTER_SCHEDULER_SECTION, "weight_classes"),
    "scheduler_host_subset_size": (_FILTER_SCHEDULER_SECTION, "host_subset_size"),
    "scheduler_max_attempts": ("scheduler", "max_attempts"),
}
_NOVA_WEIGHER_PATTERN = re.compile(r"nova\.scheduler\.weights\.(?!image_props\.)\w+\.\w+")
_ALL_WEIGHERS = "nova.scheduler.weights.all_weighers"


def get_enabled_filters(conf: NovaConf) -> list[str]:
    return conf.get_list(_FILTER_SCHEDULER_SECTION, "enabled_filters", _DEFAULT_FILTERS)


def get_enabled_prefilters(conf: NovaConf) -> list[str]:
    return [key for key in _PREFILTERS if conf.get_bool("scheduler", key)]


def copy_removed_options(conf: NovaConf) -> list[str]:
    """Copy the scheduler options that old releases read from [DEFAULT] to their sections, unless set there.

    Returns the old keys that were copied. Current Nova ignores them.
    """
    copied_keys = []
    for old_key in conf.list_keys("DEFAULT"):
        is_moved = old_key in FilterScheduler.__struct_fields__
        section, key = _RENAMED_OPTIONS.get(
            old_key, (_FILTER_SCHEDULER_SECTION, old_key if is_moved else None)
        )
        if key and conf.get_value(section, key) is None:
            conf.copy_option("DEFAULT", old_key, section, key)
            copied_keys.append(old_key)
    return copied_keys


def build_scheduler_config(conf: NovaConf) -> tuple[dict[str, Any], list[str]]:
    """Return a config document, and notes on the weigher settings that it omits."""
    notes: list[str] = []
    filters = get_enabled_filters(conf)
    sections: dict[str, dict[str, Any]] = {
        "scheduler": {
            "scoring": "nova",
            "max_attempts": conf.get_int("scheduler", "max_attempts"),
            "packing": _read_packing(conf),
        },
        _FILTER_SCHEDULER_SECTION: {
            "weight_classes": _read_weight_classes(conf, notes),
            **{
                key: conf.get_float(_FILTER_SCHEDULER_SECTION, key)
                for key in FilterScheduler.__struct_fields__
                if key.endswith("_weight_multiplier")
            },
            "host_subset_size": conf.get_int(_FILTER_SCHEDULER_SECTION, "host_subset_size"),
            **{
                key: conf.get_int(_FILTER_SCHEDULER_SECTION, key, default)
                for name, (key, default) in FILTER_LIMITS.items()
                if name in filters
            },
        },
        "metrics": _read_metrics_config(conf, notes),
    }
    config = {
        name: settings
        for name, section in sections.items()
        if (settings := {key: value for key, value in section.items() if value is not None})
    }
    with prefix_errors("nova.conf"):
        convert_value(config, Config)
    if conf.get_float(_FILTER_SCHEDULER_SECTION, "image_props_weight_multiplier"):
        notes.append("Skipped image_props_weight_multiplier.")
    return config, notes


def _read_packing(conf: NovaConf) -> str | None:
    """Return `[scheduler] packing`, an option of Steelyard's that Nova ignores."""
    packing = conf.get_value("scheduler", "packing") or None
    if packing not in (None, "none", "defrag"):
        raise InvalidRequest("nova.conf: [scheduler] packing must be none or defrag")
    return packing


def _read_weight_classes(conf: NovaConf, notes: list[str]) -> list[str] | None:
    classes = conf.get_list(_FILTER_SCHEDULER_SECTION, "weight_classes", [_ALL_WEIGHERS])
    if unsupported := [
        name for name in classes if name != _ALL_WEIGHERS and not _NOVA_WEIGHER_PATTERN.fullmatch(name)
    ]:
        notes.append(f"Skipped the weighers {', '.join(map(redact_name, unsupported))}.")
    return None if _ALL_WEIGHERS in classes else list(filter(_NOVA_WEIGHER_PATTERN.fullmatch, classes))


def _read_metrics_config(conf: NovaConf, notes: list[str]) -> dict[str, Any]:
    terms = conf.get_list("metrics", "weight_setting")
    valid_terms = [
        term for term in terms if re.fullmatch(r"[\w.]+ *= *[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", term)
    ]
    if len(valid_terms) < len(terms):
        notes.append("Skipped terms of [metrics] weight_setting that are not `name=ratio`.")
    if not valid_terms:
        return {}
    return {
        "weight_setting": ", ".join(valid_terms),
        "weight_multiplier": conf.get_float("metrics", "weight_multiplier"),
        "required": conf.get_bool("metrics", "required", True),
        "weight_of_unavailable": conf.get_float("metrics", "weight_of_unavailable"),
    }


def redact_name(name: str) -> str:
    """Hide `name` unless it is an identifier: an accidentally indented line may contain a password."""
    return name if re.fullmatch(r"[\w.]+", name) else "(not a valid name)"
