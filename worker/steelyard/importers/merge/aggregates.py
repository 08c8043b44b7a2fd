"""Converts aggregates to zones, weight overrides, tags and policies."""

import math
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from steelyard.importers.exports import Exports, Host
from steelyard.importers.merge import scheduler
from steelyard.messages import limits
from steelyard.messages.config import FilterScheduler

ConfigEntries = list[dict[str, Any]]
AggregateMembers = dict[str, list[Host]]

_MULTIPLIER_KEYS = {
    "metrics_weight_multiplier",
    *(key for key in FilterScheduler.__struct_fields__ if key.endswith("_weight_multiplier")),
}
_NON_NEGATIVE_PREFIXES = ("pci_", "soft_")
_TENANT_KEY_PREFIX = "filter_tenant_id"
_PROJECT_FIELD, _FLAVOR_FIELD = "request.project", "request.labels.flavor"


def split_property_values(text: str) -> set[str]:
    """Nova parses an aggregate's property as a comma-separated list."""
    return {value.strip() for value in text.split(",")} - {""}


def build_aggregate_config(exports: Exports, members: AggregateMembers) -> ConfigEntries:
    """Set the zones of `members`, and return the config entries of the aggregates that set multipliers."""
    config = []
    for name, aggregate in exports.aggregates.items():
        for host in members[name]:
            host.zone = host.zone or aggregate.zone
        metadata = {}
        for key, text in aggregate.properties.items():
            if key in _MULTIPLIER_KEYS and (multiplier := _parse_min_multiplier(key, text)) is not None:
                metadata[key] = multiplier
            elif key.endswith("_weight_multiplier"):
                exports.notes.add_note("Skipped unsupported or invalid multipliers", f"{key} of {name}")
        if metadata:
            config.append(
                {"name": name, "hosts": sorted({host.name for host in members[name]}), "metadata": metadata}
            )
    return config


