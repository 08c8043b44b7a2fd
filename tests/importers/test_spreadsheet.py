import zipfile

import openpyxl
import pytest

from steelyard.importers.exports import ImportOptions
from steelyard.messages.errors import InvalidRequest
from steelyard.messages.reports import Device, Inventory

EXPECTED_INVENTORY = {
    "VCPU": Inventory(64, allocation_ratio=2.5),
    "MEMORY_MB": Inventory(262144),
    "DISK_GB": Inventory(2048),
}


def test_example_spreadsheet_is_imported(importer, examples_directory):
    hosts, _, _ = importer(examples_directory / "hosts.csv")
    assert [name for name, host in hosts.items() if host.enabled is False] == ["cmp-b02"]
    gpu_host = hosts["gpu-a01"]
    assert (gpu_host.zone, gpu_host.rack, gpu_host.labels) == ("az-a", "a2", {"model": "r750xa"})
    assert gpu_host.devices == (Device("gpu0", 40960, "NVIDIA A100"), Device("gpu1", 40960, "NVIDIA A100"))


@pytest.mark.parametrize(
    "text",
    [
        "name,vcpus,cpu_allocation_ratio,memory_mb,disk_gb\nh,64,2.5,262144,2048",
        "\ufeffHosts, 2027\r\n\r\nHost Name,CPUs,CPU ratio,RAM (GB),Disk [GB]\r\n"
        ',,,,\r\n h\u00a0,64.0,2.5:1,256,"2,048"\r\n',
        "sep=;\nHOSTNAME;THREADS;CPU OVERCOMMIT;MEM MIB;STORAGE TB;;\n"
        "h;64;2,5;262.144;2;;\nTotal;64;;262.144;2",
        "\tServer\tvCPU\tvCPU ratio\tMemory\tDisk\r# first row\r\th\t64\t2.5\t256 GiB\t2T\r",
        "| node | cores | cpu ratio | ram mb | disk gb |\n|:--|--|\n| h | 64 | 2.5 | 262 144 | 2'048 |",
        "name,vcpus,cpu ratio,memory,disk\n,,,(GB),TB\nh,\uff16\uff14,2.500E+00,256,2",
        "name,vcpus,cpu ratio,memory (GB),disk\n,-,n/a,GB,TB\nh,64,2.5,256,2",
        '[{"name": "h", "vcpus": "64", "cpu ratio": 2.5, "ram_gb": 256.0, "disk_gb": 2048}]',
    ],
)
def test_spreadsheet_parses_identically_in_every_format(importer, text):
    hosts, _, _ = importer(sheet=text)
    assert {name: host.inventory for name, host in hosts.items()} == {"h": EXPECTED_INVENTORY}


def test_row_with_divider_or_comment_prefix_is_parsed_as_host(importer):
    hosts, _, _ = importer(sheet="rack,name,cpus\n-,a,1\n#12,b,1\n# old,c,1\n---,---,---\nrack,name,cpus\n")
    assert list(hosts) == ["a", "b"]


def test_optional_columns_are_imported(importer):
    hosts, _, notes = importer(
        sheet="name,cpus,used cpus,ram gb,ram reserved gb,gpus,CUSTOM_FPGA,traits,enabled,iLO password,"
        "Bought in\nno,8,3,1.0005,0.0001,2,1,A B,No,hunter2,010"
    )
    host = hosts["no"]
    assert host.inventory == {
        "VCPU": Inventory(8, used=3),
        "MEMORY_MB": Inventory(1024, reserved=1),
        "PGPU": Inventory(2),
        "CUSTOM_FPGA": Inventory(1),
    }
    assert (host.traits, host.enabled, host.labels) == (("A", "B"), False, {"bought_in": "010"})
    assert "are skipped: iLO password" in notes


