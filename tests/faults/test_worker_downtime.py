"""All workers are down for longer than message TTLs and host timeouts, which the tests shorten."""

import asyncio

import pytest

import steelyard
from steelyard.amqp import topology
from steelyard.messages import limits
from tests.faults.claim_checker import VCPUS_PER_HOST, ClaimChecker
from tests.support import wait_until_async
from tests.support.raw_amqp import build_call, open_raw_client


async def test_worker_downtime_keeps_claims_and_drops_expired_messages(isolated_harness):
    harness = isolated_harness
    [worker] = harness.start_workers()
    async with steelyard.connect(harness.amqp_url) as client, open_raw_client(harness.amqp_url) as raw_client:
        checker = await ClaimChecker.create_with_hosts(harness, client)
        first_host, second_host = checker.hosts[:2]
        report = {"name": first_host, "inventory": {"VCPU": {"total": VCPUS_PER_HOST}}}
        await client.report_host(**report, instances=[{"id": "running", "resources": {"VCPU": 1}}])
        checker.expected_claims["running"] = first_host
        await checker.place_instance()
        await client.set_config(config={"scheduler": {"host_down_after_s": 2, "claim_ttl_s": 1}})
        worker.stop()

        await raw_client.send_message(
            build_call("report_host", report | {"instances": []}), f"host.{first_host}", expiration="200"
        )
        async with steelyard.connect(harness.amqp_url, timeout=0.5) as short_timeout_client:
            with pytest.raises(steelyard.Unavailable, match="no worker answered"):
                await short_timeout_client.release(instances=["running"])
        await wait_until_async(lambda: has_dead_letter_count(raw_client, 2))
        await asyncio.sleep(2)
        worker.start()

        await checker.verify_claims()
        with pytest.raises(steelyard.Unavailable):
            await client.call("select_destinations", checker.build_request())
        await client.set_config(config={"scheduler": {"host_down_after_s": 2}})
        assert (await client.heartbeat(name=second_host)).outcome == "accepted"
        assert [host.name for host in (await client.list_hosts()).hosts if host.up] == [second_host]
        assert checker.expected_claims[await checker.place_instance()] == second_host


async def has_dead_letter_count(raw_client, expected_count):
    return await raw_client.get_queue_depth(topology.DEAD_LETTER_QUEUE) == expected_count


async def test_every_queue_is_bounded(isolated_harness):
    harness = isolated_harness
    harness.start_workers()[0].stop()
    for queue in harness.broker.call_management_api("GET", f"queues/{harness.vhost}"):
        assert {"x-max-length", "x-max-length-bytes", "x-message-ttl"} <= queue["arguments"].keys()

    # Of a policy's limit and the queue's own, the lower applies.
    policy = {"pattern": topology.REPORTS_QUEUE, "definition": {"max-length": 5}, "apply-to": "queues"}
    harness.broker.call_management_api("PUT", f"policies/{harness.vhost}/short", policy)
    async with open_raw_client(harness.amqp_url) as raw_client:

        async def has_overflowed():
            await raw_client.send_message(build_call("heartbeat", {"name": "h"}), "host.h")
            return await raw_client.get_queue_depth(topology.DEAD_LETTER_QUEUE) >= 20

        await wait_until_async(has_overflowed)
        assert await raw_client.get_queue_depth(topology.REPORTS_QUEUE) <= 6


def test_dedup_window_covers_twice_the_message_ttl():
    """A copy may wait this long in the queue, and as long again in a worker."""
    assert limits.DEDUP_WINDOW_S >= 2 * limits.MESSAGE_TTL_S
