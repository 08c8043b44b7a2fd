"""The ranking kernel, with all of its caches, must equal a plain ranking of every host."""

import math
import subprocess
import sys
from contextlib import suppress
from random import Random

import numpy as np
import pytest
from msgspec.structs import replace

from steelyard import NoValidHost
from steelyard.engine.api import Engine
from steelyard.engine.operations.select_destinations import PlacementAttempt
from steelyard.engine.resources.devices import DeviceAllocator
from steelyard.engine.scheduling import ranking
from steelyard.engine.scheduling.request_cache import RequestCache
from steelyard.engine.weighers.soft_affinity import SOFT_WEIGHERS, build_group_weights
from steelyard.messages.admin import SetConfig, SetHost
from steelyard.messages.codec import convert_value
from steelyard.messages.placing import Explain, Release, SelectDestinations
from steelyard.messages.reports import BuildFailure
from steelyard.util import jit
from tests.benchmarks import workload
from tests.engine.fleets import InMemoryFleet, build_host, build_pool

CONFIGS = {
    "spread": lambda *_: {},
    "pack": lambda *_: {"filter_scheduler": {f"{w}_weight_multiplier": -1.0 for w in ("ram", "cpu", "disk")}},
    "share, with a subset": lambda *_: {"filter_scheduler": {"weigh_by": "share", "host_subset_size": 4}},
    "nova": lambda *_: {"scheduler": {"scoring": "nova"}, "metrics": {"weight_setting": "cpu.percent=-1"}},
    "limits": lambda *_: {
        "filter_scheduler": {"max_io_ops_per_host": 2, "num_instances_weight_multiplier": 1}
    },
    "optional metrics": lambda *_: {
        "metrics": {"weight_setting": "cpu.percent=-1, temp=2", "required": False}
    },
    "required metrics": lambda *_: {"metrics": {"weight_setting": "temp=2"}},
    "packing by defrag": lambda *_: {"scheduler": {"packing": "defrag"}},
    "GPUs under defrag": lambda *_: {},
    "GPUs under binpack": lambda *_: {"devices": {"policy": "binpack"}},
    "tags that read the request": lambda *_: {
        "tags": [
            {"name": "tight", "default": "exclude", "when": "host.free_mem_size < 3 * request.mem_size"},
            {"name": "ample", "default": "prefer", "when": "host.free_cpu_count > 20 * request.cpu_count"},
        ]
    },
    "tags, policies and aggregates": workload.build_rules_config,
    "one pool, which fills up": lambda hosts, _: {"pools": [build_ceph_pool("ceph", hosts, 30_000)]},
    "two pools, which take turns and fill up": lambda hosts, _: {"pools": build_two_pools(hosts)},
    "two pools, and hosts with their own disks": lambda hosts, _: {
        "pools": build_two_pools(hosts[: len(hosts) // 2], 2_000)
    },
    "two pools, packed by share": lambda hosts, _: {
        "pools": build_two_pools(hosts),
        "filter_scheduler": {"weigh_by": "share", "disk_weight_multiplier": -1.0},
    },
    "two pools under nova": lambda hosts, _: {
        "pools": build_two_pools(hosts),
        "scheduler": {"scoring": "nova"},
    },
    "two pools, with tags and aggregates": lambda hosts, random: (
        workload.build_rules_config(hosts, random) | {"pools": build_two_pools(hosts)}
    ),
    "one network per rack, some preferred": lambda hosts, _: {
        "pools": [
            {
                "name": f"net-{rack}",
                "kind": "network",
                "hosts": [host.name for host in hosts[rack::20]],
                "inventory": {"IPV4_ADDRESS": {"total": 10}},
            }
            for rack in range(20)
        ],
        "tags": [{"name": "fast", "kind": "network", "default": "prefer", "members": ["net-3", "net-4"]}],
    },
}


def build_ceph_pool(name, hosts, free_gb):
    used_gb = sum(instance.resources["DISK_GB"] for host in hosts for instance in host.instances)
    inventory = {"DISK_GB": {"total": used_gb + free_gb}}
    return {"name": name, "kind": "storage", "hosts": [host.name for host in hosts], "inventory": inventory}


def build_two_pools(hosts, free_gb=15_000):
    return [
        build_ceph_pool("odd", hosts[1::2], free_gb),
        build_ceph_pool("even", hosts[::2], free_gb + 1_000),
    ]


def scale_values(values, raw_weights):
    """Return the scores of `values` before the multiplier, with None for a missing value."""
    present_values = [value for value in values if not math.isnan(value)] or [0]
    low, high = min(present_values), max(present_values)
    if raw_weights.scale == "none":
        return values
    if raw_weights.scale == "cost":
        rounded_low = math.floor((low + 1e-12) * 16) / 16
        return [1 if value - low < 1e-12 else 0.02 / (value - rounded_low + 0.05) for value in values]
    if raw_weights.scale == "from zero":
        low, values = 0, [max(value, 0) for value in values]
    factor = raw_weights.max_score / (high - low) if high > low else 0
    return [None if math.isnan(value) else (value - low) * factor for value in values]


def compute_reference_weights(engine, reference_cache, request):
    """Return the weight of each valid host by name, from a request that is compiled without any cache."""
    reference_cache._reset_caches()
    attempt = PlacementAttempt(reference_cache, engine.begin_transaction(), request)
    constraints = attempt.prepare_next_instance(attempt.partition_instances(None))
    pipeline, hosts = attempt.compiled_request.pipeline, engine.fleet.hosts
    context, rows = pipeline.context, np.flatnonzero(hosts.known)
    for host_filter in pipeline.list_filters(constraints):
        rows = rows[host_filter.passes(rows)]
    weighers = [multiplier.weigher for multiplier in reference_cache.compiled_config.multipliers]
    terms = {weigher: weigher.build_raw_weights(context) for weigher in weighers}
    max_cost_weight = math.inf
    if (members := constraints.members) and not members.is_hard:
        group_weights = terms[SOFT_WEIGHERS[members.group.policy]] = build_group_weights(context, members)
        max_cost_weight = group_weights.max_score * group_weights.min_step / 2
    weights = dict.fromkeys(rows.tolist(), 0.0)
    for weigher, raw_weights in terms.items():
        is_skipped = context.uses_nova_scoring and weigher.nova_class and len(rows) == 1
        if raw_weights and weigher.name in context.multipliers and len(rows) and not is_skipped:
            multipliers = np.broadcast_to(context.multipliers[weigher.name], hosts.size).tolist()
            if raw_weights.scale == "cost":
                multipliers = np.minimum(multipliers, max_cost_weight).tolist()
            scores = scale_values(raw_weights.read_values(rows).tolist(), raw_weights)
            for row, score in zip(weights, scores, strict=True):
                weights[row] += raw_weights.missing_score if score is None else score * multipliers[row]
    return {hosts.names[row]: weight for row, weight in weights.items()}


def assert_selection_matches(engine, request, expected_weights, cell_by_host):
    if not expected_weights:
        with pytest.raises(NoValidHost):
            engine.execute("select_destinations", request)
        return
    [selection] = engine.execute("select_destinations", request).selections
    subset_size = engine.fleet.config.filter_scheduler.host_subset_size
    assert selection.weight == pytest.approx(expected_weights[selection.host], abs=1e-8)
    assert selection.weight >= sorted(expected_weights.values())[-subset_size:][0] - 1e-8
    same_cell_weights = [
        weight
        for host, weight in expected_weights.items()
        if host != selection.host and cell_by_host[host] == selection.cell
    ]
    assert [expected_weights[host] for host in selection.alternates] == pytest.approx(
        sorted(same_cell_weights, reverse=True)[:2], abs=1e-8
    )
    assert len({selection.host, *selection.alternates}) == 1 + len(selection.alternates)


@pytest.fixture(params=["compiled", "interpreted"])
def is_compiled(request, monkeypatch):
    jit.compile_functions()
    if request.param == "interpreted":
        for function in vars(ranking).values():
            if isinstance(function, jit.TieredFunction):
                monkeypatch.setattr(function, "call", function.function)
    return request.param == "compiled"


@pytest.mark.parametrize("name", CONFIGS)
def test_kernel_matches_reference_ranking(name, is_compiled):
    random, engine = Random(name), Engine(seed=1)
    engine.advance_time(1e9)
    host_count, iteration_count = (400, 250) if is_compiled else (80, 25)
    reports = workload.generate_fleet(host_count, utilization=0.7, gpu_share=0.6 * ("GPU" in name))
    for index, report in enumerate(reports):
        engine.execute(
            "report_host",
            replace(report, metrics=report.metrics | ({"temp": index % 17} if index % 5 else {})),
        )
    engine.execute("set_config", SetConfig(CONFIGS[name](reports, random)))
    reference_cache = RequestCache(engine.fleet, Random(0))
    cell_by_host = {report.name: report.cell for report in reports}
    instance_ids = [instance.id for report in reports for instance in report.instances]
    random.shuffle(instance_ids)
    selection_count = 0
    for iteration in range(iteration_count):
        host = random.choice(reports)
        ask = {"instances": [f"new-{iteration}"], "resources": random.choice(workload.FLAVORS[3::2])}
        if "network" in name:
            ask["pools"] = [{"kind": "network", "resources": {"IPV4_ADDRESS": 1}}]
        if "GPU" in name and random.random() < 0.7:
            ask["devices"] = [{"memory_percent": random.choice([20, 100]), "count": random.choice([1, 4, 8])}]
        match random.randrange(30):
            case 0:
                engine.execute("set_host", SetHost(host.name, enabled=random.random() < 0.6))
            case 1:
                metrics = {"cpu.percent": random.random(), "temp": random.randrange(40)}
                engine.execute("report_host", replace(host, instances=None, metrics=metrics))
            case 2 if iteration > 0.7 * iteration_count:
                engine.execute("report_build_failure", BuildFailure(host.name, "gone"))
            case 3:
                ask["ignore_hosts"] = [report.name for report in random.sample(reports, 20)]
            case 4:
                ask["force_hosts"] = [report.name for report in random.sample(reports, random.choice([1, 5]))]
            case 5:
                ask = {"instances": [instance_ids.pop(0)], "move": True, "allow_cross_cell": True}
            case roll if roll < 12:
                ask |= workload.build_group_fields(random.randrange(10) * 200)
            case roll if roll < 16:
                ask["group"] = {"name": "large", "policy": "soft-anti-affinity", "scope": "rack"}
            case roll if roll < 22:
                engine.execute("release", Release((instance_ids.pop(),)))
            case 22:
                with suppress(NoValidHost):
                    names = [f"bulk-{iteration}-{index}" for index in range(10)]
                    engine.execute(
                        "select_destinations", convert_value(ask | {"instances": names}, SelectDestinations)
                    )
        request = convert_value(ask, SelectDestinations)
        expected_weights = compute_reference_weights(engine, reference_cache, request)
        if iteration % 25 == 24:
            ranked = engine.execute("explain", convert_value(ask | {"limit": host_count}, Explain)).ranked
            assert {item.host: item.weight for item in ranked} == pytest.approx(expected_weights, abs=1e-8)
            assert [item.weight for item in ranked] == sorted((item.weight for item in ranked), reverse=True)
            assert [sum(item.weights.values()) for item in ranked] == pytest.approx(
                [item.weight for item in ranked]
            )
        assert_selection_matches(engine, request, expected_weights, cell_by_host)
        selection_count += bool(expected_weights)
    assert selection_count > iteration_count / 4


@pytest.mark.parametrize("has_pools", [False, True])
def test_ties_are_broken_across_all_blocks(has_pools):
    names = [f"h{index}" for index in range(130)]
    pools = [build_pool("odd", 99, *names[1::2]), build_pool("even", 99, *names[::2])] if has_pools else []
    fleet = InMemoryFleet(*map(build_host, names), pools=pools)
    winners = {fleet.place_instances("vm", resources={"VCPU": 1}, dry_run=True)[0] for _ in range(1_500)}
    assert len(winners) == 130


def test_costly_filter_runs_only_on_hosts_that_affect_the_result(monkeypatch):
    checked_rows, check_fit = [], DeviceAllocator.check_fit
    monkeypatch.setattr(
        DeviceAllocator, "check_fit", lambda self, rows: checked_rows.extend(rows) or check_fit(self, rows)
    )
    hosts = [
        build_host(
            f"h{index}", 8 + index, devices=[{"id": "gpu", "memory_mb": 1_000 if index >= 995 else 9_000}]
        )
        for index in range(1_000)
    ]
    fleet = InMemoryFleet(*hosts, devices={"policy": "binpack"})
    assert fleet.place_instances("vm", resources={"VCPU": 1}, devices=[{"memory_mb": 2_000}] * 2) == ["h994"]
    assert 0 < len(checked_rows) < 100


@pytest.mark.parametrize(
    "statement",
    [
        "import steelyard.client.live, steelyard.agent.main_loop",
        "sys.argv = ['steelyard', '--help']; runpy.run_module('steelyard', run_name='__main__')",
        "sys.argv = 'steelyard place a b --vcpu 1 --fleet examples/rules/racks.yaml'.split(); "
        "runpy.run_module('steelyard', run_name='__main__')",
    ],
    ids=["agent and live client", "help", "small fleet file"],
)
def test_numba_is_not_imported(statement):
    script = f"import atexit, runpy, sys; atexit.register(lambda: print('numba' in sys.modules)); {statement}"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stdout.splitlines()[-1] == "False"


@pytest.mark.parametrize("scoring", ["default", "nova"])
def test_fleet_with_pools_and_no_hosts_ranks_nothing(is_compiled, scoring):
    pools = [build_pool("one", 99, "a"), build_pool("two", 99, "b")]
    fleet = InMemoryFleet(pools=pools, scheduler={"scoring": scoring})
    assert fleet.call_method("explain", instances=["vm"], resources={"DISK_GB": 1})["ranked"] == []