class AggregateRules:
    """`tags` and `policies` enforce what the enabled `filters` do with the aggregates' properties."""

    def __init__(
        self,
        exports: Exports,
        hosts: list[Host],
        members: AggregateMembers,
        filters: Collection[str],
        flavors: Mapping[str, dict[str, Any]],
    ) -> None:
        self._exports, self._members = exports, members
        self.tags: ConfigEntries = []
        self.policies: ConfigEntries = []
        if scheduler.TENANT_FILTER in filters:
            for name in self._add_allowlists("", "projects", _TENANT_KEY_PREFIX, _PROJECT_FIELD):
                exports.notes.add_note("Only requests with a matching --project may use the aggregates", name)
        if scheduler.FLAVOR_FILTER in filters:
            self._add_allowlists("instance_type:", "flavors", "instance_type", _FLAVOR_FIELD)
        if scheduler.ISOLATION_PREFILTER in filters:
            self._add_isolated_aggregates(flavors)
        if scheduler.TENANT_PREFILTER in filters and exports.aggregates:
            self._add_tenant_limits(is_required=scheduler.TENANT_REQUIRED_PREFILTER in filters)
        for name, (key, field, default_limit) in scheduler.AGGREGATE_LIMITS.items():
            if name in filters:
                self._add_host_limits(hosts, key, field, default_limit)

    def _add_allowlists(self, tag_prefix: str, noun: str, key_prefix: str, field: str) -> list[str]:
        """Restrict each host to the values of `field` that its aggregates list. Returns those aggregates."""
        allowed_values = {
            name: values for name in self._members if (values := self._get_values(name, key_prefix))
        }
        aggregates_by_host: dict[str, set[str]] = defaultdict(set)
        for name in allowed_values:
            for host in self._members[name]:
                aggregates_by_host[host.name].add(name)
        for names, host_names in _group_keys_by_value(aggregates_by_host).items():
            condition = _format_membership(field, set().union(*(allowed_values[name] for name in names)))
            self._add_rule(
                tag_prefix + "+".join(names), noun, {"members": host_names}, f"!({condition})", "exclude"
            )
        return list(allowed_values)

    def _add_isolated_aggregates(self, flavors: Mapping[str, dict[str, Any]]) -> None:
        """An aggregate with `trait:X=required` serves only the flavors that require all such traits."""
        for name, aggregate in self._exports.aggregates.items():
            traits = {
                key.removeprefix("trait:")
                for key, value in aggregate.properties.items()
                if key.startswith("trait:") and value == "required"
            }
            if traits and self._members[name]:
                allowed = [
                    flavor
                    for flavor, entry in flavors.items()
                    if traits.issubset(entry.get("required_traits", ()))
                ]
                tag_fields = {"members": self._list_host_names([name])}
                self._add_rule(
                    f"isolated:{name}",
                    "flavors",
                    tag_fields,
                    f"!({_format_membership(_FLAVOR_FIELD, allowed)})",
                    "exclude",
                )
                self._exports.notes.add_note(
                    "Only a --flavor that requires their traits may use the isolated aggregates", name
                )

    def _add_tenant_limits(self, *, is_required: bool) -> None:
        """Confine a project to the aggregates that name it. This prefilter does not split at commas."""
        aggregates_by_project: dict[str, set[str]] = defaultdict(set)
        for name, aggregate in self._exports.aggregates.items():
            for key, project in aggregate.properties.items():
                if key.startswith(_TENANT_KEY_PREFIX):
                    aggregates_by_project[project].add(name)
        for names, projects in _group_keys_by_value(aggregates_by_project).items():
            tag_fields = {"members": self._list_host_names(names)}
            self._add_rule(
                f"tenant:{'+'.join(names)}",
                "projects",
                tag_fields,
                _format_membership(_PROJECT_FIELD, projects),
                "require",
            )
        if is_required:
            condition = f"!({_format_membership(_PROJECT_FIELD, aggregates_by_project)})"
            self._add_rule("no-tenant-aggregate", "projects", {"when": "true"}, condition, "exclude")
            self._exports.notes.add_note("Only a --project that has an aggregate can be placed.")

    def _add_host_limits(self, hosts: list[Host], key: str, field: str, default_limit: int) -> None:
        """Label each host with its aggregates' lowest `key`, and exclude it once `field` reaches that."""
        conf = self._exports.nova_conf
        limits_by_host: dict[str, list[int]] = defaultdict(list)
        for name, members in self._members.items():
            values = [
                int(text) for text in self._get_values(name, key) if text.isdecimal() and len(text) < 10
            ]
            for host in members:
                limits_by_host[host.name] += values
        global_limit = (conf and conf.get_int("filter_scheduler", key)) or default_limit
        for host in hosts:
            host.labels[key] = str(min(limits_by_host[host.name], default=global_limit))
        for limit in sorted({int(host.labels[key]) for host in hosts}):
            condition = f"host.labels.{key} == '{limit}' && host.{field} >= {limit}"
            self.tags.append({"name": f"{key}={limit}", "default": "exclude", "when": condition})

    def _add_rule(
        self, tag: str, noun: str, tag_fields: dict[str, Any], condition: str, strategy: str
    ) -> None:
        if len(tag) > (max_length := limits.NAME_LENGTH - 20):
            tag = f"{tag[:max_length]}~{zlib.crc32(tag.encode()):08x}"
        self.tags.append({"name": tag, **tag_fields})
        self.policies.append({"name": f"{tag}-{noun}", "when": condition, "tag": tag, "strategy": strategy})

    def _get_values(self, aggregate_name: str, key_prefix: str) -> set[str]:
        properties = self._exports.aggregates[aggregate_name].properties
        return {
            value
            for key, text in properties.items()
            if key.startswith(key_prefix)
            for value in split_property_values(text)
        }

    def _list_host_names(self, aggregate_names: Iterable[str]) -> list[str]:
        return sorted({host.name for name in aggregate_names for host in self._members[name]})


def _group_keys_by_value(sets_by_key: Mapping[str, set[str]]) -> dict[tuple[str, ...], list[str]]:
    """Group the keys that have equal sets."""
    keys_by_set: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for key in sorted(sets_by_key):
        keys_by_set[tuple(sorted(sets_by_key[key]))].append(key)
    return keys_by_set


def _parse_min_multiplier(key: str, text: str) -> float | None:
    try:
        min_multiplier = min(map(float, split_property_values(text)))
    except ValueError:
        return None
    return (
        min_multiplier
        if math.isfinite(min_multiplier)
        and (min_multiplier >= 0 or not key.startswith(_NON_NEGATIVE_PREFIXES))
        else None
    )


def _format_membership(field: str, values: Collection[str]) -> str:
    return f"{field} in [{', '.join(map(_format_string_literal, sorted(values)))}]" if values else "false"


def _format_string_literal(text: str) -> str:
    return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"
