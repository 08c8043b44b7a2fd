"""Read-only handlers for operators."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from heapq import nsmallest

import msgspec
import numpy as np

from steelyard.engine.operations.admin import require_host
from steelyard.engine.operations.claims import split_pool_resources
from steelyard.engine.operations.fleet_identity import get_data_loss_reason
from steelyard.engine.scheduling.request_cache import RequestCache
from steelyard.engine.state.columns import Mask
from steelyard.engine.state.fleet import Fleet
from steelyard.engine.state.record_type import encode_json
from steelyard.engine.state.records import (
    BLOCKS,
    CONFIG,
    GROUP,
    HOST,
    HOST_STATUS,
    INSTANCE,
    LISTING,
    PREEMPTION,
    RESERVATION,
    Host,
    build_blocks_key,
)
from steelyard.engine.state.transaction import Transaction
from steelyard.engine.state.usage import IO_OPS
from steelyard.messages import admin
from steelyard.messages.base import normalize_host_name

# These bound the time that one page takes.
_MAX_PAGE_INSTANCES = 20_000
_MAX_PAGE_BYTES = 2_000_000
# The cost of searching a record's text, relative to decoding it.
_SEARCH_COST = 0.2
_MAX_LISTED_DUPLICATES = 10


def get_host(request_cache: RequestCache, transaction: Transaction, request: admin.GetHost) -> admin.HostView:
    key, _ = require_host(transaction, request.name)
    return _build_host_views(request_cache, [key])[0]


def list_hosts(
    request_cache: RequestCache, transaction: Transaction, request: admin.ListHosts
) -> admin.HostPage:
    keys: list[str] = []
    page_bytes = 0
    for key in _iter_keys_after(transaction.fleet, request.after):
        if len(keys) == request.limit or page_bytes > _MAX_PAGE_BYTES:
            return admin.HostPage(_build_host_views(request_cache, keys), keys[-1])
        keys.append(key)
        page_bytes += len(transaction.fleet.records[HOST.prefix + key])
    return admin.HostPage(_build_host_views(request_cache, keys))


def list_claims(
    request_cache: RequestCache, transaction: Transaction, request: admin.ListClaims
) -> admin.ClaimPage:
    fleet, page, scanned_count, last_key = transaction.fleet, admin.ClaimPage([]), 0.0, None
    keys = (
        [require_host(transaction, request.host)[0]]
        if request.host
        else _iter_keys_after(fleet, request.after)
    )
    if request.instance is not None and not request.host:
        instance = fleet.get_record(INSTANCE, request.instance)
        keys = sorted({allocation.host for allocation in instance.get_all_allocations()}) if instance else []
    # A record that lacks one of these cannot match, and need not be decoded.
    substrings = [encode_json(name).decode() for name in (request.project, request.group) if name]
    for key in keys:
        if len(page.claims) >= request.limit or scanned_count >= _MAX_PAGE_INSTANCES:
            page.next = last_key
            break
        last_key, row = key, fleet.hosts.row_by_key[key]
        # Every unlisted claim counts as an I/O operation.
        record_keys: Iterable[str] = (
            () if request.unlisted and not fleet.get_counter(key, IO_OPS) else fleet.hosts.instance_keys[row]
        )
        scanned_count += _SEARCH_COST * (1 + len(fleet.hosts.instance_keys[row]))
        for substring in substrings:
            record_keys = [record_key for record_key in record_keys if substring in fleet.records[record_key]]
        for claim in _iter_host_claims(fleet, row, record_keys) if record_keys else ():
            scanned_count += 1
            if (
                request.project in (None, claim.project)
                and request.group in (None, claim.group)
                and request.instance in (None, claim.instance)
                and (claim.claimed_at or not request.unlisted)
            ):
                page.claims.append(claim)
    return page


def export_state(
    request_cache: RequestCache, transaction: Transaction, request: admin.ExportState
) -> admin.StatePage:
    fleet, page_bytes, last_key = transaction.fleet, 0, None
    records: dict[str, str] = {}

    def add_records(keys: Iterable[str]) -> int:
        """Return the length of their texts."""
        length = 0
        for key in keys:
            if text := fleet.records.get(key):
                records[key] = text
                length += len(text)
        return length

    if request.after is None:
        add_records([CONFIG.prefix, *(RESERVATION.prefix + name for name in fleet.admission.reservations)])
        add_records(GROUP.prefix + key for key in fleet.groups.current_counts)
    for host in _iter_keys_after(fleet, request.after):
        if page_bytes > _MAX_PAGE_BYTES:
            break
        keys = [HOST.prefix + host, HOST_STATUS.prefix + host, LISTING.prefix + host]
        for name in fleet.admission.reservation_names_by_host.get(host, ()):
            keys.append(BLOCKS.prefix + build_blocks_key(name, host))
        for name in fleet.admission.preemption_ids_by_host.get(host, ()):
            keys.append(PREEMPTION.prefix + name)
        keys += fleet.hosts.instance_keys[fleet.hosts.row_by_key[host]]
        page_bytes += add_records(keys)
        last_key = host
    else:
        last_key = None
    return admin.StatePage(fleet.now, msgspec.msgpack.encode(records), last_key)


def get_status(request_cache: RequestCache, transaction: Transaction, request: admin.Nothing) -> admin.Status:
    fleet, hosts = transaction.fleet, transaction.fleet.hosts
    schedulable = hosts.up & hosts.enabled
    resources = {}
    for name, column in hosts.capacity.items():
        capacity = int(column[schedulable].sum())
        if column.any():
            resources[name] = admin.Usage(capacity, capacity - int(hosts.free[name][schedulable].sum()))
    return admin.Status(
        fleet=fleet.identity.id if fleet.identity else None,
        lost=get_data_loss_reason(fleet),
        config_version=fleet.config_version,
        hosts=int(hosts.known.sum()),
        up=int(hosts.up.sum()),
        disabled=int((hosts.known & ~hosts.enabled).sum()),
        instances=int(hosts.instances.sum()),
        resources=resources,
        pools={
            pool.name: {
                name: admin.Usage(size, size - pool.free[name]) for name, size in pool.capacity.items()
            }
            for pool in fleet.pools.by_name.values()
        },
        devices=_sum_devices(fleet, schedulable),
        zones=_sum_zones(fleet, schedulable),
        duplicated=len(fleet.multi_host_keys),
        duplicates={
            key[1:]: sorted(
                allocation.host for allocation in INSTANCE.decode_record(fleet.records[key]).allocations
            )
            for key in nsmallest(_MAX_LISTED_DUPLICATES, fleet.multi_host_keys)
        },
    )


def _sum_zones(fleet: Fleet, schedulable: Mask) -> dict[str, dict[str, admin.Usage]]:
    """Return the usage of each class in each zone. A zone without a schedulable host has no class."""
    hosts = fleet.hosts
    zones = (hosts.zone.values[code] for code in np.flatnonzero(np.bincount(hosts.zone.codes)).tolist())
    usage_by_zone: dict[str, dict[str, admin.Usage]] = {zone: {} for zone in zones if zone}
    zone_codes = hosts.zone.codes[schedulable]
    for name, column in hosts.capacity.items():
        capacities = np.bincount(zone_codes, column[schedulable])
        free_amounts = np.bincount(zone_codes, hosts.free[name][schedulable])
        for code in np.flatnonzero(capacities).tolist():
            if zone := hosts.zone.values[code]:
                used = int(capacities[code] - free_amounts[code])
                usage_by_zone[zone][name] = admin.Usage(int(capacities[code]), used)
    return usage_by_zone


def _sum_devices(fleet: Fleet, schedulable: Mask) -> dict[str, admin.DeviceTotals]:
    """Return the totals of each device model."""
    table, totals_by_model = fleet.hosts.devices, dict[str, admin.DeviceTotals]()
    for row in np.flatnonzero(table.has_devices).tolist():
        for device_usage in table.get_host_devices(row):
            device, used = device_usage.device, device_usage.used
            if (totals := totals_by_model.get(device.model)) is None:
                totals = totals_by_model[device.model] = admin.DeviceTotals(
                    0, 0, 0, 0, admin.Usage(0, 0), admin.Usage(0, 0)
                )
            totals.total += 1
            totals.unhealthy += not device.healthy
            if device_usage.is_in_service and schedulable[row]:
                totals.available += 1
                totals.unused += not used.slots
                totals.memory_mb.capacity += device.memory_mb
                totals.memory_mb.used += used.memory_mb + device.used_memory_mb
                totals.cores.capacity += device.cores
                totals.cores.used += used.cores
    return totals_by_model


def _iter_keys_after(fleet: Fleet, after: str | None) -> Iterator[str]:
    keys = fleet.hosts.get_sorted_keys()
    for index in range(0 if after is None else bisect_right(keys, normalize_host_name(after)), len(keys)):
        if HOST.prefix + keys[index] in fleet.records:
            yield keys[index]


def _build_host_views(request_cache: RequestCache, keys: list[str]) -> list[admin.HostView]:
    fleet, tag_index = request_cache.fleet, request_cache.tag_index
    rows = np.array([fleet.hosts.row_by_key[key] for key in keys], np.intp)
    views = [
        _build_host_view(fleet, key, HOST.decode_record(fleet.records[HOST.prefix + key])) for key in keys
    ]
    for name, tag in sorted(tag_index.tags.items()):
        for index in (
            np.flatnonzero(tag_index.evaluate_tag(tag, rows, None)).tolist() if tag.kind == "host" else ()
        ):
            views[index].tags.append(name)
    return views


def _build_host_view(fleet: Fleet, key: str, host: Host) -> admin.HostView:
    hosts, row = fleet.hosts, fleet.hosts.row_by_key[key]
    inventory = {name: item for name, item in host.spec.inventory.items() if item.total} if host.spec else {}
    allocated = {name: amount for name, amount in fleet.counters.get(key, {}).items() if "#" not in name}
    return admin.HostView(
        name=host.name,
        up=hosts.up.item(row),
        enabled=host.enabled,
        reason=host.reason,
        zone=hosts.zone[row],
        cell=hosts.cell[row],
        rack=hosts.rack[row],
        traits=sorted(hosts.traits[row]),
        labels=dict(hosts.labels[row]),
        capacity={name: item.capacity for name, item in inventory.items()},
        used=allocated | {name: item.used + allocated.get(name, 0) for name, item in inventory.items()},
        instance_count=int(hosts.instances[row]),
        io_ops=int(hosts.io_ops[row]),
        failed_builds=int(hosts.failures[row]),
        tags=[],
        devices=hosts.devices.build_views(row),
        numa_nodes=hosts.numa.build_views(row),
        disabled_devices=list(host.disabled_devices),
    )


def _iter_host_claims(fleet: Fleet, row: int, record_keys: Iterable[str]) -> Iterator[admin.ClaimView]:
    key = fleet.hosts.keys[row]
    listed_ids: set[str] | None = None
    for record_key in sorted(record_keys):
        name, instance = record_key[1:], INSTANCE.decode_record(fleet.records[record_key])
        preemption_id = fleet.admission.preemption_id_by_victim.get(name)
        for allocation in instance.get_all_allocations():
            if allocation.host != key:
                continue
            record, state = instance, "claimed" if allocation.claimed_at else "listed"
            if instance.destination and allocation is instance.allocations[0]:
                state = "source"
                if listed_ids is None:
                    listing = fleet.get_record(LISTING, key) or ()
                    listed_ids = {listed.id for listed in listing if not listed.is_missing}
            elif instance.destination and allocation is instance.destination.allocations[0]:
                record, state = instance.destination, "destination"
            yield admin.ClaimView(
                instance.duplicate_of or name,
                fleet.hosts.names[row],
                state,
                allocation.claimed_at or None,
                record.project,
                record.group,
                *split_pool_resources(fleet, allocation),
                allocation.devices,
                numa=allocation.numa,
                reservation=allocation.reservation,
                priority=record.priority,
                preempted_by=fleet.admission.preemptions[preemption_id].claims if preemption_id else (),
                is_reported=name in (listed_ids or ()) if state == "source" else None,
            )
