"""Reads NUMA topologies from rows of Nova's cell database. No API exposes those of hosts."""

from collections.abc import Iterator

from msgspec import Struct

from steelyard.formats.json import load_json
from steelyard.formats.table import Table
from steelyard.importers.exports import AssignedGuestCell, Exports
from steelyard.messages.errors import InvalidRequest
from steelyard.openstack.host_cells import HostTopology
from steelyard.openstack.request_spec import parse_arguments


class _InstanceTopology(Struct):
    cells: tuple[AssignedGuestCell, ...]


def read_host_topologies(table: Table, exports: Exports) -> None:
    """Read rows of `compute_nodes`."""
    for name, topology in _iter_topologies(table, "hypervisorhostname", HostTopology):
        exports.store_item(exports.host_topologies, name, topology.cells)


def read_instance_topologies(table: Table, exports: Exports) -> None:
    """Read rows of `instance_extra`."""
    for server_id, topology in _iter_topologies(table, "instanceuuid", _InstanceTopology):
        exports.store_item(exports.instance_topologies, server_id, topology.cells)


def _iter_topologies[T](table: Table, id_key: str, topology_type: type[T]) -> Iterator[tuple[str, T]]:
    for row in table:
        if (text := row.get_text("numatopology")) and not row.get_int("deleted", 0):
            try:
                document = (
                    value if isinstance(value := row.get_cell("numatopology"), dict) else load_json(text)
                )
                topology = parse_arguments(document, topology_type)
            except InvalidRequest as error:
                raise row.build_error("numatopology", f"is not a NUMA topology: {error}") from None
            yield row.require_text(id_key), topology
