"""Read-only access to Nova's API and cell databases."""

import asyncio
from collections import defaultdict
from collections.abc import Collection, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import msgspec
import sqlalchemy as sql
import structlog
from sqlalchemy.exc import DBAPIError, SQLAlchemyError

from steelyard.messages.errors import InvalidRequest, Unavailable
from steelyard.messages.json_depth import decode_json
from steelyard.nova.host_state import ComputeNode
from steelyard.nova.image_weigher import METADATA_KEY_PATTERN
from steelyard.nova.pci import PciPool
from steelyard.nova.settings import Settings
from steelyard.openstack.host_cells import HostCell, HostTopology
from steelyard.openstack.nova_conf import NovaConf
from steelyard.openstack.request_spec import Aggregate, Flavor, parse_arguments, unwrap_versioned_objects

log = structlog.get_logger()

_CELL0_UUID = "00000000-0000-0000-0000-000000000000"
_TIMEOUTS_S = {"connect_timeout": 5, "read_timeout": 30, "write_timeout": 30}
_COMPUTE_SERVICES_CLAUSE = (
    "FROM services s WHERE s.binary = 'nova-compute' AND s.deleted = 0 AND NOT s.forced_down"
)
_NODES_QUERY = """
    SELECT uuid, host, hypervisor_hostname, hypervisor_type, hypervisor_version, host_ip, cpu_info,
        supported_instances, vcpus, vcpus_used, memory_mb, free_ram_mb, local_gb, local_gb_used, free_disk_gb,
        disk_available_least, cpu_allocation_ratio, ram_allocation_ratio, disk_allocation_ratio, stats,
        metrics, pci_stats, numa_topology
    FROM compute_nodes
    WHERE deleted = 0 AND uuid IS NOT NULL AND host IS NOT NULL AND free_disk_gb IS NOT NULL
"""


def get_utc_now() -> datetime:
    """Return the time as Nova stores it: naive UTC."""
    return datetime.now(UTC).replace(tzinfo=None)


class Database:
    def __init__(self, name: str, url: str, connection_parameters: str | None = None) -> None:
        """`connection_parameters` is a query string that is appended to `url`, as in oslo.db."""
        self.name = name
        try:
            parsed_url = sql.make_url(url).update_query_string(connection_parameters or "", append=True)
            if parsed_url.get_backend_name() not in ("mysql", "mariadb"):
                raise InvalidRequest(f"{name} is not MySQL or MariaDB")
            self._engine = sql.create_engine(
                parsed_url.set(drivername="mysql+pymysql").difference_update_query(["plugin"]),
                connect_args=_TIMEOUTS_S,
                isolation_level="AUTOCOMMIT",
                pool_pre_ping=True,
                pool_reset_on_return=None,
            )
        except SQLAlchemyError, ValueError:
            raise InvalidRequest(f"the URL of {name} is missing or not valid") from None

    async def fetch_rows(self, query: str, **parameters: Any) -> Sequence[Any]:
        try:
            return await asyncio.to_thread(self._execute_query, query, parameters)
        except SQLAlchemyError as error:
            # The driver's message may quote part of a malformed URL, so only its error code is reported.
            driver_args = error.orig.args[:1] if isinstance(error, DBAPIError) and error.orig else ()
            error_code_suffix = (
                f", MySQL error {driver_args[0]}" if driver_args and isinstance(driver_args[0], int) else ""
            )
            raise Unavailable(f"cannot read {self.name}: {type(error).__name__}{error_code_suffix}") from None

    def _execute_query(self, query: str, parameters: dict[str, Any]) -> Sequence[Any]:
        list_parameters: list[Any] = [
            sql.bindparam(key, expanding=True) for key, value in parameters.items() if type(value) is list
        ]
        with self._engine.connect() as connection:
            return connection.execute(sql.text(query).bindparams(*list_parameters), parameters).all()


class InstanceLocation(NamedTuple):
    uuid: str
    host: str | None
    task_state: str | None
    deleted: int


