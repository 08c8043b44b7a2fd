"""Redis stops, is cut off, fills up, fails over, or is misconfigured."""

import asyncio

import pytest

import steelyard
from steelyard.amqp import topology
from tests.faults.claim_checker import CONFIG, ClaimChecker, retry_while_unavailable
from tests.faults.fault_harness import FaultHarness, get_amqp_url
from tests.support import Redis, SentinelSet, wait_until_async
from tests.support.process import TIMEOUT_S
from tests.support.proxy import FaultProxy
from tests.support.raw_amqp import open_raw_client
from tests.support.redis import SHIPPED_CONFIG


async def test_service_recovers_from_redis_crash_under_load(harness, checker):
    async with checker.generate_load():
        harness.redis.kill()
        await asyncio.to_thread(harness.redis.start)
    await checker.verify_claims()


async def test_every_call_is_unavailable_without_redis(harness, client, checker):
    await checker.place_instance()
    harness.redis.stop()
    oversized_request = {**checker.build_request(), "resources": {"VCPU": 1000}}
    calls = [client.call("select_destinations", oversized_request), client.get_status(), client.history()]
    for outcome in await asyncio.gather(*calls, return_exceptions=True):
        assert isinstance(outcome, steelyard.Unavailable)
        assert "the store is out of service" in str(outcome)
    harness.redis.start()
    await checker.place_instance()
    await checker.verify_claims()
    assert not any("Traceback" in worker.log for worker in harness.workers)


async def test_commit_fails_atomically_while_redis_is_out_of_memory(harness, client, checker):
    await checker.place_instance()
    harness.redis.execute_command("CONFIG", "SET", "maxmemory", 1)
    with pytest.raises(steelyard.Unavailable, match="OutOfMemory"):
        await client.call("select_destinations", checker.build_request())
    harness.redis.execute_command("CONFIG", "SET", "maxmemory", 0)
    await checker.place_instance()
    await checker.verify_claims()


@pytest.fixture(scope="module")
def proxied_worker(harness):
    with FaultProxy(harness.redis.port).start_listening() as proxy:
        worker = harness.create_isolated_worker()
        worker.env["STEELYARD_REDIS_URL"] = proxy.rewrite_url(harness.redis_url)
        yield worker.start(), proxy
        worker.kill()


@pytest.mark.parametrize("forwarded_fraction", [0, 0.5, 1])
async def test_interrupted_commit_is_idempotent(client, checker, proxied_worker, forwarded_fraction):
    worker, proxy = proxied_worker
    version, instance = (await client.get_config()).version, f"cut-{checker.name_prefix}"
    proxy.disconnect_on_marker(instance.encode(), forwarded_fraction)
    async with steelyard.connect(get_amqp_url(worker)) as proxied_client:
        await asyncio.gather(
            proxied_client.set_config(config=CONFIG | {"tags": [{"name": instance}]}),
            checker.place_instance(instance, proxied_client),
        )
        assert not proxy.has_pending_trigger
        await checker.release_instance(instance, proxied_client)
        if forwarded_fraction < 1:
            # The network delivers the first attempt late.
            proxy.send_withheld_data()
        assert (await proxied_client.get_config()).version == version + 1
        await checker.verify_claims(proxied_client)


async def test_worker_without_redis_leaves_the_queue_to_healthy_ones(harness, client, checker):
    with FaultProxy(harness.redis.port).start_listening() as proxy:
        worker = harness.create_worker(
            env={"STEELYARD_REDIS_URL": proxy.rewrite_url(harness.redis_url)}
        ).start()
        proxy.start_partition()
        proxy.close_connections()
        # Nothing here retries, and it lasts past the time after which a lone worker fails calls.
        await wait_until_async(lambda: worker.get_log_events("waiting_for_store"))
        for _ in range(40):
            await asyncio.gather(*(client.get_status() for _ in range(3)), asyncio.sleep(0.1))
        await wait_until_async(lambda: has_consumer_count(harness, 2))
        proxy.end_partition()
        await wait_until_async(lambda: has_consumer_count(harness, 3))
        worker.kill()


async def has_consumer_count(harness, expected_count):
    async with open_raw_client(harness.amqp_url) as raw_client:
        declare_ok = await raw_client.channel.queue_declare(topology.CALLS_QUEUE, passive=True)
        return declare_ok.consumer_count == expected_count


async def test_write_is_acknowledged_only_when_a_replica_has_it(broker):
    with SentinelSet() as servers, FaultHarness(broker, servers) as harness:
        [worker] = harness.skip_recovery_window().start_workers()
        old_primary, new_primary = servers.primary, servers.replica
        async with steelyard.connect(harness.amqp_url, timeout=TIMEOUT_S) as client:
            checker = await ClaimChecker.create_with_hosts(harness, client)
            await checker.place_instance()
            new_primary.suspend_process()
            with pytest.raises(steelyard.Unavailable, match="replicas"):
                await client.call("select_destinations", checker.build_request("unreplicated"))
            new_primary.resume_process()
            await checker.place_instance("unreplicated")
            await checker.place_instance()
            # No mirror survives the failover, so only the replica can have kept the claims.
            worker.kill()
            await wait_until_async(servers.can_fail_over)
            old_primary.kill()
            await wait_until_async(lambda: servers.primary is new_primary)
            await asyncio.to_thread(worker.start)
            await checker.place_instance()
            await checker.verify_claims()


async def test_lost_replica_stops_service_until_the_operator_resets_it(broker):
    with Redis(SHIPPED_CONFIG, "repl-diskless-sync-delay 0") as redis, FaultHarness(broker, redis) as harness:
        harness.skip_recovery_window().start_workers()
        async with steelyard.connect(harness.amqp_url, timeout=TIMEOUT_S) as client:
            with Redis(f"replicaof 127.0.0.1 {redis.port}"):
                await wait_until_async(lambda: redis.execute_command("WAIT", 1, 10))
                checker = await ClaimChecker.create_with_hosts(harness, client)
            with pytest.raises(steelyard.Unavailable, match="replicas"):
                await client.get_status()
            assert "0 of 1 replica(s) online" in await harness.run_cli(
                "doctor", "--amqp-url=", expected_status=1
            )
            await harness.run_cli("doctor", "--amqp-url=", "--reset-replicas")
            await checker.place_instance()
            await checker.verify_claims()


async def test_eviction_policy_is_rejected_at_startup(broker):
    with Redis("maxmemory-policy volatile-lru") as redis, FaultHarness(broker, redis) as harness:
        assert "set it to noeviction" in await harness.run_cli("worker", expected_status=2)


async def test_running_worker_restores_store_despite_eviction_policy(harness, client, checker):
    await checker.place_instance()
    harness.redis.execute_command("CONFIG", "SET", "maxmemory-policy", "allkeys-lru")
    harness.redis.execute_command("FLUSHALL")
    await retry_while_unavailable(client.get_status)
    harness.redis.execute_command("CONFIG", "SET", "maxmemory-policy", "noeviction")
    await checker.verify_claims()


async def test_unknown_store_format_is_rejected_and_not_modified(isolated_harness):
    meta_key = f"{isolated_harness.prefix}:meta"
    isolated_harness.redis.execute_command("HSET", meta_key, "format", 99)
    original_meta = isolated_harness.redis.execute_command("HGETALL", meta_key)
    assert "the store has format 99" in await isolated_harness.run_cli("worker", expected_status=2)
    assert isolated_harness.redis.execute_command("HGETALL", meta_key) == original_meta
