"""Instances as the planners see them. Constraints that a host does not report are inferred conservatively."""

from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

from steelyard.engine.api import Instance, is_pci_class
from steelyard.messages.config import Flavor
from steelyard.messages.placing import Ask, Group, GroupPolicy
from steelyard.messages.reports import ListedInstance
from steelyard.planning.snapshot import Snapshot

# The key of `assumed_policies` that matches every group.
ANY_GROUP = ""
# A project and a group name.
type GroupKey = tuple[str | None, str]

_MOVE_OVERHEAD_GB = 64
_EMPTY_LISTING = ListedInstance("unlisted")


class HostedInstance(NamedTuple):
    """An instance on host `row`. `ask` is None if it was adopted or imported.

    `listing` is its entry in the host's last report. `group_rule` is inferred if `is_policy_unknown`.
    """

    id: str
    record: Instance
    row: int
    ask: Ask | None
    listing: ListedInstance
    group_rule: Group | None
    is_policy_unknown: bool
    # The GiB of memory and local disk that a move copies, plus a fixed overhead.
    transfer_cost: float

    @property
    def resources(self) -> dict[str, int]:
        return self.record.allocations[0].resources

    @property
    def reservation(self) -> str | None:
        return self.record.allocations[0].reservation

    @property
    def group_key(self) -> GroupKey | None:
        return (self.record.project, self.record.group) if self.record.group else None

    @property
    def flavor(self) -> str | None:
        return self.listing.flavor or ((self.ask and self.ask.labels) or {}).get("flavor")

    @property
    def has_hard_affinity(self) -> bool:
        return self.group_rule is not None and self.group_rule.policy == "affinity"

    @property
    def cold_reason(self) -> str | None:
        """Why it cannot be live-migrated, or None if it can."""
        if self.record.allocations[0].devices or any(map(is_pci_class, self.resources)):
            return "passthrough devices"
        return "pinned CPUs" if "PCPU" in self.resources else None


class InstanceResolver:
    def __init__(self, snapshot: Snapshot, assumed_policies: Mapping[str, GroupPolicy]) -> None:
        """`assumed_policies` gives, by group name, the policy to use where none is known."""
        self._view, self._assumed_policies = snapshot.view, assumed_policies
        self._declared_rules = {
            (group.project, group.name): Group(group.name, group.policy, group.scope, group.max_members)
            for group in snapshot.groups
        }
        self.display_names = {group.name: group.display_name for group in snapshot.groups}
        self._flavors_by_name = {flavor.name: flavor for flavor in self._view.config.flavors}
        self._flavors_by_size: dict[frozenset[tuple[str, int]], list[Flavor]] = defaultdict(list)
        for flavor in self._view.config.flavors:
            self._flavors_by_size[_build_size_key(flavor.resources)].append(flavor)
        self._group_rules: dict[GroupKey, tuple[Group, bool]] = {}

    def list_instances(self, row: int) -> list[HostedInstance]:
        """Return every instance with an allocation on host `row`, even if its primary host is another."""
        listings, instances = {listing.id: listing for listing in self._view.get_listing(row)}, []
        for instance_id, record in self._view.list_host_instances(row):
            ask = record.decode_ask()
            rule, is_unknown = _get_requested_rule(record, ask), False
            if record.group and rule is None:
                rule, is_unknown = self.resolve_group_rule((record.project, record.group))
            primary_row = self._view.get_row(record.allocations[0].host)
            listing = listings.get(instance_id, _EMPTY_LISTING)
            amounts = self._view.split_pool_resources(record.allocations[0])[0]
            cost = _MOVE_OVERHEAD_GB + amounts.get("MEMORY_MB", 0) / 1024 + amounts.get("DISK_GB", 0)
            instances.append(
                HostedInstance(instance_id, record, primary_row, ask, listing, rule, is_unknown, cost)
            )
        return instances

    def resolve_group_rule(self, key: GroupKey) -> tuple[Group, bool]:
        """Return a group's rule, and whether it is only inferred from the members' current hosts."""
        if key not in self._group_rules:
            self._group_rules[key] = self._find_group_rule(key)
        return self._group_rules[key]

    def build_request_fields(self, instance: HostedInstance, keep_zone: bool | None) -> dict[str, Any]:
        """Return the Ask fields that a move must add to those that the engine has stored.

        With `keep_zone` None, an instance keeps its zone if it may be pinned to it.
        """
        fields: dict[str, Any] = {}
        if instance.listing.pinned_zone:
            fields["zone"] = instance.listing.pinned_zone
        if keep_zone or (keep_zone is None and is_zone_pin_unknown(instance)):
            fields.setdefault("zone", self._view.get_zone(instance.row))
        if instance.ask is None:
            flavors = self._find_flavors(instance)
            for name in ("required_traits", "forbidden_traits"):
                fields[name] = tuple(sorted({trait for flavor in flavors for trait in getattr(flavor, name)}))
            if instance.listing.flavor:
                fields["labels"] = {"flavor": instance.listing.flavor}
        return {name: value for name, value in fields.items() if value}

    @cached_property
    def requested_rules(self) -> dict[GroupKey, Group | None]:
        """Every group that has members, with the rule that one of them was placed with, if any."""
        rules: dict[GroupKey, Group | None] = {}
        for _, record in self._view.iter_instances() if self._view.has_groups else ():
            if record.group and not rules.get(key := (record.project, record.group)):
                rules[key] = _get_requested_rule(record, record.decode_ask())
        return rules

    def _find_group_rule(self, key: GroupKey) -> tuple[Group, bool]:
        name, declared_rules = key[1], self._declared_rules
        requested_rule = self._view.get_stored_group(*key) or self.requested_rules.get(key)
        if rule := requested_rule or declared_rules.get(key, declared_rules.get((None, name))):
            return rule, False
        if policy := self._assumed_policies.get(name, self._assumed_policies.get(ANY_GROUP)):
            return Group(name, policy), False
        member_counts = self._view.get_group_member_counts(*key)
        max_members = max(member_counts.values())
        if len(member_counts) == 1 and max_members > 1:
            return Group(name, "affinity"), True
        return Group(name, "anti-affinity", max_members=max_members), True

    def _find_flavors(self, instance: HostedInstance) -> list[Flavor]:
        """Return the flavor that its host reports, or else each flavor of its size that matches its host."""
        if flavor := self._flavors_by_name.get(instance.listing.flavor or ""):
            return [flavor]
        host_traits = self._view.get_traits(instance.row)
        return [
            flavor
            for flavor in self._flavors_by_size.get(_build_size_key(instance.resources), ())
            if host_traits.issuperset(flavor.required_traits)
            and host_traits.isdisjoint(flavor.forbidden_traits)
        ]


def is_zone_pin_unknown(instance: HostedInstance) -> bool:
    return instance.ask is None and instance.listing.pinned_zone is None


def _get_requested_rule(record: Instance, ask: Ask | None) -> Group | None:
    return ask.group if ask and ask.group and ask.group.name == record.group else None


def _build_size_key(resources: Mapping[str, int]) -> frozenset[tuple[str, int]]:
    """DISK_GB is omitted, because an instance booted from a volume has less than its flavor."""
    return frozenset(item for item in resources.items() if item[0] != "DISK_GB")
