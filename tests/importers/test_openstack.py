import csv
import io
import json
import shutil
from pathlib import Path

import pytest
import yaml

from steelyard.importers.merge import import_fleet
from steelyard.messages.errors import InvalidRequest
from steelyard.messages.reports import Inventory

HOST_NAMES = ["cmp-a01", "cmp-a02", "cmp-b01", "cmp-b02", "cmp-b03", "gpu-a01", "gpu-b01"]
GPU_PROJECT = "c9ee37471ec847ccb3fc866455977811"


def compute_usage(host):
    return {
        name: inventory.used + sum(instance.resources.get(name, 0) for instance in host.instances or ())
        for name, inventory in host.inventory.items()
    }


def build_hypervisor_row(name, **cells):
    return {"Hypervisor Hostname": name, "vCPUs": 8, "Memory MB": 8192, **cells}


def build_flavor_rows(extra_specs):
    return [
        {"ID": "7", "Name": "f", "RAM": 512, "Disk": 1, "Ephemeral": 0, "VCPUs": 2, "Properties": extra_specs}
    ]


def test_examples_import_seven_hosts(importer, openstack_directory):
    hosts, _, notes = importer(openstack_directory)
    assert list(hosts) == HOST_NAMES
    assert [name for name, host in hosts.items() if host.enabled is False] == ["cmp-b02"]
    assert [name for name, host in hosts.items() if not host.up] == ["cmp-b03"]
    assert [host.zone for host in hosts.values()] == [f"az-{name[4]}" for name in HOST_NAMES]
    assert hosts["cmp-a01"].inventory["VCPU"].capacity == 248
    assert hosts["gpu-a01"].inventory["VGPU"] == Inventory(8, max_unit=4)
    assert hosts["gpu-b01"].inventory["CUSTOM_PCI_10DE_20B5"] == Inventory(2)
    assert sum(len(host.instances) for host in hosts.values()) == 10
    assert "RackFilter" in notes
    assert "m0.retired" in notes


@pytest.mark.parametrize(
    "omitted_file", [None, "servers.json", "flavors.json", "nova.conf", "hypervisors.json"]
)
def test_usage_matches_placement_regardless_of_other_files(importer, openstack_directory, omitted_file):
    if omitted_file:
        (openstack_directory / omitted_file).unlink()
    hosts, _, _ = importer(openstack_directory)
    assert compute_usage(hosts["cmp-a01"]) == {"VCPU": 12, "MEMORY_MB": 73728, "DISK_GB": 80}
    assert compute_usage(hosts["cmp-b01"]) == {"VCPU": 34, "MEMORY_MB": 71680, "DISK_GB": 314}
    assert (
        compute_usage(hosts["gpu-a01"])["VGPU"]
        == compute_usage(hosts["gpu-b01"])["CUSTOM_PCI_10DE_20B5"]
        == 1
    )


def test_server_resources_match_nova_allocations(importer, openstack_directory):
    hosts, _, _ = importer(openstack_directory)
    volume_backed, web = hosts["cmp-a01"].instances
    assert volume_backed.resources == {"VCPU": 8, "MEMORY_MB": 65536}
    assert web.group == "1e6c4ad3-0451-4875-9cae-1685f035c430"
    with_swap, retired, _ = hosts["cmp-b01"].instances
    assert with_swap.resources["DISK_GB"] == 40 + 100 + 2
    assert retired.resources == {"VCPU": 2, "MEMORY_MB": 6144, "DISK_GB": 30}


def test_duplicate_inputs_are_counted_once(openstack_directory, examples_directory):
    expected, _ = import_fleet([openstack_directory])
    assert (
        import_fleet(
            [
                examples_directory / "kubernetes",
                openstack_directory,
                *openstack_directory.glob("*.json"),
                openstack_directory / "inventories",
            ]
        )[0]
        == expected
    )


def test_inventory_falls_back_to_hypervisors_and_nova_conf(importer, openstack_directory):
    shutil.rmtree(openstack_directory / "inventories")
    hosts, config, notes = importer(openstack_directory)
    assert hosts["cmp-a01"].inventory == {"VCPU": Inventory(64, 2, 4.0), "MEMORY_MB": Inventory(257412, 8192)}
    assert compute_usage(hosts["cmp-b01"]) == {"VCPU": 34, "MEMORY_MB": 71680}
    assert not any("DISK_GB" in entry["resources"] for entry in config["flavors"])
    assert "Assumed from nova.conf: VCPU ratio 4.0 and 2 reserved" in notes


