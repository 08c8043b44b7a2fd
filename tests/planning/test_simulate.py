import os
import pty
import subprocess
import sys
from statistics import fmean

import pytest

from steelyard.messages.placing import Ask
from steelyard.messages.reports import HostReport
from steelyard.planning.simulation import simulate_workload
from steelyard.planning.workloads.model import Arrival, Workload
from tests.planning.fleets import create_snapshot, make_host, make_instance


def make_arrival(timestamp, vcpus, lifetime=None, instance_count=1, **extra_resources):
    return Arrival(timestamp, Ask(resources={"VCPU": vcpus, **extra_resources}), lifetime, instance_count)


def replay_arrivals(snapshot, *arrivals):
    return simulate_workload(snapshot, Workload("test", arrivals), {}, seed=0).runs[0]


@pytest.mark.parametrize(("lifetime", "refused"), [(0, 0), (99, 0), (100, 0), (101, 1), (None, 1)])
def test_departure_frees_capacity(lifetime, refused):
    run = replay_arrivals(
        create_snapshot(make_host("a", 4)), make_arrival(0, 4, lifetime), make_arrival(100, 4)
    )
    assert (run.placed, run.refused) == (2 - refused, refused)


def test_request_is_rejected_atomically_and_reason_is_recorded():
    run = replay_arrivals(
        create_snapshot(make_host("a", 4)),
        make_arrival(0, 2, 5, instance_count=3),
        make_arrival(10, 2, instance_count=2),
    )
    (rejection,) = run.refusals
    assert (run.placed, rejection.size, rejection.instances) == (2, "VCPU=2", 3)
    assert "lacks VCPU" in rejection.last


def test_host_states_persist_over_simulated_years():
    snapshot = create_snapshot(
        make_host("up", 4), make_host("down", 64, up=False), make_host("off", 64, enabled=False)
    )
    run = replay_arrivals(snapshot, make_arrival(0, 1), make_arrival(1e8, 1), make_arrival(2e8, 8))
    assert (run.placed, run.refused) == (2, 1)
    assert "1 is down" in run.refusals[0].last


def test_host_with_recently_expired_heartbeat_stays_down():
    snapshot = create_snapshot(make_host("late", 64))
    snapshot.engine.advance_time(snapshot.view.now + 61)
    snapshot.engine.execute("report_host", HostReport("other", {}))
    assert replay_arrivals(snapshot, make_arrival(0, 1)).refused == 1


@pytest.mark.parametrize(("timestamp", "refused"), [(59, 1), (60, 0)])
def test_claim_counts_as_io_during_build(timestamp, refused):
    snapshot = create_snapshot(make_host("a", 8), filter_scheduler={"max_io_ops_per_host": 1})
    assert replay_arrivals(snapshot, make_arrival(0, 1), make_arrival(timestamp, 1)).refused == refused


def test_build_failures_expire_on_simulated_clock():
    hosts = make_host("big", 100, failed_builds=1), make_host("small", 10)
    assert (
        replay_arrivals(create_snapshot(*hosts), make_arrival(0, 1), make_arrival(1_700, 1))
        .samples[-1]
        .hosts_in_use
        == 1
    )
    assert (
        replay_arrivals(create_snapshot(*hosts), make_arrival(0, 1), make_arrival(1_900, 1))
        .samples[-1]
        .hosts_in_use
        == 2
    )


def test_utilization_and_stranded_capacity():
    snapshot = create_snapshot(
        make_host("a", 10, memory_mb=100),
        make_host("b", 10, memory_mb=60),
        make_host("off", 99, enabled=False),
    )
    first, last = replay_arrivals(snapshot, *[make_arrival(0, 2, MEMORY_MB=50)] * 2).samples
    assert (first.at, first.used, first.stranded) == (
        1,
        pytest.approx({"VCPU": 0.1, "MEMORY_MB": 50 / 160}),
        {"VCPU": 0, "MEMORY_MB": 0},
    )
    # Host b has 8 CPUs left, and too little memory to use them.
    assert (last.at, last.stranded) == (2, {"VCPU": 8 / 20, "MEMORY_MB": 10 / 160})


def test_pool_replaces_local_disk_capacity():
    hosts = ({"name": name, "inventory": {"VCPU": {"total": 8}, "DISK_GB": {"total": 5}}} for name in "ab")
    pool = {"name": "p", "kind": "storage", "hosts": ["a", "b"], "inventory": {"DISK_GB": {"total": 100}}}
    (sample,) = replay_arrivals(create_snapshot(*hosts, pools=[pool]), make_arrival(0, 1, DISK_GB=25)).samples
    assert (sample.used["DISK_GB"], sample.stranded) == (0.25, {"VCPU": 0})


def test_device_on_host_without_free_vcpus_is_stranded(fleet_cli_factory, file_writer):
    devices = [{"id": name, "memory_mb": 1024} for name in "01"]
    (run, *_) = fleet_cli_factory(make_host("a", 4, devices=devices)).run_json(
        "simulate", file_writer("w.csv", "vcpus,gpus\n4,1\n")
    )["runs"]
    assert (run["mean_used"]["devices"], run["mean_stranded"]["devices"]) == (0.5, 0.5)