def test_spreadsheet_supplements_exports_without_overriding_inventory(importer, openstack_directory):
    hosts, _, notes = importer(openstack_directory, sheet="host,rack,cpus,gpus\nGPU-A01,r7,1,2\nspare,r8,,")
    assert len(hosts) == 7
    assert (hosts["gpu-a01"].rack, hosts["gpu-a01"].inventory["VCPU"].total) == ("r7", 48)
    assert "PGPU" not in hosts["gpu-a01"].inventory
    assert "whose size no file gives: spare" in notes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name,ram\nh,256", "line 2: ram '256' has no unit"),
        ("name;disk gb\nh;1.800", "could be 1.8 or 1800"),
        ("name;disk gb\nh;1,800", "could be 1.8 or 1800"),
        ('name,disk\nh,"1,920 TB"', "could be 1.92 or 1920"),
        ('name,cpus,cpu ratio\nh,8,"1,500"', "could be 1.5 or 1500"),
        ("title\n\nname,cpus\n\nh,2x16", "line 5: cpus '2x16' is not a non-negative integer"),
        ("name,cpus\nh,1e30", "is not between 0 and"),
        ("name,cpus\nh,1,024", "line 2 has more cells than the header"),
        ('name,cpus,note\nh,8,"old\ng,8,new', "line 2: unterminated quote"),
        ("name,cpus\nh,8\nH,16", "line 3: name 'H' is listed twice"),
        ("name,cpus\n,8", "line 2: name is empty"),
        ("name,cpus,CPUs\nh,8,8", "two columns have one name"),
        ("name,cpus,status\nh,8,sold", "status 'sold' is not one of up, "),
        ("name,cpus,ram used gb\nh,8,1", "but none for the total"),
        ("name,cpus,gpus\nh,8,1000000", "is more than 64"),
        ("name,cpus,cpu ratio\nh,8,400", "looks like a percentage"),
        ("name,cpus,cpu overcommit %\nh,8,50", "could be a ratio of 0.5 or 1.5"),
        ("name,cpus,cpu used %\nh,8,0.5", "could be 0.5% or 50%"),
        ("name,cores,vcpus\nh,48,10", "vcpus '10' is ambiguous beside cores '48'"),
        ("name,cores,vcpus,vms\nh,48,130,20", "vcpus '130' is ambiguous"),
        ("name,cores,threads\nh,48,2", "threads '2' is ambiguous"),
        ("Host,Zone,Kerne,Speicher\nh,a,8,64", "like vcpus, memory_gb.*Not recognized: Kerne, Speicher"),
        ("name,cpus\n", "no rows in: sheet"),
    ],
)
def test_ambiguous_or_invalid_spreadsheet_is_rejected(importer, text, message):
    with pytest.raises(InvalidRequest, match=message):
        importer(sheet=text)


@pytest.mark.parametrize(
    "summary",
    [
        "Total (2 hosts),az",
        "TOTAL:,",
        "Grand total,",
        "az1 Total,",
        "2 hosts,",
        ",",
        "Gesamt,",
        "Whole cluster,az",
    ],
)
def test_summary_row_is_skipped_with_note(importer, summary):
    hosts, _, notes = importer(sheet=f"host,zone,cpus,ram gb\nh1,az,8,1.5\nh2,az,8,2\n{summary},16,3.5")
    assert list(hosts) == ["h1", "h2"]
    assert "Skipped as a summary row: line 4" in notes


@pytest.mark.parametrize("last_row", ["a,h3,16", "a,total-1,16", "Total Energies,h3,16"])
def test_host_that_resembles_summary_row_is_imported(importer, last_row):
    assert len(importer(sheet=f"owner,host,cpus\na,h1,8\na,h2,8\n{last_row}")[0]) == 3


def test_commented_out_host_is_skipped_with_note(importer):
    hosts, _, notes = importer(sheet="host,cpus\n#h1,8\nh2,8\n# retired in May")
    assert list(hosts) == ["h2"]
    assert "sheet: Skipped as a comment: line 2." in notes


