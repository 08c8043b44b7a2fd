"""An invalid message does not affect valid ones, and an operator can list what was rejected."""

import asyncio
import json
import time

import pytest
from pamqp import encode

from steelyard.amqp import topology
from tests.faults.fault_harness import FaultHarness
from tests.support import Redis, wait_until_async
from tests.support.raw_amqp import build_call, open_raw_client
from tests.support.redis import SHIPPED_CONFIG

INVENTORY = {"VCPU": {"total": 8}}


@pytest.fixture(scope="module")
def harness(broker):
    with Redis(SHIPPED_CONFIG) as redis, FaultHarness(broker, redis) as harness:
        harness.skip_recovery_window().create_faulty_worker().start()
        yield harness


@pytest.fixture
async def raw_client(harness):
    async with open_raw_client(harness.amqp_url) as raw_client:
        yield raw_client


@pytest.fixture
def mixed_batch_sender(harness, raw_client, checker):
    """Sends an invalid message in one batch with valid ones, which must all commit."""

    async def send_among_valid_messages(*invalid_message, **properties):
        worker = harness.workers[0]
        connection_count = len(worker.get_log_events("consuming"))
        valid_requests = [build_call("select_destinations", checker.build_request()) for _ in range(6)]
        harness.redis.execute_command("CLIENT", "PAUSE", 60_000, "WRITE")
        sent_ids = [await raw_client.send_message(request) for request in valid_requests[:3]]
        invalid_id = await raw_client.send_message(*invalid_message, **properties)
        sent_ids += [await raw_client.send_message(request) for request in valid_requests[3:]]
        harness.redis.execute_command("CLIENT", "UNPAUSE")
        for message_id in sent_ids:
            checker.record_selection((await raw_client.wait_for_reply(message_id))["result"]["selections"][0])
        assert await raw_client.get_queue_depth(topology.DEAD_LETTER_QUEUE) == 0
        assert len(worker.get_log_events("consuming")) == connection_count, (
            "it cost the worker its connection"
        )
        return invalid_id

    return send_among_valid_messages


async def wait_for_rejected_message(client, marker):
    async def find_matches():
        return [
            rejected_message
            for rejected_message in (await client.list_set_aside()).messages
            if marker in rejected_message.excerpt
        ]

    [rejected_message] = await wait_until_async(find_matches)
    return rejected_message


@pytest.fixture
def invalid_encoders(monkeypatch):
    """Lets this process send `BROKEN` as bytes that are not UTF-8."""
    encode_invalid_utf8 = lambda text: encode.short_string(text).replace(b"BROKEN", b"\xff" * 6)  # noqa: E731
    monkeypatch.setitem(encode.METHODS, "shortstr", encode_invalid_utf8)


@pytest.mark.parametrize(
    "invalid_properties",
    [{"correlation_id": "BROKEN"}, {"routing_key": "host.BROKEN"}, {"message_id": "BROKEN"}],
    ids=min,
)
async def test_undecodable_message_is_rejected(
    client, checker, mixed_batch_sender, invalid_encoders, invalid_properties
):
    await mixed_batch_sender(build_call("select_destinations", checker.build_request()), **invalid_properties)
    assert "cannot be decoded" in (await wait_for_rejected_message(client, checker.name_prefix)).reason
    await checker.verify_claims()


@pytest.mark.parametrize("queue", topology.QUEUES)
async def test_reply_to_service_queue_is_rejected(client, checker, mixed_batch_sender, queue):
    await mixed_batch_sender(build_call("select_destinations", checker.build_request()), reply_to=queue)
    assert "reply_to" in (await wait_for_rejected_message(client, checker.name_prefix)).reason
    await checker.verify_claims()


@pytest.mark.parametrize(
    "address",
    [
        "no-such-queue",
        "amq.rabbitmq.reply-to.",
        "amq.rabbitmq.reply-to.cut-short",
        "amq.rabbitmq.reply-to.not base64.key",
        "amq.rabbitmq.reply-to.bm8gcHJvY2Vzcw==.key",
        "amq.rabbitmq.reply-to.g1h2AA5yZXBseUA5OTI2.key",
        "amq.rabbitmq.reply-to.g1h2AA5yZXBseUA5OTI2MjU0OAAAAhQAAAAAazuQZg==.of-another-broker",
    ],
)
async def test_unroutable_reply_address_does_not_affect_other_calls(client, mixed_batch_sender, address):
    await mixed_batch_sender(build_call("get_status", {}), reply_to=address)
    assert (await client.get_status()).fleet


