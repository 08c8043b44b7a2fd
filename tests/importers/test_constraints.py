"""Nova's placement constraints survive an import, or the fleet file records that they do not."""

import json

import pytest

from steelyard.importers.exports import ImportOptions
from steelyard.messages.errors import InvalidRequest
from steelyard.messages.fleet_file import FleetGroup


@pytest.fixture
def cloud_importer(fleet_importer, tmp_path):
    """Import hosts h0, h1 and so on from Placement's files, with 4 VCPU each and the flavor `plain`."""

    def import_cloud(host_count=3, disk_gb=1000, traits=(), specs=None, properties=(), **files):
        directory = tmp_path / "placement"
        for index in range(host_count):
            totals = {"VCPU": 4, "MEMORY_MB": 8192, "DISK_GB": disk_gb}
            inventory = [
                {"resource_class": name, "total": total, "reserved": 0, "allocation_ratio": 1, "used": 0}
                for name, total in totals.items()
            ]
            (directory / f"u{index}").mkdir(parents=True, exist_ok=True)
            (directory / f"u{index}/inventory.json").write_text(json.dumps(inventory))
            if traits:
                (directory / f"u{index}/traits.json").write_text(
                    json.dumps([{"name": name} for name in traits[index]])
                )
        if properties:
            files["aggregates"] = [
                {"Name": f"a{index}", "Availability Zone": None, "Properties": items, "Hosts": [f"h{index}"]}
                for index, items in enumerate(properties)
            ]
        flavors = [
            {"Name": name, "RAM": 512, "Disk": 100, "Ephemeral": 0, "VCPUs": 1, "Properties": extra_specs}
            for name, extra_specs in {"plain": {}, "special": specs or {}}.items()
        ]
        providers = [
            {"uuid": f"u{index}", "name": f"h{index}", "generation": 1} for index in range(host_count)
        ]
        return fleet_importer(
            directory, flavors=flavors, providers=providers + files.pop("providers", []), **files
        )[0]

    return import_cloud


def build_server_row(name, host="h0", **cells):
    return {"ID": name, "Name": name.upper(), "Status": "ACTIVE", "Flavor": "plain", "Host": host, **cells}


def find_assumption(fleet, text):
    return next((assumption for assumption in fleet.assumptions if text in assumption.text), None)


@pytest.mark.parametrize(
    "groups",
    [
        [{"ID": "g", "Name": "web", "Policy": "anti-affinity", "Members": ["a", "b"], "Project Id": "p"}],
        "ID,Name,Policies,Members\ng,web,['anti-affinity'],\"a, b\"",
    ],
)
def test_server_group_list_gives_policy_and_members(cloud_importer, groups):
    fleet = cloud_importer(groups=groups, servers=[build_server_row(name) for name in "abc"])
    assert fleet.groups == (FleetGroup("g", "anti-affinity", display_name="web"),)
    assert [instance.group for instance in fleet.hosts[0].instances] == ["g", "g", None]
    assert find_assumption(fleet, "max_server_per_host")


def test_server_keeps_name_flavor_pinned_zone_and_blocking_status(cloud_importer):
    rows = [
        build_server_row("a", **{"Pinned Availability Zone": "az1"}),
        build_server_row("b", Status="VERIFY_RESIZE", **{"Pinned Availability Zone": None}),
    ]
    fleet = cloud_importer(servers=rows, old_servers=[build_server_row("c")])
    assert [
        (item.name, item.flavor, item.pinned_zone, item.task_state) for item in fleet.hosts[0].instances
    ] == [
        ("A", "plain", "az1", None),
        ("B", "plain", "", "verify_resize"),
        ("C", "plain", None, None),
    ]


@pytest.mark.parametrize(
    ("conf", "expected_counts"),
    [
        ("[filter_scheduler]\nenabled_filters = AggregateMultiTenancyIsolation", (12, 8)),
        ("[scheduler]\nlimit_tenants_to_placement_aggregate = true", (4, 12)),
        (
            "[scheduler]\nlimit_tenants_to_placement_aggregate = 1\n"
            "placement_aggregate_required_for_tenants = 1",
            (4, 0),
        ),
        ("[scheduler]\nplacement_aggregate_required_for_tenants = true", (12, 12)),
    ],
)
def test_tenant_aggregates_limit_capacity(cloud_importer, capacity_counter, conf, expected_counts):
    fleet = cloud_importer(properties=[{"filter_tenant_id1": "p"}], conf=conf)
    assert tuple(capacity_counter(fleet, "plain", project=name) for name in ("p", "q")) == expected_counts


@pytest.mark.parametrize(
    ("files", "expected_plain_count"),
    [
        ({"conf": "[scheduler]\nenable_isolated_aggregate_filtering = true"}, 8),
        ({"conf": "[scheduler]"}, 12),
        ({}, 8),
    ],
)
def test_isolated_aggregate_serves_only_flavors_with_its_traits(
    cloud_importer, capacity_counter, files, expected_plain_count
):
    required = {"trait:CUSTOM_WINDOWS": "required"}
    fleet = cloud_importer(
        traits=[["CUSTOM_WINDOWS"], [], []], specs=required, properties=[required], **files
    )
    assert (capacity_counter(fleet, "plain"), capacity_counter(fleet, "special")) == (expected_plain_count, 4)
    assert bool(find_assumption(fleet, "no nova.conf")) == (not files)