def to_csv(rows, separator=",", format_heading=str):
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter=separator, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows([map(format_heading, rows[0]), *(row.values() for row in rows)])
    return buffer.getvalue()


def to_boxed_table(rows):
    def format_cell(value):
        if isinstance(value, dict):
            return ", ".join(f"{key}='{item}'" for key, item in value.items())
        return ", ".join(value) if isinstance(value, list) else str(value)

    header, *body = (
        "| " + " | ".join(map(format_cell, cells)) + " |" for cells in [rows[0], *map(dict.values, rows)]
    )
    return "\n".join(["+---+", header, "+---+", *body, "+---+"])


FORMATTERS = {
    "csv": to_csv,
    "semicolons": lambda rows: "sep=;\n" + to_csv(rows, ";"),
    "tabs and capitals": lambda rows: to_csv(rows, "\t", str.upper),
    "title, gaps and total": lambda rows: (
        "\ufeffOur cloud, today\n\n" + to_csv(rows).replace("\r\n", "\r,,\r") + "Total,9"
    ),
    "boxed table": to_boxed_table,
    "yaml": lambda rows: yaml.dump(rows, Dumper=yaml.CSafeDumper),
}


@pytest.mark.parametrize("format_name", FORMATTERS)
def test_every_export_format_yields_same_fleet(openstack_directory, format_name):
    expected, _ = import_fleet([openstack_directory])
    for path in list(openstack_directory.rglob("*.json")):
        path.with_suffix(".txt").write_bytes(FORMATTERS[format_name](json.loads(path.read_text())).encode())
        path.unlink()
    assert import_fleet([openstack_directory])[0] == expected


@pytest.mark.parametrize(
    ("specs", "expected"),
    [
        ({"resources:VCPU": "0", "resources1:VGPU": "1", "resources2:VGPU": "1"}, {"VGPU": 2}),
        ({"resources:PCPU": "2"}, {"PCPU": 2}),
        (
            {"pci_passthrough:alias": "t4:2, nic:1"},
            {"VCPU": 2, "CUSTOM_PCI_10DE_1EB8": 2, "CUSTOM_FAST_NIC": 1},
        ),
    ],
)
def test_extra_specs_change_flavor_resources(importer, specs, expected):
    conf = '[pci]\nalias={"name":"t4","vendor_id":"10de","product_id":"1eb8"}\n'
    conf += 'alias={"name":"nic","resource_class":"fast-nic"}'
    _, config, _ = importer(flavors=build_flavor_rows(specs), conf=conf)
    assert config["flavors"][0]["resources"] == {"MEMORY_MB": 512, "DISK_GB": 1, **expected}


def test_traits_and_dedicated_cpus_come_from_files_named_for_the_provider(importer, tmp_path):
    (tmp_path / "traits").mkdir()
    (tmp_path / "traits/u1.json").write_text('[{"name": "CUSTOM_A"}]')
    amounts = {"total": 8, "reserved": 0, "allocation_ratio": 1.0, "used": 0}
    specs = {
        "hw:cpu_policy": "dedicated",
        "trait:CUSTOM_A": "required",
        "trait:CUSTOM_B": "forbidden",
    }
    hosts, config, notes = importer(
        tmp_path / "traits",
        providers=[
            {"uuid": "u1", "name": "h", "generation": 1},
            {"uuid": "u2", "name": "nfs", "generation": 1},
        ],
        u1=[{"resource_class": name, **amounts} for name in ("PCPU", "MEMORY_MB")],
        u2=[{"resource_class": "DISK_GB", **amounts}],
        flavors=build_flavor_rows(specs),
    )
    assert {name: host.traits for name, host in hosts.items()} == {"h": ("CUSTOM_A",)}
    assert config["flavors"] == [
        {
            "name": "f",
            "resources": {"PCPU": 2, "MEMORY_MB": 512},
            "required_traits": ["CUSTOM_A"],
            "forbidden_traits": ["CUSTOM_B"],
        }
    ]
    assert "shared storage whose hosts are unknown: nfs" in notes


