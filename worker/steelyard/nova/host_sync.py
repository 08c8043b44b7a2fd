"""Keeps the host cache up to date in the background."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from datetime import datetime, timedelta

import structlog

from steelyard.messages.errors import Error, Unavailable
from steelyard.nova.databases import ApiDatabase, Cell, get_utc_now
from steelyard.nova.host_manager import HostManager
from steelyard.nova.host_state import HostState
from steelyard.nova.placement_client import PlacementClient, Provider
from steelyard.nova.settings import Settings
from steelyard.util.retry import FailureLogger

log = structlog.get_logger()

POLL_INTERVAL_S = 2.0
FULL_SYNC_INTERVAL_S = 60.0
# Timestamps have one-second resolution and come from other clocks. A full sync finds any missed row.
_CLOCK_SKEW_MARGIN = timedelta(seconds=3)


class HostSynchronizer:
    def __init__(self, settings: Settings, api_database: ApiDatabase, placement: PlacementClient) -> None:
        self.settings, self.api_database, self.placement = settings, api_database, placement
        self.host_manager = HostManager(settings)
        self.cells: dict[str, Cell] = {}
        self._nodes_synced_at: dict[str, datetime] = {}
        self._min_service_versions: dict[str, int | None] = {}
        self._sync_lock = asyncio.Lock()
        self._last_sync_started_at = 0.0

    async def run_sync_loops(self) -> None:
        async with asyncio.TaskGroup() as task_group:
            task_group.create_task(_run_periodically(POLL_INTERVAL_S, self.sync_databases))
            task_group.create_task(_run_periodically(POLL_INTERVAL_S / 4, self._sync_stale_trees))
            task_group.create_task(_run_periodically(FULL_SYNC_INTERVAL_S, self.sync_all_hosts))

    async def sync_all_hosts(self) -> None:
        """Reload everything. Placement sends no notifications, so only this detects every released claim."""
        await self.sync_aggregates()
        await self.sync_databases(is_full_sync=True)
        self.host_manager.known_traits = await self.placement.fetch_traits()
        host_uuids, started_at = list(self.host_manager.hosts), time.monotonic()
        self.host_manager.stale_host_uuids.clear()
        has_bare_metal = any(host.node.is_bare_metal for host in self.host_manager.hosts.values())
        custom_classes = await self.placement.fetch_custom_classes() if has_bare_metal else []
        trees = await self.placement.fetch_provider_trees(["MEMORY_MB", *custom_classes])
        for uuid in host_uuids:
            self._apply_provider_tree(uuid, trees, started_at)

    async def sync_aggregates(self) -> None:
        """Reload the aggregates. Retry if a cast, which is newer, updates them during the query."""
        while True:
            previous_aggregates = self.host_manager.aggregates
            aggregates = await self.api_database.fetch_aggregates()
            if self.host_manager.aggregates is previous_aggregates:
                self.host_manager.set_aggregates(aggregates)
                return

    async def sync_databases(self, *, is_full_sync: bool = False) -> None:
        """Apply every write that preceded this call. Concurrent callers share one read."""
        requested_at = time.monotonic()
        async with self._sync_lock:
            if self._last_sync_started_at > requested_at and not is_full_sync:
                return
            self._last_sync_started_at = time.monotonic()
            host_manager = self.host_manager
            host_manager.expire_claims(requested_at)
            try:
                await self._sync_cell_list()
            finally:
                # Known cells are synced even while the API database is down.
                await asyncio.gather(*(self._sync_cell(cell, is_full_sync) for cell in self.cells.values()))
            versions = filter(None, map(self._min_service_versions.get, self.cells))
            host_manager.min_service_version = min(versions, default=0)
            if is_full_sync or not all(host.is_mapped for host in host_manager.hosts.values()):
                host_manager.update_host_mappings(await self.api_database.fetch_mapped_host_names())

    async def confirm_hosts_active(self, hosts: set[HostState]) -> bool:
        hosts_by_cell = defaultdict(list)
        for host in hosts:
            hosts_by_cell[host.node.cell_uuid].append(host)
        for uuid, cell_hosts in hosts_by_cell.items():
            try:
                active_host_names = await self.cells[uuid].fetch_active_host_names(
                    {host.node.host for host in cell_hosts}
                )
            except Unavailable as error:
                self.host_manager.mark_cell_unreachable(uuid, error)
                return False
            self.host_manager.update_service_status(cell_hosts, active_host_names)
        return all(host.is_active for host in hosts)

    async def audit_hardware_claims(self) -> None:
        """Delete the hardware claims that another service has released in Placement."""
        hosts = self.host_manager.hosts_to_audit
        for host in list(hosts):
            instances = {instance for instance, _ in host.list_hardware_claims()}
            consumers = await self.placement.fetch_provider_consumers(host.node.uuid)
            hosts.discard(host)
            self.host_manager.delete_claims(host, instances - consumers)

    async def _sync_cell_list(self) -> None:
        cells, host_manager = await self.api_database.fetch_cells(), self.host_manager
        removed_cell_uuids = self.cells.keys() - {cell.uuid for cell in cells}
        for uuid in removed_cell_uuids:
            host_manager.remove_nodes([host.node.uuid for host in self._get_cell_hosts(uuid)])
            del self.cells[uuid]
        self.cells.update({cell.uuid: cell for cell in cells})
        host_manager.disabled_cells = {cell.uuid for cell, enabled in cells.items() if not enabled}

    async def _sync_cell(self, cell: Cell, is_full_sync: bool) -> None:
        host_manager, started_at = self.host_manager, get_utc_now()
        since = None if is_full_sync else self._nodes_synced_at.get(cell.uuid)
        try:
            nodes = await cell.fetch_nodes(since)
            deleted_uuids = await cell.fetch_deleted_node_uuids(since) if since else []
            active_host_names = await cell.fetch_active_host_names()
            self._min_service_versions[cell.uuid] = await cell.fetch_min_service_version()
            if self.settings.image_weight_multiplier and nodes:
                host_names = {node.host for node in nodes}
                rows = await cell.fetch_image_property_counts(host_names if since else ())
                rows = [row for row in rows if row.host in host_names]
                host_manager.image_properties.replace_counts(host_names, rows)
        except Unavailable as error:
            self.host_manager.mark_cell_unreachable(cell.uuid, error)
            return
        if since is None:
            deleted_uuids = [host.node.uuid for host in self._get_cell_hosts(cell.uuid)]
        host_manager.remove_nodes(set(deleted_uuids).difference(node.uuid for node in nodes))
        host_manager.update_nodes(nodes)
        host_manager.update_service_status(self._get_cell_hosts(cell.uuid), active_host_names)
        self._nodes_synced_at[cell.uuid] = started_at - _CLOCK_SKEW_MARGIN
        if cell.uuid in host_manager.unreachable_cells:
            host_manager.unreachable_cells.remove(cell.uuid)
            log.info("cell_back", cell=cell.uuid)

    def _get_cell_hosts(self, cell_uuid: str) -> list[HostState]:
        return [host for host in self.host_manager.hosts.values() if host.node.cell_uuid == cell_uuid]

    async def _sync_stale_trees(self) -> None:
        stale_uuids = self.host_manager.stale_host_uuids
        # A concurrent full sync may remove entries.
        for uuid in filter(stale_uuids.__contains__, list(stale_uuids)):
            stale_uuids.remove(uuid)
            started_at, host = time.monotonic(), self.host_manager.hosts.get(uuid)
            is_bare_metal = host and host.node.is_bare_metal
            classes = await self.placement.fetch_provider_classes(uuid) if is_bare_metal else {"MEMORY_MB"}
            self._apply_provider_tree(
                uuid, await self.placement.fetch_provider_trees(classes, uuid), started_at
            )
        await self.audit_hardware_claims()

    def _apply_provider_tree(
        self, uuid: str, trees: dict[str, dict[str, Provider]], started_at: float
    ) -> None:
        """Cache the tree, unless a claim or a release overlapped its query and so may or may not be in it."""
        host = self.host_manager.hosts.get(uuid)
        if host and (
            uuid in self.host_manager.stale_host_uuids
            or any(
                claim.claimed_at is None or claim.claimed_at > started_at for claim in host.claims.values()
            )
        ):
            self.host_manager.stale_host_uuids.add(uuid)
        else:
            self.host_manager.update_provider_tree(uuid, trees.get(uuid, {}))


async def _run_periodically(interval_s: float, sync_function: Callable[[], Awaitable[None]]) -> None:
    failure_logger = FailureLogger(failure_event="hosts_not_refreshed", reason_key="cause")
    while True:
        await asyncio.sleep(interval_s)
        try:
            await sync_function()
            failure_logger.log_recovery()
        except Error as error:
            failure_logger.log_failure(error)
