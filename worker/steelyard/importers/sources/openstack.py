"""Reads Nova's lists as the OpenStack client prints them: hypervisors, services, flavors and so on."""

import re
from typing import get_args

import msgspec

from steelyard.formats.table import Row, Table
from steelyard.importers.exports import Aggregate, Exports, Host, Provider, Server, ServerGroup
from steelyard.messages.base import normalize_host_name
from steelyard.messages.fleet_file import FleetGroup
from steelyard.messages.placing import GroupPolicy
from steelyard.messages.reports import Inventory
from steelyard.openstack.request_spec import Flavor

_CAPACITY_COLUMNS = {"VCPU": "vcpus", "MEMORY_MB": "memorymb", "DISK_GB": "localgb"}
_IS_UP_BY_STATE = {"up": True, "down": False}
_IS_ENABLED_BY_STATUS = {"enabled": True, "disabled": False}
_GROUP_POLICIES = get_args(GroupPolicy)
# Nova migrates no server that has one of these statuses, so it is imported as a task state.
_IMMOVABLE_STATUSES = {"error", "rescue", "verify_resize"}
# This matches the text of the scheduler hints, because parsing each cell as a Python literal is slow.
_GROUP_HINT_PATTERN = re.compile(r"""\bgroup['"]?[:=][\s\['"]*([\w-]+)""")


def read_aggregates(table: Table, exports: Exports) -> None:
    table.require_columns("Hosts", "Properties", hint="export with `openstack aggregate list --long`")
    for row in table:
        name = row.require_text("name")
        aggregate = Aggregate(
            name, row.get_text("availabilityzone"), row.get_mapping("properties"), row.get_list("hosts")
        )
        exports.store_item(exports.aggregates, name, aggregate)


def read_flavors(table: Table, exports: Exports) -> None:
    for row in table:
        name = row.require_text("name")
        flavor = Flavor(
            vcpus=row.get_int("vcpus"),
            memory_mb=row.get_int("ram"),
            root_gb=row.get_int("disk"),
            ephemeral_gb=row.get_int("ephemeral", 0),
            swap=row.get_int("swap", 0),
            name=name,
            extra_specs=row.get_mapping("properties"),
        )
        exports.store_item(exports.flavors, name, flavor)
        if flavor_id := row.get_text("id"):
            exports.flavor_names_by_id[flavor_id] = name
        if "properties" not in table.headings:
            exports.notes.add_assumption(
                "The flavor list has no extra specs, so GPUs and traits are ignored for",
                name,
                remedy="Export it with --long, or with API version 2.61 or later.",
                flavors=[name],
            )


def read_hypervisors(table: Table, exports: Exports) -> None:
    """Read `hypervisor list`, or the results of `hypervisor show`, which have more columns."""
    for row in table:
        service = row.get_mapping("service")
        cpu_info = row.get_mapping("cpuinfo")
        host = Host(
            row.require_text("hypervisorhostname"),
            up=row.get_choice("state", _IS_UP_BY_STATE) is not False,
            enabled=row.get_choice("status", _IS_ENABLED_BY_STATUS) is not False,
            hypervisor_version=row.get_int("hypervisorversion", 0),
            labels={f"cpu_{key}": cpu_info[key] for key in ("arch", "vendor", "model") if key in cpu_info},
            service_host=row.get_text("servicehost") or service.get("host"),
        )
        if re.fullmatch(r"[0-9]{1,11}", available_gb := row.get_text("diskavailableleast") or ""):
            host.available_disk_gb = int(available_gb)
        for resource, column in _CAPACITY_COLUMNS.items():
            if row.get_text(column):
                host.inventory[resource] = Inventory(
                    row.get_int(column), used=row.get_used_amount(f"{column}used")
                )
        _store_hypervisor(host, exports)
        if uuid := row.get_text("id"):
            # From API version 2.53, this is also the id of the host's resource provider.
            exports.providers.setdefault(uuid.lower(), Provider(host.name, uuid.lower()))


