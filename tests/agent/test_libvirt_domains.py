import pytest

import steelyard
from steelyard.agent import missing_domains
from steelyard.agent.libvirt_domains import read_hypervisor
from steelyard.agent.machine import Machine
from steelyard.agent.settings import Settings, build_settings
from steelyard.messages.codec import encode_message
from steelyard.messages.reports import ListedInstance
from tests.agent.libvirt_node import SHUT_OFF, UUID_A, UUID_B, build_domain_xml, write_node

DOMAIN_RESOURCES = {"VCPU": 2, "MEMORY_MB": 4096}


def build_nova_metadata(root="image", disk="20", version="1.1"):
    return f"""
    <metadata><nova:instance xmlns:nova="http://openstack.org/xmlns/libvirt/nova/{version}">
      <nova:flavor name="m1">
        <nova:disk>{disk}</nova:disk><nova:swap>1025</nova:swap><nova:ephemeral>5</nova:ephemeral>
      </nova:flavor>
      <nova:owner><nova:project uuid="d33b8c0e">shop</nova:project></nova:owner>
      <nova:root type="{root}" uuid="69f2"/>
    </nova:instance></metadata>"""


@pytest.fixture
def node_path(tmp_path):
    return tmp_path / "node.xml"


def test_running_and_stopped_domains_allocate_full_resources(node_path):
    assert read_hypervisor(
        write_node(node_path, build_domain_xml(UUID_B, SHUT_OFF), build_domain_xml(UUID_A))
    ).instances == (
        ListedInstance(UUID_A, resources=DOMAIN_RESOURCES, partial=True),
        ListedInstance(UUID_B, resources=DOMAIN_RESOURCES, partial=True),
    )


@pytest.mark.parametrize(
    ("metadata", "disk_gb"),
    [
        (build_nova_metadata(), 27),
        (build_nova_metadata(version="1.0"), 27),
        (build_nova_metadata(root="volume"), 7),
    ],
)
def test_nova_metadata_provides_project_and_disk(node_path, metadata, disk_gb):
    [instance] = read_hypervisor(write_node(node_path, build_domain_xml(UUID_A, metadata))).instances
    assert (instance.project, instance.resources) == ("d33b8c0e", DOMAIN_RESOURCES | {"DISK_GB": disk_gb})


def test_metadata_of_other_tools_is_ignored(node_path):
    foreign_metadata = build_nova_metadata().replace("openstack.org", "example.org")
    [instance] = read_hypervisor(write_node(node_path, build_domain_xml(UUID_A, foreign_metadata))).instances
    assert (instance.project, instance.resources) == (None, DOMAIN_RESOURCES)


def test_offline_vcpus_are_not_counted(node_path):
    [instance] = read_hypervisor(
        write_node(node_path, build_domain_xml(UUID_A, vcpu_xml="<vcpu current='3'>16</vcpu>"))
    ).instances
    assert instance.resources["VCPU"] == 3


def test_virtual_functions_count_and_other_interfaces_do_not(node_path):
    interfaces = """<devices>
      <interface type='hostdev'>
        <source><address type='pci' domain='0' bus='0x3b' slot='2' function='1'/></source>
      </interface>
      <interface type='direct'><source dev='ens1v2' mode='passthrough'/></interface>
      <interface type='direct'><source dev='ens1' mode='bridge'/></interface>
      <interface type='bridge'><source bridge='br0'/></interface>
    </devices>"""
    [instance] = read_hypervisor(write_node(node_path, build_domain_xml(UUID_A, interfaces))).instances
    assert instance.resources == DOMAIN_RESOURCES | {"SRIOV_NET_VF": 2}


async def test_no_domains_is_an_empty_list(node_path):
    assert (await Machine(Settings(libvirt=write_node(node_path))).collect_report()).instances == ()


@pytest.mark.parametrize(
    "inject_fault",
    [
        lambda node: node.unlink(),
        lambda node: write_node(
            node, build_domain_xml(UUID_A), build_domain_xml(UUID_B, build_nova_metadata(disk="much"))
        ),
        lambda node: write_node(
            node, build_domain_xml(UUID_A), build_domain_xml(UUID_B, build_nova_metadata(disk="-99"))
        ),
    ],
    ids=["libvirt is away", "one domain is garbled", "one domain would get the report refused"],
)
async def test_report_omits_instances_when_libvirt_read_fails(node_path, inject_fault):
    machine = Machine(Settings(libvirt=write_node(node_path, build_domain_xml(UUID_A))))
    initial_report = await machine.collect_report()
    inject_fault(node_path)
    degraded_report = await machine.collect_report()
    assert b'"instances"' in encode_message(initial_report)
    assert b'"instances"' not in encode_message(degraded_report)
    assert degraded_report.hypervisor_version == initial_report.hypervisor_version > 0
    write_node(node_path, build_domain_xml(UUID_A))
    assert await machine.collect_report() == initial_report


async def test_a_listed_disk_on_shared_storage_is_counted_once(node_path):
    pool = {"name": "ceph", "kind": "storage", "hosts": ["h1"], "inventory": {"DISK_GB": {"total": 900}}}
    settings = {"name": "h1", "inventory": {"VCPU": {"total": 8}, "MEMORY_MB": {"total": 16_384}}}
    machine = Machine(build_settings(settings, {"libvirt": write_node(node_path)}))
    async with steelyard.embedded() as client:
        await client.set_config(config={"pools": [pool]})
        await client.send("report_host", await machine.collect_report())
        await client.select_destinations(instances=(UUID_A,), resources=DOMAIN_RESOURCES | {"DISK_GB": 27})
        write_node(node_path, build_domain_xml(UUID_A, build_nova_metadata()))
        await client.send("report_host", await machine.collect_report())
        assert (await client.get_status()).pools["ceph"]["DISK_GB"].used == 27
        assert (await client.get_host(name="h1")).used == DOMAIN_RESOURCES | {"DISK_GB": 0}


@pytest.mark.parametrize(("outcome", "expected_vcpus"), [("redefined", 2), ("timed out", 0), ("released", 0)])
async def test_undefined_domain_keeps_its_capacity(node_path, monkeypatch, outcome, expected_vcpus):
    settings = {"name": "h1", "inventory": {"VCPU": {"total": 2}, "MEMORY_MB": {"total": 16_384}}}
    machine = Machine(build_settings(settings, {"libvirt": write_node(node_path, build_domain_xml(UUID_A))}))
    async with steelyard.embedded() as client:
        await client.send("report_host", await machine.collect_report())
        write_node(node_path)
        await client.send("report_host", await machine.collect_report())
        with pytest.raises(steelyard.NoValidHost):
            await client.select_destinations(instances=("other",), resources={"VCPU": 1})
        if outcome == "released":
            await client.release(instances=(UUID_A,))
        else:
            monkeypatch.setattr(missing_domains, "TIMEOUT_S", 0)
        if outcome == "redefined":
            write_node(node_path, build_domain_xml(UUID_A))
        await client.send("report_host", await machine.collect_report())
        assert (await client.get_host(name="h1")).used["VCPU"] == expected_vcpus


def test_missing_domain_times_out_from_its_first_absence():
    domains, instance = missing_domains.MissingDomains(), ListedInstance(UUID_A)
    assert domains.extend_listing((instance,), 0) == (instance,)
    listings = [domains.extend_listing((), now) for now in (1_000, 1_119, 1_120)]
    assert listings == [(ListedInstance(UUID_A, is_missing=True),)] * 2 + [()]
