"""Quotas, reservations and preemption hold with four concurrent workers."""

import asyncio
from collections import Counter
from contextlib import suppress

import pytest

import steelyard
from tests.engine.fleets import build_host
from tests.integration.test_races import concurrent_clients, four_worker_stack  # noqa: F401


@pytest.fixture
async def clients(concurrent_clients):  # noqa: F811
    for view in (await concurrent_clients.client.list_reservations()).reservations:
        await concurrent_clients.client.delete_reservation(name=view.name)
    return concurrent_clients


async def race_requests(clients, prefix, build_requests):
    """Send `build_requests(client index)` from every client. Return the placed requests and selections."""
    placed = []

    async def run_client(client_index, client):
        for index, request in enumerate(build_requests(client_index)):
            with suppress(steelyard.NoValidHost, steelyard.QuotaExceeded):
                response = await client.select_destinations(
                    instances=[f"{prefix}-{client_index}-{index}"], **request
                )
                placed.append((request, response.selections[0]))

    await asyncio.gather(*(run_client(*pair) for pair in enumerate(clients.clients)))
    return placed


async def get_used_cpus(clients):
    return {host.name: host.used["VCPU"] for host in (await clients.client.list_hosts()).hosts}


async def test_each_quota_is_filled_exactly(clients):
    quotas = [{"project": "cpus", "limits": {"VCPU": 50}}, {"project": "count", "limits": {"instances": 17}}]
    await clients.set_up_fleet([build_host(f"h{index}", 64) for index in range(40)], quotas=quotas)
    requests = [{"resources": {"VCPU": 2}, "project": project} for project in ("cpus", "count")] * 6
    placed = await race_requests(clients, "quota", lambda _: requests)
    assert Counter(request["project"] for request, _ in placed) == {"cpus": 25, "count": 17}
    views = (await clients.client.list_quotas()).quotas
    assert [usage.used for view in views for usage in view.usage.values()] == [17, 50]


async def test_reserved_capacity_goes_only_to_its_requests(clients):
    await clients.set_up_fleet([build_host(f"h{index}", 8) for index in range(8)])
    await clients.client.create_reservation(name="r", count=6, resources={"VCPU": 4}, project="p")
    requests = [{"resources": {"VCPU": 1}, "project": "p", "reservation": name} for name in (None, "r")] * 6
    placed = await race_requests(clients, "reserved", lambda _: requests)
    assert Counter(request["reservation"] for request, _ in placed) == {"r": 24, None: 40}
    assert set((await get_used_cpus(clients)).values()) == {8}


async def test_concurrent_workers_place_each_displaced_block_once(clients):
    await clients.set_up_fleet([build_host("old", 64)])
    await clients.client.create_reservation(name="r", count=16, resources={"VCPU": 4})
    await clients.set_up_fleet([build_host(f"h{index}", 64) for index in range(4)])
    await clients.client.set_host(name="old", enabled=False)
    async with asyncio.timeout(30):
        while (await get_used_cpus(clients))["old"]:
            await asyncio.sleep(0.05)
    await asyncio.sleep(1)
    (view,) = (await clients.client.list_reservations()).reservations
    assert (sum(view.hosts.values()), view.unplaced, sum((await get_used_cpus(clients)).values())) == (
        16,
        0,
        64,
    )


async def test_no_victim_is_selected_twice_and_its_capacity_goes_to_its_preemptor(clients):
    await clients.set_up_fleet([build_host(f"h{index}", 8) for index in range(8)])
    await clients.place_instances(clients.client, 32, resources={"VCPU": 2}, preemptible=True)

    def build_requests(client_index):
        return [{"resources": {"VCPU": 4 if client_index % 2 else 2}, "preempt": client_index % 2 == 1}] * 4

    placed = await race_requests(clients, "first", build_requests)
    victims = [name for _, selection in placed for name in selection.preempted]
    assert (len(placed), len(victims), len(set(victims))) == (16, 32, 32)
    releases = [clients.client.release(instances=[name]) for name in victims]
    late_placements, *_ = await asyncio.gather(race_requests(clients, "late", build_requests), *releases)
    assert late_placements == []
    assert set((await get_used_cpus(clients)).values()) == {8}