@pytest.mark.parametrize("stage", ["parsing", "deciding", "committing"])
async def test_poison_message_changes_nothing(client, raw_client, checker, mixed_batch_sender, stage):
    marker = f"crash-{stage}"
    message_id = await mixed_batch_sender(build_call("select_destinations", checker.build_request(marker)))
    assert (await raw_client.wait_for_reply(message_id))["error"]["data"]["type"] == "Unavailable"
    assert "ZeroDivisionError" in (await wait_for_rejected_message(client, marker)).reason
    assert marker not in [decision.instance for decision in (await client.history()).decisions]
    await checker.verify_claims()


async def test_doctor_shows_invalid_report_without_reply_address(harness, client, mixed_batch_sender):
    report = build_call("report_host", {"name": "careless", "inventory": {"VCPU": {"total": -1}}})
    await mixed_batch_sender(report, routing_key="host.careless", reply_to=None)
    assert "inventory" in (await wait_for_rejected_message(client, "careless")).reason
    findings = json.loads(await harness.run_cli("doctor", "--json"))["findings"]
    [finding] = [finding for finding in findings if finding["check"] == "set aside"]
    assert finding["level"] == "warning"
    assert "host.careless" in finding["detail"]


async def test_duplicate_stale_and_reordered_reports_revert_nothing(client, raw_client):
    def build_report(boot, seq, *instances):
        listed_instances = [{"id": name, "resources": {"VCPU": 1}} for name in instances]
        params = {
            "name": "h",
            "inventory": INVENTORY,
            "boot": boot,
            "seq": seq,
            "instances": listed_instances,
        }
        return build_call("report_host", params)

    async def send_report(body):
        return (await raw_client.send_and_wait(body, routing_key="host.h"))["result"]["outcome"]

    assert await send_report(build_report("a", 2, "x", "y")) == "accepted"
    assert await send_report(build_report("a", 2, "x", "y")) == "accepted"
    assert await send_report(build_report("a", 1)) == "stale"
    assert await send_report(build_call("heartbeat", {"name": "h", "boot": "a", "seq": 1})) == "stale"
    assert (await client.get_host(name="h")).used == {"VCPU": 2}
    assert await send_report(build_report("b", 1, "x", "y", "z")) == "accepted"
    assert await send_report(build_report("a", 3)) == "replaced_boot"
    assert (await client.get_host(name="h")).used == {"VCPU": 3}


async def test_duplicate_release_does_not_free_later_claim(raw_client, checker):
    instance = await checker.place_instance()
    release = build_call("release", {"instances": [instance]})
    message_ids = await asyncio.gather(
        *(raw_client.send_message(release, message_id=checker.name_prefix) for _ in range(2))
    )
    await raw_client.wait_for_reply(message_ids[0], 2)
    del checker.expected_claims[instance]
    await checker.place_instance(instance)
    await raw_client.wait_for_reply(await raw_client.send_message(release, message_id=checker.name_prefix), 3)
    await checker.verify_claims()


async def test_timestamps_use_redis_clock(harness, client, raw_client, checker):
    """The worker's clock is a day ahead, and the caller's is years behind."""
    start_time = harness.redis.execute_command("TIME")[0]
    request = build_call("select_destinations", checker.build_request())
    reply = await raw_client.send_and_wait(request, timestamp=time.gmtime(10**9), expiration="60000")
    [claim] = (await client.list_claims(host=reply["result"]["selections"][0]["host"])).claims
    assert start_time - 1 <= claim.claimed_at <= harness.redis.execute_command("TIME")[0] + 2
    await checker.report_hosts(instances=[])
    assert (await client.get_host(name=claim.host)).instance_count == 1, "the claim expired early"
