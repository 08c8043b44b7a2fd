"""Workers die, hang, stop and start."""

import asyncio
import signal

import psutil
import pytest

import steelyard
from steelyard.amqp import topology
from tests.faults.claim_checker import CONFIG
from tests.faults.fault_harness import FaultHarness
from tests.support import Redis, wait_until_async
from tests.support.proxy import FaultProxy
from tests.support.raw_amqp import build_call, open_raw_client


@pytest.fixture(scope="module")
def harness(broker):
    with Redis() as redis, FaultHarness(broker, redis) as harness:
        harness.skip_recovery_window().create_faulty_worker().start()
        yield harness


@pytest.fixture
def first_worker(harness):
    return harness.workers[0]


@pytest.fixture
def second_worker(harness):
    worker = harness.create_worker()
    yield worker
    worker.kill()


@pytest.mark.parametrize("crash_point", ["on-delivery", "before-commit", "after-commit", "after-reply"])
async def test_message_is_idempotent_at_every_crash_point(
    harness, first_worker, client, checker, crash_point
):
    version = (await client.get_config()).version
    calls = [
        build_call("set_config", {"config": CONFIG}, 1),
        build_call("report_build_failure", {"host": checker.hosts[0], "instance": "earlier"}, 2),
        build_call("select_destinations", checker.build_request(f"die-{crash_point}"), 3),
    ]
    async with open_raw_client(harness.amqp_url) as raw_client:
        message_id = await raw_client.send_message(calls)
        assert first_worker.wait() == -signal.SIGKILL
        first_worker.start()
        reply = await raw_client.wait_for_reply(message_id, 2 if crash_point == "after-reply" else 1)
    assert raw_client.replies[message_id][0] == reply
    assert (await client.get_config()).version == reply[0]["result"]["version"] == version + 1
    assert (await client.get_host(name=checker.hosts[0])).failed_builds == 1
    checker.record_selection(reply[2]["result"]["selections"][0])
    await checker.verify_claims()


async def test_failover_to_worker_started_under_load_keeps_all_claims(
    harness, first_worker, second_worker, checker
):
    async with checker.generate_load():
        await asyncio.to_thread(second_worker.start)
        await checker.wait_for_progress()
        first_worker.kill()
    await checker.verify_claims()
    first_worker.start()
    queues = harness.broker.call_management_api("GET", f"queues/{harness.vhost}")
    assert {queue["name"] for queue in queues} == set(topology.QUEUES), "the dead worker left a queue"


async def test_suspended_worker_has_bounded_prefetch_and_resumes_safely(
    harness, first_worker, second_worker, client, checker
):
    async with open_raw_client(harness.amqp_url) as raw_client:
        request = build_call("select_destinations", checker.build_request("freeze-before-commit"))
        blocked_id = await raw_client.send_message(request)
        await wait_until_async(lambda: psutil.Process(first_worker.pid).status() == psutil.STATUS_STOPPED)
        expired_id = await raw_client.send_message(
            build_call("select_destinations", checker.build_request()), expiration="500"
        )
        other_ids = await asyncio.gather(
            *(raw_client.send_message(build_call("get_status", {})) for _ in range(400))
        )
        await asyncio.to_thread(second_worker.start)
        await wait_until_async(
            lambda: sum(bool(raw_client.replies[message_id]) for message_id in other_ids) >= 402 - 256
        )

        # The caller retries, is served by the other worker, and releases the instance.
        assert "result" in await raw_client.send_and_wait(request, message_id=blocked_id)
        await client.release(instances=["freeze-before-commit"])
        await asyncio.sleep(2.1)
        first_worker.resume_process()

        await wait_until_async(lambda: all(raw_client.replies[message_id] for message_id in other_ids))
        await wait_until_async(lambda: raw_client.get_queue_depth(topology.DEAD_LETTER_QUEUE))
    assert first_worker.get_log_events("was_frozen")
    assert not raw_client.replies[expired_id]
    await checker.verify_claims()


