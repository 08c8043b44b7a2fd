import pytest

from steelyard.messages.errors import InvalidRequest
from steelyard.messages.fleet_file import FleetGroup
from steelyard.messages.reports import Device, DeviceUse, Inventory

HAMI_ANNOTATION = "hami.io/node-nvidia-register"


def build_node(resources=None, **metadata):
    capacity = {"cpu": "4", "memory": "8Gi", **(resources or {})}
    status = {
        "capacity": capacity,
        "allocatable": capacity,
        "conditions": [{"type": "Ready", "status": "True"}],
    }
    return {"kind": "Node", "metadata": {"name": "n", **metadata}, "status": status}


def test_example_imports_seven_hosts(importer, examples_directory):
    hosts, config, _ = importer(examples_directory / "kubernetes")
    assert len(hosts) == 7
    assert [name for name, host in hosts.items() if host.enabled is False] == ["cmp-b02"]
    assert [name for name, host in hosts.items() if not host.up] == ["cmp-b03"]
    assert hosts["cmp-a02"].zone == "az-a"
    assert hosts["cmp-a02"].inventory == {
        "VCPU": Inventory(64, 3),
        "MEMORY_MB": Inventory(257412, 8192),
        "DISK_GB": Inventory(1787, 20),
    }
    assert [(device.memory_mb, device.slots, device.numa) for device in hosts["gpu-a01"].devices] == [
        (15360, 4, 0),
        (15360, 4, 1),
    ]
    assert [(device.memory_mb, device.slots) for device in hosts["gpu-b01"].devices] == [(81920, 1)] * 2
    assert len(hosts["gpu-a01"].inventory) == 3
    assert config == {
        "tags": [{"name": "nvidia.com/gpu", "default": "exclude", "on_request": True, "members": ["gpu-b01"]}]
    }


@pytest.mark.parametrize(
    ("quantity", "expected_mib"), [("1Ti", 2**20), ("1.5Gi", 1536), ("1G", 953), ("1e9", 953), (2**21, 2)]
)
def test_quantities(importer, quantity, expected_mib):
    assert (
        importer(nodes=build_node({"memory": quantity}))[0]["n"].inventory["MEMORY_MB"].total == expected_mib
    )


@pytest.mark.parametrize(
    "annotation",
    [
        "g,4,100,50,T4,1,false:",
        "g,4,100,50,T4,1,false,0,hami-core:",
        '[{"id":"g","count":4,"devmem":100,"devcore":50,"type":"T4","numa":1}]',
    ],
)
def test_hami_annotation_is_parsed_in_three_formats(importer, annotation):
    hosts, _, _ = importer(nodes=build_node(annotations={HAMI_ANNOTATION: annotation}))
    assert hosts["n"].devices == (Device("g", 100, "T4", cores=50, slots=4, healthy=False, numa=1),)


def test_time_slices_become_slots_and_gpus_without_metadata_become_inventory(importer):
    labels = {"nvidia.com/gpu.memory": "100", "nvidia.com/gpu.replicas": "4"}
    hosts, _, _ = importer(nodes=build_node({"nvidia.com/gpu": "8"}, labels=labels))
    assert [device.slots for device in hosts["n"].devices] == [4, 4]
    hosts, _, _ = importer(nodes=build_node({"nvidia.com/gpu": "2", "amd.com/gpu": "1"}))
    assert [hosts["n"].inventory[name].total for name in ("PGPU", "CUSTOM_AMD_COM_GPU")] == [2, 1]


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (build_node({"memory": "8GB"}), "n: memory: '8GB' is not a Kubernetes quantity"),
        (build_node(annotations={HAMI_ANNOTATION: "g,4"}), "is not a list of devices"),
        ({"kind": "NodeList", "items": [{"metadata": {"name": "n"}}]}, "no file gives the size of any host"),
        ({"kind": "List", "items": [{"kind": "Pod"}]}, r"items\[0\]: .*`metadata`"),
        ({"kind": "List", "items": [{"kind": "Service"}]}, "unknown format"),
    ],
)
def test_invalid_node_is_rejected(importer, document, message):
    with pytest.raises(InvalidRequest, match=message):
        importer(nodes=document)


GPU_LABELS = {"nvidia.com/gpu.count": "2", "nvidia.com/gpu.memory": "100"}


def build_pod(name, requests=None, metadata=None, phase="Running", **spec):
    return {
        "kind": "Pod",
        "metadata": {"name": name, "namespace": "shop", "uid": name, **(metadata or {})},
        "spec": {"nodeName": "n", "containers": [{"resources": {"requests": requests or {}}}], **spec},
        "status": {"phase": phase},
    }


def build_list(*items):
    return {"kind": "List", "items": list(items)}


def test_pods_become_instances_and_fractional_cpus_are_rounded_per_node(importer):
    pods = [build_pod(f"web-{index}", {"cpu": "100m", "memory": "64Mi"}) for index in range(10)]
    pods += [
        build_pod("agent", {"cpu": "500m", "memory": "1Gi"}, {"ownerReferences": [{"kind": "DaemonSet"}]}),
        build_pod("job", {"cpu": "2"}, phase="Succeeded"),
        build_pod("queued", {"cpu": "2"}, phase="Pending", nodeName=None),
    ]
    hosts, _, notes = importer(pods=build_list(*pods), nodes=build_node())
    host = hosts["n"]
    assert [(item.name, item.project) for item in host.instances] == [
        (f"web-{index}", "shop") for index in range(10)
    ]
    assert (host.inventory["VCPU"].used, host.inventory["MEMORY_MB"].used) == (1, 1024)
    assert sum(item.resources.get("VCPU", 0) for item in host.instances) == 1
    assert "not scheduled: shop/queued" in notes
    assert "no pod list" not in notes


