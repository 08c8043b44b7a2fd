"""Redis loses power, writes or all its data."""

import asyncio
import os
from contextlib import AsyncExitStack

import pytest

import steelyard
from tests.faults.claim_checker import CONFIG, HOST_COUNT, VCPUS_PER_HOST, ClaimChecker
from tests.faults.fault_harness import FaultHarness, get_amqp_url
from tests.support import Redis, wait_until_async
from tests.support.power_loss import PowerLossRedis
from tests.support.raw_amqp import build_call, open_raw_client
from tests.support.redis import SHIPPED_CONFIG

RESERVED_TAG_CONFIG = CONFIG | {"tags": [{"name": "reserved", "default": "exclude", "members": ["h1"]}]}


async def test_flushall_under_load_loses_no_acknowledged_write(harness, client, checker):
    await client.set_host(name=checker.hosts[0], enabled=False, reason="a fan")
    initial_state = await client.get_config(), (await client.get_status()).fleet
    async with checker.generate_load():
        harness.redis.execute_command("FLUSHALL")
        # Again, during the repair or just after it.
        await wait_until_async(lambda: harness.redis.execute_command("KEYS", "*records"))
        harness.redis.execute_command("FLUSHALL")
    await checker.verify_claims()
    assert (await client.get_config(), (await client.get_status()).fleet) == initial_state
    assert (await client.get_host(name=checker.hosts[0])).reason == "a fan"
    # If the expired timer were kept, setting the clock back would close the store again.
    assert harness.redis.execute_command("HGET", f"{harness.prefix}:meta", "closed_until") == "0"


async def test_power_loss_loses_no_acknowledged_write_or_response(broker):
    """No mirror survives either, so only the append-only file can have kept them."""
    with PowerLossRedis() as redis, FaultHarness(broker, redis) as harness:
        [worker] = harness.skip_recovery_window().start_workers()
        async with (
            steelyard.connect(harness.amqp_url) as client,
            open_raw_client(harness.amqp_url) as raw_client,
        ):
            checker = await ClaimChecker.create_with_hosts(harness, client)
            request = build_call("set_config", {"config": CONFIG})
            response = await raw_client.send_and_wait(request, message_id="once")
            await asyncio.gather(*(checker.place_instance() for _ in range(HOST_COUNT * VCPUS_PER_HOST)))
            redis.cut_power()
            worker.kill()
            redis.start()
            await asyncio.to_thread(worker.start)
            await checker.verify_claims()
            with pytest.raises(steelyard.NoValidHost):
                await checker.place_instance()
            assert await raw_client.send_and_wait(request, message_id="once") == response


async def test_torn_commit_is_not_replayed_at_a_later_restart(broker):
    """Redis skips a transaction that ends within a command, but leaves its start in the file."""
    with Redis(SHIPPED_CONFIG) as redis, FaultHarness(broker, redis) as harness:
        [worker] = harness.skip_recovery_window().start_workers()
        async with steelyard.connect(harness.amqp_url) as client:
            checker = await ClaimChecker.create_with_hosts(harness, client)
            await checker.place_instance()
            await client.call("select_destinations", checker.build_request("torn"))
            worker.kill()
            redis.kill()
            [log_path] = redis.directory.rglob("*.incr.aof")
            os.truncate(log_path, log_path.read_bytes().rindex(b":counters"))
            for _ in range(2):
                redis.start()
                await asyncio.to_thread(worker.start)
                await checker.verify_claims()
                worker.kill()
                redis.kill()


async def test_most_advanced_mirror_repairs_a_store_that_lost_writes(isolated_harness):
    harness = isolated_harness
    workers = [harness.create_isolated_worker().spawn_process() for _ in range(3)]
    async with AsyncExitStack() as exit_stack:
        clients = [
            await exit_stack.enter_async_context(steelyard.connect(get_amqp_url(worker.wait_until_ready())))
            for worker in workers
        ]
        checker = await ClaimChecker.create_with_hosts(harness, clients[-1])
        first_instance = await checker.place_instance()
        harness.redis.execute_command("SAVE")
        for worker, client in zip(workers[:-1], clients, strict=False):
            await checker.place_instance(client=client)
            worker.suspend_process()
        await checker.release_instance(first_instance)
        await clients[-1].set_config(config=RESERVED_TAG_CONFIG)

        harness.redis.kill()
        for worker in workers:
            worker.resume_process()
        harness.redis.start()
        for client in clients:
            await checker.verify_claims(client)
            assert (await client.get_config()).config == RESERVED_TAG_CONFIG


