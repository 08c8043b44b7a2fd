"""Turns the stack's identical hosts into a heterogeneous fleet with one identical pair."""

import getpass
import json
import uuid
from random import Random

import pymysql

from tests.benchmarks import nova_peer as peer
from tests.benchmarks.nova_schedulers import execute_sql
from tests.nova_integration import numa_hardware
from tests.nova_integration.placement_api import call_placement, claim_resources

HOST_COUNT = 36
OTHER_PROJECT_ID = "c" * 32


def format_host_name(index):
    return f"host{index:05d}"


def format_host_names(*indices):
    return [format_host_name(index) for index in indices]


def make_uuid(text):
    return str(uuid.uuid5(uuid.NAMESPACE_OID, text))


CELL1, CELL2 = make_uuid("cell1"), make_uuid("cell2")
CELL2_HOSTS = format_host_names(*range(29, 37))
(
    DISABLED_HOST,
    FORCED_DOWN_HOST,
    STALE_HEARTBEAT_HOST,
    FAILED_BUILDS_HOST,
    INSTANCE_LIMIT_HOST,
    IO_OPS_LIMIT_HOST,
) = format_host_names(3, 4, 5, 6, 7, 8)
IDENTICAL_HOSTS = format_host_names(1, 2)
ARM_HOSTS = format_host_names(9, 10, 30)
AVX512_HOSTS = format_host_names(*range(11, 37, 3))
TPM_HOSTS = format_host_names(12, 13, 31)
VGPU_HOSTS = format_host_names(14, 15, 16, 32)
PCI_HOSTS = format_host_names(17, 18, 19)
# It has two empty cells, each with 5 dedicated CPUs.
PINNING_HOST_INDEX = 24
ZONES = {
    "east": format_host_names(*range(1, 17)),
    "west": format_host_names(*range(17, 29)),
    "north": CELL2_HOSTS[:6],
}
AGGREGATES = {
    **{zone: (hosts, {"availability_zone": zone}) for zone, hosts in ZONES.items()},
    "ssd": (format_host_names(2, 1, 11, 12, 20, 21, 33), {"ssd": "true", "tier": "gold, silver"}),
    "packed": (
        format_host_names(20, 22, 23),
        {"ram_weight_multiplier": "-1.0", "max_instances_per_host": "3"},
    ),
    "favoured": (format_host_names(23, 24), {"ram_weight_multiplier": "1.5", "cpu_weight_multiplier": "2"}),
    "reserved": (format_host_names(25, 26), {"filter_tenant_id": OTHER_PROJECT_ID}),
    "windows": (format_host_names(27), {"os_distro": "windows"}),
    "small-only": (format_host_names(28), {"instance_type": "small,tiny"}),
    "licensed": (format_host_names(35), {"trait:CUSTOM_LICENSED": "required"}),
}
# The instances that the cell databases list, two on each of these hosts.
HOST_BY_INSTANCE = {
    make_uuid(f"{host}/{n}"): host for host in format_host_names(11, 12, 13, 21, 24, 33) for n in range(2)
}