def _store_hypervisor(host: Host, exports: Exports) -> None:
    """Store `host`, completed with what an export that has more columns gave for it."""
    key = normalize_host_name(host.name)
    previous = exports.hypervisors.get(key, host)
    if any(
        host.inventory.get(resource, amounts) != amounts for resource, amounts in previous.inventory.items()
    ):
        exports.notes.add_note("Listed twice with different values, of which the last is used", key)
    host.inventory, host.labels = previous.inventory | host.inventory, previous.labels | host.labels
    host.enabled = host.enabled and previous.enabled
    host.hypervisor_version = host.hypervisor_version or previous.hypervisor_version
    host.service_host = host.service_host or previous.service_host
    host.available_disk_gb = host.available_disk_gb or previous.available_disk_gb
    exports.hypervisors[key] = host


def read_services(table: Table, exports: Exports) -> None:
    table.require_columns(
        "Status", "State", hint="export all the columns of `openstack compute service list`"
    )
    for row in table:
        if row.require_text("binary").lower() == "nova-compute":
            host = Host(
                row.require_text("host"),
                zone=row.get_text("zone"),
                up=bool(row.get_choice("state", _IS_UP_BY_STATE)),
                enabled=bool(row.get_choice("status", _IS_ENABLED_BY_STATUS)),
                reason=row.get_text("disabledreason"),
            )
            exports.store_item(exports.services, normalize_host_name(host.name), host)


def read_server_groups(table: Table, exports: Exports) -> None:
    for row in table:
        group_id = row.require_text("id")
        # Before API version 2.64, the column is a list of one policy.
        policy = row.get_text("policy") or next(iter(row.get_list("policies")), "")
        if policy.lower() not in _GROUP_POLICIES:
            key = "policy" if "policy" in table.headings else "policies"
            raise row.build_error(key, f"is not one of {', '.join(_GROUP_POLICIES)}")
        fields = {
            "name": group_id,
            "display_name": row.get_text("name"),
            "policy": policy.lower(),
            "max_members": row.get_mapping("rules").get("max_server_per_host", 1),
        }
        try:
            rule = msgspec.convert(fields, FleetGroup, strict=False)
        except msgspec.ValidationError as error:
            raise row.build_error("id", f"is not a valid server group: {error}") from None
        group = ServerGroup(rule, sorted(row.get_list("members")), has_rules="rules" in table.headings)
        exports.store_item(exports.groups, group_id, group)


def read_servers(table: Table, exports: Exports) -> None:
    table.require_columns(
        "ID", "Host", hint="export with `openstack server list --all-projects --long`, as an admin"
    )
    # An empty cell means that the server is not pinned; a missing column, that it is unknown.
    default_pinned_zone = "" if "pinnedavailabilityzone" in table.headings else None
    for row in table:
        server_id, hints = row.require_text("id"), row.get_text("schedulerhints") or ""
        group_match, status = _GROUP_HINT_PATTERN.search(hints), (row.get_text("status") or "").lower()
        if "same_host" in hints or "different_host" in hints:
            exports.notes.add_assumption("The same_host and different_host hints are ignored for", server_id)
        server = Server(
            host=row.get_text("host"),
            name=row.get_text("name"),
            flavor=row.get_text("flavor") or row.get_text("flavorname") or row.get_text("flavorid"),
            embedded_flavor=flavor if isinstance(flavor := row.get_cell("embeddedflavor"), Flavor) else None,
            is_volume_backed=_is_volume_backed(row),
            task_state=(row.get_text("taskstate") or "").lower()
            or (status if status in _IMMOVABLE_STATUSES else None),
            project=row.get_text("projectid"),
            group=group_match[1] if group_match else None,
            pinned_zone=row.get_text("pinnedavailabilityzone") or default_pinned_zone,
        )
        exports.store_item(exports.servers, server_id, server)


def _is_volume_backed(row: Row) -> bool:
    """Older clients leave the image id empty. The image name is also empty if the image was deleted."""
    if "imageid" in row.table.headings:
        return "volume" in (row.get_text("imageid") or "volume").lower()
    return "booted from volume" in (row.get_text("imagename") or row.get_text("image") or "").lower()