def test_aggregates_constrain_flavors_and_projects_only_if_filters_are_enabled(importer, openstack_directory):
    hosts, config, _ = importer(openstack_directory)
    assert [name for name, host in hosts.items() if "aggregate:ssd=true" in host.traits] == HOST_NAMES[:2]
    assert config["tags"] == [{"name": "gpu", "members": ["gpu-a01", "gpu-b01"]}]
    assert config["policies"][0]["when"] == f"!(request.project in ['{GPU_PROJECT}'])"
    assert config["aggregates"][1] == {
        "name": "pack",
        "hosts": ["cmp-a02", "cmp-b01"],
        "metadata": {"ram_weight_multiplier": -1.0},
    }
    _, config, _ = importer(openstack_directory, later="[filter_scheduler]\nenabled_filters = ComputeFilter")
    assert "policies" not in config
    assert not any("required_traits" in entry for entry in config["flavors"])


def test_ambiguous_short_name_matches_no_host(importer):
    service = {"Binary": "nova-compute", "Status": "disabled", "State": "up"}
    hosts, _, notes = importer(
        hypervisors=[build_hypervisor_row(name) for name in ("a.east", "a.west", "B.east", "10.0.0.1")],
        services=[service | {"Host": name} for name in ("a", "b", "10.0.0.2")],
    )
    assert {name: host.enabled for name, host in hosts.items()} == {
        "10.0.0.1": None,
        "a.east": None,
        "a.west": None,
        "b": False,
    }
    assert "matching no single imported host: a, 10.0.0.2" in notes


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([{"Hypervisor Hostname": "a", "State": "up"}], "no file gives the size of any host"),
        ([build_hypervisor_row("a", **{"vCPUs Used": None})], "item 1: vCPUs Used is empty"),
        ([build_hypervisor_row("a", vCPUs=-1)], "vCPUs '-1' is not a non-negative integer"),
        (
            [{"ID": "1", "Name": "web", "Status": "ACTIVE", "Flavor": "f"}],
            "there is no Host column; export with",
        ),
        ([{"ID": 1, "Name": "ssd", "Availability Zone": None}], "aggregate list --long"),
        (
            build_flavor_rows({"resources:VGPU": "many"}),
            "unsupported extra spec (this value of resources:VGPU)",
        ),
        (build_flavor_rows("{'a': "), "Properties \"{'a':\" is not a mapping"),
        ('[{"Name": "a"', "not valid JSON"),
        ("export OS_PASSWORD=hunter2", "unknown format"),
        ("", "the file is empty"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_export_is_rejected_with_cause(importer, content, message):
    with pytest.raises(InvalidRequest) as exc_info:
        importer(export=content)
    assert message in str(exc_info.value)
    assert "hunter2" not in str(exc_info.value)


@pytest.mark.parametrize(
    ("export", "columns"),
    [
        ("hypervisors.json", ["Hypervisor Hostname"]),
        ("compute-services.json", ["Binary", "Host"]),
        ("resource-providers.json", ["uuid", "name", "generation"]),
        ("inventories/15d61ed6-7c58-486e-89cf-e00f60ad03c8.json", ["resource_class"]),
        ("flavors.json", ["Name", "RAM", "Disk", "Ephemeral", "VCPUs"]),
        ("servers.json", ["ID", "Status", "Host"]),
        ("aggregates.json", ["Name", "Availability Zone", "Hosts"]),
    ],
)
def test_export_with_missing_column_is_rejected_not_parsed_as_spreadsheet(importer, export, columns):
    rows = json.loads((Path(__file__).parents[2] / "examples/openstack" / export).read_text())
    for column in columns:
        with pytest.raises(InvalidRequest, match=f"there is no {column} column"):
            importer(export=[{key: value for key, value in row.items() if key != column} for row in rows])


def test_hosts_that_report_one_ceph_pool_share_it(importer, openstack_directory):
    hosts, config, notes = importer(openstack_directory, rbd="[libvirt]\nimages_type = rbd")
    (pool,) = config["pools"]
    assert (pool["hosts"], Inventory(**pool["inventory"]["DISK_GB"]).capacity) == (
        ["cmp-a01", "cmp-a02"],
        1767,
    )
    assert [name for name, host in hosts.items() if "DISK_GB" not in host.inventory] == pool["hosts"]
    assert "imported as one pool on: cmp-a01, cmp-a02" in notes


def test_unknown_files_in_directory_are_skipped_with_note(importer, openstack_directory):
    for name, content in {
        "fleet.yaml": b"",
        "logo.png": b"\x89\0",
        "none.json": b"[]",
        ".hidden": b"\xff",
    }.items():
        (openstack_directory / name).write_bytes(content)
    hosts, _, notes = importer(openstack_directory)
    assert list(hosts) == HOST_NAMES
    assert "unknown format: fleet.yaml, logo.png." in notes
    assert "no rows in: none.json." in notes
