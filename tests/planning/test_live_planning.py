"""Plans made from a live fleet."""

import asyncio

import pytest

import steelyard
from steelyard.engine.operations import queries
from steelyard.planning.snapshot import fetch_snapshot
from tests.planning.fleets import make_host, make_instance

ANTI_AFFINITY_GROUP = {"name": "db", "policy": "anti-affinity"}
HOSTS = [
    make_host("a", 16, make_instance("adopted", 4), zone="east"),
    make_host("b", 64, zone="east"),
    make_host("c", 8, zone="west"),
]


@pytest.fixture(scope="module")
def live_cli(module_stack, cli_factory):
    module_stack.start_workers()
    with steelyard.blocking(module_stack.amqp_url) as client:
        client.set_config(
            config={
                "flavors": [{"name": "f", "resources": {"VCPU": 4}}],
                "scheduler": {"host_down_after_s": 3600},
            }
        )
        for report in HOSTS:
            client.call("report_host", report)
        client.select_destinations(
            instances=["db-1"], resources={"VCPU": 2}, group=ANTI_AFFINITY_GROUP, force_hosts=["a"]
        )
        client.select_destinations(
            instances=["db-2"], resources={"VCPU": 2}, group=ANTI_AFFINITY_GROUP, force_hosts=["b"]
        )
        client.select_destinations(instances=["brief"], resources={"VCPU": 60})
        for _ in range(2):
            with pytest.raises(steelyard.Error):
                client.select_destinations(instances=["unlucky"], resources={"VCPU": 60})
        with pytest.raises(steelyard.Error):
            client.select_destinations(instances=["adopted"], move=True, resources={"VCPU": 99})
        client.release(instances=["brief"])
        client.select_destinations(instances=["last"], resources={"VCPU": 30})
    runner = cli_factory("--amqp-url", module_stack.amqp_url)
    before = [
        runner.run_json(*arguments) for arguments in (["hosts"], ["claims"], ["history"], ["config", "show"])
    ]
    yield runner
    assert [
        runner.run_json(*arguments) for arguments in (["hosts"], ["claims"], ["history"], ["config", "show"])
    ] == before


def test_capacity(live_cli):
    (row,) = live_cli.run_json("capacity")["flavors"]
    assert {zone: capacity_count["count"] for zone, capacity_count in row["zones"].items()} == {
        "east": 10,
        "west": 2,
    }


def test_drain_uses_original_requests(live_cli):
    plan = live_cli.run_json("drain", "a", "c", status=3)
    assert [(move["instance"], move["destination"]) for move in plan["moves"]] == [("adopted", "b")]
    assert "anti-affinity group db" in plan["stuck"][0]["reason"]


def test_rebalance(live_cli):
    plan = live_cli.run_json("rebalance", "--goal", "empty")
    assert (plan["moves"], plan["unknown_policies"]) == ([], [])
    assert [move["destination"] for move in live_cli.run_json("rebalance")["moves"]] == ["c"]


def test_history_replay_matches_original_and_differs_under_another_config(live_cli, file_writer):
    restrictive_config = file_writer("tight.yaml", "filter_scheduler: {max_instances_per_host: 1}")
    result = live_cli.run_json("simulate", "--history", "--config", restrictive_config)
    assert [(run["placed"], run["refused"]) for run in result["runs"]] == [(4, 1), (2, 3)]
    assert result["runs"][0]["samples"][-1]["used"]["VCPU"] == pytest.approx(38 / 88)
    assert "stay to the end: 1 of the instances" in result["notes"][0]


def test_exported_file_gives_the_same_plans(live_cli, cli_factory, tmp_path):
    for path in (tmp_path / "fleet.json", tmp_path / "fleet.yaml"):
        live_cli("export", path)
        file_cli = cli_factory("--fleet", path)
        for arguments, status in ((["drain", "a", "c"], 3), (["failover"], 3), (["capacity"], 0)):
            assert file_cli.run_json(*arguments, status=status) == live_cli.run_json(
                *arguments, status=status
            )


def test_forecast_takes_growth_from_history(live_cli):
    forecast = live_cli.run_json("forecast", "--history")
    assert "from a history of only" in forecast["growth"]
    assert [(item["zone"], item["days"]) for item in forecast["flavors"]] == [("east", 1), ("west", None)]


def test_paginated_snapshot_contains_every_host_and_claim(monkeypatch):
    monkeypatch.setattr(queries, "_MAX_PAGE_BYTES", 1)

    async def fetch_fleets():
        async with steelyard.embedded() as client:
            for report in HOSTS:
                await client.call("report_host", report)
            await client.select_destinations(
                instances=["x", "y"], resources={"VCPU": 1}, group=ANTI_AFFINITY_GROUP
            )
            assert (await client.export_state()).next == "a"
            return client.service.fleet, (await fetch_snapshot(client)).engine.fleet

    original, snapshot = asyncio.run(fetch_fleets())
    assert (snapshot.counters, snapshot.hosts.up.sum()) == (original.counters, 3)
