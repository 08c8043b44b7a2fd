import pytest

from tests.planning.fleets import make_host, make_instance

FLAVORS = [
    {"name": "lean", "resources": {"VCPU": 2, "MEMORY_MB": 1024}},
    {"name": "huge", "resources": {"VCPU": 12, "MEMORY_MB": 1024}},
]
HOSTS = [
    make_host("a", 16, make_instance("old", 2), memory_mb=65536, zone="east"),
    make_host("b", 8, memory_mb=2048, zone="west"),
    make_host("c", 4, memory_mb=65536),
    make_host("d", 64, memory_mb=65536, zone="west", enabled=False),
]
GPU_PROJECT = "c9ee37471ec847ccb3fc866455977811"


def test_json_with_size_matches_rpc_result(fleet_cli_factory):
    runner = fleet_cli_factory(*HOSTS)
    assert runner.run_json("capacity", "--vcpu", 4) == {
        "count": 6,
        "limited_by": "VCPU",
        "is_lower_bound": False,
        "bottlenecks": ["VCPU"],
    }
    assert runner.run_json("capacity", "--vcpu", 4) == runner.run_json(
        "call", "capacity", '{"resources": {"VCPU": 4}}'
    )
    assert (
        runner("capacity", "--vcpu", 4, "--zone", "west").stdout
        == "Room for 2 instances; VCPU runs out first.\n"
    )


def test_zero_capacity_succeeds_and_lists_reasons(fleet_cli_factory):
    output = fleet_cli_factory(*HOSTS)("capacity", "--vcpu", 15).stdout
    assert output == "No room: 3 lack VCPU (the most free is 14), 1 is disabled.\n"
    assert fleet_cli_factory()("capacity", "--vcpu", 1).stdout == "No room: the fleet has no hosts.\n"


def test_table_counts_by_zone_and_total_includes_hosts_without_zone(fleet_cli_factory):
    lines = fleet_cli_factory(*HOSTS, flavors=FLAVORS)("capacity").stdout.splitlines()
    assert [" ".join(line.split()) for line in lines[:3]] == [
        "FLAVOR east west TOTAL RUNS OUT FIRST",
        "lean 7 2 11 VCPU and MEMORY_MB; VCPU in east; MEMORY_MB in west",
        "huge 1 0 1 VCPU",
    ]
    assert lines[-1].startswith("No huge fits in west: ")
    assert "1 lacks VCPU (the most free is 8)" in lines[-1]


def test_other_flags_apply_to_every_flavor(fleet_cli_factory):
    table = fleet_cli_factory(*HOSTS, flavors=FLAVORS).run_json(
        "capacity", "--group", "g", "--group-policy", "anti-affinity"
    )
    assert [row["total"]["count"] for row in table["flavors"]] == [3, 1]
    table = fleet_cli_factory(*HOSTS, flavors=FLAVORS).run_json("capacity", "--zone", "west")
    assert [row["total"]["count"] for row in table["flavors"]] == [2, 0]


def test_pool_shared_by_zones_counts_once_in_total(fleet_cli_factory):
    pool = {"name": "p", "kind": "storage", "hosts": ["a", "b"], "inventory": {"DISK_GB": {"total": 100}}}
    flavor = {"name": "f", "resources": {"VCPU": 1, "DISK_GB": 40}}
    (row,) = fleet_cli_factory(*HOSTS, pools=[pool], flavors=[flavor]).run_json("capacity")["flavors"]
    assert [capacity_count["count"] for capacity_count in (*row["zones"].values(), row["total"])] == [2, 2, 2]


def test_size_is_required_without_flavors(fleet_cli_factory):
    assert "no flavors: give a size" in fleet_cli_factory(*HOSTS).run_expecting_error("capacity")


def test_imported_gpu_hosts_report_project_policy_as_zero_capacity_reason(imported_cli):
    output = imported_cli("capacity").stdout
    assert "No g2.a100 fits: " in output
    assert "excluded by policy gpu-projects" in output
    assert "--project" in output
    rows = imported_cli.run_json("capacity", "--project", GPU_PROJECT)["flavors"]
    counts = {row["flavor"]: row["total"]["count"] for row in rows}
    assert (counts["g2.a100"], counts["g1.t4-slice"]) == (1, 7)


def make_gpu_host(name, vcpus, gpu_count, *instances):
    return make_host(
        name, vcpus, *instances, devices=[{"id": str(n), "memory_mb": 100} for n in range(gpu_count)]
    )


@pytest.mark.parametrize(
    ("hosts", "expected"),
    [
        # One host is tied, and another has free CPUs but no free GPU.
        (
            [
                make_gpu_host("a", 4, 2),
                make_gpu_host("b", 64, 1, make_instance("job", 1, devices=[{"id": "0", "memory_mb": 100}])),
            ],
            ["devices"],
        ),
        ([make_gpu_host("a", 4, 2), make_host("no-gpu", 64)], ["VCPU", "devices"]),
        ([make_gpu_host("a", 4, 8)], ["VCPU"]),
        ([make_gpu_host("a", 1, 8)], ["VCPU"]),
    ],
)
def test_bottlenecks_are_the_classes_whose_increase_raises_the_count(fleet_cli_factory, hosts, expected):
    result = fleet_cli_factory(*hosts).run_json("capacity", "--vcpu", 2, "--gpus", 1)
    assert (result["bottlenecks"], result["limited_by"]) == (expected, expected[0])


def test_tied_bottlenecks_are_all_named(fleet_cli_factory):
    output = fleet_cli_factory(make_host("a", 8, memory_mb=8192))(
        "capacity", "--vcpu", 2, "--ram", "2G"
    ).stdout
    assert output == "Room for 4 instances; VCPU and MEMORY_MB run out first.\n"


def test_added_hosts_share_the_templates_pool_and_tags(fleet_cli_factory):
    pool = {"name": "p", "kind": "storage", "hosts": ["A"], "inventory": {"DISK_GB": {"total": 100}}}
    runner = fleet_cli_factory(
        *HOSTS, pools=[pool], tags=[{"name": "t", "default": "exclude", "members": ["b"]}]
    )
    result = runner.run_json("capacity", "--vcpu", 2, "--disk", 10, "--add-hosts", 2, "--like", "a")
    assert (result["count"], result["gain"], result["limited_by"]) == (10, 3, "pools")
    assert runner.run_json("capacity", "--vcpu", 2, "--add-hosts", 2, "--like", "b")["gain"] == 0
    assert (
        "no host is named 'z'"
        in runner("capacity", "--add-hosts", 2, "--like", "z", "--vcpu", 1, status=6).stderr
    )


def test_assumption_is_printed_beside_the_figures_that_it_affects(cli_factory, file_writer):
    fleet = {
        "config": {"flavors": FLAVORS},
        "hosts": HOSTS,
        "assumptions": [{"text": "A guess.", "flavors": ["huge"]}],
    }
    runner = cli_factory("--fleet", file_writer("fleet.json", fleet))
    lines = runner("capacity").stdout.splitlines()
    assert ([line.split()[0] for line in lines[1:3]], lines[-1]) == (["lean", "huge*"], "* A guess.")
    assert "guess" not in runner("capacity", "--flavor", "lean").stdout
