"""Four concurrent workers reach an outcome that a single worker could have reached."""

import asyncio
import itertools
from collections import Counter
from contextlib import AsyncExitStack, suppress
from random import Random

import pytest

import steelyard
from tests.engine.fleets import build_host, build_pool
from tests.engine.random_calls import INSTANCES, RandomCallGenerator
from tests.engine.reference_model import ReferenceModel
from tests.support import Stack

CLIENT_COUNT = 12
CPU = {"VCPU": 1}


@pytest.fixture(scope="module")
def four_worker_stack(module_stack):
    module_stack.start_workers(4)
    return module_stack


class ConcurrentClients:
    """Each client has one call in flight, so that the broker distributes them over all workers."""

    def __init__(self, clients):
        self.clients, self.client = clients, clients[0]
        self._instance_ids = map("vm{}".format, itertools.count())

    async def set_up_fleet(self, hosts, **config):
        await self.client.set_config(config=config)
        await asyncio.gather(*(self.client.call("report_host", report) for report in hosts))

    async def place_instances(self, client, count=1, **request):
        """Return the selected hosts, or none if the request is refused."""
        try:
            response = await client.select_destinations(
                instances=[next(self._instance_ids) for _ in range(count)], **request
            )
        except steelyard.NoValidHost:
            return []
        return [selection.host for selection in response.selections]

    async def place_concurrently(self, requests_per_client, **request):
        """Return the number of instances placed on each host."""
        placed = Counter()

        async def run_client(client):
            for _ in range(requests_per_client):
                placed.update(await self.place_instances(client, **request))

        await asyncio.gather(*map(run_client, self.clients))
        return placed

    async def get_instance_counts(self):
        return +Counter(
            {host_view.name: host_view.instance_count for host_view in (await self.client.list_hosts()).hosts}
        )


@pytest.fixture
async def concurrent_clients(four_worker_stack):
    async with AsyncExitStack() as exit_stack:
        connections = (
            exit_stack.enter_async_context(steelyard.connect(four_worker_stack.amqp_url))
            for _ in range(CLIENT_COUNT)
        )
        concurrent_clients = ConcurrentClients(await asyncio.gather(*connections))
        for host_view in (await concurrent_clients.client.list_hosts()).hosts:
            await concurrent_clients.client.remove_host(name=host_view.name, force=True)
        yield concurrent_clients


def build_racked_hosts(rack_count, hosts_per_rack, cpus=50):
    return [
        build_host(f"r{rack}-{index}", cpus, rack=f"r{rack}")
        for rack in range(rack_count)
        for index in range(hosts_per_rack)
    ]


def count_by_rack(placed):
    return Counter(name.partition("-")[0] for name in placed.elements())


@pytest.mark.parametrize("subset_size", [1, 5])
async def test_a_fleet_is_filled_exactly(concurrent_clients, subset_size):
    capacities = {f"h{index}": 10 + 2 * index for index in range(8)}
    await concurrent_clients.set_up_fleet(
        [build_host(*item) for item in capacities.items()], filter_scheduler={"host_subset_size": subset_size}
    )
    assert (
        await concurrent_clients.place_concurrently(13, resources=CPU)
        == capacities
        == await concurrent_clients.get_instance_counts()
    )


async def test_no_request_is_rejected_at_exact_capacity_when_all_prefer_one_host(concurrent_clients):
    await concurrent_clients.set_up_fleet(
        [build_host(f"h{index}", 6) for index in range(CLIENT_COUNT)],
        filter_scheduler={"cpu_weight_multiplier": -9},
    )
    assert set((await concurrent_clients.place_concurrently(2, count=3, resources=CPU)).values()) == {6}
    assert (await concurrent_clients.get_instance_counts()).total() == 6 * CLIENT_COUNT


@pytest.mark.parametrize(("scope", "max_members"), [("host", 1), ("rack", 1), ("rack", 2)])
async def test_an_anti_affinity_scope_is_filled_to_its_limit_and_no_further(
    concurrent_clients, scope, max_members
):
    await concurrent_clients.set_up_fleet(build_racked_hosts(3, 3))
    for name in "abcd":
        group = {"name": name, "policy": "anti-affinity", "scope": scope, "max_members": max_members}
        placed = await concurrent_clients.place_concurrently(1, resources=CPU, group=group)
        assert list((count_by_rack(placed) if scope == "rack" else placed).values()) == [max_members] * (
            3 if scope == "rack" else 9
        )