@pytest.mark.parametrize(
    ("spec", "expected_mb"),
    [
        ({"initContainers": [{"resources": {"limits": {"memory": "300Mi"}}}]}, 300),
        (
            {"initContainers": [{"resources": {"requests": {"memory": "30Mi"}}, "restartPolicy": "Always"}]},
            130,
        ),
        (
            {
                "initContainers": [
                    {"resources": {"requests": {"memory": "30Mi"}}, "restartPolicy": "Always"},
                    {"resources": {"requests": {"memory": "300Mi"}}},
                ]
            },
            330,
        ),
        ({"overhead": {"memory": "20Mi"}, "resources": {"requests": {"memory": "200Mi"}}}, 220),
    ],
)
def test_pod_request_includes_init_containers_sidecars_and_overhead(importer, spec, expected_mb):
    hosts, _, _ = importer(objects=build_list(build_node(), build_pod("p", {"memory": "100Mi"}, **spec)))
    assert hosts["n"].instances[0].resources == {"MEMORY_MB": expected_mb}


def test_pod_constraints_are_imported_or_reported(fleet_importer):
    term = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"app": "db"}}}
    affinity = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    fleet, _ = fleet_importer(
        objects=build_list(
            build_node(),
            build_pod(
                "a",
                None,
                {"labels": {"app": "db"}},
                affinity=affinity,
                nodeSelector={"topology.kubernetes.io/zone": "z"},
            ),
            build_pod("b", affinity=affinity),
            build_pod("c", nodeSelector={"disk": "ssd"}),
            build_pod("d"),
        )
    )
    assert fleet.groups == (FleetGroup("app=db@host", "anti-affinity"),)
    assert [(item.group, item.pinned_zone) for item in fleet.hosts[0].instances] == [
        ("app=db@host", "z"),
        (None, None),
        (None, None),
        (None, ""),
    ]
    assert fleet.assumptions[0].text.endswith("constraints of: shop/b, shop/c.")


def test_device_plugin_pod_occupies_whole_gpu(fleet_importer, capacity_counter):
    node = build_node({"nvidia.com/gpu": "2"}, labels=GPU_LABELS)
    fleet, _ = fleet_importer(objects=build_list(node, build_pod("p", {"nvidia.com/gpu": "1"})))
    assert capacity_counter(fleet, resources={}, devices=[{"memory_mb": 1}]) == 1


def test_hami_pod_occupies_annotated_share(importer):
    node = build_node({"nvidia.com/gpu": "4"}, annotations={HAMI_ANNOTATION: "g,4,100,100,T4,0,true:"})
    annotations = {"hami.io/vgpu-devices-allocated": "g,NVIDIA,30,20:;g,NVIDIA,10,0:;"}
    pod = build_pod("p", {"nvidia.com/gpu": "2", "nvidia.com/gpumem": "40"}, {"annotations": annotations})
    (instance,) = importer(objects=build_list(node, pod))[0]["n"].instances
    assert (instance.resources, instance.devices) == ({}, (DeviceUse("g", 30, 20), DeviceUse("g", 10, 0)))


@pytest.mark.parametrize(
    "annotation",
    ["g,7,100,100,A100,0,true,0,mig:", '[{"id":"g","count":7,"devmem":100,"health":true,"mode":"mig"}]'],
)
def test_hami_mig_device_is_not_freely_divisible(importer, annotation):
    hosts, _, notes = importer(
        nodes=build_node({"nvidia.com/gpu": "7"}, annotations={HAMI_ANNOTATION: annotation})
    )
    assert [(device.slots, device.healthy) for device in hosts["n"].devices] == [(1, True)]
    assert "MIG mode" in notes


def test_gpu_count_label_limits_device_count(importer):
    hosts, _, notes = importer(nodes=build_node({"nvidia.com/gpu": "20"}, labels=GPU_LABELS))
    assert [device.slots for device in hosts["n"].devices] == [10, 10]
    assert "nvidia.com/gpu.count" in notes


def test_dra_gpus_come_from_slices_and_claims_or_are_reported(importer):
    node = build_node(labels=GPU_LABELS)
    hosts, _, notes = importer(nodes=node)
    assert not hosts["n"].devices
    assert "kubectl get resourceslices" in notes
    details = {
        "attributes": {"type": {"string": "gpu"}, "productName": {"string": "NVIDIA A10G"}},
        "capacity": {"memory": {"value": "23028Mi"}},
    }
    devices = [{"name": "gpu-0", **details}, {"name": "gpu-1", "basic": details}]
    results = [{"driver": "gpu.nvidia.com", "device": "gpu-1", "pool": "n"}]
    hosts, _, notes = importer(
        objects=build_list(
            node,
            build_pod("p", resourceClaims=[{"name": "gpu"}]),
            {
                "kind": "ResourceSlice",
                "spec": {"driver": "gpu.nvidia.com", "nodeName": "n", "devices": devices},
            },
            {
                "kind": "ResourceClaim",
                "status": {"allocation": {"devices": {"results": results}}, "reservedFor": [{"uid": "p"}]},
            },
        )
    )
    assert hosts["n"].devices == tuple(
        Device(name, 23028, "NVIDIA A10G", slots=1) for name in ("gpu-0", "gpu-1")
    )
    assert hosts["n"].instances[0].devices == (DeviceUse("gpu-1", 23028, 100),)
    assert "kubectl get" not in notes


def test_empty_list_is_accepted(importer):
    assert list(importer(nodes=build_node(), dra={"apiVersion": "v1", **build_list()})[0]) == ["n"]