@pytest.mark.parametrize(
    ("headings", "cells", "expected"),
    [
        ("vcpus,cpu ratio", "64,400%", Inventory(64, allocation_ratio=4)),
        ("vcpus,cpu ratio", "64,1:4", Inventory(64, allocation_ratio=4)),
        ("vcpus,cpu overcommit", "64,1.5x", Inventory(64, allocation_ratio=1.5)),
        ("vcpus,cpu reserved (%)", "64,10", Inventory(64, reserved=7)),
        ("vcpus,vcpus allocated", "64,25 %", Inventory(64, used=16)),
        ("CPU %,CPUs,CPU usage %", "93,64,93", Inventory(64)),
        ("Sockets,Cores per socket,Threads per core", "2,16,2", Inventory(64)),
        ("CPUs,Cores per CPU", "2,32", Inventory(64)),
        ("Physical CPUs,Physical cores,Logical processors", "2,32,64", Inventory(64)),
        ("Cores,Threads per core", "32,2", Inventory(64)),
        ("Cores,vCPUs,VMs", "32,64,5", Inventory(64)),
    ],
)
def test_cpu_columns_give_expected_inventory(importer, headings, cells, expected):
    assert importer(sheet=f"host,{headings}\nh,{cells}")[0]["h"].inventory == {"VCPU": expected}


def test_ratio_option_applies_only_where_spreadsheet_has_none(importer):
    hosts, _, _ = importer(sheet="host,cpus,cpu ratio\na,8,2\nb,8,", options=ImportOptions({"VCPU": 3}))
    assert [host.inventory["VCPU"].capacity for host in hosts.values()] == [16, 24]


def test_vm_table_adds_instances(importer):
    hosts, _, _ = importer(vms="VM name,Host,vCPUs,RAM (GB)\nweb,h,2,4", hosts="host,cpus,ram gb\nh,8,64")
    assert [(item.id, item.resources) for item in hosts["h"].instances] == [
        ("web", {"VCPU": 2, "MEMORY_MB": 4096})
    ]


def test_workbook_with_formatting_is_read_as_displayed(importer, tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Read me"])
    worksheet = workbook.create_sheet("Hosts")
    for row in (
        ["Inventory, March"],
        ["Rack", "Host", "vCPUs", "CPU overcommit", "Disk\n(TB)"],
        ["r1", "h1", 64, 4, 1.875],
        [None, "h2", 64.0, 1.5, "2 TB", None, "remark"],
        ["Total", None, "=SUM(C3:C4)"],
    ):
        worksheet.append(row)
    worksheet["D3"].number_format = "0%"
    worksheet.merge_cells("A3:A4")
    workbook.copy_worksheet(worksheet).sheet_state = "hidden"
    workbook.save(tmp_path / "hosts.xlsx")
    hosts, _, notes = importer(tmp_path / "hosts.xlsx")
    assert [
        (host.rack, host.inventory["VCPU"].capacity, host.inventory["DISK_GB"].total)
        for host in hosts.values()
    ] == [
        ("r1", 256, 1920),
        ("r1", 96, 2048),
    ]
    assert "unknown format: Sheet, Hosts Copy." in notes
    assert "without a saved result are read as empty in: row 5" in notes


@pytest.mark.parametrize(
    ("name", "message"), [("hosts.xlsx", "not a valid .xlsx workbook"), ("hosts.xls", "save it as .xlsx")]
)
def test_unreadable_workbook_is_rejected(importer, tmp_path, name, message):
    with zipfile.ZipFile(tmp_path / name, "w") as archive:
        archive.writestr("notes.txt", "text")
    with pytest.raises(InvalidRequest, match=message):
        importer(tmp_path / name)


def test_workbook_over_decompressed_limit_is_rejected(importer, data_directory, monkeypatch):
    monkeypatch.setattr("steelyard.formats.workbook.MAX_FILE_MIB", 0.001)
    with pytest.raises(InvalidRequest, match="when decompressed"):
        importer(data_directory / "hosts.xlsx")
