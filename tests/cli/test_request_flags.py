import pytest

from steelyard.cli.request_options import RequestFlags
from steelyard.messages.codec import convert_value
from steelyard.messages.config import Flavor
from steelyard.messages.devices import DeviceEntry
from steelyard.messages.errors import InvalidRequest
from steelyard.messages.placing import Search

FLAVORS = {
    "g1": Flavor("g1", {"VCPU": 8, "MEMORY_MB": 512}, ("A",), ("B",), (DeviceEntry(memory_mb=100, cores=5),))
}


def build_params(**flags):
    return RequestFlags(**flags).build_params(FLAVORS)


def test_no_flags_produce_empty_params():
    assert build_params() == {}


def test_every_flag_maps_to_its_field():
    result = build_params(
        vcpu=2,
        ram="8G",
        disk="40",
        resource=["PGPU=1"],
        project="a",
        zone="az1",
        label=["tier=a=b"],
        trait=["T"],
        forbid_trait=["F"],
        force_host=["x"],
        ignore_host=["y"],
        group="web",
        group_policy="anti-affinity",
        group_scope="rack",
        max_members=2,
        tag=["ssd=prefer"],
        pool=["network:IPV4_ADDRESS=1", "storage/ceph:a:DISK_GB=4,CUSTOM_IOPS=9"],
        gpus=2,
        gpu_memory="12.5%",
        gpu_cores=0,
        gpu_model=["A100"],
        gpu_exclusive=True,
        gpu_same_numa=True,
        gpu_policy="spread",
        gpu_host_policy="binpack",
        gpu_weights="slot=1,core=1,memory=3",
    )
    assert result == {
        "resources": {"VCPU": 2, "MEMORY_MB": 8192, "DISK_GB": 40, "PGPU": 1},
        "project": "a",
        "zone": "az1",
        "labels": {"tier": "a=b"},
        "required_traits": ["T"],
        "forbidden_traits": ["F"],
        "force_hosts": ["x"],
        "ignore_hosts": ["y"],
        "group": {"name": "web", "policy": "anti-affinity", "scope": "rack", "max_members": 2},
        "tags": {"ssd": "prefer"},
        "pools": [
            {"kind": "network", "resources": {"IPV4_ADDRESS": 1}},
            {"kind": "storage", "name": "ceph:a", "resources": {"DISK_GB": 4, "CUSTOM_IOPS": 9}},
        ],
        "devices": [
            {
                "count": 2,
                "memory_percent": 12.5,
                "cores": 0,
                "models": ["A100"],
                "exclusive": True,
                "same_numa": True,
            }
        ],
        "device_policy": "spread",
        "device_host_policy": "binpack",
        "device_weights": "slot=1,core=1,memory=3",
    }
    convert_value(result, Search)


def test_flags_override_flavor():
    assert build_params(flavor="g1", vcpu=0, trait=["C"], gpu_memory="50%") == {
        "resources": {"VCPU": 0, "MEMORY_MB": 512},
        "labels": {"flavor": "g1"},
        "required_traits": ("A", "C"),
        "forbidden_traits": ("B",),
        "devices": [{"memory_percent": 50.0, "cores": 5}],
    }


@pytest.mark.parametrize(
    ("text", "mebibytes"),
    [
        ("512", 512),
        ("512M", 512),
        ("8g", 8192),
        ("8 GB", 8192),
        ("8Gi", 8192),
        ("1.5GiB", 1536),
        ("1T", 2**20),
    ],
)
def test_size_parsing(text, mebibytes):
    assert build_params(ram=text) == {"resources": {"MEMORY_MB": mebibytes}}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"ram": "lots"}, "--ram: expected a number of MiB"),
        ({"ram": "-1"}, "--ram: expected"),
        ({"ram": "8,192"}, "--ram: expected"),
        ({"disk": "512M"}, "--disk: 512M is not a whole number of GiB"),
        ({"resource": ["PGPU"]}, "--resource: expected NAME=VALUE"),
        ({"resource": ["PGPU=1.5"]}, "--resource: PGPU needs a whole number"),
        ({"resource": ["PGPU=1", "PGPU=2"]}, "--resource: PGPU is specified twice"),
        ({"pool": ["ceph"]}, "--pool: expected the form"),
        ({"group": "web"}, "needs both --group and --group-policy"),
        ({"group_scope": "rack"}, "needs both --group and --group-policy"),
        ({"flavor": "g2"}, "no flavor 'g2'; it has g1"),
    ],
)
def test_error_names_invalid_flag(flags, message):
    with pytest.raises(InvalidRequest, match=message):
        build_params(**flags)
