"""A two-node host in a synthetic sysfs, with domains from libvirt's test driver."""

import mmap

import pytest

import steelyard
from steelyard.agent import domain_numa, topology
from steelyard.agent.machine import Machine
from steelyard.agent.settings import build_settings
from steelyard.messages.numa import NumaNode, NumaUse
from tests.agent.libvirt_node import UUID_A, build_domain_xml, write_node

SMALL = str(mmap.PAGESIZE // 1024)
CPU_SETS = {"cpu_shared_set": "0,2,8,10", "cpu_dedicated_set": "4-7,12-15,^15"}


@pytest.fixture(autouse=True)
def sysfs(tmp_path, monkeypatch):
    """Node 0 has the even cores of 0 to 7 except 2, and node 1 the rest. CPU N + 8 is the sibling of N."""
    files = {
        "cpu/online": "0-15",
        **{f"cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 8},{cpu % 8 + 8}" for cpu in range(16)},
        "node/node0/cpulist": "0,4,6,8,12,14",
        "node/node1/cpulist": "1-3,5,7,9-11,13,15",
        "node/node2/cpulist": "",
        "node/node0/meminfo": "Node 0 MemTotal:       16777216 kB",
        "node/node1/meminfo": "Node 1 MemTotal:       16777216 kB",
        "node/node2/meminfo": "Node 2 MemTotal:              0 kB",
        "node/node0/hugepages/hugepages-2048kB/nr_hugepages": "0",
        "node/node1/hugepages/hugepages-1048576kB/nr_hugepages": "6",
        "meminfo": "Hugepagesize:    1048576 kB",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(topology, "SYSTEM_DIRECTORY", tmp_path)
    monkeypatch.setattr(domain_numa, "MEMINFO_PATH", tmp_path / "meminfo")


@pytest.fixture
def collect_report(tmp_path):
    async def collect_report(*domain_xml, **settings):
        uri = write_node(tmp_path / "node.xml", *(build_domain_xml(UUID_A, xml) for xml in domain_xml))
        return await Machine(build_settings(settings, {"libvirt": uri, "name": "h"})).collect_report()

    return collect_report


def build_cputune(*cpusets, emulator=None):
    pins = "".join(f"<vcpupin vcpu='{vcpu}' cpuset='{cpuset}'/>" for vcpu, cpuset in enumerate(cpusets))
    return f"<cputune>{pins}{f"<emulatorpin cpuset='{emulator}'/>" if emulator else ''}</cputune>"


async def test_report_has_nodes_siblings_pages_and_virtual_functions(collect_report, pci_device_factory):
    pci_device_factory("0000:af:00.0", {"class": "0x020000", "sriov_numvfs": 8, "numa_node": 1})
    report = await collect_report(**CPU_SETS)
    assert (report.inventory["VCPU"].total, report.inventory["PCPU"].total) == (4, 7)
    assert report.numa_nodes == (
        NumaNode(0, (0, 8), (4, 6, 12, 14), ((0, 8), (4, 12), (6, 14)), {SMALL: 16_384}),
        NumaNode(
            1,
            (2, 10),
            (5, 7, 13),
            ((2, 10), (5, 13), (7,)),
            {SMALL: 10_240, "1048576": 6_144},
            {"SRIOV_NET_VF": 8},
        ),
    )


async def test_all_cpus_are_shared_only_without_cpu_sets(collect_report):
    assert (await collect_report()).inventory["VCPU"].total == 16
    assert "VCPU" not in (await collect_report(cpu_dedicated_set=4)).inventory


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cpu_shared_set": "0-4", "cpu_dedicated_set": "3-7"}, "both have 3-4"),
        ({"cpu_dedicated_set": "8-17"}, "CPUs 16-17, but the online CPUs are 0-15"),
        ({"cpu_shared_set": "7-3"}, "cpu_shared_set must be a CPU list"),
        ({"cpu_dedicated_set": "1,^1"}, "cpu_dedicated_set selects no CPU"),
    ],
)
async def test_invalid_cpu_set_is_rejected(collect_report, settings, message):
    with pytest.raises(steelyard.InvalidRequest, match=message):
        await collect_report(**settings)


