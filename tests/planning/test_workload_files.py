from datetime import datetime, timedelta

import openpyxl
import pytest

from steelyard.messages.config import Flavor
from steelyard.messages.devices import DeviceEntry
from steelyard.messages.errors import InvalidRequest
from steelyard.messages.placing import Ask, Group
from steelyard.planning.workloads.files import read_workload
from steelyard.planning.workloads.model import Arrival

FLAVORS = {"small": Flavor("small", {"VCPU": 1, "MEMORY_MB": 512}, required_traits=("SSD",))}
CSV_WORKLOAD = """at,lifetime,count,flavor,vcpus,memory_gb,gpus,group,group_policy
1h,90m,2,small,4,,,web,anti-affinity
5400,,,,8,1.5,2,,
"""
YAML_WORKLOAD = """
- {at: 1h, lifetime: 5400, count: 2, flavor: small, resources: {VCPU: 4},
   group: {name: web, policy: anti-affinity}}
- {at: 1.5h, resources: {VCPU: 8, MEMORY_MB: 1536}, devices: [{count: 2}]}
"""
WEB_ASK = Ask(
    resources={"VCPU": 4, "MEMORY_MB": 512},
    labels={"flavor": "small"},
    required_traits=("SSD",),
    group=Group("web", "anti-affinity"),
)
EXPECTED_ARRIVALS = [
    Arrival(0, WEB_ASK, 5400, 2),
    Arrival(1800, Ask(resources={"VCPU": 8, "MEMORY_MB": 1536}, devices=(DeviceEntry(count=2),))),
]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("w.csv", CSV_WORKLOAD),
        ("w.csv", "\ufeff" + CSV_WORKLOAD.replace("\n", "\r\n")),
        ("w.csv", CSV_WORKLOAD.replace(",", ";").replace("1.5", "1,5")),
        ("w.tsv", CSV_WORKLOAD.replace(",", "\t")),
        ("w.csv", "Our plan for March\n\n" + CSV_WORKLOAD.replace("\n", "\n,,,,,,,,\n")),
        (
            "W.CSV",
            CSV_WORKLOAD.replace("memory_gb", "Memory (GB)").replace("1h", "1 H").replace("anti-a", "Anti-A"),
        ),
        (
            "w.csv",
            CSV_WORKLOAD.replace("1h", "2026-03-01 23:45").replace("5400", "2026-03-02T01:15:00+01:00"),
        ),
        ("w.csv", CSV_WORKLOAD + "0,,0,small,,,,,\n"),
        ("w.yaml", YAML_WORKLOAD),
        ("w.yml", YAML_WORKLOAD.replace("1h", "2026-03-01T09:00:00Z").replace("1.5h", "2026-03-01 09:30:00")),
    ],
)
def test_file_format_variants_parse_identically(file_writer, name, text):
    assert read_workload(file_writer(name, text), FLAVORS).arrivals == EXPECTED_ARRIVALS


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("w.csv", "", "no header names a size"),
        ("w.csv", "vcpus\n", "nothing to place"),
        ("w.csv", "vcpus,at\n1,46082.3958\n1,46095\n", "a spreadsheet's day numbers"),
        ("w.csv", "vcpus\n1.5\n", "line 2: vcpus '1.5' is not a non-negative integer"),
        ("w.csv", "flavor\nsmal\n", "line 2: the config has no flavor 'smal'; it has small"),
        ("w.csv", "vcpus,project\n,a\n", "line 2: the request has no size"),
        ("w.csv", "memory_mb,memory_gb\n1,1\n", "gives MEMORY_MB a second time"),
        ("w.csv", "vcpus,group\n1,web\n", "line 2: a group needs both"),
        ("w.csv", "vcpus,at\n1,5\n1,\n", "line 3: at is missing, but the first time is an offset"),
        ("w.csv", "vcpus,at\n1,5\n1,2026-03-01\n", "line 3: at is a date, but"),
        (
            "w.csv",
            "vcpus,at\n1,01/02/2026\n",
            "could be 2026-01-02 or 2026-02-01; .* such as 2026-03-01T09:30",
        ),
        ("w.csv", "vcpus,at\n1,13/02/2026\n1,02/13/2026\n1,01/02/2026\n", "line 4: at '01/02/2026' could be"),
        (
            "w.csv",
            "vcpus,created,deleted\n1,2026-03-02,2026-03-01\n",
            "line 2: the deletion time .* is before",
        ),
        ("w.csv", "vcpus,RAM needed\n1,5\n", "no column gives MEMORY_MB, and 'RAM needed' is not recognized"),
        ("w.csv", "vcpus,ram\n1,5\n", "line 2: ram '5' has no unit"),
        ("w.csv", "vcpus,lifetime\n1,1:30\n", "line 2: lifetime '1:30'"),
        ("w.csv", "vcpus,at\n1,2026-13-01\n", "is not a date"),
        ("w.csv", "vcpus;lifetime\n1;1.500\n", "could be 1.5 or 1500"),
        ("w.csv", "vcpus,lifetime\n1,-5\n", "line 2: lifetime '-5'"),
        ("w.csv", "vcpus,at\n1,0\n1,1e99\n", "ten years at most"),
        ("w.csv", "vcpus,count\n1,10001\n", "line 2: count"),
        pytest.param("w.csv", "vcpus,count\n" + "1,10000\n" * 101, "at most 1,000,000 instances", id="many"),
        ("w.yaml", "hosts: []", "expected a list of requests"),
        ("w.yaml", "- {flavour: small}", "item 1: .*flavour"),
        ("w.yaml", "- {flavor: small, lifetime: -1}", "item 1: lifetime"),
        ("w.json", "[3]", "item 1: Expected `object`"),
    ],
)
def test_error_names_file_and_cause(file_writer, name, text, cause):
    with pytest.raises(InvalidRequest, match=f"{name}: .*{cause}"):
        read_workload(file_writer(name, text), FLAVORS)


