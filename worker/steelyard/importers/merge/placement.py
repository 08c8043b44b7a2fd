"""Builds a host from each tree of resource providers. GPUs are child providers, not hosts."""

import re
from collections import defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from steelyard.importers.exports import Datastore, Exports, Host, Provider, ProviderResources, to_custom_class
from steelyard.importers.notes import ImportNotes
from steelyard.messages.base import normalize_host_name
from steelyard.messages.reports import Inventory
from steelyard.openstack.request_spec import RequestGroup

SHARING_TRAIT = "MISC_SHARES_VIA_AGGREGATE"
_PCI_ADDRESS_PATTERN = re.compile(r"_[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]$", re.IGNORECASE)


def build_placement_hosts(exports: Exports) -> list[Host]:
    """Return the compute hosts, and add the providers of shared storage to `exports.datastores`."""
    inventories, usages, traits, aggregates = (
        _index_by_provider(exports.inventories, exports),
        _index_by_provider(exports.provider_usages, exports),
        _index_by_provider(exports.provider_traits, exports),
        _index_by_provider(exports.provider_aggregates, exports),
    )
    trees: dict[str, list[ProviderResources]] = defaultdict(list)
    for provider in dict.fromkeys([*inventories, *traits]):
        usage = usages.get(provider, {})
        inventory = {
            name: replace(amounts, used=usage.get(name, 0))
            for name, amounts in inventories.get(provider, {}).items()
        }
        if inventory and not usage:
            exports.notes.add_assumption(
                "No file gives the usage, so only listed servers count on",
                provider.name,
                remedy="Add the providers' usages.",
            )
        trees[provider.root].append(
            ProviderResources(provider.name, inventory, frozenset(traits.get(provider, ())))
        )
    for uuid, provider in exports.providers.items():
        if provider.root != uuid and provider.root in trees and provider not in inventories:
            exports.notes.add_note("No inventory was given for the child providers", provider.name)

    hosts = []
    for root, providers in trees.items():
        provider = exports.providers[root]
        resources = dict.fromkeys(name for item in providers for name in item.inventory)
        inventory = {name: _sum_inventories(providers, name) for name in resources}
        if "MEMORY_MB" in inventory or normalize_host_name(provider.name) in exports.hypervisors:
            host_traits = [trait for item in providers for trait in item.traits]
            hosts.append(Host(provider.name, inventory, traits=host_traits, providers=providers))
        elif "DISK_GB" in inventory and (shared_uuids := set(aggregates.get(provider, ()))):
            members = [
                other.name
                for other, uuids in aggregates.items()
                if other != provider and shared_uuids & set(uuids)
            ]
            exports.datastores[provider.name] = Datastore(members, inventory["DISK_GB"])
        elif "DISK_GB" in inventory:
            exports.notes.add_assumption(
                "Skipped providers of shared storage whose hosts are unknown",
                provider.name,
                remedy="Add `resource provider aggregate list` for each provider.",
            )
        else:
            exports.notes.add_note("Skipped providers that are not compute hosts", provider.name)
    return hosts


class TypedResources:
    """Expresses a trait that only some of a host's providers of a class have, such as a vGPU type.

    The matching providers' inventory becomes an additional class, which is requested along with the original.
    """

    def __init__(self, hosts: list[Host], notes: ImportNotes) -> None:
        self._hosts, self._notes = hosts, notes
        self._providers_by_class: dict[str, dict[str, set[str]]] = defaultdict(dict)
        self._class_cache: dict[
            tuple[str, frozenset[str], frozenset[str]], tuple[str | None, frozenset[str]]
        ] = {}

    def resolve_group(self, group: RequestGroup) -> tuple[dict[str, int], set[str]]:
        """Return the additional amounts that `group` requests, and the forbidden traits that they enforce."""
        amounts, enforced_traits = {}, set[str]()
        for resource, amount in group.resources.items():
            key = resource, frozenset(group.required_traits), frozenset(group.forbidden_traits)
            if key not in self._class_cache:
                self._class_cache[key] = self._add_class(*key)
            name, forbidden_traits = self._class_cache[key]
            if name:
                amounts[name] = amount
                enforced_traits |= forbidden_traits
        return amounts, enforced_traits

    def _add_class(
        self, resource: str, required: frozenset[str], forbidden: frozenset[str]
    ) -> tuple[str | None, frozenset[str]]:
        distinguishing_traits: set[str] = set()
        for host in self._hosts if required or forbidden else ():
            if trait_sets := [
                provider.traits for provider in host.providers if resource in provider.inventory
            ]:
                distinguishing_traits |= frozenset.union(*trait_sets) - frozenset.intersection(*trait_sets)
        required, forbidden = required & distinguishing_traits, forbidden & distinguishing_traits
        if not (required or forbidden):
            return None, forbidden
        terms = [f"WITH_{trait}" for trait in sorted(required)] + [
            f"WITHOUT_{trait}" for trait in sorted(forbidden)
        ]
        name = to_custom_class("_".join([resource, *terms]).replace("_CUSTOM_", "_"))
        matches = {
            host.name: [
                provider
                for provider in host.providers
                if resource in provider.inventory
                and required <= provider.traits
                and forbidden.isdisjoint(provider.traits)
            ]
            for host in self._hosts
        }
        provider_names = {provider.name for providers in matches.values() for provider in providers}
        for other_name, other_providers in self._providers_by_class[resource].items():
            if other_providers == provider_names:
                return other_name, forbidden
            if other_providers & provider_names:
                self._notes.add_assumption(
                    "Some providers serve two classes, which are counted separately",
                    f"{name} and {other_name}",
                    resources=[name, other_name],
                )
        self._providers_by_class[resource][name] = provider_names
        for host in self._hosts:
            if matches[host.name]:
                host.inventory[name] = _sum_inventories(matches[host.name], resource)
        return name, forbidden


def _index_by_provider[T](items_by_file: dict[str, T], exports: Exports) -> dict[Provider, T]:
    providers_by_key = {
        provider.name.lower(): provider for provider in exports.providers.values()
    } | exports.providers
    items_by_provider = {}
    for key, item in items_by_file.items():
        if key in providers_by_key and providers_by_key[key].root in exports.providers:
            items_by_provider[providers_by_key[key]] = item
        else:
            exports.notes.add_note(
                "Skipped files that are not named for a provider in `resource provider list`", key
            )
    return items_by_provider


def _sum_inventories(providers: Iterable[ProviderResources], resource: str) -> Inventory:
    inventories = {
        provider.name: provider.inventory[resource]
        for provider in providers
        if resource in provider.inventory
    }
    if len(inventories) == 1:
        return next(iter(inventories.values()))
    # An instance's amount comes from one provider, except that Nova requests PCI devices one at a time.
    is_pci = all(map(_PCI_ADDRESS_PATTERN.search, inventories))
    return Inventory(
        sum(inventory.capacity for inventory in inventories.values()),
        used=sum(inventory.used for inventory in inventories.values()),
        max_unit=None if is_pci else max(inventory.effective_max_unit for inventory in inventories.values()),
    )
