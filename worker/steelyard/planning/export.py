"""Converts a snapshot to a fleet file."""

import msgspec
from msgspec.structs import asdict, replace

from steelyard.engine.api import FleetView, Host, Instance
from steelyard.messages.admin import GetConfig
from steelyard.messages.fleet_file import FleetFile, FleetGroup, FleetHost
from steelyard.messages.placing import Ask
from steelyard.messages.reports import ListedInstance
from steelyard.planning.instances import GroupKey
from steelyard.planning.snapshot import Snapshot
from steelyard.util.gc import pause_gc


@pause_gc()
def build_fleet_file(snapshot: Snapshot) -> FleetFile:
    """Return the fleet's config, hosts and instances. A moving instance is listed on both of its hosts."""
    view = snapshot.view
    hosts, requests, group_keys = list[FleetHost](), dict[str, Ask](), dict[GroupKey, None]()
    for row in sorted(range(view.row_count), key=view.host_names.__getitem__):
        instances = view.list_host_instances(row)
        for instance_id, record in instances:
            if ask := record.decode_ask():
                requests[instance_id] = ask
            if record.group:
                group_keys[record.project, record.group] = None
        if view.known[row] and (host := view.get_host(row)):
            hosts.append(_build_host(view, row, host, instances))
    stored_groups = [
        FleetGroup(**asdict(rule), project=project)
        for project, name in group_keys
        if (rule := view.get_stored_group(project, name))
    ]
    return FleetFile(
        msgspec.to_builtins(snapshot.engine.execute("get_config", GetConfig()).config),
        tuple(hosts),
        groups=(*snapshot.groups, *stored_groups),
        assumptions=tuple(snapshot.assumptions),
        requests=dict(sorted(requests.items())),
        reservations=tuple(view.dump_reservations()),
    )


def _build_host(view: FleetView, row: int, host: Host, instances: list[tuple[str, Instance]]) -> FleetHost:
    listings = {listing.id: listing for listing in view.get_listing(row)}
    return FleetHost(
        name=host.name,
        **(asdict(host.spec) if host.spec else {"inventory": {}}),
        metrics=view.get_metrics(row),
        instances=tuple(
            _build_instance(view, row, listings.get(instance_id) or ListedInstance(instance_id), record)
            for instance_id, record in instances
        ),
        up=view.up.item(row),
        enabled=None if host.enabled and view.config.scheduler.enable_new_hosts else host.enabled,
        reason=host.reason,
        disabled_devices=host.disabled_devices,
    )


def _build_instance(view: FleetView, row: int, listing: ListedInstance, record: Instance) -> ListedInstance:
    """During a resize in place, the host holds the larger of each amount."""
    allocations = record.get_all_allocations()
    if len(allocations) > 1:
        allocations = tuple(item for item in allocations if view.get_row(item.host) == row)
    allocation, *others = allocations
    resources = allocation.resources
    for other in others:
        resources = resources | {
            name: max(amount, resources.get(name, 0)) for name, amount in other.resources.items()
        }
    pools = allocation.pools
    # A class stays under `resources` unless it is charged to a pool other than the host's first.
    if allocation.pool_by_class:
        split_allocation = view.split_pool_resources(replace(allocation, resources=resources))
        if split_allocation != view.split_pool_resources(
            replace(allocation, resources=resources, pool_by_class=None)
        ):
            resources, pools = split_allocation
    return replace(
        listing,
        resources=resources,
        project=record.project,
        group=record.group,
        pools=pools or None,
        devices=allocation.devices or None,
        numa=allocation.numa or None,
        partial=False,
        is_missing=False,
    )