@pytest.mark.parametrize("scope", ["host", "rack"])
async def test_first_members_of_affinity_group_are_colocated(concurrent_clients, scope):
    await concurrent_clients.set_up_fleet(build_racked_hosts(4, 2))
    for name in "abcd":
        placed = await concurrent_clients.place_concurrently(
            1, resources=CPU, group={"name": name, "policy": "affinity", "scope": scope}
        )
        assert list((count_by_rack(placed) if scope == "rack" else placed).values()) == [CLIENT_COUNT]


async def test_soft_anti_affinity_spread_matches_serial_placement(concurrent_clients):
    await concurrent_clients.set_up_fleet(
        [build_host(f"h{index}", 10 * 2**index) for index in range(CLIENT_COUNT)]
    )
    for name in "abc":
        placed = await concurrent_clients.place_concurrently(
            1, resources=CPU, group={"name": name, "policy": "soft-anti-affinity"}
        )
        assert list(placed.values()) == [1] * CLIENT_COUNT


@pytest.mark.parametrize(
    "request_fields",
    [
        {"resources": {"DISK_GB": 10}},
        {"resources": CPU, "pools": [{"kind": "storage", "resources": {"DISK_GB": 10}}]},
    ],
    ids=["a disk", "a volume"],
)
async def test_pools_are_filled_exactly(concurrent_clients, request_fields):
    await concurrent_clients.set_up_fleet(
        [build_host(name, 99) for name in "abcd"],
        pools=[build_pool("x", 175, *"abc"), build_pool("y", 100, *"cd")],
    )
    assert (await concurrent_clients.place_concurrently(4, **request_fields)).total() == 27
    pools = (await concurrent_clients.client.get_status()).pools
    assert {name: usage["DISK_GB"].used for name, usage in pools.items()} == {"x": 170, "y": 100}


@pytest.mark.parametrize(
    "config",
    [
        {"tags": [{"name": "low", "default": "exclude", "when": "host.free_cpu_count <= 45"}]},
        {"tags": [{"name": "full", "default": "exclude", "when": "host.instance_count >= 5"}]},
        {"tags": [{"name": "busy", "default": "exclude", "when": "host.io_ops > 4"}]},
        {"filter_scheduler": {"max_instances_per_host": 5}},
        {"filter_scheduler": {"max_io_ops_per_host": 5}},
    ],
    ids=["tag on cpus", "tag on instances", "tag on io_ops", "max_instances", "max_io_ops"],
)
async def test_host_accepts_no_placement_after_rule_excludes_it(concurrent_clients, config):
    await concurrent_clients.set_up_fleet([build_host(name, 50) for name in "abc"], **config)
    assert await concurrent_clients.place_concurrently(3, resources=CPU) == dict.fromkeys("abc", 5)


async def test_tag_on_shared_pool_free_capacity_excludes_all_its_hosts(concurrent_clients):
    tag = {"name": "low", "default": "exclude", "when": "host.free_disk_gb < 930"}
    await concurrent_clients.set_up_fleet(
        [build_host(name) for name in "abcd"], pools=[build_pool("x", 1_000, *"abcd")], tags=[tag]
    )
    assert (await concurrent_clients.place_concurrently(2, resources={"DISK_GB": 10})).total() == 8


async def test_thousand_instance_request_succeeds_under_contention(concurrent_clients):
    await concurrent_clients.set_up_fleet([build_host(f"h{index}", 9_000) for index in range(10)])
    request = {"resources": CPU, "group": {"name": "all", "policy": "soft-anti-affinity"}}
    bulk_task, single_placements = (
        asyncio.create_task(concurrent_clients.place_instances(concurrent_clients.client, 1_000, **request)),
        Counter(),
    )
    while not bulk_task.done():
        single_placements += await concurrent_clients.place_concurrently(2, **request)
    assert len(bulk_task.result()) == 1_000
    assert await concurrent_clients.get_instance_counts() == single_placements + Counter(bulk_task.result())


async def test_instance_requested_through_every_worker_is_claimed_once(concurrent_clients):
    await concurrent_clients.set_up_fleet([build_host(name) for name in "abcdef"])
    for name in map(str, range(10)):
        calls = (
            client.select_destinations(instances=[name], resources=CPU)
            for client in concurrent_clients.clients
        )
        assert len({response.selections[0].host for response in await asyncio.gather(*calls)}) == 1
    assert (await concurrent_clients.get_instance_counts()).total() == 10