def test_configs_are_merged_over_fleet_config(fleet_cli_factory, file_writer):
    runner = fleet_cli_factory(
        make_host("a", 8), make_host("b", 8), filter_scheduler={"max_instances_per_host": 2}
    )
    packing_config = file_writer("packed.yaml", "filter_scheduler: {cpu_weight_multiplier: -5}")
    workload = file_writer("w.csv", "at,vcpus\n0,1\n100,1\n200,8\n300,1\n400,1\n500,1\n")
    runs = runner.run_json("simulate", workload, "--config", packing_config)["runs"]
    assert [
        (config_run["config"], [size["size"] for size in config_run["refusals"]]) for config_run in runs
    ] == [
        ("current", ["VCPU=8", "VCPU=1"]),
        ("packed", ["VCPU=1"]),
    ]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, ["pack", "defrag"]),
        ({"filter_scheduler": {"ram_weight_multiplier": -1}}, ["spread", "defrag"]),
        ({"scheduler": {"packing": "defrag"}}, ["spread", "pack"]),
    ],
)
def test_default_comparison_adds_the_other_policies(fleet_cli_factory, config, expected):
    runs = fleet_cli_factory(make_host("a", 8, memory_mb=16384), **config).run_json(
        "simulate", "--arrivals", 5
    )["runs"]
    assert [run["config"] for run in runs] == ["current", *expected]
    assert ("scheduler.packing: defrag -> none" in runs[1]["changes"]) == ("scheduler" in config)


def test_config_named_current_does_not_shadow_fleet_config(example_cli, file_writer):
    assert (
        len(
            example_cli.run_json("simulate", "--arrivals", 5, "--config", file_writer("current.yaml", "{}"))[
                "runs"
            ]
        )
        == 2
    )


def test_empty_starts_without_the_instances(fleet_cli_factory, file_writer):
    runner, workload = (
        fleet_cli_factory(make_host("a", 8, make_instance("old", 8))),
        file_writer("w.csv", "vcpus\n8\n"),
    )
    assert runner.run_json("simulate", workload)["runs"][0]["placed"] == 0
    assert runner.run_json("simulate", workload, "--empty")["runs"][0]["placed"] == 1
    assert "no flavor fits any host" in runner.run_expecting_error("simulate")


def test_the_generator_is_seeded_and_reaches_its_load(fleet_cli_factory):
    runner = fleet_cli_factory(
        make_host("a", 400), flavors=[{"name": f"f{n}", "resources": {"VCPU": n}} for n in (1, 4)]
    )
    result = runner.run_json("simulate", "--load", 50)
    assert (
        result
        == runner.run_json("simulate", "--load", 50, "--seed", 0)
        != runner.run_json("simulate", "--load", 50, "--seed", 1)
    )
    assert 0.45 < fmean(sample["used"]["VCPU"] for sample in result["runs"][0]["samples"][60:]) < 0.55
    assert "ends before the load is reached" in runner("simulate", "--arrivals", 20).stdout


def test_simulate_on_imported_fleet(imported_cli):
    output = imported_cli("simulate", "--arrivals", 300).stdout
    assert "fit no host (`steelyard capacity` says why): g1.t4-slice, g2.a100." in output
    assert "mean % of MEMORY_MB stranded" in output
    assert (
        "fit no host"
        not in imported_cli(
            "simulate", "--arrivals", 300, "--project", "c9ee37471ec847ccb3fc866455977811"
        ).stdout
    )


def test_invalid_options_are_rejected(example_cli, file_writer, tmp_path):
    workload, invalid_config = (
        file_writer("w.csv", "vcpus\n1\n"),
        file_writer("bad.yaml", "policies: [{name: p, tag: t, strategy: avoid}]"),
    )
    assert "replays a live fleet" in example_cli.run_expecting_error("simulate", "--history")
    assert "for the generator alone" in example_cli.run_expecting_error("simulate", workload, "--load", 50)
    assert "under config bad: policies" in example_cli.run_expecting_error(
        "simulate", workload, "--config", invalid_config
    )
    assert "in a directory that exists" in example_cli.run_expecting_error(
        "simulate", "--report", tmp_path / "no/r.html"
    )
    assert "ends in .html" in example_cli.run_expecting_error("simulate", "--report", workload)


def test_progress_bar_is_shown_only_on_terminal(example_cli):
    master_fd, slave_fd = pty.openpty()
    command = [sys.executable, "-m", "steelyard", "simulate", "--arrivals", "3", *example_cli.target]
    subprocess.run(command, stdout=subprocess.DEVNULL, stderr=slave_fd, check=True)
    output = os.read(master_fd, 4096)
    os.close(master_fd)
    os.close(slave_fd)
    assert b"Simulating" in output
    assert example_cli("simulate", "--arrivals", 3).stderr == ""


def test_verdict_names_best_config_first_refusal_and_changes(fleet_cli_factory, file_writer):
    runner = fleet_cli_factory(make_host("a", 8), make_host("b", 8), make_host("c", 8, enabled=False))
    workload = file_writer("w.csv", "at,vcpus\n0,4\n1h,4\n5h,8\n")
    config = file_writer("packed.yaml", "filter_scheduler: {cpu_weight_multiplier: -1}")
    assert runner("simulate", workload, "--config", config).stdout.splitlines()[:3] == [
        "Best config: packed. It refuses nothing and needs 2 hosts; "
        "current refuses 1 instance and needs 3 hosts.",
        "current: first refusal after 5.0 hours (the fleet's config).",
        "packed: no refusal (filter_scheduler.cpu_weight_multiplier: default -> -1).",
    ]


def test_hosts_needed_omits_idle_hosts_and_adds_the_kind_that_fits():
    hosts = [*(make_host(f"plain-{n}", 8) for n in range(5)), make_host("ssd", 8, traits=["SSD"])]
    assert replay_arrivals(create_snapshot(*hosts), make_arrival(0, 8, instance_count=2)).hosts_needed == 2
    ssd_arrival = Arrival(0, Ask(resources={"VCPU": 8}, required_traits=("SSD",)), None, 3)
    assert replay_arrivals(create_snapshot(*hosts), ssd_arrival).hosts_needed == 3