async def test_paused_worker_does_not_commit_an_expired_message(harness, first_worker, checker):
    """The pause is too short for the watchdog, and the message waits in the worker's socket."""
    async with open_raw_client(harness.amqp_url) as raw_client:
        await raw_client.channel.queue_purge(topology.DEAD_LETTER_QUEUE)
        first_worker.suspend_process()
        await raw_client.send_message(
            build_call("select_destinations", checker.build_request()), expiration="300"
        )
        await asyncio.sleep(0.8)
        first_worker.resume_process()
        await wait_until_async(lambda: raw_client.get_queue_depth(topology.DEAD_LETTER_QUEUE))
    await checker.verify_claims()


async def test_slow_message_runs_once_and_does_not_block_others(harness, first_worker, client, checker):
    other_worker = await asyncio.to_thread(harness.create_faulty_worker().start)
    calls = [build_call("explain", checker.build_request("burn-cpu"), index) for index in range(12)]
    async with open_raw_client(harness.amqp_url) as raw_client:
        for _ in range(2):
            await raw_client.send_message(calls, message_id=checker.name_prefix)
        await asyncio.gather(*(client.get_status() for _ in range(4)))
        assert not raw_client.replies[checker.name_prefix]
        await raw_client.wait_for_reply(checker.name_prefix, 2)
    executions = [
        index
        for worker in (first_worker, other_worker)
        for path in worker.directory.glob("executions.log")
        for index in path.read_text().split()
    ]
    other_worker.kill()
    # A message is known to be slow only after its first call.
    assert sorted(int(index) for index in executions if index != "0") == list(range(1, 12))


async def test_sigterm_completes_in_flight_messages(harness, first_worker, checker):
    async with open_raw_client(harness.amqp_url) as raw_client:
        harness.redis.execute_command("CLIENT", "PAUSE", 60_000, "WRITE")
        sent_ids = [
            await raw_client.send_message(build_call("select_destinations", checker.build_request()))
            for _ in range(20)
        ]
        await wait_until_async(lambda: is_call_queue_empty(raw_client))
        first_worker.send_signal(signal.SIGTERM)
        await asyncio.sleep(0.2)
        harness.redis.execute_command("CLIENT", "UNPAUSE")
        assert await asyncio.to_thread(first_worker.wait) == 0
        for message_id in sent_ids:
            checker.record_selection((await raw_client.wait_for_reply(message_id))["result"]["selections"][0])
        assert await is_call_queue_empty(raw_client), "a completed message was not acknowledged"
    first_worker.start()
    await checker.verify_claims()


async def is_call_queue_empty(raw_client):
    return not await raw_client.get_queue_depth(topology.CALLS_QUEUE)


async def test_worker_waits_for_its_servers_and_logs_no_password(broker):
    with (
        Redis("requirepass hush-hush") as redis,
        FaultHarness(broker, redis) as harness,
        FaultProxy(redis.port) as redis_proxy,
        FaultProxy(broker.port) as broker_proxy,
    ):
        urls = {
            "STEELYARD_REDIS_URL": redis_proxy.rewrite_url(redis.url).replace("//", "//:hush-hush@"),
            "STEELYARD_AMQP_URL": broker_proxy.rewrite_url(harness.amqp_url),
        }
        worker = harness.create_worker(env=urls).spawn_process()
        await wait_until_async(
            lambda: worker.get_log_events("waiting_for_store") and worker.get_log_events("waiting_for_broker")
        )
        broker_proxy.start_listening()
        await wait_until_async(lambda: len(worker.get_log_events("consuming")) == len(topology.WORK_QUEUES))
        async with steelyard.connect(harness.amqp_url) as client:
            with pytest.raises(steelyard.Unavailable, match="the store is out of service"):
                await client.get_status()
            redis_proxy.start_listening()
            await wait_until_async(worker.is_ready)
            assert (await client.get_status()).fleet
        assert "hush-hush" not in worker.log
        assert broker.password not in worker.log
        assert "Traceback" not in worker.log
