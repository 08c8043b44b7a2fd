"""Reads the vHost, vInfo and vDatastore sheets of an RVTools export from vCenter."""

import math
import re

from steelyard.formats.table import Row, Table
from steelyard.importers.exports import Datastore, Exports, Host, Server, ServerGroup
from steelyard.messages.base import normalize_host_name
from steelyard.messages.fleet_file import FleetGroup
from steelyard.messages.placing import GroupPolicy
from steelyard.messages.reports import Inventory

MAIN_COLUMNS: tuple[str, ...] = (
    "vm",
    "host",
    "hosts",
    "cluster",
    "datacenter",
    "cpus",
    "cores",
    "memory",
    "path",
)
_WORKSHEET_NAME_PATTERN = re.compile(r"(RVTools_tab)?d?v[A-Z]\w+")
_POLICY_BY_RULE: dict[str, GroupPolicy] = {"affinity": "affinity", "antiaffinity": "anti-affinity"}


def is_rvtools_table(table: Table) -> bool:
    name = table.title or table.path.stem
    return "visdkserver" in table.headings or bool(
        _WORKSHEET_NAME_PATTERN.fullmatch(name) and "datacenter" in table.headings
    )


def read_hosts(table: Table, exports: Exports) -> None:
    """Read vHost. Its `# vCPUs` and `vRAM` columns are allocations to VMs, not capacities."""
    exports.notes.add_note(
        "RVTools: a host's VCPU total is `# Cores`, doubled if `HT Active`; `# vCPUs` is its usage."
    )
    for row in table:
        thread_count = row.get_int("cores") * (2 if row.get_boolean("htactive") else 1)
        is_in_maintenance = bool(row.get_boolean("inmaintenancemode"))
        vendor = re.search("Intel|AMD", row.get_text("cpumodel") or "")
        version = re.search(r"\b([0-9]{1,2})\.([0-9]{1,2})\.([0-9]{1,2})\b", row.get_text("esxversion") or "")
        labels = {
            "datacenter": row.get_text("datacenter"),
            "model": row.get_text("model"),
            "cpu_model": row.get_text("cpumodel"),
            "cpu_vendor": vendor[0] if vendor else None,
        }
        host = Host(
            row.require_text("host"),
            inventory={
                "VCPU": exports.build_physical_inventory("VCPU", thread_count, row.get_int("vcpus", 0)),
                "MEMORY_MB": exports.build_physical_inventory(
                    "MEMORY_MB", _get_mebibytes(row, "memory"), _get_mebibytes(row, "vram", default=0)
                ),
            },
            zone=row.get_text("cluster"),
            cell=_build_qualified_name(row, "datacenter", "cluster") or None,
            rack=row.get_text("vsanfaultdomainname"),
            enabled=not is_in_maintenance,
            reason="maintenance mode" if is_in_maintenance else None,
            hypervisor_version=int("".join(part.zfill(3) for part in version.groups())) if version else 0,
            labels={name: text for name, text in labels.items() if text},
        )
        exports.store_item(exports.other_hosts, normalize_host_name(host.name), host)


def read_virtual_machines(table: Table, exports: Exports) -> None:
    """Read vInfo. A VM that is powered off counts, because it may be started."""
    for row in table:
        name = row.require_text("vm")
        if row.get_boolean("template") or row.get_boolean("srmplaceholder"):
            exports.notes.add_note("Skipped templates and placeholders", name)
            continue
        if (row.get_text("powerstate") or "").lower() == "poweredoff":
            exports.notes.add_note("Powered-off VMs count in full", name)
        datastore = re.match(r"\[(.+?)\]", row.get_text("path") or "")
        server = Server(
            host=row.get_text("host"),
            name=name,
            resources={
                "VCPU": row.get_int("cpus"),
                "MEMORY_MB": _get_mebibytes(row, "memory"),
                "DISK_GB": math.ceil(_get_mebibytes(row, "inuse", default=0) / 1024),
            },
            datastore=_build_datastore_name(row, datastore[1]) if datastore else None,
            group=_read_cluster_rule(row, exports),
        )
        # A VM ID is unique only within one vCenter, and a name not even there.
        server_id = _build_qualified_name(row, "visdkserver", "vmid" if row.get_text("vmid") else "vm")
        if server_id in exports.servers and exports.servers[server_id] != server:
            server_id += f" ({table.position_name} {row.position})"
        exports.servers[server_id] = server


def read_datastores(table: Table, exports: Exports) -> None:
    for row in table:
        total_mb = _get_mebibytes(row, "capacity")
        inventory = Inventory(
            total_mb // 1024, used=math.ceil((total_mb - _get_mebibytes(row, "free")) / 1024)
        )
        hosts, name = row.get_list("hosts"), _build_datastore_name(row, row.require_text("name"))
        if row.get_boolean("accessible") is not False:
            # Local datastores of different hosts may have the same name.
            key = (
                name
                if exports.datastores.get(name, Datastore(hosts, inventory)).hosts == hosts
                else f"{name} {hosts}"
            )
            exports.store_item(exports.datastores, key, Datastore(hosts, inventory))


def _read_cluster_rule(row: Row, exports: Exports) -> str | None:
    """Return the group for the VM's DRS rule, if it has exactly one and that is an affinity rule."""
    if (rule_type := row.get_text("clusterrules")) is None:
        return None
    policy, rule_name = (
        _POLICY_BY_RULE.get(re.sub(r"\W", "", rule_type.lower())),
        row.get_text("clusterrulenames"),
    )
    if not (policy and rule_name):
        exports.notes.add_assumption("Cluster rules are ignored for", row.require_text("vm"))
        return None
    name = _build_qualified_name(row, "cluster", "clusterrulenames")
    exports.groups[name] = ServerGroup(FleetGroup(name, policy))
    return name


def _get_mebibytes(row: Row, name: str, default: int | None = None) -> int:
    """Read the column `name`, whose heading ends in MiB, MB or nothing, depending on RVTools' version."""
    keys = [key for unit in ("mib", "mb", "") if (key := name + unit) in row.table.headings]
    return row.get_int(keys[0] if keys else name, default)


def _build_qualified_name(row: Row, *keys: str) -> str:
    return "/".join(filter(None, map(row.get_text, keys)))


def _build_datastore_name(row: Row, name: str) -> str:
    return "/".join(filter(None, [row.get_text("visdkserver"), name]))
