"""The broker restarts, drops connections, blocks them or stops responding. Every process reconnects."""

import asyncio

import pytest

import steelyard
from steelyard.amqp import topology
from tests.faults.claim_checker import ClaimChecker, retry_while_unavailable
from tests.faults.fault_harness import get_amqp_url
from tests.support import Process, RabbitMQ, wait_until_async
from tests.support.proxy import FaultProxy
from tests.support.short_timeouts import AGENT_COMMAND


@pytest.fixture(scope="module")
def broker():
    with RabbitMQ() as broker:
        yield broker


@pytest.fixture(scope="module")
def agent(harness, tmp_path_factory):
    with Process(
        [*AGENT_COMMAND, "--name=real"],
        harness.env | {"STATE_DIRECTORY": str(tmp_path_factory.mktemp("agent"))},
    ) as agent:
        yield agent


async def assert_agent_reregisters(client):
    async def is_host_listed():
        return any(host.name == "real" for host in (await retry_while_unavailable(client.list_hosts)).hosts)

    await wait_until_async(is_host_listed)
    await client.remove_host(name="real")
    await wait_until_async(is_host_listed)


async def test_service_recovers_from_broker_crash_under_load(broker, client, checker, agent):
    await assert_agent_reregisters(client)
    # A queue younger than this can come back stuck, and is replaced only after a minute.
    await asyncio.sleep(2)
    async with checker.generate_load():
        broker.kill()
        await asyncio.to_thread(broker.start)
    await checker.verify_claims()
    await assert_agent_reregisters(client)


async def test_service_recovers_from_dropped_connections(broker, client, checker, agent):
    async with checker.generate_load():
        await asyncio.to_thread(broker.run_rabbitmqctl, "close_all_connections", "a test")
    await checker.verify_claims()
    await assert_agent_reregisters(client)


async def test_calls_time_out_during_memory_alarm_and_do_not_accumulate(
    harness, broker, client, checker, agent
):
    async with (
        steelyard.connect(harness.amqp_url, timeout=1) as short_timeout_client,
        checker.generate_load(),
    ):
        await asyncio.to_thread(broker.run_rabbitmqctl, "set_vm_memory_high_watermark", "0.00001")
        await wait_until_async(lambda: is_unavailable(short_timeout_client))
        with pytest.raises(steelyard.Unavailable, match="alarm"):
            await short_timeout_client.call("select_destinations", checker.build_request())
        await asyncio.to_thread(broker.run_rabbitmqctl, "set_vm_memory_high_watermark", "0.4")
        await retry_while_unavailable(short_timeout_client.get_status)
    await checker.verify_claims()
    await assert_agent_reregisters(client)


async def is_unavailable(client):
    [outcome] = await asyncio.gather(client.get_status(), return_exceptions=True)
    return isinstance(outcome, steelyard.Unavailable)


async def test_blackholed_connection_is_replaced(harness, broker):
    with FaultProxy(broker.port).start_listening() as proxy:
        worker = harness.create_isolated_worker()
        worker.env["STEELYARD_AMQP_URL"] = proxy.rewrite_url(get_amqp_url(worker)) + "?heartbeat=1"
        worker.start()
        async with steelyard.connect(get_amqp_url(worker), timeout=60) as client:
            checker = await ClaimChecker.create_with_hosts(harness, client)
            async with checker.generate_load():
                initial_count = proxy.connection_count
                proxy.blackhole_connections()
                await wait_until_async(lambda: proxy.connection_count >= initial_count + 3)
            await checker.verify_claims()
        worker.kill()


async def test_deleted_queue_is_declared_again(harness, broker, checker):
    async with checker.generate_load():
        broker.call_management_api("DELETE", f"queues/{harness.vhost}/{topology.CALLS_QUEUE}")
    await checker.verify_claims()


async def test_client_recreates_lost_reply_address(client, checker):
    """The address is lost with its channel, which the broker closes on any error."""
    async with checker.generate_load():
        old_channel = client._channel
        old_channel.acknowledge_delivery(10**9, multiple=False)
        await wait_until_async(lambda: client._channel not in (old_channel, None))
    await checker.verify_claims()
