"""The scheduling options of nova.conf."""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from steelyard.openstack.nova_conf import FILTER_LIMITS, NovaConf, build_scheduler_config, get_enabled_filters

IMAGE_WEIGHER = "ImagePropertiesWeigher"
_FILTER_SECTION = "filter_scheduler"


@dataclass(frozen=True)
class Settings:
    # A config document for the engine.
    weigher_config: dict[str, Any]
    filters: tuple[str, ...]
    alternate_count: int
    default_zone: str
    service_down_time_s: int
    initial_allocation_ratios: dict[str, float]
    required_metrics: frozenset[str]
    max_instances: int
    max_io_ops: int
    default_architecture: str | None
    image_isolation_prefix: str
    isolated_hosts: frozenset[str]
    isolated_images: frozenset[str]
    restrict_isolated_hosts: bool
    limit_tenants: bool
    require_tenant_aggregate: bool
    isolate_aggregates: bool
    match_image_type: bool
    match_image_devices: bool
    match_routed_networks: bool
    allows_pcpu_fallback: bool
    packs_numa_cells: bool
    image_weight_multiplier: float
    image_property_weights: dict[str, float]

    @classmethod
    def from_conf(cls, conf: NovaConf) -> Self:
        weigher_config = build_scheduler_config(conf)[0]
        for limit, _ in FILTER_LIMITS.values():
            # Predicates apply these limits, which forced hosts skip and aggregates override.
            weigher_config.get(_FILTER_SECTION, {}).pop(limit, None)
        namespace = conf.get_value(_FILTER_SECTION, "aggregate_image_properties_isolation_namespace")
        separator = conf.get_value(_FILTER_SECTION, "aggregate_image_properties_isolation_separator", ".")
        terms = conf.get_list("metrics", "weight_setting")
        return cls(
            weigher_config=weigher_config,
            filters=tuple(get_enabled_filters(conf)),
            alternate_count=weigher_config["scheduler"].get("max_attempts", 3) - 1,
            default_zone=conf.get_value("DEFAULT", "default_availability_zone") or "nova",
            service_down_time_s=_get_service_down_time_s(conf),
            initial_allocation_ratios={
                resource: conf.get_float("DEFAULT", f"{resource}_allocation_ratio")
                or conf.get_float("DEFAULT", f"initial_{resource}_allocation_ratio")
                or default
                for resource, default in (("cpu", 4.0), ("ram", 1.0), ("disk", 1.0))
            },
            required_metrics=frozenset(term.partition("=")[0].strip() for term in terms),
            max_instances=_get_int_option(conf, _FILTER_SECTION, *FILTER_LIMITS["NumInstancesFilter"]),
            max_io_ops=_get_int_option(conf, _FILTER_SECTION, *FILTER_LIMITS["IoOpsFilter"]),
            default_architecture=conf.get_value(_FILTER_SECTION, "image_properties_default_architecture"),
            image_isolation_prefix=f"{namespace}{separator}" if namespace else "",
            isolated_hosts=frozenset(conf.get_list(_FILTER_SECTION, "isolated_hosts")),
            isolated_images=frozenset(conf.get_list(_FILTER_SECTION, "isolated_images")),
            restrict_isolated_hosts=conf.get_bool(
                _FILTER_SECTION, "restrict_isolated_hosts_to_isolated_images", True
            ),
            limit_tenants=conf.get_bool("scheduler", "limit_tenants_to_placement_aggregate"),
            require_tenant_aggregate=conf.get_bool("scheduler", "placement_aggregate_required_for_tenants"),
            isolate_aggregates=conf.get_bool("scheduler", "enable_isolated_aggregate_filtering"),
            match_image_type=conf.get_bool("scheduler", "query_placement_for_image_type_support"),
            match_image_devices=conf.get_bool("scheduler", "image_metadata_prefilter"),
            match_routed_networks=conf.get_bool("scheduler", "query_placement_for_routed_network_aggregates"),
            allows_pcpu_fallback=not conf.get_bool("workarounds", "disable_fallback_pcpu_query"),
            packs_numa_cells=conf.get_bool("compute", "packing_host_numa_cells_allocation_strategy"),
            image_weight_multiplier=_get_image_weight_multiplier(conf),
            image_property_weights=_parse_weight_terms(
                conf.get_list(_FILTER_SECTION, "image_props_weight_setting")
            ),
        )


def _get_image_weight_multiplier(conf: NovaConf) -> float:
    """Return the multiplier of ImagePropertiesWeigher, or 0 if `weight_classes` omits it."""
    paths = conf.get_list(_FILTER_SECTION, "weight_classes", ["all_weighers"])
    is_enabled = any(path.endswith(("all_weighers", IMAGE_WEIGHER)) for path in paths)
    return is_enabled * (conf.get_float(_FILTER_SECTION, "image_props_weight_multiplier") or 0.0)


def _parse_weight_terms(terms: list[str]) -> dict[str, float]:
    """Parse `name=weight` terms. Like Nova, skip the malformed ones."""
    weights = {}
    for name, _, text in (term.partition("=") for term in terms):
        with suppress(ValueError):
            if name and math.isfinite(weight := float(text)):
                weights[name] = weight
    return weights


def _get_int_option(conf: NovaConf, section: str, key: str, default: int) -> int:
    value = conf.get_int(section, key)
    return default if value is None else value


def _get_service_down_time_s(conf: NovaConf) -> int:
    """Return `service_down_time`, raised as in Nova if it does not exceed `report_interval`."""
    down_time_s, report_interval_s = (
        _get_int_option(conf, "DEFAULT", "service_down_time", 60),
        _get_int_option(conf, "DEFAULT", "report_interval", 10),
    )
    return down_time_s if down_time_s > report_interval_s else int(report_interval_s * 2.5)
