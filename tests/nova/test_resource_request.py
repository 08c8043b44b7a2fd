"""Translation of a RequestSpec into a Placement query."""

import pytest

from steelyard.messages.errors import InvalidRequest
from steelyard.nova import oslo_messaging
from steelyard.nova.existing_allocations import compute_group_mappings
from steelyard.nova.placement_client import Allocation
from steelyard.nova.request import translate_request_spec
from steelyard.openstack.request_spec import SelectArguments, parse_arguments
from steelyard.openstack.resource_request import build_resource_request

SERVICE_VERSION = 74
DEFAULT_RESOURCES = "DISK_GB:20,MEMORY_MB:4096,VCPU:2"
PORT_GROUP = {
    "requester_id": "port",
    "resources": {"NET_BW_EGR_KILOBIT_PER_SEC": 100},
    "required_traits": ["CUSTOM_A"],
}


def test_captured_requests_are_translated(nova, fleet_factory):
    fleet = fleet_factory()
    fleet.host_manager.min_service_version = 73
    request = translate_request_spec(nova.build_spec(), fleet.settings, fleet.host_manager)
    assert dict(request.build_full_query(request.resource_request)) == {
        "resources": DEFAULT_RESOURCES,
        "root_required": "OWNER_NOVA,!COMPUTE_STATUS_DISABLED",
        "group_policy": "none",
    }
    group_arguments = parse_arguments(
        oslo_messaging.parse_message(nova.encode_body(nova.load_capture("request-3-instances-group"))).args,
        SelectArguments,
    )
    assert group_arguments.spec_obj.instance_group.policy == "anti-affinity"
    assert group_arguments.spec_obj.instance_group.members == group_arguments.instance_uuids
    assert build_resource_request(group_arguments.spec_obj, SERVICE_VERSION).has_only_resources()


@pytest.mark.parametrize(
    ("overrides", "expected_parameters"),
    [
        ({"is_bfv": True}, {"resources": "MEMORY_MB:4096,VCPU:2"}),
        (
            {"is_bfv": True, "flavor": {"swap": 1025, "ephemeral_gb": 5}},
            {"resources": "DISK_GB:7,MEMORY_MB:4096,VCPU:2"},
        ),
        (
            {
                "specs": {f"resources:{name}": "0" for name in ("VCPU", "MEMORY_MB", "DISK_GB")}
                | {"resources:CUSTOM_X": "1"}
            },
            {"resources": "CUSTOM_X:1"},
        ),
        (
            {"specs": {"resources1:VCPU": "4"}},
            {"resources": "DISK_GB:20,MEMORY_MB:4096", "resources1": "VCPU:4"},
        ),
        (
            {"specs": {"resources_A:VGPU": "1", "trait_A:CUSTOM_X": "forbidden", "group_policy": "isolate"}},
            {"resources_A": "VGPU:1", "required_A": "!CUSTOM_X", "group_policy": "isolate"},
        ),
        (
            {"specs": {"trait:CUSTOM_X": "required"}, "image": {"traits_required": ["CUSTOM_Y"]}},
            {"required": "CUSTOM_X,CUSTOM_Y"},
        ),
        (
            {"image": {"hw_tpm_version": "2.0", "hw_tpm_model": "tpm-crb"}},
            {"required": "COMPUTE_SECURITY_TPM_2_0,COMPUTE_SECURITY_TPM_CRB"},
        ),
        (
            {"specs": {"hw:mem_encryption": "True", "hw:mem_encryption_model": "amd-sev-es"}},
            {
                "resources": "DISK_GB:20,MEMORY_MB:4096,MEM_ENCRYPTION_CONTEXT:1,VCPU:2",
                "required": "HW_CPU_X86_AMD_SEV_ES",
            },
        ),
        (
            {
                "specs": {
                    "hw:mem_encryption": "false",
                    "os:secure_boot": "optional",
                    "hw:cpu_policy": "shared",
                }
            },
            {},
        ),
        (
            {"image": {"hw_cpu_policy": "dedicated", "hw_cpu_thread_policy": "require"}},
            {"resources": "DISK_GB:20,MEMORY_MB:4096,PCPU:2", "required": "HW_CPU_HYPERTHREADING"},
        ),
        (
            {"specs": {"hw:pmem": "4GB, 4GB"}},
            {"resources": "CUSTOM_PMEM_NAMESPACE_4GB:2,DISK_GB:20,MEMORY_MB:4096,VCPU:2"},
        ),
        ({"specs": {"hw:maxphysaddr_mode": "emulate"}}, {"required": "COMPUTE_ADDRESS_SPACE_EMULATED"}),
        (
            {"image": {"hw_firmware_stateless": True, "hw_firmware_type": "uefi"}},
            {"required": "COMPUTE_SECURITY_STATELESS_FIRMWARE"},
        ),
        (
            {"requested_resources": [PORT_GROUP], "request_level_params": {"same_subtree": [["port"]]}},
            {
                "resourcesport": "NET_BW_EGR_KILOBIT_PER_SEC:100",
                "requiredport": "CUSTOM_A",
                "same_subtree": "port",
            },
        ),
        ({"requested_destination": {"aggregates": ["b,a"]}}, {"member_of": "in:a,b"}),
        ({"requested_destination": {"forbidden_aggregates": ["a"]}}, {"member_of": "!in:a"}),
    ],
)
def test_placement_query(nova, overrides, expected_parameters):
    assert dict(build_resource_request(nova.build_spec(**overrides), SERVICE_VERSION).build_query()) == {
        "resources": DEFAULT_RESOURCES,
        "group_policy": "none",
        **expected_parameters,
    }


