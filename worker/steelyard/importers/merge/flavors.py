"""Converts Nova's flavors to config entries, and computes what each server holds."""

import re
from collections import Counter
from collections.abc import Collection
from typing import Any

import msgspec
from msgspec.structs import replace

from steelyard.importers.exports import Exports, Host, Server, to_custom_class
from steelyard.importers.merge.aggregates import AggregateMembers, split_property_values
from steelyard.importers.merge.numa import TOPOLOGY_REMEDY
from steelyard.importers.merge.placement import TypedResources
from steelyard.importers.merge.scheduler import EXTRA_SPECS_FILTER
from steelyard.messages.errors import InvalidRequest
from steelyard.messages.json_depth import decode_json
from steelyard.openstack.extra_specs_ops import matches_extra_spec
from steelyard.openstack.flavors import FlavorRequirements, translate_flavor
from steelyard.openstack.request_spec import Flavor, RequestGroup

_AGGREGATE_SCOPE = "aggregate_instance_extra_specs:"
_STANDARD_PCI_CLASSES = {"PCI_DEVICE", "PGPU", "SRIOV_NET_VF", "VGPU"}


class _PciAlias(msgspec.Struct):
    name: str
    vendor_id: str = ""
    product_id: str = ""
    resource_class: str = ""
    traits: str = ""