async def test_late_mirror_never_overwrites_newer_commits(isolated_harness):
    harness = isolated_harness
    late_worker, worker = harness.create_isolated_worker().start(), harness.create_worker()
    async with steelyard.connect(get_amqp_url(late_worker)) as late_client:
        checker = await ClaimChecker.create_with_hosts(harness, late_client)
        harness.redis.execute_command("SAVE")
        await late_client.call("select_destinations", checker.build_request("lost"))
        late_worker.suspend_process()
        harness.redis.kill()
        harness.redis.start()
        await asyncio.to_thread(worker.start)
        async with steelyard.connect(harness.amqp_url) as client:
            await checker.place_instance(client=client)
        late_worker.resume_process()
        await checker.verify_claims()
    assert late_worker.get_log_events("store_lost_writes")


async def test_resumed_worker_restores_store_that_new_worker_marked_lost(isolated_harness):
    harness = isolated_harness
    resumed_worker = harness.create_isolated_worker().start()
    async with (
        steelyard.connect(get_amqp_url(resumed_worker)) as client,
        steelyard.connect(harness.amqp_url) as new_worker_client,
    ):
        checker = await ClaimChecker.create_with_hosts(harness, client)
        await checker.place_instance()
        fleet_id = (await client.get_status()).fleet
        resumed_worker.suspend_process()
        harness.redis.execute_command("FLUSHALL")
        await asyncio.to_thread(harness.start_workers)
        with pytest.raises(steelyard.Unavailable, match="were lost"):
            await new_worker_client.heartbeat(name=checker.hosts[0], fleet=fleet_id)
        resumed_worker.resume_process()
        await wait_until_async(lambda: resumed_worker.get_log_events("store_restored"))
        assert (await new_worker_client.get_status()).fleet == fleet_id
        await checker.verify_claims(new_worker_client)


@pytest.mark.parametrize("recovery_command", ["restore", "start-afresh"])
async def test_total_data_loss_is_distinguished_from_first_start(
    isolated_harness, tmp_path, recovery_command
):
    harness, backup_path = isolated_harness, tmp_path / "fleet.backup"
    agent_arguments = ["agent", "--once", "--name=h1", "--total=VCPU=8"]
    state_env = {"STATE_DIRECTORY": str(tmp_path)}
    request = {"instances": ["vm"], "resources": {"VCPU": 1}}
    [worker] = harness.start_workers()
    async with steelyard.connect(harness.amqp_url) as client:
        await client.set_config(config=RESERVED_TAG_CONFIG)
        await harness.run_cli(*agent_arguments, **state_env)
        fleet_id = (await client.get_status()).fleet
        await harness.run_cli("backup", backup_path)

        worker.kill()
        harness.redis.execute_command("FLUSHALL")
        await asyncio.to_thread(worker.start)
        assert "were lost" in await harness.run_cli(*agent_arguments, expected_status=4, **state_env)
        with pytest.raises(steelyard.Unavailable, match=f"agents remember fleet {fleet_id}"):
            await client.select_destinations(**request)

        if recovery_command == "restore":
            assert "nothing to back up" in await harness.run_cli("backup", backup_path, expected_status=6)
            await harness.run_cli("restore", backup_path)
        else:
            assert "steelyard start-afresh" in await harness.run_cli("doctor", expected_status=1)
            await client.set_config(config=RESERVED_TAG_CONFIG)
            assert "back in service" in await harness.run_cli("start-afresh")
        await harness.run_cli(*agent_arguments, **state_env)
        assert ((await client.get_status()).fleet == fleet_id) == (recovery_command == "restore")
        with pytest.raises(steelyard.NoValidHost, match="reserved"):
            await client.select_destinations(**request)


async def test_total_data_loss_is_detected_without_any_agent(isolated_harness):
    harness = isolated_harness
    [worker] = harness.start_workers()
    async with steelyard.connect(harness.amqp_url) as client:
        await client.set_config(config=RESERVED_TAG_CONFIG)
        worker.kill()
        harness.redis.execute_command("FLUSHALL")
        await asyncio.to_thread(worker.start)
        with pytest.raises(steelyard.Unavailable, match="were lost"):
            await client.report_host(name="h1", inventory={"VCPU": {"total": 8}})
        with pytest.raises(steelyard.Unavailable, match="were lost"):
            await client.select_destinations(instances=["vm"], resources={"VCPU": 1})


async def test_fleet_that_was_never_written_to_is_not_lost(isolated_harness):
    harness = isolated_harness
    [worker] = harness.start_workers()
    async with steelyard.connect(harness.amqp_url) as client:
        await client.list_hosts()
        worker.kill()
        harness.redis.execute_command("FLUSHALL")
        await asyncio.to_thread(worker.start)
        assert (await client.get_status()).lost is None
