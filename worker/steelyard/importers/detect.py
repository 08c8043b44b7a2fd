"""Detects each file's format from its content, and passes it to its reader."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from steelyard.formats.columns import EXAMPLE_SIZE_COLUMNS, to_column_key
from steelyard.formats.delimited import parse_table
from steelyard.formats.json import has_json_prefix, load_json_documents
from steelyard.formats.table import Table, build_table_from_objects
from steelyard.formats.text import prefix_errors, read_text
from steelyard.formats.workbook import WORKBOOK_SUFFIXES, read_workbook
from steelyard.formats.yaml import load_yaml
from steelyard.importers.exports import Exports
from steelyard.importers.sources import (
    kubernetes,
    nova_database,
    openstack,
    openstack_rest,
    placement,
    proxmox,
    rvtools,
    spreadsheet,
    spreadsheet_columns,
)
from steelyard.messages.errors import InvalidRequest
from steelyard.openstack.oslo_config import NovaConf

TableReader = Callable[[Table, Exports], None]


def _read_field_table(table: Table, exports: Exports) -> None:
    """Read the table of a `show` command, which has one row per field."""
    fields = {row.get_text("field") or "": row.get_text("value") for row in table}
    if not _read_document(table.path, fields, exports):
        raise InvalidRequest("of the client's `show` commands, only `hypervisor show` can be imported")


_RVTOOLS_READERS: tuple[tuple[set[str], TableReader], ...] = (
    ({"host", "cores", "htactive"}, rvtools.read_hosts),
    ({"vm", "powerstate", "host", "cpus", "memory"}, rvtools.read_virtual_machines),
    ({"name", "hosts", "capacitymib", "freemib"}, rvtools.read_datastores),
    ({"name", "hosts", "capacitymb", "freemb"}, rvtools.read_datastores),
)
# A table goes to the first reader whose columns it has.
_TABLE_READERS: tuple[tuple[set[str], TableReader], ...] = (
    ({"hypervisorhostname", "numatopology"}, nova_database.read_host_topologies),
    ({"instanceuuid", "numatopology"}, nova_database.read_instance_topologies),
    ({"hypervisorhostname"}, openstack.read_hypervisors),
    ({"binary", "host"}, openstack.read_services),
    ({"resourceclass", "usage"}, placement.read_usages),
    ({"resourceclass"}, placement.read_inventories),
    ({"uuid", "name", "generation"}, placement.read_providers),
    ({"name", "ram", "disk", "vcpus", "ephemeral"}, openstack.read_flavors),
    ({"status", "flavor"}, openstack.read_servers),
    ({"status", "flavorname"}, openstack.read_servers),
    ({"status", "flavorid"}, openstack.read_servers),
    ({"id", "name", "policy"}, openstack.read_server_groups),
    ({"id", "name", "policies"}, openstack.read_server_groups),
    ({"name", "availabilityzone", "hosts"}, openstack.read_aggregates),
    ({"field", "value"}, _read_field_table),
    *_RVTOOLS_READERS,
)
# Lists with only this column. In delimited text, any one-word line could be their header.
_SINGLE_COLUMN_READERS: dict[str, TableReader] = {
    "name": placement.read_traits,
    "uuid": placement.read_provider_aggregates,
}
# Columns that identify a list that lacks a required one, which must not be read as a spreadsheet of hosts.
_SIGNATURE_COLUMNS = (
    ({"id", "hypervisortype", "hostip"}, "hypervisor list", ["Hypervisor Hostname"]),
    ({"id", "zone", "status", "state", "updatedat"}, "compute service list", ["Binary", "Host"]),
    ({"allocationratio", "stepsize"}, "resource provider inventory list", ["resource_class"]),
    ({"rootprovideruuid", "parentprovideruuid"}, "resource provider list", ["uuid", "name", "generation"]),
    ({"ispublic", "vcpus"}, "flavor list", ["Name", "RAM", "Disk", "Ephemeral"]),
    ({"ispublic", "ram"}, "flavor list", ["VCPUs"]),
    ({"id", "networks", "powerstate"}, "server list", ["Status", "Flavor"]),
    ({"id", "networks", "image"}, "server list", ["Status", "Flavor"]),
    ({"hosts", "properties"}, "aggregate list", ["Name", "Availability Zone"]),
)
_PLAIN_AGGREGATE_COLUMNS = {"id", "uuid", "name", "availabilityzone", "properties"}
_YAML_SUFFIXES = {".yaml", ".yml"}
_SUPPORTED_SUFFIXES = {
    "",
    ".conf",
    ".csv",
    ".json",
    ".jsonl",
    ".tsv",
    ".txt",
    ".xlsx",
    ".xlsm",
    *_YAML_SUFFIXES,
}
_INI_SECTION_PATTERN = re.compile(r"^[ \t]*\[[A-Za-z_][\w.-]*\][ \t]*$", re.MULTILINE)
_YAML_EXPORT_PATTERN = re.compile(r"(#.*\n|---\n|\n){0,100}(- [\w ]+: |apiVersion: |aggregates:)")
_NO_ROWS_NOTE = "There are no rows in"
_SKIPPED_FILE_NOTE = "Skipped files that are empty or of an unknown format"
_UNKNOWN_FORMAT_MESSAGE = (
    "unknown format. Expected the output of `openstack ... list`, `kubectl get nodes -o json`, RVTools or "
    "Proxmox, nova.conf, or a spreadsheet whose header has a host name and sizes, "
    f"such as host, {EXAMPLE_SIZE_COLUMNS}"
)


def read_files(paths: Iterable[Path], exports: Exports) -> None:
    """Read the files and directories `paths`. A file of an unknown format is skipped only in a directory."""
    for input_path in paths:
        is_directory = input_path.is_dir()
        for path in _iter_export_files(input_path, exports) if is_directory else [input_path]:
            with prefix_errors(path):
                is_workbook = path.suffix.lower() in WORKBOOK_SUFFIXES
                text = "" if is_workbook else read_text(path)
                if _read_worksheets(path, exports) if is_workbook else _read_text_export(path, text, exports):
                    continue
                if not is_directory:
                    raise InvalidRequest(
                        _UNKNOWN_FORMAT_MESSAGE if is_workbook or text.strip() else "the file is empty"
                    )
                exports.notes.add_note(_SKIPPED_FILE_NOTE, path.name)


def _iter_export_files(directory: Path, exports: Exports) -> Iterator[Path]:
    """Yield the files under `directory`, except hidden files and Excel's lock files."""
    prefix_length = len(directory.parts)
    for path in sorted(directory.rglob("*")):
        if path.is_file() and not any(part.startswith((".", "~$")) for part in path.parts[prefix_length:]):
            if path.suffix.lower() in _SUPPORTED_SUFFIXES:
                yield path
            else:
                exports.notes.add_note(_SKIPPED_FILE_NOTE, path.name)


