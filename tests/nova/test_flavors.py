"""Translation of flavors into Steelyard requests."""

import pytest

from steelyard.messages.errors import InvalidRequest
from steelyard.openstack.flavors import translate_flavor
from steelyard.openstack.request_spec import Flavor

DEDICATED = {"hw:cpu_policy": "dedicated"}
ASYMMETRIC = {
    "hw:numa_nodes": "2",
    "hw:numa_cpus.0": "0",
    "hw:numa_cpus.1": "0-3,^0",
    "hw:numa_mem.0": "1024",
    "hw:numa_mem.1": "3072",
}


def translate_specs(extra_specs, **options):
    return translate_flavor(Flavor(4, 4096, extra_specs=extra_specs), **options)


@pytest.mark.parametrize(
    ("extra_specs", "expected_cpus", "expected_numa"),
    [
        ({"hw:cpu_policy": "shared"}, {"VCPU": 4}, None),
        (DEDICATED, {"PCPU": 4}, {"nodes": 1}),
        ({"resources:PCPU": "4"}, {"PCPU": 4}, {"nodes": 1}),
        (
            DEDICATED | {"hw:cpu_thread_policy": "require"},
            {"PCPU": 4},
            {"nodes": 1, "thread_policy": "require"},
        ),
        ({"hw:mem_page_size": "1GB", "hw:numa_nodes": "2"}, {"VCPU": 4}, {"nodes": 2, "page_size": 1048576}),
        (
            {"hw:mem_page_size": "large", "hw:pci_numa_affinity_policy": "preferred"},
            {"VCPU": 4},
            {"nodes": 1, "page_size": "large", "local_devices": "preferred"},
        ),
        ({"hw:cpu_policy": "mixed", "hw:cpu_dedicated_mask": "^0"}, {"VCPU": 1, "PCPU": 3}, {"nodes": 1}),
        (
            {
                "hw:cpu_policy": "mixed",
                "hw:cpu_realtime": "yes",
                "hw:cpu_realtime_mask": "2-3",
                "hw:numa_nodes": "2",
            },
            {"VCPU": 2, "PCPU": 2},
            {"nodes": [{"VCPU": 2, "MEMORY_MB": 2048}, {"PCPU": 2, "MEMORY_MB": 2048}]},
        ),
        (
            ASYMMETRIC,
            {"VCPU": 4},
            {"nodes": [{"VCPU": 1, "MEMORY_MB": 1024}, {"VCPU": 3, "MEMORY_MB": 3072}]},
        ),
    ],
)
def test_hw_specs_become_numa_request(extra_specs, expected_cpus, expected_numa):
    requirements = translate_specs(extra_specs)
    assert requirements.resources == requirements.numa_resources == {"MEMORY_MB": 4096, **expected_cpus}
    assert requirements.numa == expected_numa


def test_emulator_cpu_is_allocated_but_not_requested():
    requirements = translate_specs(DEDICATED | {"hw:emulator_threads_policy": "isolate"})
    assert (requirements.resources["PCPU"], requirements.numa_resources["PCPU"]) == (5, 4)
    assert requirements.numa == {"nodes": 1, "isolate_emulator": True}


def test_pinned_cpus_are_vcpu_without_pcpu_inventory():
    requirements = translate_specs(DEDICATED, has_pcpu_inventory=False)
    assert (requirements.resources["VCPU"], requirements.numa) == (4, None)
    assert requirements.untranslated_specs == ["hw:cpu_policy"]


def test_features_become_traits_that_hosts_report():
    extra_specs = DEDICATED | {
        "hw:cpu_thread_policy": "isolate",
        "hw:tpm_version": "2.0",
        "hw:virtio_packed_ring": "true",
        "os:secure_boot": "required",
    }
    requirements = translate_specs(extra_specs, host_traits={"COMPUTE_SECURITY_TPM_CRB"})
    assert requirements.forbidden_traits == {"HW_CPU_HYPERTHREADING"}
    assert requirements.required_traits == {
        "COMPUTE_NET_VIRTIO_PACKED",
        "COMPUTE_SECURITY_TPM_2_0",
        "COMPUTE_SECURITY_TPM_TIS",
        "COMPUTE_SECURITY_UEFI_SECURE_BOOT",
    }


@pytest.mark.parametrize(
    ("extra_specs", "expected_key"),
    [
        ({"hw:cpu_policy": "pinned"}, "hw:cpu_policy"),
        ({"hw:cpu_policy": "mixed", "hw:cpu_dedicated_mask": "3-4"}, "hw:cpu_dedicated_mask"),
        ({"hw:numa_nodes": "3"}, "hw:numa_nodes"),
        ({"hw:numa_nodes": "0"}, "hw:numa_nodes"),
        ({"hw:mem_page_size": "huge"}, "hw:mem_page_size"),
        (ASYMMETRIC | {"hw:numa_cpus.0": "0-1"}, "hw:numa_cpus"),
        (ASYMMETRIC | {"hw:numa_mem.0": "512"}, "hw:numa_mem"),
    ],
)
def test_malformed_spec_error_names_key(extra_specs, expected_key):
    with pytest.raises(InvalidRequest, match=expected_key):
        translate_specs(extra_specs)