def test_unknown_column_is_reported(file_writer):
    workload = read_workload(file_writer("w.csv", "vcpus,at,Owner,note\n1,0,5,x\n1,46095,5,x\n"), FLAVORS)
    assert [(arrival.timestamp, arrival.lifetime) for arrival in workload.arrivals] == [
        (0, None),
        (46095, None),
    ]
    assert workload.notes[0].startswith("Ignored columns: Owner. The known ones are at, lifetime")


@pytest.mark.parametrize(
    "text",
    [
        "at,lifetime,vcpus,ram_gb\n20260301,36h,2,4\n20260315,,2,4",
        "Created,Deleted,CPUs,RAM\n2026-03-01 08:00:00 UTC,2026-03-02 20:00:00 UTC,2,4 GB\n"
        "2026-03-15 08:00,NULL,2,4G",
        "created_at,deleted_at,deleted,vcpus,memory_mb\n1772323200,1772452800,7,2,4096\n1773532800,,0,2,4096",
        "creation_time,deletion_time,cpu_milli,memory_mib\n1772323200000,1772452800000,1500,4096\n"
        "1773532800000,,2000,4096",
        "Start,Duration (hours),Cores,Memory (GiB)\n01/03/2026 08:00,36,2,4\n15/03/2026 08:00,,2,4",
        "Start,End,Cores,Memory (GiB)\n3/1/26 12:00 AM,3/2/26 12:00 PM,2,4\n3/15/26 12:00 AM,,2,4",
        "date;runtime;vcpu;mem gb\n01.03.2026;1-12:00:00;2;4\n15.03.2026;;2;4",
        'at,lifetime,vcpus,ram_gb\n1 Mar 2026,1 day 12 hours,2,4\n"March 15, 2026",,2,4\n'
        "Total (2 requests),,4,8",
        "at (days),lifetime,vcpus,ram_gb\n0,1d12h,2,4\n#7d,,2,4\n14,,2,4",
        "at,lifetime,vcpus,ram_gb\n202603010800,1.5d,2,4\n202603150800,,2,4",
    ],
)
def test_time_and_size_columns_parse_identically(file_writer, text):
    ask = Ask(resources={"VCPU": 2, "MEMORY_MB": 4096})
    arrivals = read_workload(file_writer("w.csv", text), {}).arrivals
    assert arrivals == [Arrival(0, ask, 36 * 3600), Arrival(14 * 86_400, ask)]


def test_json_records_use_table_columns(file_writer):
    text = '[{"created_at": "2026-03-01", "deleted_at": "2026-03-02", '
    text += '"vcpus": 2, "root_gb": 5, "ephemeral_gb": 1}]'
    expected = Arrival(0, Ask(resources={"VCPU": 2, "DISK_GB": 6}), 86_400)
    assert read_workload(file_writer("w.json", text), {}).arrivals == [expected]


def test_gpu_share_columns_become_device_entry(file_writer):
    path = file_writer("w.csv", "num_gpu,gpu_milli,gpu_spec\n1,460,T4|A10\n2,1000,")
    assert [arrival.ask.devices for arrival in read_workload(path, {}).arrivals] == [
        (DeviceEntry(memory_percent=46, cores=46, models=("T4", "A10")),),
        (DeviceEntry(count=2),),
    ]


def test_workbook_dates_and_durations_keep_their_units(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["at", "lifetime", "vcpus"])
    workbook.active.append([datetime(2026, 3, 1, 9), timedelta(hours=36), 2])
    workbook.active.append([datetime(2026, 3, 2, 9), 1.125, 2])
    workbook.save(tmp_path / "w.xlsx")
    arrivals = read_workload(tmp_path / "w.xlsx", {}).arrivals
    assert [(arrival.timestamp, arrival.lifetime) for arrival in arrivals] == [(0, 129_600), (86_400, 1.125)]


def test_empty_size_cell_is_reported(file_writer):
    workload = read_workload(file_writer("w.csv", "vcpus,ram_gb\n1,2\n1,n/a\n"), {})
    assert workload.notes == ["w.csv: An empty CPU or memory cell requests none: line 3."]


def test_count_placeholder_is_taken_as_one_with_a_note(tmp_path):
    (path := tmp_path / "w.csv").write_text("count,vcpus\nn/a,2\n,2\n")
    workload = read_workload(path, FLAVORS)
    assert [arrival.instance_count for arrival in workload.arrivals] == [1, 1]
    assert list(workload.notes) == ["w.csv: A count that is not given is taken as 1: line 2."]