@pytest.mark.parametrize(
    ("specs", "expected_traits"),
    [
        ({"accel:device_profile": "fpga"}, {"COMPUTE_ACCELERATORS"}),
        ({"hw:virtio_packed_ring": "yes"}, {"COMPUTE_NET_VIRTIO_PACKED"}),
        ({"hw:sound_model": "virtio"}, {"COMPUTE_SOUND_MODEL_VIRTIO"}),
        ({"hw:sound_model": "ac97"}, set()),
        ({"hw:tpm_version": "1.2"}, {"COMPUTE_SECURITY_TPM_SECRET_SECURITY_USER"}),
        (
            {"hw:ephemeral_encryption": "true", "hw:ephemeral_encryption_format": "luks"},
            {"COMPUTE_EPHEMERAL_ENCRYPTION", "COMPUTE_EPHEMERAL_ENCRYPTION_LUKS"},
        ),
    ],
)
def test_root_provider_traits(nova, specs, expected_traits):
    assert build_resource_request(nova.build_spec(specs), SERVICE_VERSION).root_required == expected_traits


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"specs": {"hw:cpu_policy": "mixed"}}, "hw:cpu_dedicated_mask"),
        ({"specs": {"resources:VGPU": "one"}}, "resources:VGPU"),
        ({"specs": {"trait:CUSTOM_X": "preferred"}}, "trait:CUSTOM_X"),
        ({"specs": {"resources1:VGPU": "1", "resources2:VGPU": "1"}}, "group_policy"),
        ({"specs": {"capabilities:pci_stats:pools": "1"}}, "pci_stats"),
        ({"image": {"traits_required": ["CUSTOM_X,!CUSTOM_Y"]}}, "A-Z"),
        ({"image": {"img_hv_requested_version": "~=8"}}, "img_hv_requested_version"),
        ({"requested_resources": [PORT_GROUP, PORT_GROUP]}, "request group"),
    ],
)
def test_unsupported_request_is_rejected(nova, fleet_factory, overrides, reason):
    with pytest.raises(InvalidRequest, match=reason):
        fleet_factory().create_selector(nova.build_spec(**overrides))


@pytest.mark.parametrize(
    ("service_version", "expected_suffixes"),
    [(67, {"2_0"}), (68, {"2_0", "TIS"}), (70, {"2_0", "TIS"}), (72, {"2_0", "TIS", "SECRET_SECURITY_USER"})],
)
def test_vtpm_requires_only_traits_that_oldest_compute_service_reports(
    nova, service_version, expected_suffixes
):
    request = build_resource_request(nova.build_spec({"hw:tpm_version": "2.0"}), service_version)
    assert request.root_required | request.collect_required_traits() == {
        f"COMPUTE_SECURITY_TPM_{suffix}" for suffix in expected_suffixes
    }


@pytest.mark.parametrize(("service_version", "expected_traits"), [(72, set()), (73, {"OWNER_NOVA"})])
def test_only_alias_groups_require_owner_trait(nova, fleet_factory, service_version, expected_traits):
    fleet = fleet_factory()
    fleet.host_manager.min_service_version = service_version
    alias = {"count": 1, "spec": [{}], "request_id": "gpu", "alias_name": "a100"}
    port = {"count": 1, "spec": [{"remote_managed": "True"}], "request_id": "port"}
    groups = [{"requester_id": name, "resources": {"CUSTOM_X": 1}} for name in ("gpu-0", "port-0")]
    spec = nova.build_spec(pci_requests={"requests": [alias, port]}, requested_resources=groups)
    request = fleet.create_selector(spec).request.resource_request
    assert request.groups["gpu-0"].required_traits == expected_traits
    assert not request.groups["port-0"].required_traits
    assert request.root_required == {"COMPUTE_REMOTE_MANAGED_PORTS", *expected_traits}


def test_group_mappings_are_computed_for_existing_claim(nova):
    """The first group fits either GPU, but must leave the big one to the second."""
    specs = {
        "resources1:VGPU": "1",
        "resources2:VGPU": "1",
        "trait2:CUSTOM_BIG": "required",
        "group_policy": "none",
    }
    claim = {
        "root": Allocation({"VCPU": 2}),
        "big": Allocation({"VGPU": 1}),
        "small": Allocation({"VGPU": 1}),
    }
    traits = {"big": frozenset(["CUSTOM_BIG"]), "small": frozenset(), "root": frozenset()}
    resource_request = build_resource_request(nova.build_spec(specs), SERVICE_VERSION)
    assert compute_group_mappings(resource_request, claim, traits) == {
        "": ["root"],
        "1": ["small"],
        "2": ["big"],
    }
    assert compute_group_mappings(resource_request, claim, traits | {"big": frozenset()}) == {}
