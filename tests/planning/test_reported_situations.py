"""Situations from public bug reports against other schedulers. The expected values are model-labelled."""

import json
from pathlib import Path

import pytest

DATA_DIRECTORY = Path(__file__).parent / "data"


@pytest.fixture
def planner(cli_factory):
    """Returns a function that plans on a fleet in data/, and maps each moved id to its destination."""

    def run_plan(fleet_name, *arguments):
        plan = cli_factory("--fleet", DATA_DIRECTORY / f"{fleet_name}.json").run_json(*arguments)
        return {move["instance"]: move["destination"] for move in plan["moves"]}

    return run_plan


@pytest.mark.parametrize(
    ("fleet_name", "arguments", "expected"),
    [
        ("drain_cpu_compatibility", ["intel-1"], {"intel-2"}),
        ("drain_disabled_and_small_hosts", ["cmp-1"], {"cmp-2"}),
        ("drain_false_refusal", ["cmp-1"], {"cmp-2", "cmp-3"}),
        ("drain_gpu_model", ["a100-1"], {"a100-2"}),
        ("drain_hypervisor_version", ["upgraded-1"], {"upgraded-2"}),
        (
            "drain_planned_anti_affinity",
            ["cmp-1", "cmp-2", "--group-policy", "anti-affinity"],
            {"cmp-3", "cmp-4"},
        ),
        ("drain_rack_spread", ["r1-a"], {"r1-b"}),
        ("rebalance_gpu_fragmentation", [], set()),
        ("rebalance_gpu_fragmentation", ["--allow-cold"], set()),
        ("rebalance_metrics", [], {"cmp-3"}),
        ("rebalance_metrics", ["--by", "MEMORY_MB"], {"cmp-3"}),
        ("rebalance_mixed_sizes", [], {"large"}),
        ("rebalance_second_resource", [], {"cmp-3"}),
        ("rebalance_second_resource", ["--by", "MEMORY_MB"], {"cmp-3"}),
    ],
)
def test_destinations(planner, fleet_name, arguments, expected):
    assert set(planner(fleet_name, fleet_name.partition("_")[0], *arguments).values()) == expected


@pytest.mark.parametrize(
    ("fleet_name", "arguments", "expected_prefix"),
    [
        ("rebalance_existing_violation", ["--group-policy", "anti-affinity"], "dns"),
        ("rebalance_local_disk", ["--by", "MEMORY_MB"], "web"),
        ("rebalance_passthrough", [], "web"),
        ("rebalance_soft_anti_affinity", ["--group-policy", "soft-anti-affinity"], "app"),
        ("rebalance_task_state", [], "web"),
    ],
)
def test_moved_instances(planner, fleet_name, arguments, expected_prefix):
    assert {name.partition("-")[0] for name in planner(fleet_name, "rebalance", *arguments)} == {
        expected_prefix
    }


def test_second_rebalance_has_no_moves(planner, fleet_cli_factory):
    hosts = json.loads((DATA_DIRECTORY / "rebalance_convergence.json").read_text())["hosts"]
    destinations = planner("rebalance_convergence", "rebalance")
    assert destinations and "large" not in destinations
    locations = [
        (destinations.get(item["id"], host["name"]), item) for host in hosts for item in host["instances"]
    ]
    for host in hosts:
        host["instances"] = [item for name, item in locations if name == host["name"]]
    assert fleet_cli_factory(*hosts).run_json("rebalance")["moves"] == []


def test_status_has_device_totals(cli_factory):
    status = cli_factory("--fleet", DATA_DIRECTORY / "status_gpu_totals.json").run_json(
        "call", "get_status", "{}"
    )
    assert status["devices"]["A100"] == {
        "total": 1,
        "unhealthy": 0,
        "available": 1,
        "unused": 0,
        "memory_mb": {"capacity": 81920, "used": 81920},
        "cores": {"capacity": 100, "used": 100},
    }
    assert (status["devices"][""]["unhealthy"], status["devices"][""]["available"]) == (1, 0)