def build_fleet(stack):
    rng = Random(7)
    for trait in ("CUSTOM_LICENSED", "CUSTOM_BIG_GPU"):
        call_placement(stack, "PUT", f"/traits/{trait}")
    call_placement(stack, "PUT", "/resource_classes/CUSTOM_PCI_10DE_20B5")
    for host in stack.host_names:
        _configure_host(stack, host, Random(0) if host in IDENTICAL_HOSTS else rng)
    for host in VGPU_HOSTS:
        for device_index in range(2):
            traits = ["CUSTOM_BIG_GPU"] if device_index and host in VGPU_HOSTS[:2] else []
            _add_child_provider(stack, host, f"gpu{device_index}", {"VGPU": 2}, traits)
    for host in PCI_HOSTS:
        _add_pci_devices(stack, host, "type-PF" if host == PCI_HOSTS[0] else "type-PCI")
    for index, host in enumerate(stack.host_names, 1):
        if host not in (*IDENTICAL_HOSTS, *PCI_HOSTS):
            _add_numa_hardware(stack, host, index)
    for instance, host in HOST_BY_INSTANCE.items():
        insert_row(
            stack, "nova_cell1.instances", uuid=instance, host=host, node=host, deleted=0, vm_state="active"
        )
        properties = {"os_distro": rng.choice(("debian", "windows")), "architecture": "x86_64"}
        for key, value in properties.items():
            row = {"instance_uuid": instance, "key": f"image_{key}", "value": value, "deleted": 0}
            insert_row(stack, "nova_cell1.instance_system_metadata", **row)
    for host, update_clause in (
        (DISABLED_HOST, "disabled = 1"),
        (FORCED_DOWN_HOST, "forced_down = 1"),
        (STALE_HEARTBEAT_HOST, "last_seen_up = '2001-01-01'"),
    ):
        execute_sql(stack, f"UPDATE nova_cell1.services SET {update_clause} WHERE host = %s", host)
    _add_aggregates(stack)
    _add_second_cell(stack)


def _configure_host(stack, host, rng):
    vcpus, memory, disk = (
        rng.choice((16, 32, 48, 64)),
        1024 * rng.choice((64, 96, 128, 256)),
        rng.randrange(400, 2000),
    )
    ratio, utilization = rng.choice((1.0, 2.0, 4.0)), rng.uniform(0.05, 0.8)
    used = {
        "VCPU": max(int(vcpus * utilization), 1),
        "MEMORY_MB": int(memory * utilization),
        "DISK_GB": int(disk * rng.uniform(0.05, 0.8)),
    }
    provider_path, arch = (
        f"/resource_providers/{make_uuid(host)}",
        "aarch64" if host in ARM_HOSTS else "x86_64",
    )
    inventories = {
        "VCPU": {"total": vcpus, "max_unit": vcpus, "allocation_ratio": ratio},
        "MEMORY_MB": {"total": memory, "max_unit": memory, "reserved": 512},
        "DISK_GB": {"total": disk, "max_unit": disk},
    }
    traits = [*peer.TRAITS, "COMPUTE_IMAGE_TYPE_RAW", f"HW_ARCH_{arch.upper()}"]
    traits += ["COMPUTE_IMAGE_TYPE_QCOW2"] * (host != format_host_name(22)) + ["CUSTOM_LICENSED"] * (
        host in format_host_names(34, 35)
    )
    traits += ["HW_CPU_X86_AVX512F"] * (host in AVX512_HOSTS) + ["COMPUTE_STATUS_DISABLED"] * (
        host == DISABLED_HOST
    )
    if host in TPM_HOSTS:
        suffixes = ("2_0", "TIS", "SECRET_SECURITY_USER") if peer.get_nova_release() > 29 else ("2_0",)
        traits += [f"COMPUTE_SECURITY_TPM_{suffix}" for suffix in suffixes]
        traits += ["COMPUTE_SECURITY_UEFI_SECURE_BOOT", "COMPUTE_NET_VIRTIO_PACKED"]
    update_provider(stack, provider_path, "inventories", inventories)
    update_provider(stack, provider_path, "traits", traits)
    claim_resources(stack, make_uuid(f"load on {host}"), {make_uuid(host): used})
    stats = {
        "num_instances": 50 if host == INSTANCE_LIMIT_HOST else rng.randrange(3),
        "io_workload": 8 if host == IO_OPS_LIMIT_HOST else rng.randrange(3),
        "failed_builds": 2 if host == FAILED_BUILDS_HOST else 0,
    }
    metric = {"name": "cpu.percent", "timestamp": "2027-01-01T00:00:00.000000", "source": "test"}
    row = {
        "vcpus": vcpus,
        "vcpus_used": used["VCPU"],
        "cpu_allocation_ratio": ratio,
        "memory_mb": memory,
        "free_ram_mb": memory - 512 - used["MEMORY_MB"],
        "local_gb": disk,
        "local_gb_used": used["DISK_GB"],
        "free_disk_gb": disk - used["DISK_GB"],
        "disk_available_least": disk - used["DISK_GB"] + rng.randrange(-60, 20),
        "hypervisor_version": rng.choice((7002000, 8002000, 8002000, 9000000)),
        "supported_instances": json.dumps([[arch, "kvm", "hvm"], [arch, "qemu", "hvm"]]),
        "cpu_info": json.dumps({"arch": arch, "features": rng.sample(["aes", "avx2", "sse4", "vmx"], 3)}),
        "stats": json.dumps({key: str(value) for key, value in stats.items()}),
        "host_ip": f"10.0.{int(host[4:]) // 8}.{int(host[4:])}",
        "metrics": json.dumps([{**metric, "value": rng.random()}]),
    }
    update_node(stack, host, **row)