@pytest.mark.parametrize(
    ("filter_name", "properties", "specs", "expected_counts"),
    [
        ("AggregateTypeAffinityFilter", [{"instance_type": "special, other"}], {}, (8, 12)),
        ("AggregateNumInstancesFilter", [{"max_instances_per_host": "3, 1"}], {}, (9, 9)),
        (
            "AggregateInstanceExtraSpecsFilter",
            [{"gen": "2"}, {"gen": "3"}],
            {"aggregate_instance_extra_specs:gen": ">= 3"},
            (12, 4),
        ),
        ("AggregateInstanceExtraSpecsFilter", [{"gen": "2"}], {"tier": "gold"}, (12, 0)),
    ],
)
def test_aggregate_filters_limit_capacity(
    cloud_importer, capacity_counter, filter_name, properties, specs, expected_counts
):
    fleet = cloud_importer(
        properties=properties, specs=specs, conf=f"[filter_scheduler]\nenabled_filters = {filter_name}"
    )
    assert (capacity_counter(fleet, "plain"), capacity_counter(fleet, "special")) == expected_counts


@pytest.mark.parametrize(
    ("specs", "trait"),
    [
        ({"hw:tpm_version": "2.0"}, "COMPUTE_SECURITY_TPM_2_0"),
        ({"os:secure_boot": "required"}, "COMPUTE_SECURITY_UEFI_SECURE_BOOT"),
        ({"hw:virtio_packed_ring": "true"}, "COMPUTE_NET_VIRTIO_PACKED"),
    ],
)
def test_flavor_feature_requires_trait(cloud_importer, capacity_counter, specs, trait):
    assert find_assumption(cloud_importer(specs=specs), trait).flavors == ("special",)
    assert capacity_counter(cloud_importer(specs=specs, traits=[[trait], [], []]), "special") == 4


def test_ignored_constraints_are_stored_with_their_scope(cloud_importer):
    fleet = cloud_importer(
        specs={"capabilities:cpu_info:vendor": "AMD"}, conf="[filter_scheduler]\nenabled_filters = RackFilter"
    )
    assert find_assumption(fleet, "capabilities:cpu_info:vendor").flavors == ("special",)
    assert find_assumption(fleet, "RackFilter").flavors == ()


def test_forbidden_vgpu_type_excludes_provider_not_host(fleet_importer, capacity_counter, data_directory):
    specs = {"resources1:VGPU": "1", "trait1:CUSTOM_VGPU_SMALL": "forbidden"}
    flavor = {"Name": "other", "RAM": 512, "Disk": 0, "Ephemeral": 0, "VCPUs": 1, "Properties": specs}
    servers = [build_server_row("a", "gpu-1", Flavor="vgpu.large")]
    fleet, _ = fleet_importer(data_directory / "vgpu_types", flavors=[flavor], servers=servers)
    assert [capacity_counter(fleet, name) for name in ("other", "vgpu.large", "vgpu.small")] == [1, 1, 16]


@pytest.mark.parametrize(
    ("arguments", "expected_count", "is_assumed"),
    [
        ({"conf": "[scheduler]"}, 80, True),
        ({"conf": "[libvirt]\nimages_type = rbd"}, 10, False),
        ({"conf": "[libvirt]\nimages_type = qcow2"}, 80, False),
        ({"options": ImportOptions(shared_disk_globs=["*"])}, 10, False),
        ({"options": ImportOptions(shared_disk_globs=["H?", "h1?"])}, 20, False),
        ({"options": ImportOptions(has_local_disks=True), "conf": "[libvirt]\nimages_type = rbd"}, 80, False),
    ],
)
def test_equal_disks_are_pooled_or_reported(
    cloud_importer, capacity_counter, arguments, expected_count, is_assumed
):
    fleet = cloud_importer(host_count=20, **arguments)
    assert capacity_counter(fleet, "plain") == expected_count
    assert bool(find_assumption(fleet, "--shared-disk")) == is_assumed


def test_very_large_equal_disks_are_assumed_shared(cloud_importer):
    fleet = cloud_importer(disk_gb=400_000)
    assert fleet.config["pools"][0]["hosts"] == ["h0", "h1", "h2"]
    assert find_assumption(fleet, "assumed to be one shared pool").resources == ("DISK_GB",)


@pytest.mark.parametrize(("free_sizes", "is_shared"), [((600, 601), True), ((900, 700), False)])
def test_equal_free_space_despite_unequal_usage_shows_pool(importer, free_sizes, is_shared):
    documents = [
        {
            "hypervisor_hostname": f"h{used}",
            "vcpus": 8,
            "memory_mb": 8192,
            "local_gb": 1000,
            "local_gb_used": used,
            "disk_available_least": free,
        }
        for used, free in zip((100, 300), free_sizes, strict=True)
    ]
    hosts, config, _ = importer(shown="\n".join(json.dumps(document, indent=2) for document in documents))
    assert len(hosts) == 2
    assert [pool["inventory"]["DISK_GB"]["used"] for pool in config.get("pools", ())] == [400] * is_shared


def test_unmatched_shared_disk_glob_is_rejected(cloud_importer):
    with pytest.raises(InvalidRequest, match="'x' matches no host"):
        cloud_importer(options=ImportOptions(shared_disk_globs=["x"]))


def test_sharing_provider_becomes_pool(cloud_importer, capacity_counter):
    inventory = [
        {"resource_class": "DISK_GB", "total": 500, "reserved": 0, "allocation_ratio": 1, "used": 300}
    ]
    fleet = cloud_importer(
        host_count=2,
        disk_gb=0,
        providers=[{"uuid": "nfs", "name": "nfs", "generation": 1}],
        nfs=inventory,
        servers=[build_server_row("a")],
        **{f"{name}.json": [{"uuid": "shared"}] for name in ("u0", "u1", "nfs")},
    )
    assert fleet.config["pools"][0]["inventory"]["DISK_GB"]["used"] == 200
    assert capacity_counter(fleet, "plain") == 2
