"""Installs the example plug-in, and some broken ones, and uses them embedded and in live workers."""

import math
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import steelyard
from steelyard.engine.api import Engine
from steelyard.engine.rules import plugins
from steelyard.messages.admin import SetConfig
from steelyard.messages.placing import SelectDestinations
from steelyard.messages.reports import HostReport, Inventory
from tests.planning.fleets import make_host, make_instance

EXAMPLE = Path(__file__).parents[2] / "examples/plugin"
HOSTS = [
    make_host("large", 64, memory_mb=8192),
    make_host("even", 8, memory_mb=8192, labels={"licences": "solver,cad"}),
    make_host("small", 4, memory_mb=2048, labels={"licences": "cad"}),
]
RESOURCES = {"VCPU": 2, "MEMORY_MB": 2048}
BROKEN_FILTERS = {
    "raises": "1 / 0",
    "exits": "__import__('sys').exit(1)",
    "one_answer": "True",
    "too_few": "[True]",
    "names": "hosts.names()",
    "numbers": "[1] * len(hosts)",
    "nothing": "None",
    "nested": "[[True]] * len(hosts)",
}
BROKEN_WEIGHERS = {"not_finite": "[float('nan')] * len(hosts)", "words": "hosts.names()"}
SPY_PLUGIN_SOURCE = """seen = []
def spy(hosts, ask):
    columns = hosts.names(), hosts.zones(), hosts.racks(), hosts.label("k"), hosts.has_trait("T").tolist()
    numbers = hosts.metric("m"), hosts.capacity("VCPU"), hosts.free("VCPU"), hosts.free("NONE")
    seen.extend(zip(*columns, *numbers))
    hosts.free("VCPU")[:] = 0
    return [True] * len(hosts)
def headroom(hosts, ask):
    return hosts.free("VCPU") - ask.resources["VCPU"] >= 4
"""


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    site, source = (
        tmp_path_factory.mktemp("site"),
        shutil.copytree(EXAMPLE, tmp_path_factory.mktemp("source") / "plugin"),
    )
    install = "-m uv pip install --offline --no-cache --no-build-isolation"
    subprocess.run(
        [sys.executable, *install.split(), "--python", sys.executable, "--target", site, source], check=True
    )

    broken_plugins = BROKEN_FILTERS | BROKEN_WEIGHERS
    (site / "broken.py").write_text(
        "".join(f"def {name}(hosts, ask): return {body}\n" for name, body in broken_plugins.items())
    )
    (site / "spy.py").write_text(SPY_PLUGIN_SOURCE)
    dist_info = site / "broken-1.dist-info"
    dist_info.mkdir()
    (dist_info / "METADATA").write_text("Name: broken\nVersion: 1\n")
    lines = [
        "[steelyard.filters]",
        *(f"{name} = broken:{name}" for name in BROKEN_FILTERS),
        "absent = no_such_module:f",
        "spy = spy:spy",
        "headroom = spy:headroom",
    ]
    lines += [
        "[steelyard.weighers]",
        *(f"{name} = broken:{name}" for name in BROKEN_WEIGHERS),
        "ram = broken:words",
    ]
    (dist_info / "entry_points.txt").write_text("\n".join(lines))
    return site


@pytest.fixture
async def embedded_client(site_directory, monkeypatch):
    monkeypatch.syspath_prepend(site_directory)
    plugins.find_installed_plugins.cache_clear()
    async with steelyard.embedded() as client:
        await report_hosts(client)
        yield client
    plugins.find_installed_plugins.cache_clear()


async def report_hosts(client):
    for report in HOSTS:
        await client.call("report_host", report)


async def enable_plugins(client, *names, **settings):
    await client.set_config(config={"plugins": [{"name": name, **settings} for name in names]})


async def select_host(client, **labels):
    response = await client.select_destinations(
        instances=["x"], resources=RESOURCES, labels=labels, dry_run=True
    )
    return response.selections[0].host


async def check_example_plugin(client):
    assert await select_host(client, licence="solver") == "large"
    await enable_plugins(client, "licensed")
    assert [await select_host(client), await select_host(client, licence="solver")] == ["large", "even"]
    assert (await client.capacity(resources=RESOURCES, labels={"licence": "cad"})).count == 5
    with pytest.raises(steelyard.Error, match="3 fail filter licensed"):
        await select_host(client, licence="other")
    await enable_plugins(client, "even_leftovers", weight_multiplier=5)
    best = (await client.explain(instances=["x"], resources=RESOURCES)).ranked[0]
    assert (best.host, best.weights["even_leftovers"], await select_host(client)) == ("even", 5, "even")