class Cell:
    def __init__(self, uuid: str, url: str, connection_parameters: str | None, settings: Settings) -> None:
        self.uuid = uuid
        self._database = Database(f"the database of cell {uuid}", url, connection_parameters)
        # By compute node: the hash of its `numa_topology` column, and the parsed cells.
        self._numa_cache: dict[str, tuple[int, tuple[HostCell, ...]]] = {}
        self._settings = settings

    async def fetch_nodes(self, changed_since: datetime | None) -> list[ComputeNode]:
        time_condition = " AND COALESCE(updated_at, created_at) >= :since" if changed_since else ""
        return [
            self._parse_node(row)
            for row in await self._database.fetch_rows(_NODES_QUERY + time_condition, since=changed_since)
        ]

    async def fetch_deleted_node_uuids(self, since: datetime) -> list[str]:
        query = "SELECT uuid FROM compute_nodes WHERE deleted != 0 AND deleted_at >= :since"
        return [row.uuid for row in await self._database.fetch_rows(query, since=since)]

    async def fetch_active_host_names(self, host_names: Collection[str] = ()) -> set[str]:
        """Return the hosts, among `host_names` if given, whose service is enabled and up."""
        now, heartbeat_timeout = get_utc_now(), timedelta(seconds=self._settings.service_down_time_s)
        query = f"SELECT host {_COMPUTE_SERVICES_CLAUSE} AND NOT s.disabled"
        query += " AND COALESCE(last_seen_up, created_at) BETWEEN :first AND :last"
        host_parameters = {"hosts": list(host_names)} if host_names else {}
        query += " AND host IN :hosts" if host_names else ""
        rows = await self._database.fetch_rows(
            query, first=now - heartbeat_timeout, last=now + heartbeat_timeout, **host_parameters
        )
        return {row[0] for row in rows}

    async def fetch_min_service_version(self) -> int | None:
        ((version,),) = await self._database.fetch_rows(f"SELECT MIN(version) {_COMPUTE_SERVICES_CLAUSE}")
        return None if version is None else int(version)

    async def fetch_instance_locations(self, uuids: Collection[str]) -> list[InstanceLocation]:
        query = "SELECT uuid, host, task_state, deleted FROM instances WHERE uuid IN :uuids"
        return [InstanceLocation(*row) for row in await self._database.fetch_rows(query, uuids=list(uuids))]

    async def fetch_image_property_counts(self, host_names: Collection[str] = ()) -> Sequence[Any]:
        """Return rows of (host, metadata key, value, instance count), for `host_names` if given."""
        host_parameters = {"hosts": list(host_names)} if host_names else {}
        query = f"""
            SELECT i.host, m.key, m.value, COUNT(*) FROM instances i
            JOIN instance_system_metadata m ON m.instance_uuid = i.uuid
            WHERE i.deleted = 0 AND m.deleted = 0 AND m.key REGEXP :pattern AND m.value IS NOT NULL
                AND i.host {"IN :hosts" if host_names else "IS NOT NULL"}
            GROUP BY i.host, m.key, m.value, BINARY m.value
        """
        return await self._database.fetch_rows(query, pattern=METADATA_KEY_PATTERN, **host_parameters)

    def _parse_node(self, row: Any) -> ComputeNode:
        ratios, disk_available_least_gb = self._settings.initial_allocation_ratios, row.disk_available_least
        return ComputeNode(
            uuid=row.uuid,
            cell_uuid=self.uuid,
            host=row.host,
            hypervisor_hostname=row.hypervisor_hostname,
            hypervisor_type=row.hypervisor_type,
            hypervisor_version=row.hypervisor_version,
            host_ip=row.host_ip,
            cpu_info=row.cpu_info,
            supported_instances=_decode_json(row.supported_instances, []),
            vcpus_total=row.vcpus,
            vcpus_used=row.vcpus_used,
            total_usable_ram_mb=row.memory_mb,
            free_ram_mb=row.free_ram_mb or 0,
            total_usable_disk_gb=row.local_gb,
            free_disk_mb=1024
            * (
                row.free_disk_gb
                if disk_available_least_gb is None
                else min(row.free_disk_gb, disk_available_least_gb)
            ),
            disk_mb_used=1024 * row.local_gb_used,
            cpu_allocation_ratio=row.cpu_allocation_ratio or ratios["cpu"],
            ram_allocation_ratio=row.ram_allocation_ratio or ratios["ram"],
            disk_allocation_ratio=row.disk_allocation_ratio or ratios["disk"],
            stats=_decode_json(row.stats, {}),
            metrics={
                metric["name"]: metric["value"]
                for metric in _decode_json(row.metrics, [])
                if "value" in metric
            },
            pci_pools=parse_pci_pools(row.pci_stats),
            numa_cells=self._get_numa_cells(row.uuid, row.numa_topology),
        )

    def _get_numa_cells(self, node_uuid: str, text: str | None) -> tuple[HostCell, ...]:
        if not text:
            return ()
        if self._numa_cache.get(node_uuid, (None,))[0] != hash(text):
            try:
                cells = parse_numa_cells(text)
            except InvalidRequest, msgspec.DecodeError:
                log.warning("numa_topology_ignored", node=node_uuid)
                cells = ()
            self._numa_cache[node_uuid] = hash(text), cells
        return self._numa_cache[node_uuid][1]


