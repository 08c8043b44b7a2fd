"""Four workers on real servers, with more concurrent NUMA requests than fit."""

from collections import Counter
from contextlib import AsyncExitStack

import pytest

import steelyard
from tests.engine.numa.hosts import GIB_PAGES, build_node, build_numa_host
from tests.integration.test_device_races import CLIENT_COUNT, place_concurrently

HOST_COUNT = 6
NODES = [
    build_node(index, shared=2, dedicated=4, memory_mb={"4": 4096, GIB_PAGES: 6144}, resources={"PGPU": 3})
    for index in range(2)
]


@pytest.fixture(scope="module")
def amqp_url(module_stack):
    module_stack.start_workers(4)
    return module_stack.amqp_url


@pytest.fixture
async def clients(amqp_url):
    async with AsyncExitStack() as exit_stack:
        clients = [
            await exit_stack.enter_async_context(steelyard.connect(amqp_url)) for _ in range(CLIENT_COUNT)
        ]
        for index in range(HOST_COUNT):
            await clients[0].call("report_host", build_numa_host(f"h{index}", *NODES, vcpu_ratio=2))
        yield clients
        for index in range(HOST_COUNT):
            await clients[0].remove_host(name=f"h{index}", force=True)


@pytest.mark.parametrize(
    ("resources", "numa", "fits_per_host"),
    [
        pytest.param({"PCPU": 1}, {}, 16, id="every-cpu"),
        pytest.param({"PCPU": 3}, {}, 4, id="cpus-per-node"),
        pytest.param({"PCPU": 1}, {"thread_policy": "require"}, 8, id="whole-cores"),
        pytest.param({"PCPU": 4}, {"nodes": 2}, 4, id="two-nodes"),
        pytest.param({"VCPU": 3}, {}, 4, id="shared-cpus"),
        pytest.param({"VCPU": 1, "MEMORY_MB": 2048}, {"page_size": "large"}, 6, id="huge-pages"),
        pytest.param({"VCPU": 1, "PGPU": 2}, {}, 2, id="local-class"),
        pytest.param({"VCPU": 1, "MEMORY_MB": 2048}, None, 4, id="small-pages"),
    ],
)
async def test_racing_workers_fill_fleet_exactly(clients, resources, numa, fits_per_host):
    expected_count = fits_per_host * HOST_COUNT
    requests = [
        {"instances": [f"i{index}"], "resources": resources, "numa": numa}
        for index in range(expected_count + 2 * CLIENT_COUNT)
    ]
    selections = list(filter(None, await place_concurrently(clients, requests)))
    assert (
        list(Counter(selection["host"] for selection in selections).values()) == [fits_per_host] * HOST_COUNT
    )
    granted_pins = [
        (selection["host"], cpu)
        for selection in selections
        for use in selection["numa"]
        for cpu in use["pinned_cpus"]
    ]
    assert len(set(granted_pins)) == len(granted_pins) == expected_count * resources.get("PCPU", 0)
    nodes = [(host.name, node) for host in (await clients[0].list_hosts()).hosts for node in host.numa_nodes]
    assert {(name, cpu) for name, node in nodes for cpu in node.pinned_cpus} == set(granted_pins)
    assert all(used <= node.capacity[name] for _, node in nodes for name, used in node.used.items())
