"""Refuses claims whose hard rules depend on state that is not settled yet."""

from steelyard.engine.state.fleet import Fleet
from steelyard.engine.state.records import HostAllocation, build_group_key
from steelyard.engine.state.usage import compute_allocation_usage
from steelyard.messages.errors import Conflict, Unavailable
from steelyard.messages.placing import Ask, Scope


def find_scope_change(fleet: Fleet, ask: Ask) -> Conflict | None:
    """Return the error for a new member of a hard affinity group whose scope a move may still change."""
    group = ask.group
    if group is None or group.policy != "affinity":
        return None
    for source_row, destination_row in fleet.groups.move_counts.get(
        build_group_key(ask.project, group.name), ()
    ):
        if not _is_same_scope(fleet, group.scope, source_row, destination_row):
            names = fleet.hosts.names
            return Conflict(
                f"a member of affinity group {group.name} is moving from {names[source_row]} to "
                f"{names[destination_row]}: finish the move first"
            )
    return None


def check_awaited_hosts(fleet: Fleet, ask: Ask, allocation: HostAllocation) -> None:
    """Raise Unavailable if the claim depends on a host that has not reported since a restore.

    Such a host may run instances that the backup lacks.
    """
    if not fleet.is_awaiting_reports:
        return
    hosts, pools, group = fleet.hosts, fleet.pools, ask.group
    row, usage = hosts.row_by_key[allocation.host], compute_allocation_usage(allocation, pools)
    for awaited_row in fleet.awaited_rows:
        dependencies = [
            f"pool {pool.name}"
            for pool in pools.get_pool_set(hosts.keys[awaited_row]).pools
            if pools.build_counter_key(pool.name) in usage
        ]
        if group and (
            group.policy == "affinity"
            or (group.policy == "anti-affinity" and _is_same_scope(fleet, group.scope, row, awaited_row))
        ):
            dependencies.append(f"group {group.name}")
        if ask.project in fleet.quota_limits:
            dependencies.append(f"project {ask.project}, which has a quota,")
        if dependencies:
            raise Unavailable(
                f"{dependencies[0]} may have instances on {hosts.names[awaited_row]}, which has not reported "
                "since the restore: retry when it has, or after host_down_after_s"
            )


def _is_same_scope(fleet: Fleet, scope: Scope, row: int, other_row: int) -> bool:
    if scope == "host":
        return row == other_row
    column = fleet.hosts.rack if scope == "rack" else fleet.hosts.zone
    return column[row] is not None and column[row] == column[other_row]
