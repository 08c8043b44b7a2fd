"""`wait_s` and preemption events, embedded and through two live workers."""

import asyncio
import re
import secrets
import urllib.request
from contextlib import asynccontextmanager

import pytest

import steelyard
from steelyard.messages import limits
from tests.support import allocate_port, wait_until_async
from tests.support.process import TIMEOUT_S
from tests.support.raw_amqp import build_call, open_raw_client

CONFIG = {"scheduler": {"host_down_after_s": 3600}}


class Fleet:
    """A full host of 4 VCPU, which the instances `filler0` to `filler3` of its own hold."""

    def __init__(self, client, count_waiting_calls):
        self.client, self.count_waiting_calls = client, count_waiting_calls
        self.host = secrets.token_hex(4)

    def build_request(self, name, vcpus=1, **params):
        instances = [f"{self.host}-{name}"]
        return {"instances": instances, "resources": {"VCPU": vcpus}, "force_hosts": [self.host], **params}

    async def report_host(self, vcpus):
        await self.client.report_host(name=self.host, inventory={"VCPU": {"total": vcpus}})

    async def release(self, *names):
        await self.client.release(instances=[f"{self.host}-{name}" for name in names])

    async def wait_for_call_count(self, expected_count):
        await wait_until_async(lambda: self.count_waiting_calls() == expected_count)

    async def start_waiting(self, name, vcpus=1, **params):
        initial_count = self.count_waiting_calls()
        request = self.build_request(name, vcpus, wait_s=55, **params)
        task = asyncio.create_task(self.client.select_destinations(**request))
        await self.wait_for_call_count(initial_count + 1)
        return task


@asynccontextmanager
async def fill_host(client, count_waiting_calls):
    fleet = Fleet(client, count_waiting_calls)
    await client.set_config(config=CONFIG)
    await fleet.report_host(4)
    for index in range(4):
        await client.select_destinations(**fleet.build_request(f"filler{index}"))
    yield fleet
    await fleet.wait_for_call_count(0)


@pytest.fixture(scope="module")
def workers(module_stack):
    """The workers by their metrics ports."""
    ports = allocate_port(), allocate_port()
    workers = {port: module_stack.create_worker(f"--metrics-port={port}").spawn_process() for port in ports}
    return {port: worker.wait_until_ready() for port, worker in workers.items()}


def read_metric(port, name):
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
        return float(re.search(rf"^steelyard_{name} (.+)$", response.read().decode(), re.MULTILINE)[1])


@pytest.fixture
async def live_fleet(module_stack, workers):
    def count_waiting_calls():
        return sum(
            read_metric(port, "waiting_calls") for port, worker in workers.items() if worker.is_running
        )

    async with (
        steelyard.connect(module_stack.amqp_url, timeout=TIMEOUT_S) as client,
        fill_host(client, count_waiting_calls) as fleet,
    ):
        yield fleet


@pytest.fixture
async def embedded_fleet():
    async with (
        steelyard.embedded() as client,
        fill_host(client, lambda: client.service.waiting_call_count) as fleet,
    ):
        yield fleet


@pytest.fixture(params=["embedded_fleet", "live_fleet"])
def fleet(request):
    return request.getfixturevalue(request.param)


async def test_requests_are_served_by_priority_and_then_by_age(fleet):
    tasks = {
        "old": await fleet.start_waiting("old"),
        "too large": await fleet.start_waiting("large", 5, priority=9),
        "young": await fleet.start_waiting("young"),
        "urgent": await fleet.start_waiting("urgent", priority=1),
    }
    for index, expected_name in enumerate(["urgent", "old", "young"]):
        await fleet.release(f"filler{index}")
        done, _ = await asyncio.wait(tasks.values(), return_when=asyncio.FIRST_COMPLETED)
        assert done == {task := tasks.pop(expected_name)}
        assert task.result().selections[0].host == fleet.host
    await fleet.report_host(9)
    await tasks["too large"]


async def test_wait_ends_with_the_rejection_and_one_history_event(fleet):
    request = fleet.build_request("vm", wait_s=2)
    task = asyncio.create_task(fleet.client.select_destinations(**request))
    await fleet.report_host(3)
    with pytest.raises(steelyard.NoValidHost, match="VCPU"):
        await task
    decisions = (await fleet.client.history(instance=request["instances"][0])).decisions
    assert [decision.outcome for decision in decisions] == ["refused"]