def _add_numa_hardware(stack, host, index):
    from nova import objects

    rng, provider_path = Random(index), f"/resource_providers/{make_uuid(host)}"
    mode = {0: "legacy", 5: "shared"}.get(index % 7, "split")
    topology = numa_hardware.generate_topology(rng, mode)
    if index == PINNING_HOST_INDEX:
        topology.cells = [peer.build_numa_cell(cell_id, 2, 5) for cell_id in range(2)]
    pools = objects.PciDevicePoolList(objects=numa_hardware.generate_pci_pools(rng, len(topology)))
    update_node(
        stack, host, numa_topology=topology._to_json(), pci_stats=json.dumps(pools.obj_to_primitive())
    )
    traits = call_placement(stack, "GET", f"{provider_path}/traits")["traits"]
    update_provider(stack, provider_path, "traits", traits + ["HW_CPU_HYPERTHREADING"] * topology.has_threads)
    if mode == "split":
        inventories = call_placement(stack, "GET", f"{provider_path}/inventories")["inventories"]
        total = sum(len(cell.pcpuset) for cell in topology.cells)
        update_provider(
            stack, provider_path, "inventories", inventories | {"PCPU": {"total": total, "max_unit": total}}
        )
        if pinned_count := sum(len(cell.pinned_cpus) for cell in topology.cells):
            claim_resources(stack, make_uuid(f"pins on {host}"), {make_uuid(host): {"PCPU": pinned_count}})


def load_compute_host(stack, host):
    """Return a ComputeHost with the NUMA topology and PCI pools in the row of `host`."""
    from nova import objects

    table = f"nova_cell{1 + (host in CELL2_HOSTS)}.compute_nodes"
    ((topology, pools),) = execute_sql(
        stack, f"SELECT numa_topology, pci_stats FROM {table} WHERE host = %s", host
    )
    return numa_hardware.ComputeHost(
        topology and objects.NUMATopology.obj_from_db_obj(topology),
        pools and objects.PciDevicePoolList.obj_from_primitive(json.loads(pools)),
    )


def update_node(stack, host, **row):
    assignments = ", ".join(f"{column} = %s" for column in row)
    statement = (
        f"UPDATE nova_cell1.compute_nodes SET {assignments}, updated_at = UTC_TIMESTAMP() WHERE host = %s"
    )
    execute_sql(stack, statement, *row.values(), host)


def update_provider(stack, provider_path, attribute, value):
    generation = call_placement(stack, "GET", provider_path)["generation"]
    call_placement(
        stack,
        "PUT",
        f"{provider_path}/{attribute}",
        {attribute: value, "resource_provider_generation": generation},
    )


def _add_child_provider(stack, host, label, totals, traits):
    child_uuid = make_uuid(f"{host}_{label}")
    body = {"uuid": child_uuid, "name": f"{host}_{label}", "parent_provider_uuid": make_uuid(host)}
    call_placement(stack, "POST", "/resource_providers", body)
    update_provider(
        stack,
        f"/resource_providers/{child_uuid}",
        "inventories",
        {key: {"total": total} for key, total in totals.items()},
    )
    update_provider(stack, f"/resource_providers/{child_uuid}", "traits", traits)
    return child_uuid


