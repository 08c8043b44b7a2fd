"""Server groups and the same_host and different_host hints: constraints on other instances' hosts."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Self

from steelyard.messages.errors import Unavailable
from steelyard.messages.placing import GroupPolicy
from steelyard.nova.databases import ApiDatabase, Cell, InstanceLocation
from steelyard.nova.host_manager import HostManager
from steelyard.nova.placement_client import PlacementClient
from steelyard.nova.request import SchedulingRequest
from steelyard.openstack.nova_conf import FILTER_BY_GROUP_POLICY
from steelyard.openstack.request_spec import UnsupportedFeatureError


@dataclass(frozen=True)
class AffinityConstraints:
    """Hosts are identified by service host name."""

    policy: GroupPolicy | None = None
    member_counts: Counter[str] = field(default_factory=Counter)
    max_per_host: int = 1
    # The hosts to which an affinity group is restricted.
    affinity_hosts: frozenset[str] = frozenset()
    # Whether the request lists them, because members are running there. A forced move can make it several.
    has_listed_hosts: bool = False
    # The instance's current hosts, which anti-affinity never excludes.
    current_hosts: frozenset[str] = frozenset()
    same_hosts: frozenset[str] | None = None
    different_hosts: frozenset[str] = frozenset()

    def copy_with_member(self, host: str) -> Self:
        if self.policy is None:
            return self
        return replace(
            self,
            member_counts=self.member_counts + Counter([host]),
            affinity_hosts=self.affinity_hosts | {host},
        )

    def get_required_hosts(self) -> frozenset[str] | None:
        if self.policy != "affinity" or not self.affinity_hosts:
            return self.same_hosts
        return self.affinity_hosts if self.same_hosts is None else self.affinity_hosts & self.same_hosts

    def get_full_hosts(self) -> set[str]:
        """Return the hosts that have as many members as anti-affinity allows."""
        counts = self.member_counts if self.policy == "anti-affinity" else Counter()
        return {host for host, count in counts.items() if count >= self.max_per_host} - self.current_hosts

    def get_excluded_hosts(self) -> frozenset[str]:
        return self.different_hosts | self.get_full_hosts()

    def is_violated_by(self, host_names: Iterable[str]) -> bool:
        """Return whether new members on `host_names` would break the group's hard policy."""
        if self.policy == "affinity":
            return not self.has_listed_hosts and len(self.affinity_hosts.union(host_names)) > 1
        constraints = self
        for host_name in host_names:
            if host_name in constraints.get_full_hosts():
                return True
            constraints = constraints.copy_with_member(host_name)
        return False


class InstanceHostIndex:
    """The instances that each compute service reports: the fallback if a cell database lacks one."""

    def __init__(self) -> None:
        self.host_by_instance: dict[str, str] = {}
        self._instances_by_host: dict[str, set[str]] = defaultdict(set)

    def add_instances(self, host: str, instances: Iterable[str]) -> None:
        for instance in instances:
            self.host_by_instance[instance] = host
            self._instances_by_host[host].add(instance)

    def remove_instances(self, host: str, instances: Iterable[str]) -> None:
        for instance in instances:
            self._instances_by_host[host].discard(instance)
            if self.host_by_instance.get(instance) == host:
                del self.host_by_instance[instance]

    def replace_instances(self, host: str, instances: Collection[str]) -> set[str]:
        """Set the instances of `host`, and return those that were removed."""
        removed_instances = self._instances_by_host[host].difference(instances)
        self.remove_instances(host, removed_instances)
        self.add_instances(host, instances)
        return removed_instances


