"""Seeded requests of every supported type, some of which no host can serve."""

from random import Random

from tests.nova_integration import heterogeneous_hosts as fleet
from tests.nova_integration import numa_hardware

_FLAVORS = [
    {"name": "tiny", "vcpus": 1, "memory_mb": 512, "root_gb": 1},
    {"name": "small", "vcpus": 2, "memory_mb": 4096, "root_gb": 20, "swap": 1500},
    {"name": "medium", "vcpus": 4, "memory_mb": 16384, "root_gb": 40, "ephemeral_gb": 60},
    {"name": "large", "vcpus": 24, "memory_mb": 49152, "root_gb": 160},
    {"name": "huge", "vcpus": 56, "memory_mb": 150000, "root_gb": 700},
]
_EXTRA_SPECS = [
    {"trait:HW_CPU_X86_AVX512F": "required"},
    {"trait:HW_CPU_X86_AVX512F": "forbidden"},
    {"trait:CUSTOM_LICENSED": "required"},
    {"trait:HW_CPU_X86_AMD_SEV": "required"},
    {"trait:CUSTOM_NEVER_DEFINED": "required"},
    {"resources:VGPU": "1"},
    {"resources:VGPU": "2", "trait:CUSTOM_BIG_GPU": "required"},
    {"resources:VGPU": "3"},
    {"resources1:VGPU": "1", "resources2:VGPU": "1", "group_policy": "isolate"},
    {"resources_A:VGPU": "1", "trait_A:CUSTOM_BIG_GPU": "forbidden"},
    {"resources:DISK_GB": "0", "resources:VCPU": "6"},
    {"hw:tpm_version": "2.0", "os:secure_boot": "required"},
    {"hw:virtio_packed_ring": "true"},
    {"capabilities:cpu_info:features": "<all-in> aes vmx"},
    {"capabilities:hypervisor_version": ">= 9000000"},
    {"capabilities:free_ram_mb": ">= 100000"},
    {"capabilities:cpu_info:arch": "<or> aarch64 <or> ppc64le"},
    {"hypervisor_type": "s== QEMU"},
    {"aggregate_instance_extra_specs:ssd": "true"},
    {"tier": "silver"},
    {"hw:cpu_cores": "2", "quota:cpu_shares": "512"},
]
_IMAGES = [
    {"hw_architecture": "aarch64"},
    {"hw_architecture": "s390x"},
    {"img_hv_type": "kvm", "img_hv_requested_version": ">=8.0, !=9.0"},
    {"traits_required": ["HW_CPU_X86_AVX512F"]},
    {"os_distro": "windows"},
    {"os_distro": "debian"},
]
_HINTS = [
    {"query": ['["and", [">=", "$free_ram_mb", 60000], ["<", "$num_io_ops", 2]]']},
    {"query": ['["not", ["in", "$hypervisor_version", 9000000, 8002000]]']},
    {"build_near_host_ip": ["10.0.2.1"]},
    {"build_near_host_ip": ["10.0.2.1"], "cidr": ["/23"]},
]
_POLICIES = ("affinity", "anti-affinity", "soft-affinity", "soft-anti-affinity")


def generate_request(conductor, seed):
    """Return a request and its description. Both depend only on `seed`, except for UUIDs."""
    rng = Random(seed)
    host = fleet.format_host_name(rng.randint(1, fleet.HOST_COUNT))
    cell = "nova_cell2" if host in fleet.CELL2_HOSTS else "nova_cell1"
    group_members = dict(rng.sample(sorted(fleet.HOST_BY_INSTANCE.items()), rng.randint(0, 4)))
    fields = {"count": rng.choice((1, 1, 1, 2, 3)), "flavor": rng.choices(_FLAVORS, (3, 4, 3, 2, 1))[0]}
    optional_fields = (
        (0.45, "specs", rng.choice(_EXTRA_SPECS)),
        (0.2, "image", rng.choice(_IMAGES)),
        (0.25, "availability_zone", rng.choice((*fleet.ZONES, "nowhere"))),
        (0.15, "is_bfv", True),
        (0.15, "project_id", fleet.OTHER_PROJECT_ID),
        (0.25, "group", (rng.choice(_POLICIES), group_members)),
        (0.05, "group", ("anti-affinity", group_members, 2)),
        (0.12, "hints", {rng.choice(("same_host", "different_host")): list(group_members)}),
    )
    hints = rng.choice(_HINTS)
    optional_fields += ((0.1, "hints", hints),)
    fields |= {key: value for probability, key, value in optional_fields if rng.random() < probability}
    build_destination = conductor.build_destination
    fields_by_type = {
        "move": {"ignore_hosts": [host.upper()], "requested_destination": build_destination(cell)},
        "cross-cell move": {"requested_destination": build_destination(cell, allow_cross_cell_move=True)},
        "requested host": {"requested_destination": build_destination(host=host, node=host)},
        "forced host": {"force_hosts": [host]},
        "forced node": {"force_nodes": [host]},
        "rebuild": {"force_hosts": [host], "force_nodes": [host], "hints": {"_nova_check_type": ["rebuild"]}},
    }
    request_type = rng.choices([*fields_by_type, "passthrough", "build"], (3, 2, 2, 1, 1, 2, 2, 20))[0]
    if request_type in fields_by_type:
        fields["count"] = 1
    if request_type == "passthrough":
        fields.pop("specs", None)
    request = conductor.build_request(**fields | fields_by_type.get(request_type, {}))
    if request_type == "passthrough":
        conductor.add_pci_request(request, rng.choice((1, 2)), rng.choice(("type-PF", "type-PCI")))
    return request, {"kind": request_type, "host": host, **fields}


def generate_numa_request(conductor, seed):
    """Like `generate_request`, but every request has a NUMA topology, PCI requests or both."""
    rng = Random(seed)
    while True:
        fields = {
            "count": rng.choice((1, 1, 1, 2, 3)),
            **numa_hardware.generate_guest(rng),
            "pci_requests": numa_hardware.generate_pci_requests(rng),
            "network_metadata": numa_hardware.generate_network_metadata(rng),
        }
        if rng.random() < 0.3:
            fields["availability_zone"] = rng.choice(list(fleet.ZONES))
        request = conductor.build_request(**fields)
        if request[0].numa_topology or request[0].pci_requests.requests:
            return request, {"kind": "build", **fields}