TWO_CELLS = """
    <cpu><numa><cell id='0' cpus='0' memory='1' unit='GiB'/>
    <cell id='1' cpus='1' memory='3' unit='GiB'/></numa></cpu>
    <numatune><memnode cellid='0' mode='strict' nodeset='0'/>
    <memnode cellid='1' mode='strict' nodeset='1'/></numatune>
    <memoryBacking><hugepages><page size='1' unit='GiB' nodeset='1'/></hugepages></memoryBacking>"""
VIRTUAL_FUNCTION = """<devices><interface type='hostdev'>
    <source><address type='pci' domain='0' bus='0xaf' slot='2' function='1'/></source>
    </interface></devices>"""


@pytest.mark.parametrize(
    ("xml", "vcpu_count", "pcpu_count", "expected_uses"),
    [
        ("", 2, 0, None),
        (build_cputune("0,2,8,10", "0,2,8,10"), 2, 0, None),
        (
            build_cputune(4, 12, emulator="4,12"),
            0,
            2,
            (NumaUse(0, {"MEMORY_MB": 4096, "PCPU": 2}, None, (4, 12)),),
        ),
        (
            build_cputune(4, 12, emulator=6),
            0,
            3,
            (NumaUse(0, {"MEMORY_MB": 4096, "PCPU": 3}, None, (4, 6, 12), 6),),
        ),
        (
            build_cputune("0,8", 5) + TWO_CELLS,
            1,
            1,
            (
                NumaUse(0, {"MEMORY_MB": 1024, "VCPU": 1}),
                NumaUse(1, {"MEMORY_MB": 3072, "PCPU": 1}, 1_048_576, (5,)),
            ),
        ),
        (
            build_cputune("2,10", "2,10") + "<memoryBacking><hugepages/></memoryBacking>" + VIRTUAL_FUNCTION,
            2,
            0,
            (NumaUse(1, {"MEMORY_MB": 4096, "VCPU": 2, "SRIOV_NET_VF": 1}, 1_048_576),),
        ),
    ],
    ids=[
        "unbound",
        "floating on the shared set",
        "pinned",
        "isolated emulator",
        "mixed",
        "default huge pages",
    ],
)
async def test_domain_reports_pins_and_pages(
    collect_report, pci_device_factory, xml, vcpu_count, pcpu_count, expected_uses
):
    pci_device_factory("0000:af:02.1", {"numa_node": 1})
    [instance] = (await collect_report(xml, **CPU_SETS)).instances
    assert (instance.resources["VCPU"], instance.resources["PCPU"]) == (vcpu_count, pcpu_count)
    assert instance.numa == expected_uses


async def test_pinned_domain_counts_as_pcpu_where_only_a_total_is_set(collect_report):
    report = await collect_report(build_cputune(4, 12), inventory={"PCPU": {"total": 8}})
    assert report.numa_nodes == ()
    assert report.instances[0].resources == {"VCPU": 0, "PCPU": 2, "MEMORY_MB": 4096}


async def test_pinned_domain_counts_as_vcpu_on_host_without_pcpu(collect_report):
    [instance] = (await collect_report(build_cputune(4, 12))).instances
    assert instance.resources == {"VCPU": 2, "MEMORY_MB": 4096}


async def test_cpus_of_pinned_domain_are_not_allocated_again(collect_report):
    report = await collect_report(build_cputune(4, 12), cpu_dedicated_set="4,6,12,14")
    async with steelyard.embedded() as client:
        await client.send("report_host", report)
        result = await client.select_destinations(instances=("b",), resources={"PCPU": 2, "MEMORY_MB": 512})
        assert result.selections[0].numa[0].pinned_cpus == (6, 14)
        with pytest.raises(steelyard.NoValidHost):
            await client.select_destinations(instances=("c",), resources={"PCPU": 1, "MEMORY_MB": 512})