@dataclass
class InstanceLocator:
    """Looks up the hosts of the instances that a request refers to."""

    host_manager: HostManager
    placement: PlacementClient
    api_database: ApiDatabase
    cells: dict[str, Cell]
    instance_index: InstanceHostIndex = field(default_factory=InstanceHostIndex)

    async def build_affinity_constraints(
        self, request: SchedulingRequest, instances: Collection[str]
    ) -> AffinityConstraints:
        spec, group = request.spec, request.spec.instance_group
        policy = group.policy if group else None
        if policy in FILTER_BY_GROUP_POLICY and FILTER_BY_GROUP_POLICY[policy] not in request.filters:
            policy = None
        members = set(group.members or ()) if group and policy else set()
        if group and policy in FILTER_BY_GROUP_POLICY:
            # The request lacks the members that were added since the conductor built it.
            members |= await self.api_database.fetch_group_members(group.uuid)
        same_host_instances = spec.get_hint("same_host") if "SameHostFilter" in request.filters else []
        different_host_instances = (
            spec.get_hint("different_host") if "DifferentHostFilter" in request.filters else []
        )
        if not (policy or same_host_instances or different_host_instances):
            return AffinityConstraints()
        hosts_by_instance, pending_instances = await self._locate_instances(
            {*members, *same_host_instances, *different_host_instances}
        )
        # A member that is being built or moved shows its destination only in its allocations.
        await asyncio.gather(
            *(
                self._add_claimed_hosts(member, hosts_by_instance)
                for member in members & pending_instances - {*instances}
            )
        )

        def get_hosts(uuids: Iterable[str]) -> list[str]:
            return [host for uuid in uuids for host in hosts_by_instance[uuid]]

        return AffinityConstraints(
            policy=policy,
            member_counts=Counter(get_hosts(members)),
            max_per_host=_parse_max_per_host(group.rules if group else None),
            affinity_hosts=frozenset((group and group.hosts) or get_hosts(members.difference(instances))),
            has_listed_hosts=bool(group and group.hosts),
            current_hosts=frozenset(get_hosts(instances)),
            same_hosts=frozenset(get_hosts(same_host_instances)) if same_host_instances else None,
            different_hosts=frozenset(get_hosts(different_host_instances)),
        )

    async def _locate_instances(self, uuids: set[str]) -> tuple[dict[str, set[str]], set[str]]:
        """Return the hosts of each of `uuids`, and the instances that may have a claim on another host."""
        hosts_by_instance: dict[str, set[str]] = defaultdict(set)
        rows_by_cell = await asyncio.gather(
            *(self._fetch_locations(cell, uuids) for cell in self.cells.values())
        )
        rows = [row for rows in rows_by_cell for row in rows]
        for row in rows:
            if row.host and not row.deleted:
                hosts_by_instance[row.uuid].add(row.host)
        missing_uuids = uuids - {row.uuid for row in rows}
        for uuid in missing_uuids & self.instance_index.host_by_instance.keys():
            hosts_by_instance[uuid].add(self.instance_index.host_by_instance[uuid])
        return hosts_by_instance, missing_uuids | {
            row.uuid for row in rows if not row.deleted and (row.task_state or not row.host)
        }

    async def _fetch_locations(self, cell: Cell, uuids: set[str]) -> list[InstanceLocation]:
        if cell.uuid in self.host_manager.unreachable_cells:
            return []
        try:
            return await cell.fetch_instance_locations(uuids)
        except Unavailable as error:
            self.host_manager.mark_cell_unreachable(cell.uuid, error)
            return []

    async def _add_claimed_hosts(self, instance: str, hosts_by_instance: dict[str, set[str]]) -> None:
        providers = (await self.placement.fetch_consumer_allocations(instance)).allocations
        hosts_by_instance[instance].update(
            self.host_manager.hosts[uuid].node.host for uuid in providers if uuid in self.host_manager.hosts
        )


def _parse_max_per_host(rules: dict[str, str] | None) -> int:
    other_rules = dict(rules or {})
    max_count = other_rules.pop("max_server_per_host", "1")
    if other_rules or not max_count.isdecimal():
        raise UnsupportedFeatureError("this server group's rules")
    return int(max_count)
