"""NUMA flavors, and the topologies of Nova's database."""

import json

import pytest

from steelyard.importers.exports import ImportOptions
from steelyard.messages.errors import InvalidRequest
from steelyard.messages.numa import NumaNode, NumaUse

GIB_KB = 2**20
FLAVOR_SPECS = {
    "pinned": {"hw:cpu_policy": "dedicated"},
    "huge": {"hw:mem_page_size": "1GB"},
    "nfv": {
        "hw:cpu_policy": "dedicated",
        "hw:mem_page_size": "large",
        "hw:emulator_threads_policy": "isolate",
    },
    "wide": {"hw:cpu_policy": "dedicated", "hw:numa_nodes": "2"},
    "plain": {},
}


def build_object(name, **fields):
    return {"nova_object.name": name, "nova_object.version": "1.2", "nova_object.data": fields}


def build_host_cell(node, is_used):
    """Return a cell with one shared and two dedicated cores, 4 GiB of small pages and four 1 GiB pages."""
    cpus = list(range(6 * node, 6 * node + 6))
    pages = [(4, GIB_KB, 0), (2048, 0, 0), (GIB_KB, 4, 2 * is_used)]
    return build_object(
        "NUMACell",
        id=node,
        cpuset=cpus[:2],
        pcpuset=cpus[2:],
        pinned_cpus=cpus[2:5] * is_used,
        siblings=[cpus[:2], cpus[2:4], cpus[4:]],
        memory=8192,
        memory_usage=2048 * is_used,
        mempages=[
            build_object("NUMAPagesTopology", size_kb=size, total=total, used=used, reserved=0)
            for size, total, used in pages
        ],
    )


HOST_TOPOLOGY = build_object("NUMATopology", cells=[build_host_cell(0, True), build_host_cell(1, False)])
GUEST_CELL = build_object(
    "InstanceNUMACell",
    id=0,
    cpuset=[],
    pcpuset=[0, 1],
    cpuset_reserved=[4],
    memory=2048,
    pagesize=GIB_KB,
    cpu_pinning_raw={"0": 2, "1": 3},
)
AMOUNTS = {"VCPU": (4, 0), "PCPU": (8, 3), "MEMORY_MB": (16384, 2048)}
FILES = {
    "providers": [{"uuid": "u", "name": "h", "generation": 1}],
    "u": [
        {"resource_class": name, "total": total, "reserved": 0, "allocation_ratio": 1, "used": used}
        for name, (total, used) in AMOUNTS.items()
    ],
    "flavors": [
        {"Name": name, "RAM": 2048, "Disk": 0, "Ephemeral": 0, "VCPUs": 2, "Properties": specs}
        for name, specs in FLAVOR_SPECS.items()
    ],
    "servers": [{"ID": "s", "Status": "ACTIVE", "Flavor": "nfv", "Host": "h"}],
    "host_numa": f"hypervisor_hostname\tnuma_topology\nh\t{json.dumps(HOST_TOPOLOGY)}\n",
    "server_numa": "instance_uuid\tnuma_topology\nother\tNULL\ns\t"
    + json.dumps(build_object("InstanceNUMATopology", cells=[GUEST_CELL])),
}


def select_files_except(*names):
    return {name: content for name, content in FILES.items() if name not in names}


def test_flavors_and_topologies_are_imported(fleet_importer):
    fleet, _ = fleet_importer(**FILES)
    (host,), flavors = fleet.hosts, {entry["name"]: entry for entry in fleet.config["flavors"]}
    assert host.numa_nodes[0] == NumaNode(
        0, (0, 1), (2, 3, 4, 5), ((0, 1), (2, 3), (4, 5)), {"4": 4096, "1048576": 4096}
    )
    assert host.instances[0].numa == (NumaUse(0, {"PCPU": 3, "MEMORY_MB": 2048}, GIB_KB, (2, 3, 4), 4),)
    assert flavors["nfv"]["resources"] == {"PCPU": 2, "MEMORY_MB": 2048}
    assert flavors["nfv"]["numa"] == {"nodes": 1, "page_size": "large", "isolate_emulator": True}
    assert not any(assumption.flavors or assumption.resources for assumption in fleet.assumptions)


@pytest.mark.parametrize(
    ("omitted_files", "options", "expected_counts", "expected_note"),
    [
        ((), None, [2, 2, 1, 1], ""),
        (("servers", "server_numa"), None, [2, 2, 1, 1], ""),
        (("server_numa",), None, [0, 2, 0, 0], "no more PCPU is placed on: h"),
        (("host_numa",), None, [2, 0, 0, 0], "cannot serve: huge, nfv, wide"),
        ((), ImportOptions(ignore_numa=True), [2, 2, 1, 2], "upper bound for: huge, nfv, pinned, wide"),
    ],
)
def test_capacity_depends_on_available_topologies(
    fleet_importer, capacity_counter, omitted_files, options, expected_counts, expected_note
):
    fleet, notes = fleet_importer(options=options, **select_files_except(*omitted_files))
    assert [capacity_counter(fleet, name) for name in ("pinned", "huge", "nfv", "wide")] == expected_counts
    assert expected_note in notes


def test_pinning_requested_by_image_overrides_flavor(fleet_importer):
    fleet, _ = fleet_importer(**FILES | {"servers": [FILES["servers"][0] | {"Flavor": "plain"}]})
    assert fleet.hosts[0].instances[0].resources == {"PCPU": 3, "MEMORY_MB": 2048}


def test_truncated_topology_is_rejected(fleet_importer):
    with pytest.raises(InvalidRequest, match=r"line 2: numa_topology .* is not a NUMA topology"):
        fleet_importer(**FILES | {"host_numa": FILES["host_numa"][:200]})