async def test_concurrent_config_edits_lose_no_update(concurrent_clients):
    await concurrent_clients.set_up_fleet([])

    async def add_tags(client, prefix):
        for number in range(8):
            while True:
                stored = await client.get_config()
                tags = [*stored.config.get("tags", ()), {"name": f"{prefix}{number}"}]
                with suppress(steelyard.Conflict):
                    await client.set_config(config={"tags": tags}, if_version=stored.version)
                    break

    await asyncio.gather(*map(add_tags, concurrent_clients.clients, "xy", strict=False))
    assert len((await concurrent_clients.client.get_config()).config["tags"]) == 16


async def test_completed_write_is_visible_on_every_worker(concurrent_clients):
    await concurrent_clients.set_up_fleet([build_host("a", 100)])
    for expected_count in range(1, 11):
        await concurrent_clients.place_instances(concurrent_clients.client, resources=CPU)
        host_views = await asyncio.gather(
            *(client.get_host(name="a") for client in concurrent_clients.clients)
        )
        assert {host_view.instance_count for host_view in host_views} == {expected_count}


async def test_nothing_is_claimed_on_concurrently_removed_host(concurrent_clients):
    for _ in range(10):
        await concurrent_clients.set_up_fleet([build_host("a", 100)])
        removal = concurrent_clients.client.remove_host(name="a")
        calls = [
            concurrent_clients.place_instances(client, resources=CPU)
            for client in concurrent_clients.clients[1:4]
        ]
        *placed, removed = await asyncio.gather(*calls, removal, return_exceptions=True)
        if isinstance(removed, steelyard.Conflict):
            assert placed == [["a"]] * 3
            await concurrent_clients.client.remove_host(name="a", force=True)
        else:
            assert all(isinstance(response, steelyard.Unavailable) for response in placed)


async def test_report_racing_with_finish_move_frees_no_allocated_device(concurrent_clients):
    devices = [{"id": "g", "memory_mb": 100}]
    first_client, second_client, third_client = concurrent_clients.clients[:3]
    await concurrent_clients.set_up_fleet([build_host(name, devices=devices) for name in "ab"])
    for name in map(str, range(10)):
        await first_client.select_destinations(
            instances=[name], resources=CPU, devices=[{}], force_hosts=["a"]
        )
        await first_client.select_destinations(instances=[name], move=True)
        await asyncio.gather(
            first_client.finish_move(instance=name, keep="destination"),
            second_client.call("report_host", build_host("a", devices=devices, instances=[])),
            third_client.call(
                "report_host", build_host("b", devices=devices, instances=[{"id": name, "resources": CPU}])
            ),
        )
        host_views = (await first_client.list_hosts()).hosts
        assert [
            (host_view.used["VCPU"], host_view.devices[0].used.memory_mb) for host_view in host_views
        ] == [(0, 0), (1, 100)]
        await asyncio.gather(
            first_client.release(instances=[name]),
            second_client.call("report_host", build_host("b", devices=devices, instances=[])),
        )
        assert await concurrent_clients.get_instance_counts() == {}


async def test_two_fleets_on_same_servers_are_isolated(concurrent_clients, broker, redis_url):
    await concurrent_clients.set_up_fleet([build_host("a", 20)])
    with Stack(broker, redis_url) as second_stack:
        second_stack.start_workers(1)
        async with steelyard.connect(second_stack.amqp_url) as client:
            other_clients = ConcurrentClients([client] * CLIENT_COUNT)
            await other_clients.set_up_fleet([build_host("a", 7), build_host("b", 1)])
            placed = await asyncio.gather(
                concurrent_clients.place_concurrently(2, resources=CPU),
                other_clients.place_concurrently(2, resources=CPU),
            )
    broker.delete_vhost(second_stack.vhost)
    assert placed == [{"a": 20}, {"a": 7, "b": 1}]


@pytest.mark.parametrize("seed", range(2))
async def test_random_calls_across_workers_preserve_invariants(concurrent_clients, seed):
    model = ReferenceModel()
    model.now = 1
    calls = RandomCallGenerator(Random(seed), model)
    await concurrent_clients.client.release(instances=INSTANCES)
    for client in concurrent_clients.clients * 10:
        method, params = calls.generate_call()
        try:
            model.apply_call(method, params, await client.call(method, params))
        except steelyard.Error as error:
            model.apply_call(method, params, error.type)
        model.assert_usage_matches(
            *await asyncio.gather(client.call("list_hosts"), client.call("get_status"))
        )
