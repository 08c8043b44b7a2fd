"""Lists each server on its host, and subtracts what it holds from the host's `used`."""

from collections import Counter
from collections.abc import Collection
from functools import cache
from typing import Any

from msgspec.structs import replace

from steelyard.importers.exports import Exports, Host, Server
from steelyard.importers.merge.flavors import FlavorResolver
from steelyard.importers.merge.host_index import HostIndex
from steelyard.importers.merge.numa import add_instance_topology
from steelyard.importers.notes import ImportNotes


def add_servers(
    exports: Exports, host_index: HostIndex, flavors: FlavorResolver, pool_names: Collection[str]
) -> None:
    host_names = dict.fromkeys(server.host for server in exports.servers.values() if server.host)
    hosts = host_index.resolve_names(host_names, "the server list")
    group_by_member = {member: name for name, group in exports.groups.items() for member in group.members}
    find_flavor_name = cache(flavors.find_flavor_name)
    for server_id, server in sorted(exports.servers.items()):
        if server.host is None:
            exports.notes.add_note("Skipped servers on no host, such as failed or shelved ones", server_id)
        elif server.host in hosts:
            host, flavor_name = hosts[server.host], find_flavor_name(server.flavor)
            instance: dict[str, Any] = {
                "id": server_id,
                "name": server.name,
                "flavor": flavor_name,
                "task_state": server.task_state,
                "project": server.project,
                "group": group_by_member.get(server_id, server.group),
                "pinned_zone": server.pinned_zone,
            }
            if server.resources is not None:
                instance |= _split_disk(server, host, pool_names)
            else:
                instance["resources"] = flavors.get_server_resources(server, flavor_name)
                if instance["resources"] is None:
                    exports.notes.add_assumption(
                        "Servers of unknown flavors are assumed to share their host's remaining usage",
                        server.flavor or server_id,
                        remedy="`flavor list --all` adds private flavors, and --os-cloud deleted ones.",
                    )
            add_instance_topology(instance, host, exports.instance_topologies.get(server_id, ()))
            host.instances.append(instance)
    for host in host_index.hosts:
        if host.instances:
            _reconcile_usage(host, exports.notes)
    has_groups = exports.groups or any(server.group for server in exports.servers.values())
    if any(host.is_nova_host for host in hosts.values()) and not (
        has_groups or "server_groups" in exports.has_last_page
    ):
        exports.notes.add_assumption(
            "There is no server group list, so moves may break affinity rules.",
            remedy="Add `server group list --all-projects --long`.",
        )


def _split_disk(server: Server, host: Host, pool_names: Collection[str]) -> dict[str, Any]:
    """Return the `resources` and `pools` of `server`. Its disk is omitted if no file gives its storage."""
    resources = {
        name: amount for name, amount in (server.resources or {}).items() if amount and name != "DISK_GB"
    }
    disk = {"DISK_GB": disk_gb} if (disk_gb := (server.resources or {}).get("DISK_GB")) else {}
    if disk and server.datastore in pool_names:
        return {"resources": resources, "pools": [{"name": server.datastore, "resources": disk}]}
    return {"resources": resources | disk if "DISK_GB" in host.inventory else resources}


def _reconcile_usage(host: Host, notes: ImportNotes) -> None:
    listed_usage: Counter[str] = Counter()
    unsized_instances = [instance for instance in host.instances if instance["resources"] is None]
    for instance in host.instances:
        for resource, amount in (instance["resources"] or {}).items():
            listed_usage[resource] += amount
    for instance in unsized_instances:
        instance["resources"] = {}
    for resource, inventory in host.inventory.items():
        unattributed_usage = max(inventory.used - listed_usage[resource], 0)
        if 0 < inventory.used < listed_usage[resource]:
            notes.add_note("Servers add up to more than the reported usage, and count in full, on", host.name)
        if unattributed_usage and not unsized_instances:
            notes.add_note("Usage that no listed server explains remains as `used` on", host.name)
        for index, instance in enumerate(unsized_instances):
            if share := (unattributed_usage + index) // len(unsized_instances):
                instance["resources"][resource] = share
        host.inventory[resource] = replace(inventory, used=0 if unsized_instances else unattributed_usage)