def _add_pci_devices(stack, host, device_type):
    from nova import objects

    pools = []
    for device_index in range(2):
        child_uuid = _add_child_provider(
            stack, host, f"pci{device_index}", {"CUSTOM_PCI_10DE_20B5": 1}, ["OWNER_NOVA"]
        )
        tags = {"dev_type": device_type, "rp_uuid": child_uuid, "address": f"0000:0{device_index}:00.0"}
        pools.append(
            objects.PciDevicePool(vendor_id="10de", product_id="20b5", numa_node=0, count=1, tags=tags)
        )
    update_node(
        stack, host, pci_stats=json.dumps(objects.PciDevicePoolList(objects=pools).obj_to_primitive())
    )


def insert_row(stack, table, **row):
    columns, placeholders = ", ".join(f"`{column}`" for column in row), ", ".join(["%s"] * len(row))
    execute_sql(stack, f"INSERT INTO {table} ({columns}) VALUES ({placeholders})", *row.values())


def _add_aggregates(stack):
    for aggregate_id, (label, (hosts, metadata)) in enumerate(AGGREGATES.items(), 1):
        insert_row(stack, "nova_api.aggregates", id=aggregate_id, uuid=make_uuid(label), name=label)
        for host in hosts:
            insert_row(stack, "nova_api.aggregate_hosts", aggregate_id=aggregate_id, host=host)
        for key, value in metadata.items():
            insert_row(stack, "nova_api.aggregate_metadata", aggregate_id=aggregate_id, key=key, value=value)
    for host in stack.host_names:
        aggregate_uuids = [make_uuid(label) for label, (hosts, _) in AGGREGATES.items() if host in hosts]
        update_provider(stack, f"/resource_providers/{make_uuid(host)}", "aggregates", aggregate_uuids)


def execute_sql_as_root(stack, *statements):
    socket = str(stack.root / "mariadb" / "mariadb.sock")
    with pymysql.connect(unix_socket=socket, user=getpass.getuser(), autocommit=True) as database:
        for statement in statements:
            database.cursor().execute(statement)


def _add_second_cell(stack):
    execute_sql_as_root(
        stack, "CREATE DATABASE nova_cell2", f"GRANT ALL ON nova_cell2.* TO {peer.ACCOUNT}@'{peer.LOOPBACK}'"
    )
    for (table,) in execute_sql(stack, "SHOW TABLES FROM nova_cell1"):
        execute_sql(stack, f"CREATE TABLE nova_cell2.{table} LIKE nova_cell1.{table}")
    for table in ("services", "compute_nodes", "instances"):
        execute_sql(
            stack,
            f"INSERT INTO nova_cell2.{table} SELECT * FROM nova_cell1.{table} WHERE host IN %s",
            CELL2_HOSTS,
        )
    execute_sql(
        stack,
        "INSERT INTO nova_cell2.instance_system_metadata SELECT * FROM nova_cell1.instance_system_metadata "
        "WHERE instance_uuid IN (SELECT uuid FROM nova_cell2.instances)",
    )
    execute_sql(
        stack,
        "DELETE FROM nova_cell1.instance_system_metadata "
        "WHERE instance_uuid IN (SELECT uuid FROM nova_cell2.instances)",
    )
    for table in ("services", "compute_nodes", "instances"):
        execute_sql(stack, f"DELETE FROM nova_cell1.{table} WHERE host IN %s", CELL2_HOSTS)
    template = "{scheme}://{username}:{password}@{hostname}:{port}/nova_cell2"
    row = {"uuid": CELL2, "name": "cell2", "transport_url": stack.transport_url, "disabled": False}
    insert_row(stack, "nova_api.cell_mappings", id=2, database_connection=template, **row)
    execute_sql(stack, "UPDATE nova_api.host_mappings SET cell_id = 2 WHERE host IN %s", CELL2_HOSTS)
