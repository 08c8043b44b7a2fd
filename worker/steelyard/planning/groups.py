"""Group rules as host masks for the search, and existing violations. The engine validates each move."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from steelyard.engine.api import Column, FleetView, Mask, Rows
from steelyard.messages.placing import Group, Scope
from steelyard.planning.instances import GroupKey, HostedInstance, InstanceResolver

_FAILURE_DOMAINS: tuple[Scope, ...] = ("rack", "zone")
# Up to this many pairs of a member and a host, comparing them is cheaper than a table over all hosts.
_MAX_PAIRWISE_COMPARISONS = 4_096

# A group's number of members, by row.
type MemberCounts = Mapping[int, int]


class GroupViolation(NamedTuple):
    """A hard rule that the members on `rows` break."""

    key: GroupKey
    rule: Group
    rows: list[int]


class GroupIndex:
    def __init__(self, view: FleetView) -> None:
        self._view = view
        self.scope_codes = {scope: view.get_scope_codes(scope) for scope in ("host", *_FAILURE_DOMAINS)}
        self._spread_rules: dict[GroupKey, list[Group]] = {}

    def count_other_members(self, instances: Iterable[HostedInstance], key: GroupKey) -> Counter[int]:
        """Return the members of group `key` by row, without `instances`."""
        return Counter(self._view.get_group_member_counts(*key)) - Counter(item.row for item in instances)

    def list_hard_rules(self, instance: HostedInstance) -> list[Group]:
        """Return its group's rule if that is hard, and any rule that is inferred from the group's spread."""
        rule, key = instance.group_rule, instance.group_key
        if rule is None or key is None or rule.policy.startswith("soft"):
            return []
        if not instance.is_policy_unknown or instance.has_hard_affinity:
            return [rule]
        if key not in self._spread_rules:
            member_counts = self._view.get_group_member_counts(*key)
            self._spread_rules[key] = [
                Group(rule.name, "anti-affinity", scope)
                for scope in _FAILURE_DOMAINS
                if len(member_counts) > 1
                and len(set(self.scope_codes[scope][list(member_counts)].tolist()) - {-1})
                == sum(member_counts.values())
            ]
        return [rule, *self._spread_rules[key]]

    def count_by_scope(self, scope: Scope, member_counts: MemberCounts, rows: Rows) -> Column:
        """Return the number of members in the `scope` of each host in `rows`."""
        codes = self.scope_codes[scope]
        if len(member_counts) * len(rows) <= _MAX_PAIRWISE_COMPARISONS:
            row_codes, counts = codes[rows], np.fromiter(member_counts.values(), float)
            pair_counts: Column = (row_codes[:, None] == codes[list(member_counts)]) @ counts
            return pair_counts * (row_codes >= 0)
        # Code -1 indexes the extra element.
        totals = np.zeros(len(codes) + 1)
        for row, count in member_counts.items():
            totals[codes.item(row)] += count
        totals[-1] = 0
        return totals[codes[rows]]

    def check_rules(self, rules: Iterable[Group], member_counts: MemberCounts, rows: Rows) -> Mask:
        """Return which hosts of `rows` can take another member under the hard `rules`."""
        mask = np.ones(len(rows), bool)
        for rule in rules:
            counts = self.count_by_scope(rule.scope, member_counts, rows)
            if rule.scope != "host":
                mask &= self.scope_codes[rule.scope][rows] >= 0
            if rule.policy == "anti-affinity":
                mask &= counts < rule.max_members
            elif member_counts:
                mask &= counts > 0
        return mask

    def check_spread(self, instance: HostedInstance, rows: Rows) -> Mask:
        """Return which hosts of `rows` keep an adopted group's spread over racks and zones."""
        rule = instance.group_rule
        is_spread = instance.ask is None and rule is not None and rule.policy.endswith("anti-affinity")
        return self._compare_with_source(instance, _FAILURE_DOMAINS if is_spread else (), 1, rows)

    def check_soft_rule(self, instance: HostedInstance, rows: Rows) -> Mask:
        """Return which hosts of `rows` satisfy the instance's soft group at least as well as its host."""
        rule = instance.group_rule
        scopes = (rule.scope,) if rule and rule.policy.startswith("soft") else ()
        return self._compare_with_source(
            instance, scopes, -1 if rule and rule.policy == "soft-affinity" else 1, rows
        )

    def iter_violations(self, resolver: InstanceResolver) -> Iterator[GroupViolation]:
        for key in resolver.requested_rules:
            if rows := self.find_violating_rows(key, rule := resolver.resolve_group_rule(key)[0]):
                yield GroupViolation(key, rule, rows)

    def find_violating_rows(self, key: GroupKey, rule: Group) -> list[int]:
        """Return the hosts with too many members in their scope, or outside an affinity group's scope."""
        member_counts, codes = self._view.get_group_member_counts(*key), self.scope_codes[rule.scope]
        totals = Counter[int]()
        for row, count in member_counts.items():
            totals[codes.item(row)] += count
        del totals[-1]
        if rule.policy == "anti-affinity":
            violating_codes = {code for code, count in totals.items() if count > rule.max_members}
        else:
            violating_codes = {code for code, _ in totals.most_common()[1:] if rule.policy == "affinity"}
        return sorted(row for row in member_counts if codes.item(row) in violating_codes)

    def _compare_with_source(
        self, instance: HostedInstance, scopes: Iterable[Scope], sign: int, rows: Rows
    ) -> Mask:
        """Return the hosts whose scopes have no more (`sign` 1) or fewer (-1) members than the source's."""
        mask = np.ones(len(rows), bool)
        for scope in scopes:
            if instance.group_key and self.scope_codes[scope][instance.row] >= 0:
                member_counts = self.count_other_members([instance], instance.group_key)
                counts = sign * self.count_by_scope(scope, member_counts, np.append(rows, instance.row))
                mask &= counts[:-1] <= counts[-1]
        return mask
