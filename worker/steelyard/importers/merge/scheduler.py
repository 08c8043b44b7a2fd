"""Imports nova.conf's scheduler settings, and reports the filters that the fleet file cannot express."""

from typing import Any

from steelyard.importers.exports import Exports
from steelyard.openstack.nova_conf import (
    BUILT_IN_FILTERS,
    FILTER_LIMITS,
    build_scheduler_config,
    copy_removed_options,
    get_enabled_filters,
    get_enabled_prefilters,
    redact_name,
)

EXTRA_SPECS_FILTER = "AggregateInstanceExtraSpecsFilter"
TENANT_FILTER = "AggregateMultiTenancyIsolation"
FLAVOR_FILTER = "AggregateTypeAffinityFilter"
ISOLATION_PREFILTER = "enable_isolated_aggregate_filtering"
TENANT_PREFILTER = "limit_tenants_to_placement_aggregate"
TENANT_REQUIRED_PREFILTER = "placement_aggregate_required_for_tenants"
# filter: (the aggregate property and option that set its limit, the field that it limits, Nova's default)
AGGREGATE_LIMITS = {
    f"Aggregate{name}": (FILTER_LIMITS[name][0], field, FILTER_LIMITS[name][1])
    for name, field in (("NumInstancesFilter", "instance_count"), ("IoOpsFilter", "io_ops"))
}
# Without nova.conf, a filter is assumed to be enabled if an aggregate has a property with this prefix.
_PROPERTY_PREFIX_BY_FILTER = {
    TENANT_FILTER: "filter_tenant_id",
    FLAVOR_FILTER: "instance_type",
    ISOLATION_PREFILTER: "trait:",
    **{name: key for name, (key, _, _) in AGGREGATE_LIMITS.items()},
}
# The import expresses these, or reports each flavor or server that depends on them.
_HANDLED_FILTERS = {
    *BUILT_IN_FILTERS,
    *FILTER_LIMITS,
    *_PROPERTY_PREFIX_BY_FILTER,
    *(EXTRA_SPECS_FILTER, TENANT_PREFILTER, TENANT_REQUIRED_PREFILTER),
    *("ComputeCapabilitiesFilter", "NUMATopologyFilter", "PciPassthroughFilter"),
    *("SameHostFilter", "DifferentHostFilter"),
    # Placement has replaced these.
    *("CoreFilter", "RamFilter", "DiskFilter", "RetryFilter"),
}
# These pass every host for an ordinary image, so they change no figure.
_IMAGE_FILTERS = {
    "ImagePropertiesFilter",
    "image_metadata_prefilter",
    "query_placement_for_image_type_support",
}


def import_scheduler_config(exports: Exports) -> tuple[dict[str, Any], set[str]]:
    """Return the config's scheduler sections, and the names of the enabled filters and prefilters."""
    if (conf := exports.nova_conf) is None:
        return {}, _detect_filters(exports)
    if upgraded_keys := copy_removed_options(conf):
        exports.notes.add_assumption(
            "nova.conf has [DEFAULT] options that current Nova ignores. They are applied as in old releases",
            *upgraded_keys,
            remedy="If the cloud ignores them, delete them and import again.",
        )
    config, notes = build_scheduler_config(conf)
    for note in notes:
        exports.notes.add_note(note)
    if "metrics" in config:
        config["metrics"]["required"] = False
        exports.notes.add_note(
            "No export contains host metrics, so they are not required and have no weight."
        )
    filters = [*get_enabled_filters(conf), *get_enabled_prefilters(conf)]
    for name in filters:
        if name in _IMAGE_FILTERS:
            exports.notes.add_note("Requests have no image, so these filters do not apply", name)
        elif name not in _HANDLED_FILTERS:
            exports.notes.add_assumption("These filters of nova.conf are ignored", redact_name(name))
    if not exports.aggregates and (names := sorted(_PROPERTY_PREFIX_BY_FILTER.keys() & filters)):
        exports.notes.add_assumption(
            "There is no aggregate list, so these filters are ignored",
            *names,
            remedy="Add `aggregate list --long`.",
        )
    return config, set(filters)


def _detect_filters(exports: Exports) -> set[str]:
    keys = {key for aggregate in exports.aggregates.values() for key in aggregate.properties}
    filters = [
        name
        for name, prefix in _PROPERTY_PREFIX_BY_FILTER.items()
        if any(key.startswith(prefix) for key in keys)
    ]
    if filters:
        exports.notes.add_assumption(
            "There is no nova.conf, so the aggregates' properties are assumed to be enforced by",
            *filters,
            remedy="Add the scheduler's nova.conf.",
        )
    return {EXTRA_SPECS_FILTER, *filters}
