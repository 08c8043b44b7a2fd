"""Seeded NUMA hosts and guests as Nova's own objects, and nova-compute's claim on them."""

import uuid

GPU_TAGS = {"vendor_id": "10de", "product_id": "2236"}
PHYSNETS = ("fast", "slow")
_PCI_POLICIES = (None, "legacy", "required", "preferred", "socket")


def generate_topology(rng, mode):
    """Return a partly used NUMATopology. `mode` is "split", "shared", or "legacy" for no CPU sets."""
    from nova import objects

    thread_count, cell_count = rng.choice((1, 2, 2, 2, 4)), rng.choice((1, 2, 2, 2, 4))
    cells_per_socket, binds_networks = rng.choice((1, 2)), rng.random() < 0.4
    cells = []
    for cell_id in range(cell_count):
        core_count = rng.randint(3, 16 // thread_count + 2)
        cores = [
            {100 * cell_id + core + core_count * thread for thread in range(thread_count)}
            for core in range(core_count)
        ]
        split_index = {"split": rng.randint(1, 2), "shared": core_count, "legacy": core_count}[mode]
        shared = set().union(*cores[:split_index])
        dedicated = shared if mode == "legacy" else set().union(*cores[split_index:])
        utilization = rng.choice((0, 0.2, 0.5, 0.8))
        totals = {
            4: 262144 * rng.choice((8, 16, 24)),
            2048: rng.choice((0, 2048, 4096)),
            1048576: rng.choice((0, 4, 12)),
        }
        pages = [
            objects.NUMAPagesTopology(
                size_kb=size_kb,
                total=total,
                used=int(total * rng.uniform(0, utilization)),
                reserved=total // 16,
            )
            for size_kb, total in totals.items()
        ]
        cell = objects.NUMACell(
            id=cell_id,
            socket=cell_id // cells_per_socket,
            cpuset=shared,
            pcpuset=set(dedicated),
            siblings=cores,
            pinned_cpus={cpu for cpu in sorted(dedicated) if rng.random() < utilization},
            cpu_usage=int(len(shared) * rng.uniform(0, utilization)),
            memory=sum(page.total * page.size_kb for page in pages) // 1024,
            memory_usage=sum(page.used * page.size_kb for page in pages) // 1024,
            mempages=pages,
        )
        physnets = {name for name in PHYSNETS if binds_networks and rng.random() < 0.4}
        cell.network_metadata = objects.NetworkMetadata(
            physnets=physnets, tunneled=binds_networks and not cell_id
        )
        cells.append(cell)
    return objects.NUMATopology(cells=cells)


def generate_pci_pools(rng, cell_count):
    from nova import objects

    nic_tags = {"vendor_id": "8086", "product_id": "154c", "remote_managed": "false"}
    tag_choices = [
        *({**nic_tags, "dev_type": "type-VF", "physical_network": name} for name in ("fast", *PHYSNETS)),
        {**nic_tags, "dev_type": "type-VF", "physical_network": "fast", "trusted": "true"},
        {**nic_tags, "dev_type": "type-PF", "physical_network": "fast"},
        {**nic_tags, "dev_type": "vdpa", "physical_network": "slow"},
        {**GPU_TAGS, "dev_type": "type-PCI"},
        {**GPU_TAGS, "dev_type": "type-PCI"},
    ]
    return [
        objects.PciDevicePool.from_dict(
            {
                **tags,
                "address": f"0000:{index:02x}:01.0",
                "numa_node": rng.choice([*range(cell_count), *range(cell_count), None]),
                "count": rng.randint(1, 3),
            }
        )
        for index, tags in enumerate(rng.sample(tag_choices, rng.choice((0, 2, 4, 6))))
    ]


def generate_guest(rng):
    """Return the keyword arguments of `Conductor.build_request`: a flavor, extra specs and an image."""
    cell_count = rng.choice((1, 1, 1, 2, 2, 4))
    vcpus = cell_count * rng.choice((1, 2, 2, 3, 4, 6, 10))
    memory_mb = cell_count * rng.choice((512, 1024, 2048, 4096, 4096, 8192, 12288))
    policy = rng.choice(("dedicated", "dedicated", "dedicated", "mixed", "PCPU", "shared", "shared"))
    specs, image = {"hw:numa_nodes": str(cell_count)} if cell_count > 1 or rng.random() < 0.3 else {}, {}
    if policy != "shared" and rng.random() < 0.25:
        specs["hw:emulator_threads_policy"] = rng.choice(("isolate", "isolate", "share"))
    if policy == "PCPU":
        specs["resources:PCPU"] = str(vcpus + (specs.get("hw:emulator_threads_policy") == "isolate"))
    elif policy == "mixed" and vcpus > 1:
        specs |= {"hw:cpu_policy": "mixed", "hw:cpu_dedicated_mask": rng.choice(("^0", f"{vcpus - 1}"))}
        if specs.get("hw:emulator_threads_policy") == "isolate":
            specs["hw:cpu_dedicated_mask"] = "0"
    elif policy != "shared":
        target, prefix = (image, "hw_") if rng.random() < 0.2 else (specs, "hw:")
        target[f"{prefix}cpu_policy"] = "dedicated"
        if rng.random() < 0.45:
            target[f"{prefix}cpu_thread_policy"] = rng.choice(("prefer", "require", "require", "isolate"))
    if rng.random() < 0.45:
        specs["hw:mem_page_size"] = rng.choice(("small", "large", "large", "any", "2048", "1GB"))
        if specs["hw:mem_page_size"] == "large" and rng.random() < 0.3:
            image["hw_mem_page_size"] = "2048"
    if cell_count == 2 and vcpus > 2 and rng.random() < 0.4:
        specs |= {"hw:numa_cpus.0": "0", "hw:numa_cpus.1": f"1-{vcpus - 1}"}
        specs |= {"hw:numa_mem.0": str(memory_mb // 4), "hw:numa_mem.1": str(memory_mb * 3 // 4)}
    return {"flavor": {"vcpus": vcpus, "memory_mb": memory_mb, "root_gb": 1}, "specs": specs, "image": image}


def generate_pci_requests(rng):
    """Return InstancePCIRequests for ports and for an alias without `pci_in_placement`."""
    from nova import objects

    requests = []
    for _ in range(rng.choice((0, 0, 0, 1, 1, 2, 3))):
        fields = {"request_id": str(uuid.uuid4()), "numa_policy": rng.choice(_PCI_POLICIES)}
        if rng.random() < 0.3:
            fields |= {
                "count": rng.choice((1, 2)),
                "alias_name": "gpu",
                "spec": [{"product_id": "ffff"}, GPU_TAGS],
            }
        else:
            tags = rng.choice(
                ({}, {}, {}, {}, {"trusted": "True"}, {"dev_type": "type-PF"}, {"dev_type": "vdpa"})
            )
            physnet = "slow" if "vdpa" in tags.values() else rng.choice(("fast", "fast", "slow"))
            fields |= {"count": 1, "spec": [{"physical_network": physnet, "remote_managed": "False", **tags}]}
        requests.append(objects.InstancePCIRequest(**fields))
    return objects.InstancePCIRequests(requests=requests)


def generate_network_metadata(rng):
    from nova import objects

    return objects.NetworkMetadata(
        physnets=set(rng.sample(PHYSNETS, rng.randint(0, 1))), tunneled=rng.random() < 0.3
    )


class ComputeHost:
    """Claims NUMA cells and PCI devices with the functions that nova-compute uses."""

    def __init__(self, topology, pools):
        from nova.pci import stats

        self.topology, self.pci_stats = topology, stats.PciDeviceStats(topology, pools)

    def claim_hardware(self, guest_topology, pci_requests, limits):
        """Return whether the guest fits, and if so record its usage."""
        from nova import exception
        from nova.virt import hardware

        requests, cells = pci_requests.requests, None
        if guest_topology:
            fitted = hardware.numa_fit_instance_to_host(
                self.topology, guest_topology.obj_clone(), {}, limits, requests, self.pci_stats
            )
            if not fitted:
                return False
            try:
                self.topology, cells = (
                    hardware.numa_usage_from_instance_numa(self.topology, fitted),
                    fitted.cells,
                )
            except (exception.CPUPinningInvalid, exception.CPUPinningUnknown):
                return False
        if not self.pci_stats.support_requests(requests, {}, cells):
            return False
        self.pci_stats.apply_requests(requests, {}, cells)
        return True