async def assert_placement_unavailable(client, cause):
    for call in (
        client.select_destinations(instances=["x"], resources=RESOURCES),
        client.capacity(resources=RESOURCES),
    ):
        with pytest.raises(steelyard.Unavailable, match=cause):
            await call
    assert (await client.list_claims()).claims == []


async def test_example_plugin_in_embedded_client(embedded_client):
    await check_example_plugin(embedded_client)


async def test_plugin_receives_host_attributes(embedded_client):
    attributes = {"zone": "z", "rack": "r", "labels": {"k": "v"}, "traits": ["T"], "metrics": {"m": 0.5}}
    await embedded_client.call("report_host", make_host("Rich", 8, make_instance("old", 3), **attributes))
    await enable_plugins(embedded_client, "spy")
    assert (await embedded_client.capacity(resources={"VCPU": 5}, force_hosts=["rich", "even"])).count == 2
    minimal_host, populated_host = sys.modules["spy"].seen[:2]
    assert populated_host == ("Rich", "z", "r", "v", True, 0.5, 8, 5, 0)
    assert minimal_host == pytest.approx(("even", None, None, None, False, math.nan, 8, 8, 0), nan_ok=True)
    assert (await embedded_client.get_status()).resources["VCPU"].used == 3


async def test_capacity_applies_a_filter_on_free_amounts_after_each_instance(embedded_client):
    await enable_plugins(embedded_client, "headroom")
    assert (await embedded_client.capacity(resources={"VCPU": 2})).count == 30 + 2 + 0


@pytest.mark.usefixtures("embedded_client")
async def test_claim_guards_the_free_amounts_that_a_filter_has_read():
    engine = Engine(0)
    engine.advance_time(1_000.0)
    engine.execute("report_host", HostReport("a", {"VCPU": Inventory(8)}))
    engine.execute("set_config", SetConfig({"plugins": [{"name": "headroom"}]}))
    engine.execute("select_destinations", SelectDestinations(instances=("x",), resources={"VCPU": 1}))
    transaction = engine.begin_transaction()
    engine.execute(
        "select_destinations", SelectDestinations(instances=("y",), resources={"VCPU": 2}), transaction
    )
    assert transaction.bounds == [("a", "VCPU", 1, 1)]


async def test_an_aggregate_overrides_a_plugins_multiplier(embedded_client):
    aggregate = {"name": "a", "hosts": ["even"], "metadata": {"even_leftovers_weight_multiplier": -5}}
    await embedded_client.set_config(
        config={"plugins": [{"name": "even_leftovers"}], "aggregates": [aggregate]}
    )
    worst = (await embedded_client.explain(instances=["x"], resources=RESOURCES)).ranked[-1]
    assert (worst.host, worst.weights["even_leftovers"]) == ("even", -5)


@pytest.mark.parametrize("name", [*BROKEN_FILTERS, "absent"])
async def test_broken_filter_fails_closed(embedded_client, name):
    await enable_plugins(embedded_client, name)
    await assert_placement_unavailable(embedded_client, f"plug-in {name} failed")


@pytest.mark.parametrize("name", BROKEN_WEIGHERS)
async def test_broken_weigher_fails_call(embedded_client, name):
    await enable_plugins(embedded_client, name)
    with pytest.raises(steelyard.Unavailable, match="one finite number for each host"):
        await select_host(embedded_client)


@pytest.mark.parametrize(
    ("name", "cause"), [("licenced", "no such filter or weigher"), ("ram", "a built-in weigher")]
)
async def test_config_with_invalid_plugin_name_is_rejected(embedded_client, name, cause):
    with pytest.raises(steelyard.Error, match=cause):
        await enable_plugins(embedded_client, name)


async def test_live_workers_with_and_without_plugin_installed(stack, site_directory):
    (worker_with_plugins,) = stack.start_workers(env={"PYTHONPATH": str(site_directory)})
    async with steelyard.connect(stack.amqp_url) as client:
        await report_hosts(client)
        await check_example_plugin(client)
        await enable_plugins(client, "raises")
        await assert_placement_unavailable(client, "raises failed: ZeroDivisionError")
        await enable_plugins(client, "licensed")
        worker_with_plugins.stop()
        stack.start_workers()
        await assert_placement_unavailable(client, "licensed failed: .*not installed")
        await enable_plugins(client)
        assert await select_host(client) == "large"
