"""Imports each file of data/, all of which are easy to misread."""

import pytest

from steelyard.messages.reports import Inventory
from steelyard.planning.workloads.files import read_workload


@pytest.mark.parametrize(
    ("file_name", "expected_vcpus", "expected_note"),
    [
        ("summary-row.csv", {"kvm-1": Inventory(64), "kvm-2": Inventory(64)}, "summary row: line 4"),
        ("percent-column.csv", {"kvm-1": Inventory(64, allocation_ratio=4.0)}, ""),
        ("cpu-column.csv", {"esx-1": Inventory(96, used=10)}, "`# vCPUs` is its usage"),
        ("hash-cell.csv", {"kvm-1": Inventory(64), "kvm-2": Inventory(64)}, "begins with #: line 2"),
        ("unrecognized-headers.csv", {"kvm-1": Inventory(64)}, "Logical CPUs"),
        ("node-without-capacity.json", {"worker-1": Inventory(48)}, "no file gives: worker-2"),
        ("proxmox.json", {"pve-1": Inventory(16)}, "--cpu-allocation-ratio"),
        ("hosts.xlsx", {"kvm-1": Inventory(64)}, ""),
        ("json-object.json", {"kvm-1": Inventory(32, 0, 4.0, 4)}, "Nova's defaults"),
    ],
)
def test_hosts_have_expected_vcpus(importer, data_directory, file_name, expected_vcpus, expected_note):
    hosts, _, notes = importer(data_directory / file_name)
    assert {name: host.inventory["VCPU"] for name, host in hosts.items()} == expected_vcpus
    assert all("MEMORY_MB" in host.inventory for host in hosts.values())
    assert expected_note in notes


@pytest.mark.parametrize(
    ("file_name", "request_fields", "expected_count"),
    [
        ("gpu-count.json", {"devices": [{}]}, 2),
        ("gpu-unallocatable.json", {"devices": [{"memory_mb": 1}]}, 0),
        ("failed_gpu", {"devices": [{}]}, 3),
        ("time_slicing", {"devices": [{}]}, 2),
        ("shared_gpu_resource", {"devices": [{"memory_mb": 2048}]}, 8),
        ("pci_children", {"flavor": "pci.one"}, 3),
        ("vgpu_types", {"flavor": "vgpu.large"}, 2),
        ("vgpu_types", {"flavor": "vgpu.small"}, 16),
    ],
)
def test_gpu_capacity(
    fleet_importer, capacity_counter, data_directory, file_name, request_fields, expected_count
):
    fleet, _ = fleet_importer(data_directory / file_name)
    assert capacity_counter(fleet, resources={"VCPU": 1}, **request_fields) == expected_count


def test_removed_options_are_applied_unless_overridden(importer, data_directory):
    _, config, notes = importer(data_directory / "deprecated-keys.conf")
    assert config["filter_scheduler"] == {"ram_weight_multiplier": -1.0, "max_instances_per_host": 30}
    assert "scheduler_default_filters, max_instances_per_host, ram_weight_multiplier" in notes
    _, config, _ = importer(
        data_directory / "deprecated-keys.conf", new="[filter_scheduler]\nram_weight_multiplier = 2"
    )
    assert config["filter_scheduler"]["ram_weight_multiplier"] == 2


def test_wrapped_table_is_rejoined(importer, data_directory):
    hosts, _, notes = importer(data_directory / "wrapped-table.txt", data_directory / "hosts.csv")
    assert [(item.id, item.name) for host in hosts.values() for item in host.instances] == [
        (f"0000000{index}-aaaa-4bbb-8ccc-00000000000{index}", f"application-server-{index}")
        for index in (1, 2)
    ]
    assert "wrapped" in notes


def test_unscoped_extra_spec_requires_no_trait_without_nova_conf(importer, data_directory):
    _, config, notes = importer(data_directory / "unscoped-extra-spec.json", data_directory / "hosts.csv")
    assert config["flavors"] == [{"name": "general.small", "resources": {"VCPU": 2, "MEMORY_MB": 4096}}]
    assert "AggregateInstanceExtraSpecsFilter" in notes


def test_numeric_dates_span_days(data_directory):
    assert read_workload(data_directory / "numeric-time.csv", {}).duration_s == 14 * 86_400


def test_workload_uses_host_column_names(data_directory):
    arrivals = read_workload(data_directory / "workload-headers.csv", {}).arrivals
    assert [arrival.ask.resources for arrival in arrivals] == [{"VCPU": 2, "MEMORY_MB": 409_600}] * 2
