import csv

import openpyxl
import pytest

from steelyard.importers.exports import ImportOptions
from steelyard.messages.fleet_file import FleetGroup
from steelyard.messages.reports import Inventory, PoolUse

GIB = 2**30
RVTOOLS_SHEETS = {
    "vInfo": """VM,Powerstate,Template,CPUs,Memory,In Use MiB,Cluster rule(s),\
Cluster rule name(s),Path,Cluster,Host,VM ID
db,poweredOn,False,4,"16,384",102400,Anti Affinity,apart,[san] db/db.vmx,prod,esx-1,vm-1
test,poweredOff,False,2,4096,10240,,,[local-1] test/test.vmx,prod,esx-1,vm-2
base,poweredOff,True,2,4096,10240,,,[san] base/base.vmtx,prod,esx-1,vm-3""",
    "vCPU": "VM,Powerstate,CPUs,Datacenter,Host\ndb,poweredOn,4,dc,esx-1",
    "vHost": """Host,Datacenter,Cluster,in Maintenance Mode,CPU Model,HT Active,\
# CPU,# Cores,# Memory,# vCPUs,vRAM,ESX Version
esx-1,dc,prod,False,Intel(R) Xeon(R) Gold,True,2,16,262144,4,16384,VMware ESXi 8.0.3 build-1
esx-2,dc,prod,True,AMD EPYC 7302,False,1,16,262144,0,0,VMware ESXi 7.0.3 build-1""",
    "vHBA": "Host,Datacenter,Cluster,Device,Status\nesx-1,dc,prod,vmhba0,unknown",
    "vDatastore": """Name,Accessible,Capacity MiB,Free MiB,# Hosts,Hosts
san,True,1024000,870400,2,"esx-1, esx-2"
local-1,True,102400,92160,1,esx-1""",
}


@pytest.mark.parametrize("as_workbook", [True, False])
def test_rvtools_export_gives_hosts_vms_datastores_and_rules(
    fleet_importer, capacity_counter, tmp_path, as_workbook
):
    workbook = openpyxl.Workbook()
    for title, text in RVTOOLS_SHEETS.items():
        worksheet = workbook.create_sheet(title)
        for row in csv.reader(text.splitlines()):
            worksheet.append([int(cell) if cell.isdecimal() else cell for cell in row])
        if not as_workbook:
            (tmp_path / f"RVTools_tab{title}.csv").write_text(text)
    if as_workbook:
        workbook.save(tmp_path / "RVTools.xlsx")
    fleet, notes = fleet_importer(tmp_path, options=ImportOptions({"VCPU": 3}))
    first, second = fleet.hosts
    assert first.inventory == {
        "VCPU": Inventory(32, 0, 3),
        "MEMORY_MB": Inventory(262144),
        "DISK_GB": Inventory(100),
    }
    assert (first.zone, first.cell, first.hypervisor_version, first.labels["cpu_vendor"]) == (
        "prod",
        "dc/prod",
        8000003,
        "Intel",
    )
    assert (second.inventory["VCPU"].total, second.enabled, second.labels["cpu_vendor"]) == (16, False, "AMD")
    assert [(item.name, item.resources, item.pools, item.group) for item in first.instances] == [
        ("db", {"VCPU": 4, "MEMORY_MB": 16384}, (PoolUse("san", {"DISK_GB": 100}),), "prod/apart"),
        ("test", {"VCPU": 2, "MEMORY_MB": 4096, "DISK_GB": 10}, None, None),
    ]
    assert fleet.groups == (FleetGroup("prod/apart", "anti-affinity"),)
    assert capacity_counter(fleet, resources={"DISK_GB": 10}) == 85
    assert "Powered-off VMs count in full: test" in notes
    assert [assumption.resources for assumption in fleet.assumptions] == [("MEMORY_MB",)]


def test_proxmox_api_response_gives_nodes_guests_and_storage(importer):
    node = {"type": "node", "status": "online", "maxcpu": 16, "maxmem": 64 * GIB, "maxdisk": 90 * GIB}
    guest = {"node": "a", "status": "running", "maxcpu": 2, "maxmem": 4 * GIB, "mem": GIB}
    storage = {"type": "storage", "content": "rootdir,images", "maxdisk": 500 * GIB, "disk": 100 * GIB}
    resources = [
        {"id": "qemu/100", "type": "qemu", "name": "mail", "pool": "office", "lock": "backup", **guest},
        {"id": "lxc/101", "type": "lxc", "name": "dns", **guest, "maxcpu": "0.5"},
        {"id": "qemu/900", "type": "qemu", "template": 1, **guest},
        {"id": "node/a", "node": "a", **node},
        {"id": "node/b", "node": "b", "hastate": "maintenance", **node},
        {"id": "node/c", "node": "c", "type": "node", "status": "offline"},
        *(
            {"id": f"storage/{name}/rbd", "node": name, "storage": "rbd", "shared": 1, **storage}
            for name in "ab"
        ),
        {"id": "storage/a/local", "node": "a", "storage": "local", **storage, "content": "iso,backup"},
        {"id": "/pool/office", "type": "pool", "pool": "office"},
    ]
    hosts, config, notes = importer(response={"data": resources})
    assert {name: host.enabled for name, host in hosts.items()} == {"a": None, "b": False}
    assert hosts["a"].inventory == {"VCPU": Inventory(16), "MEMORY_MB": Inventory(65536)}
    assert [
        (item.name, item.resources["VCPU"], item.project, item.task_state) for item in hosts["a"].instances
    ] == [
        ("dns", 1, None, None),
        ("mail", 2, "office", "backup"),
    ]
    assert config["pools"] == [
        {
            "name": "a/rbd",
            "kind": "storage",
            "hosts": ["a", "b"],
            "inventory": {"DISK_GB": {"total": 500, "used": 100}},
        }
    ]
    assert "no file gives: c" in notes
