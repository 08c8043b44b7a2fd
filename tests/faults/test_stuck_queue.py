"""A queue exists, but takes no consumer and never will."""

import asyncio

import aio_pika
import pytest

import steelyard
from steelyard.amqp import stuck_queue, topology
from tests.faults.claim_checker import ClaimChecker, retry_while_unavailable
from tests.support import RabbitMQ
from tests.support.process import TIMEOUT_S
from tests.support.short_timeouts import build_patched_command

SHORT_TIMEOUTS_PATCH = (
    "from steelyard.amqp import consumer, stuck_queue; "
    "stuck_queue.STUCK_QUEUE_TIMEOUT_S = consumer._CONSUME_TIMEOUT_S = 2"
)


@pytest.fixture(scope="module")
def broker():
    with RabbitMQ() as broker:
        yield broker


def start_short_timeout_worker(harness):
    worker = harness.create_worker()
    worker.command = build_patched_command(SHORT_TIMEOUTS_PATCH, "worker")
    return worker.start()


def delete_queue_data(harness):
    """Both lose their data, as if the broker had died before saving it."""
    for queue in (topology.CALLS_QUEUE, topology.REPORTS_QUEUE):
        server = f"{{'{harness.vhost}_{queue}', node()}}"
        harness.broker.run_rabbitmqctl("eval", f"ok = ra:force_delete_server(quorum_queues, {server}).")
    harness.broker.kill()
    harness.broker.start()


async def test_stuck_queues_are_replaced_and_no_claim_is_lost(isolated_harness):
    workers = [start_short_timeout_worker(isolated_harness) for _ in range(2)]
    async with steelyard.connect(isolated_harness.amqp_url, timeout=TIMEOUT_S) as client:
        checker = await ClaimChecker.create_with_hosts(isolated_harness, client)
        async with checker.generate_load():
            await asyncio.to_thread(delete_queue_data, isolated_harness)
        await retry_while_unavailable(checker.report_hosts)
        await checker.verify_claims()
    replaced = {
        event["queue"] for worker in workers for event in worker.get_log_events("replacing_stuck_queue")
    }
    assert replaced == {topology.CALLS_QUEUE, topology.REPORTS_QUEUE}


async def test_queue_with_consumer_is_not_deleted(isolated_harness):
    isolated_harness.start_workers(1)
    async with await aio_pika.connect(isolated_harness.amqp_url) as connection:
        await stuck_queue.delete_queue_if_unused(connection, topology.CALLS_QUEUE)
        queue = await (await connection.channel()).declare_queue(topology.CALLS_QUEUE, passive=True)
    assert queue.declaration_result.consumer_count == 1
    assert len(isolated_harness.workers[0].get_log_events("consuming")) == len(topology.WORK_QUEUES)
    queues = isolated_harness.broker.run_rabbitmqctl(
        "list_queues", "--no-table-headers", "-p", isolated_harness.vhost, "name"
    )
    assert set(queues.split()) == set(topology.QUEUES)