class FlavorResolver:
    """`config` has the flavors' config entries by name. Adds to `hosts` the traits and classes they need."""

    def __init__(
        self,
        exports: Exports,
        hosts: list[Host],
        members: AggregateMembers,
        filters: Collection[str],
        *,
        has_datastores: bool,
    ) -> None:
        self._exports, self._notes, self._members = exports, exports.notes, members
        self._hosts = hosts
        self._has_extra_specs_filter = EXTRA_SPECS_FILTER in filters
        self._resource_classes = {resource for host in hosts for resource in host.inventory}
        if has_datastores or not hosts:
            self._resource_classes.add("DISK_GB")
        self._host_traits = {trait for host in hosts for trait in host.traits}
        self._has_pcpu_inventory = "PCPU" in self._resource_classes or not hosts
        self._aggregate_keys = {
            key for aggregate in exports.aggregates.values() for key in aggregate.properties
        }
        self._typed_resources = TypedResources(hosts, exports.notes)
        self._pci_aliases = _parse_pci_aliases(exports)
        self._aggregate_traits: set[str] = set()
        self._resources_cache: dict[tuple[bytes | str, bool], dict[str, int] | None] = {}
        entries = {name: self._build_entry(name, flavor) for name, flavor in sorted(exports.flavors.items())}
        self.config = {name: entry for name, entry in entries.items() if entry}
        if hosts:
            self._note_unmet_requirements(hosts)

    def find_flavor_name(self, reference: str | None) -> str | None:
        """Return the name of the flavor that `reference` gives by name, by id or as `name (id)`."""
        text = reference or ""
        name = (
            text
            if text in self.config
            else self._exports.flavor_names_by_id.get(text, text.rpartition(" (")[0])
        )
        return name if name in self.config else None

    def get_server_resources(self, server: Server, flavor_name: str | None) -> dict[str, int] | None:
        """Return what `server` holds, or None if its flavor is unknown."""
        if (flavor := server.embedded_flavor or self._exports.flavors.get(flavor_name or "")) is None:
            return None
        key = (
            msgspec.json.encode(flavor) if server.embedded_flavor else flavor_name or "",
            server.is_volume_backed,
        )
        if key not in self._resources_cache:
            requirements = self._translate_flavor(flavor, is_volume_backed=server.is_volume_backed)
            self._resources_cache[key] = requirements.resources if requirements else None
        return self._resources_cache[key]

    def _build_entry(self, name: str, flavor: Flavor) -> dict[str, Any] | None:
        if (requirements := self._translate_flavor(flavor)) is None:
            return None
        ignored_specs = list(requirements.untranslated_specs)
        if flavor.extra_specs.get("group_policy") == "isolate":
            ignored_specs.append("group_policy")
        for key in ignored_specs:
            self._notes.add_assumption(f"The import ignores {key[:80]} of", name, flavors=[name])
        traits = {
            "required_traits": requirements.required_traits | self._apply_aggregate_specs(name, flavor),
            "forbidden_traits": requirements.forbidden_traits,
        }
        trait_fields = {field: sorted(names) for field, names in traits.items() if names}
        entry = {"name": name, "resources": requirements.resources, **trait_fields}
        if requirements.numa is not None and self._should_keep_numa(name, requirements.numa):
            # `isolate_emulator` adds its own PCPU to the request.
            cpu_amounts = {
                key: amount for key, amount in requirements.numa_resources.items() if key == "PCPU"
            }
            entry |= {"resources": requirements.resources | cpu_amounts, "numa": requirements.numa}
        return entry

    def _should_keep_numa(self, name: str, numa: dict[str, Any]) -> bool:
        """Return whether flavor `name` keeps its `numa`, and note any missing host topologies."""
        has_topologies = any(host.numa_cells for host in self._hosts) or not self._hosts
        fits_any_topology = (
            numa["nodes"] == 1
            and numa.get("page_size") in (None, "small", "any")
            and "thread_policy" not in numa
        )
        if self._exports.options.ignore_numa or (fits_any_topology and not has_topologies):
            self._notes.add_assumption(
                "NUMA nodes are ignored, so the capacity is an upper bound for",
                name,
                remedy=TOPOLOGY_REMEDY,
                flavors=[name],
            )
            return False
        if not all(host.numa_cells for host in self._hosts):
            self._notes.add_assumption(
                "Hosts whose NUMA topology no file gives cannot serve",
                name,
                remedy=f"{TOPOLOGY_REMEDY} For an upper bound, import with --ignore-numa.",
                flavors=[name],
            )
        return True

    def _translate_flavor(
        self, flavor: Flavor, *, is_volume_backed: bool = False
    ) -> FlavorRequirements | None:
        """Return the requirements of `flavor` and its PCI aliases, or None, with a note, if invalid."""
        try:
            requirements = translate_flavor(
                replace(flavor, extra_specs={"group_policy": "none"} | flavor.extra_specs),
                is_bfv=is_volume_backed,
                host_traits=self._host_traits,
                has_pcpu_inventory=self._has_pcpu_inventory,
            )
            alias_groups = self._build_alias_groups(flavor)
        except InvalidRequest as error:
            self._notes.add_note(
                f"Skipped flavors with an invalid or unsupported extra spec ({error})", flavor.name or ""
            )
            return None
        resources = Counter(requirements.resources)
        for group in alias_groups:
            resources.update(group.resources)
            requirements.required_traits.update(group.required_traits)
            requirements.forbidden_traits.update(group.forbidden_traits)
        for group in (*requirements.groups, *alias_groups):
            typed_amounts, covered_traits = self._typed_resources.resolve_group(group)
            resources.update(typed_amounts)
            requirements.forbidden_traits.difference_update(covered_traits)
        if "DISK_GB" not in self._resource_classes and resources.pop("DISK_GB", 0):
            name = flavor.name or "unnamed"
            self._notes.add_assumption(
                "No file gives the hosts' disks, so flavors and servers request none.",
                remedy="Add Placement's inventories.",
                flavors=[name],
            )
        return requirements._replace(resources=dict(resources))

    def _build_alias_groups(self, flavor: Flavor) -> list[RequestGroup]:
        groups = []
        for request in filter(None, flavor.extra_specs.get("pci_passthrough:alias", "").split(",")):
            name, _, count = (part.strip() for part in request.partition(":"))
            if not re.fullmatch(r"[0-9]{1,9}", count):
                raise InvalidRequest("pci_passthrough:alias is not a list of `name:count`")
            if name not in self._pci_aliases:
                self._notes.add_assumption(
                    "No nova.conf defines the PCI aliases",
                    name,
                    remedy="Add the API's nova.conf.",
                    flavors=[flavor.name or name],
                )
            alias = self._pci_aliases.get(name) or _PciAlias(name, resource_class=f"PCI_{name}")
            resource = alias.resource_class.upper() or f"PCI_{alias.vendor_id}_{alias.product_id}"
            traits = split_property_values(alias.traits)
            groups.append(
                RequestGroup(
                    resources={
                        resource if resource in _STANDARD_PCI_CLASSES else to_custom_class(resource): int(
                            count
                        )
                    },
                    required_traits={self._normalize_trait(trait) for trait in traits if trait[0] != "!"},
                    forbidden_traits={
                        self._normalize_trait(trait[1:]) for trait in traits if trait[0] == "!"
                    },
                )
            )
        return groups

    def _normalize_trait(self, name: str) -> str:
        """Nova prefixes an alias's trait with CUSTOM_, unless it is a standard one."""
        return name.upper() if name.upper() in self._host_traits else to_custom_class(name)

    def _apply_aggregate_specs(self, name: str, flavor: Flavor) -> set[str]:
        """Return a trait for each spec that the aggregate filter checks, and give it to matching hosts."""
        traits = set()
        for spec_key, requirement in flavor.extra_specs.items() if self._has_extra_specs_filter else ():
            key, is_scoped = spec_key.removeprefix(_AGGREGATE_SCOPE), spec_key.startswith(_AGGREGATE_SCOPE)
            if not is_scoped and (":" in key or key == "group_policy"):
                continue
            # If the filter were enabled, a key that no aggregate has would make the flavor unusable.
            if not (is_scoped or self._exports.nova_conf or key in self._aggregate_keys):
                self._notes.add_note(
                    f"No nova.conf enables {EXTRA_SPECS_FILTER}, so these extra specs are ignored", key
                )
            elif not self._exports.aggregates:
                self._notes.add_assumption(
                    f"There is no aggregate list, so {EXTRA_SPECS_FILTER} is ignored for",
                    name,
                    remedy="Add `aggregate list --long`.",
                    flavors=[name],
                )
            else:
                traits.add(self._add_aggregate_trait(key, requirement))
        if traits and not self._exports.nova_conf:
            self._notes.add_assumption(
                f"There is no nova.conf, so {EXTRA_SPECS_FILTER} is assumed to apply to",
                name,
                remedy="Add the scheduler's nova.conf.",
                flavors=[name],
            )
        return traits

    def _add_aggregate_trait(self, key: str, requirement: str) -> str:
        trait = f"aggregate:{key}={requirement}"
        if trait not in self._aggregate_traits:
            self._aggregate_traits.add(trait)
            for name, aggregate in self._exports.aggregates.items():
                values = split_property_values(aggregate.properties.get(key, ""))
                if any(matches_extra_spec(value, requirement) for value in values):
                    for host in self._members[name]:
                        host.traits.append(trait)
        return trait

    def _note_unmet_requirements(self, hosts: list[Host]) -> None:
        available = self._resource_classes.union(
            *(host.traits for host in hosts), *(host.inventory for host in hosts)
        )
        for name, entry in self.config.items():
            required_traits = entry.get("required_traits", ())
            for requirement in sorted({*entry["resources"], *required_traits} - available):
                item = f"{name} ({requirement})"
                if requirement.startswith("aggregate:"):
                    self._notes.add_note(f"No aggregate satisfies {EXTRA_SPECS_FILTER} for", item)
                elif requirement in required_traits and self._exports.provider_traits:
                    self._notes.add_note("No host has a trait that these flavors require", item)
                else:
                    self._notes.add_assumption(
                        "No imported host has what these flavors require, so they fit nowhere",
                        item,
                        remedy="Add Placement's inventories and traits; PCI needs report_in_placement.",
                        flavors=[name],
                    )
            if entry.get("forbidden_traits") and not self._exports.provider_traits:
                self._notes.add_assumption(
                    "There are no trait lists, so no host has a trait forbidden by",
                    name,
                    remedy="Add Placement's traits.",
                    flavors=[name],
                )


def _parse_pci_aliases(exports: Exports) -> dict[str, _PciAlias]:
    aliases = {}
    for text in exports.nova_conf.get_all_values("pci", "alias") if exports.nova_conf else ():
        try:
            alias = decode_json(text, _PciAlias)
        except msgspec.DecodeError:
            exports.notes.add_note("Skipped a [pci] alias that is not a JSON object with a name.")
        else:
            aliases[alias.name.strip()] = alias
    return aliases
