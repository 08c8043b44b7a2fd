from random import Random

import pytest

from steelyard.planning.drain import plan_drain, select_hosts
from steelyard.planning.failover import check_failover
from steelyard.planning.move_planner import MoveOptions, MovePlanner
from steelyard.planning.spare_hosts import SpareHostIndex
from tests.planning.fleets import create_snapshot, make_host, make_instance

OPTIONS = MoveOptions(timeout_s=120, policies={"g": "anti-affinity", "h": "affinity"})


def get_shortfalls(snapshot, scope="host"):
    report = check_failover(snapshot, scope, OPTIONS)
    return {loss.name: loss.shortfall for loss in report.losses if loss.outcome != "complete"}


def test_each_loss_is_checked_independently():
    snapshot = create_snapshot(
        make_host("a", 8, make_instance("x", 6), rack="r1"),
        make_host("b", 8, make_instance("y", 6), rack="r1"),
        make_host("c", 8, make_instance("z", 1), rack="r2"),
    )
    assert get_shortfalls(snapshot) == {}
    assert get_shortfalls(snapshot, "rack") == {"r1": {"VCPU": 5}}


def test_io_limit_does_not_bound_sequential_restarts():
    hosts = make_host("a", 8, *(make_instance(name, 1) for name in "xyz")), make_host("b", 8)
    assert get_shortfalls(create_snapshot(*hosts, filter_scheduler={"max_io_ops_per_host": 1})) == {}


def test_restart_ignores_cpu_vendor_but_not_architecture():
    source = make_host("a", 8, make_instance("x", 2), labels={"cpu_arch": "x86_64", "cpu_vendor": "Intel"})
    assert get_shortfalls(create_snapshot(source, make_host("b", 8, labels={"cpu_vendor": "AMD"}))) == {}
    assert list(
        get_shortfalls(create_snapshot(source, make_host("b", 8, labels={"cpu_arch": "aarch64"})))
    ) == ["a"]


def test_unlisted_usage_is_compared_by_totals():
    hosts = (
        {"name": name, "inventory": {"VCPU": {"total": 10, "used": used}}}
        for name, used in (("a", 8), ("b", 5))
    )
    assert get_shortfalls(create_snapshot(*hosts)) == {"a": {"VCPU": 3}, "b": {"VCPU": 3}}


@pytest.mark.parametrize(
    "config", [{}, {"tags": [{"name": "t", "default": "exclude", "when": "host.free_cpu_count < 4"}]}]
)
@pytest.mark.parametrize("seed", range(12))
def test_result_agrees_with_moving_the_instances_in_the_engine(seed, config):
    random, hosts = Random(seed), []
    for index in range(6):
        instances = [make_instance(f"{index}-{n}", random.randint(1, 4)) for n in range(3)]
        if index % 2:
            instances[0]["group"] = "g"
        elif index == 0:
            instances[0]["group"] = instances[1]["group"] = "h"
        if index in (2, 3):
            instances[2]["devices"] = [{"id": "gpu", "memory_mb": random.choice([30, 60])}]
        devices = [{"id": "gpu", "memory_mb": 100}] * (index > 1)
        hosts.append(make_host(f"h{index}", 12, *instances, rack=f"r{index // 2}", devices=devices))
    snapshot = create_snapshot(*hosts, **config)
    records = dict(snapshot.view.records)
    for loss in check_failover(snapshot, "rack", OPTIONS).losses:
        copy = create_snapshot(*hosts, **config)
        plan = plan_drain(copy, select_hosts(copy, [], [loss.name]), OPTIONS)
        assert (loss.outcome == "complete") == (not plan.stuck)
    assert snapshot.view.records == records


def test_command_reports_losses_and_zone_assumption(fleet_cli_factory):
    runner = fleet_cli_factory(
        make_host("a", 8, make_instance("x", 6), zone="east"),
        make_host("b", 8, zone="west"),
        make_host("c", 1),
    )
    lines = runner("failover", "--by", "zone", status=3).stdout.splitlines()
    assert lines[1].split() == ["east", "1", "1", "impossible", "VCPU=6"]
    assert lines[3] == "Not checked: 1 host without a zone."
    assert "--any-zone" in lines[4]
    assert "absorbs the loss of 2 of 2 zones" in runner("failover", "--by", "zone", "--any-zone").stdout
    assert "no host has a rack" in runner.run_expecting_error("failover", "--by", "rack")


def create_mixed_snapshot(seed):
    """Return a fleet that is nearly full, in which instances of one size differ in their valid hosts."""
    random, hosts = Random(seed), []
    for index in range(24):
        instances = [
            make_instance(
                f"{index}-{number}",
                random.randint(1, 2),
                project=random.choice("pq"),
                group=random.choice([None, None, None, f"g{random.randrange(12)}"]),
                flavor=random.choice([None, "fast"]),
                pinned_zone=random.choice([None, "", "z0"]),
            )
            for number in range(random.randrange(3))
        ]
        fields = {
            "rack": f"r{index // 3}",
            "zone": f"z{index // 12}",
            "cell": random.choice(["c0", "c0", "c1"]),
            "traits": random.choice([[], ["CUSTOM_FAST"]]),
            "labels": {"cpu_arch": random.choice(["x86_64", "x86_64", "aarch64"])},
        }
        hosts.append(make_host(f"h{index}", random.randint(3, 8), *instances, **fields))
    config = {"flavors": [{"name": "fast", "resources": {"VCPU": 2}, "required_traits": ["CUSTOM_FAST"]}]}
    if seed % 2:
        config["tags"] = [{"name": "t", "members": [f"h{index}" for index in range(0, 24, 2)]}]
        config["policies"] = [
            {"name": "p", "when": "request.project == 'p'", "tag": "t", "strategy": "exclude"}
        ]
    return create_snapshot(*hosts, **config)


@pytest.mark.parametrize("scope", ["host", "rack"])
@pytest.mark.parametrize("seed", range(8))
def test_spare_hosts_do_not_change_the_outcome(seed, scope, monkeypatch):
    def get_complete_losses():
        losses = check_failover(create_mixed_snapshot(seed), scope, OPTIONS).losses
        return {loss.name for loss in losses if loss.outcome == "complete"}

    complete_losses = get_complete_losses()
    monkeypatch.setattr(SpareHostIndex, "reserve_hosts", lambda *_: None)
    assert complete_losses == get_complete_losses() != set()


@pytest.mark.parametrize("seed", range(8))
def test_equal_move_signatures_imply_equal_pipelines_and_platforms(seed):
    planner = MovePlanner(create_mixed_snapshot(seed), OPTIONS)
    key_by_signature = {}
    for row in range(24):
        for instance in planner.resolver.list_instances(row):
            key = planner.build_preview(instance).cache_key, planner.get_platform_key(instance)
            assert key_by_signature.setdefault(planner.build_move_signature(instance), key) == key