class ApiDatabase:
    def __init__(self, conf: NovaConf, settings: Settings) -> None:
        self._database = Database(
            "[api_database]",
            conf.get_value("api_database", "connection") or "",
            conf.get_value("api_database", "connection_parameters"),
        )
        self._cell_parameters = conf.get_value("database", "connection_parameters")
        self._default_url = conf.get_value("database", "connection")
        self._settings = settings
        self._cells: dict[tuple[str, str], Cell] = {}

    async def fetch_cells(self) -> dict[Cell, bool]:
        """Return each cell except cell0, mapped to whether it is enabled."""
        query = "SELECT uuid, database_connection, disabled FROM cell_mappings WHERE uuid != :cell0"
        cells = {}
        for uuid, url, disabled in await self._database.fetch_rows(query, cell0=_CELL0_UUID):
            if (uuid, url) not in self._cells:
                self._cells[uuid, url] = Cell(
                    uuid, expand_url_template(url, self._default_url), self._cell_parameters, self._settings
                )
            cells[self._cells[uuid, url]] = not disabled
        return cells

    async def fetch_mapped_host_names(self) -> set[str]:
        return {row[0] for row in await self._database.fetch_rows("SELECT host FROM host_mappings")}

    async def fetch_group_members(self, group_uuid: str) -> set[str]:
        query = """
            SELECT m.instance_uuid FROM instance_group_member m
            JOIN instance_groups g ON g.id = m.group_id WHERE g.uuid = :uuid
        """
        return {row[0] for row in await self._database.fetch_rows(query, uuid=group_uuid)}

    async def fetch_aggregates(self) -> list[Aggregate]:
        aggregate_rows = await self._database.fetch_rows("SELECT id, uuid FROM aggregates")
        hosts_by_aggregate = defaultdict(list)
        for aggregate_id, host in await self._database.fetch_rows(
            "SELECT aggregate_id, host FROM aggregate_hosts"
        ):
            hosts_by_aggregate[aggregate_id].append(host)
        metadata = await self._fetch_key_values("aggregate_id", "aggregate_metadata")
        return [
            Aggregate(aggregate_id, uuid, hosts_by_aggregate[aggregate_id], metadata[aggregate_id])
            for aggregate_id, uuid in aggregate_rows
        ]

    async def fetch_flavors(self) -> list[Flavor]:
        query = "SELECT id, vcpus, memory_mb, root_gb, ephemeral_gb, swap, name FROM flavors ORDER BY name"
        flavor_rows = await self._database.fetch_rows(query)
        extra_specs = await self._fetch_key_values("flavor_id", "flavor_extra_specs")
        return [Flavor(*row[1:], extra_specs=extra_specs[row.id]) for row in flavor_rows]  # type: ignore[misc]

    async def _fetch_key_values(self, owner_column: str, table: str) -> dict[int, dict[str, str]]:
        pairs: dict[int, dict[str, str]] = defaultdict(dict)
        for owner_id, key, value in await self._database.fetch_rows(
            f"SELECT {owner_column}, t.key, t.value FROM {table} t"
        ):
            pairs[owner_id][key] = value or ""
        return pairs


def parse_numa_cells(text: str) -> tuple[HostCell, ...]:
    """Parse the column `compute_nodes.numa_topology`."""
    return parse_arguments(decode_json(text), HostTopology).cells


def parse_pci_pools(text: str | None) -> list[PciPool]:
    """Parse the column `compute_nodes.pci_stats`, in nova-compute's order: fewest tags first."""
    pools = unwrap_versioned_objects(_decode_json(text, {})).get("objects", ())
    return sorted((pool | (pool.pop("tags", None) or {}) for pool in pools), key=len)


def expand_url_template(template: str, default_url: str | None) -> str:
    """Fill placeholders such as `{password}` in a cell's URL `template` from `default_url`."""
    try:
        base = urlsplit(default_url or "")
        names = ("scheme", "username", "password", "hostname", "port", "query", "fragment")
        return template.format(path=base.path.lstrip("/"), **{name: getattr(base, name) for name in names})
    except LookupError, ValueError:
        return template


def _decode_json(text: str | None, default: Any) -> Any:
    return (text and decode_json(text)) or default
