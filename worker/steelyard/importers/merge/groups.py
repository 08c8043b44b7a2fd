"""Builds the fleet file's server groups."""

from collections import Counter
from collections.abc import Iterable

from steelyard.importers.exports import Exports
from steelyard.messages.fleet_file import FleetGroup, FleetHost


def build_groups(exports: Exports, hosts: Iterable[FleetHost]) -> tuple[FleetGroup, ...]:
    """Return the groups that have a member on `hosts`, with an assumption for each incomplete one."""
    member_counts = Counter(
        (instance.group, host.name) for host in hosts for instance in host.instances or () if instance.group
    )
    groups = {}
    for (name, _), member_count in sorted(member_counts.items()):
        if (group := exports.groups.get(name)) is None:
            exports.notes.add_note(
                "Plans infer the policies of the server groups",
                name,
                remedy="Add `server group list --all-projects --long`.",
            )
            continue
        groups[name] = group.rule
        if member_count > 1 and group.rule.policy == "anti-affinity" and not group.has_rules:
            exports.notes.add_assumption(
                "The export has no max_server_per_host, so 1 is assumed, although members share a host in",
                group.rule.display_name or name,
                remedy="Import with --os-cloud, or set max_members in the fleet file.",
            )
    return tuple(groups.values())