async def test_request_waits_for_its_quota(fleet):
    await fleet.report_host(9)
    await fleet.client.set_config(
        config=CONFIG | {"quotas": [{"project": fleet.host, "limits": {"VCPU": 1}}]}
    )
    await fleet.client.select_destinations(**fleet.build_request("first", project=fleet.host))
    task = await fleet.start_waiting("second", project=fleet.host)
    await fleet.release("first")
    await task


async def test_requests_beyond_the_limit_are_rejected_and_others_are_served(fleet):
    tasks = [
        asyncio.create_task(fleet.client.select_destinations(**fleet.build_request(index, wait_s=55)))
        for index in range(limits.WAITING_CALLS + 5)
    ]
    await wait_until_async(lambda: sum(task.done() for task in tasks) == 5)
    assert (await fleet.client.get_host(name=fleet.host)).instance_count == 4
    await fleet.report_host(4 + limits.WAITING_CALLS)
    outcomes = await asyncio.gather(*tasks, return_exceptions=True)
    assert sum(isinstance(outcome, steelyard.NoValidHost) for outcome in outcomes) == 5
    assert (await fleet.client.get_host(name=fleet.host)).instance_count == 4 + limits.WAITING_CALLS


async def test_waiting_request_is_not_polled_and_does_not_delay_concurrent_calls(live_fleet, workers):
    fleet = live_fleet
    task = asyncio.create_task(fleet.client.select_destinations(**fleet.build_request("vm", wait_s=55)))
    await asyncio.create_task(fleet.release("unknown"))
    await fleet.wait_for_call_count(1)
    await asyncio.sleep(1)
    initial_count = sum(read_metric(port, "decisions_total") for port in workers)
    for _ in range(10):
        await fleet.client.heartbeat(name=fleet.host)
        await asyncio.sleep(0.1)
    # The heartbeats, and perhaps a retry by the client.
    assert sum(read_metric(port, "decisions_total") for port in workers) - initial_count <= 10 + 3
    await fleet.release("filler0")
    await task


async def test_wait_ends_within_the_message_lifetime(live_fleet, module_stack):
    calls = [
        build_call("select_destinations", live_fleet.build_request("vm", wait_s=3600), 0),
        build_call("set_config", {"config": CONFIG}, 1),
    ]
    version = (await live_fleet.client.get_config()).version
    async with open_raw_client(module_stack.amqp_url) as raw_client:
        reply = await raw_client.send_and_wait(calls, expiration="4000")
    assert reply[0]["error"]["data"]["type"] == "NoValidHost"
    assert reply[1]["result"]["version"] == (await live_fleet.client.get_config()).version == version + 1


async def test_waiting_request_survives_its_worker(live_fleet, module_stack, workers):
    async with open_raw_client(module_stack.amqp_url) as raw_client:
        request = build_call("select_destinations", live_fleet.build_request("vm", wait_s=60))
        message_id = await raw_client.send_message(request)
        await live_fleet.wait_for_call_count(1)
        [holder] = [worker for port, worker in workers.items() if read_metric(port, "waiting_calls")]
        holder.kill()
        await live_fleet.wait_for_call_count(1)
        await live_fleet.release("filler0")
        assert "result" in await raw_client.wait_for_reply(message_id)
    await asyncio.to_thread(holder.start)


async def test_preemption_is_published_to_the_victims_project(live_fleet, module_stack):
    fleet, client = live_fleet, live_fleet.client
    await fleet.release("filler0", "filler1")
    for project in ("a", "b"):
        await client.select_destinations(**fleet.build_request(project, project=project, preemptible=True))
    async with (
        steelyard.subscribe_preemptions(module_stack.amqp_url, project="a") as events_of_a,
        steelyard.subscribe_preemptions(module_stack.amqp_url) as all_events,
    ):
        await client.select_destinations(**fleet.build_request("dry", 2, preempt=True, dry_run=True))
        await client.select_destinations(**fleet.build_request("vm", 2, preempt=True))
        async with asyncio.timeout(TIMEOUT_S):
            event = await anext(events_of_a)
            assert [(await anext(all_events)).project for _ in range(2)] == ["a", "b"]
    assert (event.instance, event.host, event.preempted_by) == (
        f"{fleet.host}-a",
        fleet.host,
        f"{fleet.host}-vm",
    )
