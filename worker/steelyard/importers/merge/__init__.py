"""Merges exports into one fleet, counting nothing twice."""

from collections.abc import Iterable
from pathlib import Path

import msgspec

from steelyard.formats.text import prefix_errors
from steelyard.importers.detect import read_files
from steelyard.importers.exports import Exports, Host, ImportOptions
from steelyard.importers.merge.aggregates import AggregateRules, build_aggregate_config
from steelyard.importers.merge.flavors import FlavorResolver
from steelyard.importers.merge.groups import build_groups
from steelyard.importers.merge.hosts import merge_hosts
from steelyard.importers.merge.numa import add_numa_nodes, assign_host_cells
from steelyard.importers.merge.pods import add_pods, build_taint_tags
from steelyard.importers.merge.scheduler import import_scheduler_config
from steelyard.importers.merge.servers import add_servers
from steelyard.importers.merge.storage import assign_datastores, build_pools
from steelyard.messages.codec import convert_value
from steelyard.messages.config import Config
from steelyard.messages.errors import InvalidRequest
from steelyard.messages.fleet_file import FleetFile, FleetHost
from steelyard.util.gc import pause_gc
lazy from steelyard.importers.cloud import read_cloud


@pause_gc()
def import_fleet(
    paths: Iterable[Path], options: ImportOptions | None = None, cloud: str | None = None
) -> tuple[FleetFile, list[str]]:
    """Return the fleet that `cloud` and the files and directories `paths` describe, and the notes."""
    exports = Exports(options or ImportOptions())
    read_files(paths, exports)
    if cloud is not None:
        read_cloud(cloud, exports)
    for collection, has_last_page in exports.has_last_page.items():
        if not has_last_page:
            exports.notes.add_assumption(
                "The last page is missing from the responses for",
                collection,
                remedy="Follow the `next` links.",
            )
    return _build_fleet(exports), exports.notes.format_lines()


def _build_fleet(exports: Exports) -> FleetFile:
    host_index = merge_hosts(exports)
    members = {
        name: list(host_index.resolve_names(aggregate.hosts, "an aggregate").values())
        for name, aggregate in exports.aggregates.items()
    }
    config, filters = import_scheduler_config(exports)
    aggregates = build_aggregate_config(exports, members)
    datastores = assign_datastores(exports, host_index)
    if not exports.options.ignore_numa:
        assign_host_cells(exports, host_index)
    flavors = FlavorResolver(exports, host_index.hosts, members, filters, has_datastores=bool(datastores))
    add_servers(exports, host_index, flavors, datastores.keys())
    add_numa_nodes(exports, host_index.hosts)
    add_pods(exports, host_index)
    rules = AggregateRules(exports, host_index.hosts, members, filters, flavors.config)
    list_sections = {
        "aggregates": aggregates,
        "pools": build_pools(exports, host_index.hosts, datastores),
        "tags": rules.tags + build_taint_tags(exports, host_index),
        "policies": rules.policies,
        "flavors": list(flavors.config.values()),
    }
    config |= {name: items for name, items in list_sections.items() if items}
    with prefix_errors("config"):
        convert_value(config, Config)
    if not host_index.hosts:
        if not config:
            raise InvalidRequest(
                " ".join(["the files contain no host and no config.", *exports.notes.format_lines()])
            )
        exports.notes.add_note("The files contain no host.")
    hosts = tuple(_to_fleet_host(host) for host in sorted(host_index.hosts, key=lambda host: host.name))
    groups = build_groups(exports, hosts)
    return FleetFile(config, hosts, groups, exports.notes.build_assumptions())


def _get_resource_sort_key(resource: str) -> tuple[int, str]:
    return {"VCPU": 0, "MEMORY_MB": 1, "DISK_GB": 2}.get(resource, 3), resource


def _to_fleet_host(host: Host) -> FleetHost:
    inventory = {
        name: msgspec.to_builtins(host.inventory[name])
        for name in sorted(host.inventory, key=_get_resource_sort_key)
    }
    for amounts in inventory.values():
        # msgspec omits only the default object itself, not a float that equals it.
        if amounts.get("allocation_ratio") == 1:
            del amounts["allocation_ratio"]
    fields = {name: getattr(host, name) for name in FleetHost.__struct_fields__ if hasattr(host, name)} | {
        "inventory": inventory,
        "devices": msgspec.to_builtins(host.devices),
        "labels": dict(sorted(host.labels.items())),
        "traits": sorted(set(host.traits)),
        "enabled": None if host.enabled else False,
        "instances": host.instances or None,
    }
    with prefix_errors(host.name[:80]):
        return convert_value(fields, FleetHost)
