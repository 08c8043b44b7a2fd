"""A partition leaves the Redis primary with one worker, and the replicas and Sentinels with another."""

import asyncio

import pytest

import steelyard
from tests.faults.claim_checker import ClaimChecker
from tests.faults.fault_harness import FaultHarness, get_amqp_url
from tests.support import SentinelSet, wait_until_async
from tests.support.redis import SHIPPED_CONFIG


@pytest.mark.parametrize("replica_count", [1, 2])
async def test_isolated_primary_grants_nothing_and_no_claim_is_lost(broker, replica_count):
    with (
        SentinelSet(
            SHIPPED_CONFIG, sentinel_count=3, replica_count=replica_count, behind_proxy=True
        ) as redis,
        FaultHarness(broker, redis) as harness,
    ):
        old_primary = redis.nodes[0]
        harness.start_workers(1)
        # It bypasses the proxy and has its own queue, so it and its caller stay on the primary's side.
        minority_worker = harness.create_isolated_worker()
        minority_worker.env["STEELYARD_REDIS_URL"] = old_primary.url
        minority_worker.start()
        async with (
            steelyard.connect(harness.amqp_url, timeout=60) as client,
            steelyard.connect(get_amqp_url(minority_worker), timeout=8) as minority_client,
        ):
            checker = await ClaimChecker.create_with_hosts(harness, client)
            await checker.place_instance(client=minority_client)
            async with checker.generate_load():
                redis.proxy.start_partition()
                # Before the primary notices that its replicas are gone, and again after it has.
                await assert_placement_is_unavailable(minority_client, checker)
                old_primary.execute_command("CLIENT", "KILL", "TYPE", "replica")
                await assert_placement_is_unavailable(minority_client, checker)
                await wait_until_async(lambda: redis.primary is not old_primary, "the failover")
                if replica_count > 1:
                    await checker.wait_for_progress()
                redis.proxy.end_partition()
                await wait_until_async(
                    lambda: old_primary.execute_command("INFO").get("master_link_status") == "up",
                    "the old primary to become a replica",
                )
            await checker.verify_claims()


async def assert_placement_is_unavailable(client, checker):
    requests = (client.call("select_destinations", checker.build_request()) for _ in range(4))
    outcomes = await asyncio.gather(*requests, return_exceptions=True)
    assert [type(outcome) for outcome in outcomes] == [steelyard.Unavailable] * 4, outcomes
