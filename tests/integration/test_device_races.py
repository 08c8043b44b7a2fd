"""Four workers on real servers, with more concurrent device requests than fit."""

import asyncio
import random
from collections import Counter
from contextlib import AsyncExitStack

import pytest

import steelyard

DEVICES = [{"id": f"g{index}", "model": "X", "memory_mb": 1_000, "slots": 4} for index in range(2)]
HOSTS = [f"h{index}" for index in range(6)]
DEVICE_CAPACITY = {"slots": 4, "cores": 100, "memory_mb": 1_000}
CLIENT_COUNT = 8


@pytest.fixture(scope="module")
def four_worker_stack(module_stack):
    module_stack.start_workers(4)
    return module_stack


@pytest.fixture
async def clients(four_worker_stack):
    async with AsyncExitStack() as exit_stack:
        clients = [
            await exit_stack.enter_async_context(steelyard.connect(four_worker_stack.amqp_url))
            for _ in range(CLIENT_COUNT)
        ]
        for name in HOSTS:
            await clients[0].call(
                "report_host", {"name": name, "inventory": {"VCPU": {"total": 999}}, "devices": DEVICES}
            )
        yield clients
        for name in HOSTS:
            await clients[0].call("remove_host", {"name": name, "force": True})


def build_request(name, device_requests, policy):
    return {
        "instances": [name],
        "resources": {"VCPU": 1},
        "devices": device_requests,
        "device_policy": policy,
    }


async def place_concurrently(clients, requests):
    """Each client has one call in flight, so that the calls spread over the workers. None is a refusal."""
    selections = [None] * len(requests)

    async def run_client(client_index):
        for index in range(client_index, len(requests), CLIENT_COUNT):
            try:
                (selections[index],) = (
                    await clients[client_index].call("select_destinations", requests[index])
                )["selections"]
            except steelyard.NoValidHost:
                continue

    await asyncio.gather(*map(run_client, range(CLIENT_COUNT)))
    return selections


async def verify_device_usage(client, selections):
    """Check that `selections` sum to the fleet's usage, and exceed no device's capacity."""
    expected_usage = Counter()
    for selection in filter(None, selections):
        for allocation in selection["devices"]:
            for counter in DEVICE_CAPACITY:
                expected_usage[selection["host"], allocation["id"], counter] += allocation.get(counter, 1)
    for host in (await client.call("list_hosts", {}))["hosts"]:
        for device in host["devices"]:
            for counter, capacity in DEVICE_CAPACITY.items():
                assert (
                    device["used"][counter] == expected_usage[host["name"], device["id"], counter] <= capacity
                )
    return expected_usage


@pytest.mark.parametrize("policy", ["defrag", "binpack"])
@pytest.mark.parametrize(
    ("device_request", "fits_per_device"),
    [
        ({"memory_mb": 1}, 4),
        ({"memory_mb": 1, "cores": 34}, 2),
        ({"memory_mb": 333}, 3),
        ({"memory_mb": 1, "exclusive": True}, 1),
    ],
    ids=["slots", "cores", "memory", "exclusive"],
)
async def test_exactly_as_many_are_placed_as_fit(clients, policy, device_request, fits_per_device):
    expected_count = fits_per_device * len(DEVICES) * len(HOSTS)
    selections = await place_concurrently(
        clients,
        [
            build_request(f"i{index}", [device_request], policy)
            for index in range(expected_count + 2 * CLIENT_COUNT)
        ],
    )
    assert len(list(filter(None, selections))) == expected_count
    await verify_device_usage(clients[0], selections)


@pytest.mark.parametrize("seed", range(6))
async def test_mixed_burst_shares_no_exclusive_device_and_rejects_nothing_that_fits(clients, seed):
    rng = random.Random(seed)
    request_variants = [
        [{"memory_mb": 10, "exclusive": True}],
        [{"memory_mb": 100}],
        [{"memory_percent": 45, "cores": 50}],
        [{"count": 2, "memory_mb": 300, "cores": 20}],
        [{"memory_mb": 600}, {"memory_mb": 200, "cores": 30}],
    ]
    requests = [
        build_request(f"i{index}", rng.choice(request_variants), rng.choice(["defrag", "spread"]))
        for index in range(64)
    ]
    selections = await place_concurrently(clients, requests)
    expected_usage = await verify_device_usage(clients[0], selections)
    assert None in selections
    for placement_request, selection in zip(requests, selections, strict=True):
        if selection is None:
            # Nothing was released, so a request that fits now also fitted when it was refused.
            assert (await clients[0].call("explain", placement_request))["ranked"] == []
        elif placement_request["devices"][0].get("exclusive"):
            assert expected_usage[selection["host"], selection["devices"][0]["id"], "slots"] == 1