def _read_worksheets(path: Path, exports: Exports) -> bool:
    has_known_worksheet = False
    for title, table in read_workbook(path, _find_reader).items():
        with prefix_errors(f"sheet {title}"):
            if table and _read_table(table, exports):
                has_known_worksheet = True
            else:
                exports.notes.add_note("Skipped sheets that are hidden or of an unknown format", title)
    return has_known_worksheet


def _read_text_export(path: Path, text: str, exports: Exports) -> bool:
    if has_json_prefix(text):
        return _read_json(path, text, exports)
    if _YAML_EXPORT_PATTERN.match(text):
        return _read_document(path, load_yaml(text), exports)
    if _INI_SECTION_PATTERN.search(text):
        exports.nova_conf = exports.nova_conf or NovaConf()
        exports.nova_conf.add_source(text, str(path))
        return True
    if table := parse_table(path, text, _find_reader):
        return _read_table(table, exports)
    if path.suffix.lower() in _YAML_SUFFIXES:
        return _read_document(path, load_yaml(text), exports)
    # If the name says JSON, the JSON parser gives the most useful error.
    return path.suffix.lower() == ".json" and bool(text.strip()) and _read_json(path, text, exports)


def _read_json(path: Path, text: str, exports: Exports) -> bool:
    """Read one JSON document, or several that a shell loop has concatenated."""
    results = {_read_document(path, document, exports) for document in load_json_documents(text)}
    if len(results) > 1:
        raise InvalidRequest("one of the JSON documents in the file has an unknown format")
    return results.pop()


def _read_document(path: Path, document: Any, exports: Exports) -> bool:
    if isinstance(document, dict):
        if "hypervisorhostname" in map(to_column_key, document):
            document = [document]
        elif proxmox.is_resource_list(document.get("data")):
            document = document["data"]
        else:
            return kubernetes.read_objects(document, exports) or openstack_rest.read_rest_body(
                path, document, exports
            )
    if not isinstance(document, list):
        return False
    if proxmox.is_resource_list(document):
        proxmox.read_resources(document, exports)
        return True
    if not document:
        exports.notes.add_note(_NO_ROWS_NOTE, path.name)
    return not document or _read_table(build_table_from_objects(path, document), exports)


def _read_table(table: Table, exports: Exports) -> bool:
    if rvtools.is_rvtools_table(table):
        # Custom attributes may repeat a heading.
        reader, read_keys = _match_columns(_RVTOOLS_READERS, table.headings), rvtools.MAIN_COLUMNS
    else:
        read_keys = tuple(table.headings)
        reader = _find_reader(table.headings) or _SINGLE_COLUMN_READERS.get(" ".join(table.headings))
    if reader is None:
        return False
    table.require_unique_columns(read_keys)
    if first_record := next(table.records, None):
        reader(replace(table, records=chain([first_record], table.records)), exports)
    else:
        exports.notes.add_note(_NO_ROWS_NOTE, table.title or table.path.name)
    for note in table.format_notes():
        exports.notes.add_note(note)
    return True


def _match_columns(
    readers: Iterable[tuple[set[str], TableReader]], keys: Collection[str]
) -> TableReader | None:
    return next((reader for columns, reader in readers if columns.issubset(keys)), None)


def _find_reader(keys: Collection[str]) -> TableReader | None:
    if reader := _match_columns(_TABLE_READERS, keys):
        return reader
    if {"id", "name", "availabilityzone"} <= set(keys) <= _PLAIN_AGGREGATE_COLUMNS:
        return openstack.read_aggregates
    for columns, command, required_columns in _SIGNATURE_COLUMNS:
        if columns.issubset(keys):
            return partial(_reject_incomplete_table, command, required_columns)
    if spreadsheet.is_instance_header(keys):
        return spreadsheet.read_instances
    return spreadsheet.read_hosts if spreadsheet_columns.is_header(keys) else None


def _reject_incomplete_table(
    command: str, required_columns: list[str], table: Table, exports: Exports
) -> None:
    table.require_columns(*required_columns, hint=f"export all the columns of `openstack {command}`")
