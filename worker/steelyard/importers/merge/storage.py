"""Builds storage pools, so that storage that several hosts share is counted once."""

from collections import Counter
from collections.abc import Iterator
from fnmatch import fnmatchcase
from statistics import median_low
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from steelyard.importers.exports import Exports, Host
from steelyard.importers.merge.host_index import HostIndex
from steelyard.messages.base import normalize_host_name
from steelyard.messages.errors import InvalidRequest
from steelyard.messages.reports import Inventory

# Hosts measure a pool at different times, and its size drifts as it fills.
_SIZE_TOLERANCE = 0.05
# Hosts that report the same size of at least this many GiB are more likely to share it than to have it each.
_MIN_SHARED_DISK_GB = 50_000
_DISK_REMEDY = "Add a compute node's nova.conf, or import with --shared-disk or --local-disks."


class SharedStorage(NamedTuple):
    hosts: list[Host]
    inventory: Inventory


def assign_datastores(exports: Exports, host_index: HostIndex) -> dict[str, SharedStorage]:
    """Add each datastore of one host to that host's disk, and return the others by name."""
    shared_datastores = {}
    for name, datastore in exports.datastores.items():
        hosts = list(host_index.match_names(datastore.hosts).values())
        if len(hosts) > 1:
            shared_datastores[name] = SharedStorage(hosts, datastore.inventory)
        elif hosts:
            disk, added = hosts[0].inventory.get("DISK_GB", Inventory(0)), datastore.inventory
            hosts[0].inventory["DISK_GB"] = Inventory(
                disk.capacity + added.capacity, used=disk.used + added.used
            )
    return shared_datastores


def build_pools(
    exports: Exports, hosts: list[Host], datastores: dict[str, SharedStorage]
) -> list[dict[str, Any]]:
    """Return the config's pools. Hosts that report a pool as their own disk lose that inventory."""
    pools = _subtract_instances(datastores)
    pooled_names = {host.name for pool in pools.values() for host in pool.hosts}
    candidates = [host for host in hosts if "DISK_GB" in host.inventory and host.name not in pooled_names]
    for index, members in enumerate(list(_iter_shared_disks(exports, candidates)), 1):
        disks = [host.inventory.pop("DISK_GB") for host in members]
        inventory = replace(min(disks, key=lambda disk: disk.total), used=sum(disk.used for disk in disks))
        pools["ceph" if index == 1 else f"ceph-{index}"] = SharedStorage(members, inventory)
    return [
        {
            "name": name,
            "kind": "storage",
            "hosts": sorted({host.name for host in pool.hosts}),
            "inventory": {"DISK_GB": msgspec.to_builtins(pool.inventory)},
        }
        for name, pool in pools.items()
    ]


def _subtract_instances(datastores: dict[str, SharedStorage]) -> dict[str, SharedStorage]:
    """Remove from each datastore's `used` what the engine charges to it for the listed instances."""
    listed_gb: Counter[str] = Counter()
    seen_host_names = set()
    for name, datastore in datastores.items():
        for host in datastore.hosts:
            if host.name not in seen_host_names:  # Disk without a named pool is charged to the host's first.
                seen_host_names.add(host.name)
                for instance in host.instances:
                    listed_gb[name] += instance["resources"].get("DISK_GB", 0)
                    listed_gb.update(
                        {use["name"]: use["resources"]["DISK_GB"] for use in instance.get("pools") or ()}
                    )
    return {
        name: datastore._replace(
            inventory=replace(datastore.inventory, used=max(datastore.inventory.used - listed_gb[name], 0))
        )
        for name, datastore in datastores.items()
    }


def _iter_shared_disks(exports: Exports, hosts: list[Host]) -> Iterator[list[Host]]:
    """Yield each set of `hosts` whose disks are one pool: by the options, nova.conf or the figures."""
    for glob in exports.options.shared_disk_globs:
        is_member = {
            host.name: fnmatchcase(normalize_host_name(host.name), normalize_host_name(glob))
            for host in hosts
        }
        if not any(is_member.values()):
            raise InvalidRequest(
                f"--shared-disk {glob!r} matches no host with a disk that is not already in a pool"
            )
        yield [host for host in hosts if is_member[host.name]]
        hosts = [host for host in hosts if not is_member[host.name]]
    if exports.options.shared_disk_globs or exports.options.has_local_disks:
        return
    hosts = [host for host in hosts if host.is_nova_host]
    images_type = exports.nova_conf.get_value("libvirt", "images_type") if exports.nova_conf else None
    median_size = median_low(map(_get_disk_size, hosts)) if hosts else 0
    for members in _group_by_size(hosts, median_size):
        names = sorted(host.name for host in members)
        if images_type == "rbd" and median_size in map(_get_disk_size, members):
            exports.notes.add_note(
                "images_type is rbd, so disks of about one size are imported as one pool on", *names
            )
            yield members
        elif len(members) == 1 or (is_shared := _detect_sharing(members)) is False:
            continue
        elif is_shared:
            exports.notes.add_note("Equal free space despite unequal usage shows one shared pool on", *names)
            yield members
        elif images_type not in (None, "rbd"):
            exports.notes.add_note(
                "images_type is not rbd, so disks of equal size are imported as local on",
                *names,
                remedy="For shared storage such as NFS, import with --shared-disk.",
            )
        elif min(map(_get_disk_size, members)) >= _MIN_SHARED_DISK_GB:
            exports.notes.add_assumption(
                f"Equal disks of {_MIN_SHARED_DISK_GB:,} GB or more are assumed to be one shared pool on",
                *names,
                remedy=_DISK_REMEDY,
                resources=["DISK_GB"],
            )
            yield members
        else:
            exports.notes.add_assumption(
                "Disks of equal size may be one shared pool, such as Ceph, but are assumed to be local on",
                *names,
                remedy=_DISK_REMEDY,
                resources=["DISK_GB"],
            )


def _get_disk_size(host: Host) -> int:
    return host.inventory["DISK_GB"].total


def _group_by_size(hosts: list[Host], median_size: int) -> list[list[Host]]:
    """Group `hosts` by approximate disk size. The first group is centered on `median_size`."""
    groups: dict[int, list[Host]] = {}
    anchor_size = 0
    for host in sorted(hosts, key=_get_disk_size):
        size = _get_disk_size(host)
        if abs(size - median_size) <= _SIZE_TOLERANCE * median_size:
            anchor_size = median_size
        elif size > anchor_size * (1 + _SIZE_TOLERANCE):
            anchor_size = size
        groups.setdefault(anchor_size, []).append(host)
    return sorted(groups.values(), key=lambda members: median_size not in map(_get_disk_size, members))


def _detect_sharing(hosts: list[Host]) -> bool | None:
    """Return whether the figures of `hosts` show one pool or separate disks. None if they show neither.

    Each host of a pool reports the pool's free space, but only its own instances' usage.
    """
    usages = [
        host.inventory["DISK_GB"].used
        + sum(instance["resources"].get("DISK_GB", 0) for instance in host.instances)
        for host in hosts
    ]
    free_sizes = [host.available_disk_gb for host in hosts if host.available_disk_gb is not None]
    if len(free_sizes) == len(hosts):
        free_spread, usage_spread = max(free_sizes) - min(free_sizes), max(usages) - min(usages)
        if usage_spread >= 20 and free_spread <= usage_spread / 10:
            return True
    # Placement checks each host separately, so it can overcommit a pool, but rarely by this much.
    return False if sum(usages) > 2 * max(host.inventory["DISK_GB"].capacity for host in hosts) else None
