"""A single writer decides new messages while Redis commits earlier ones."""

from collections import deque
from types import SimpleNamespace

import pytest

from steelyard.amqp.consumer import Consumer, Subscription
from steelyard.service.batch import BatchProcessor
from steelyard.service.pending import PendingMessages
from steelyard.store.counter_check import find_counter_mismatches
from tests.service.conftest import create_delivery, create_message


def build_select(name):
    return "select_destinations", {"instances": [name], "resources": {"VCPU": 1}}


class ScriptedSource:
    """Delivers one of `deliveries` at each fetch, and records which messages were complete by then."""

    def __init__(self, worker, deliveries):
        self.consumer = Consumer("amqp://127.0.0.1")
        self.pending = PendingMessages(self.consumer, worker.mirror, worker.stats)
        self.deliveries, self.complete_counts = deque(deliveries), []
        for delivery in deliveries:
            channel = SimpleNamespace(server_version="4.0")
            delivery.subscription = Subscription(channel, "requests")

    async def fetch_calls(self, in_flight_count):
        self.complete_counts.append(sum(message.is_complete() for message in self.pending.messages))
        if self.deliveries:
            self.consumer.inbox.append(self.deliveries.popleft())
        return self.pending.receive_next_calls(in_flight_count)

    def prefetch_calls(self):
        pass


@pytest.fixture
async def worker(create_worker):
    worker = await create_worker()
    report = {"name": "h", "inventory": {"VCPU": {"total": 8}}}
    await worker.serve_message(create_message(("report_host", report)))
    return worker


async def stream_deliveries(worker, *deliveries):
    """Run one batch as a single writer whose maintenance is not due."""
    source = ScriptedSource(worker, deliveries)
    processor = BatchProcessor(worker.mirror, worker.stats, source)
    processor._next_maintenance_at = float("inf")
    worker.mirror._last_remote_write_at = float("-inf")
    await processor.process_batch(await source.fetch_calls(0))
    assert worker.mirror.fleet.records == (await worker.mirror.store.read_snapshot())[0]
    assert await find_counter_mismatches(worker.mirror.store) == []
    return source


def list_completions(source):
    return [message.is_complete() for message in source.pending.messages]


async def test_each_message_is_decided_while_the_previous_one_commits(worker):
    source = await stream_deliveries(worker, *(create_delivery(build_select(name)) for name in "abc"))
    assert source.complete_counts == [0, 0, 1, 2]
    assert list_completions(source) == [True] * 3
    assert worker.mirror.fleet.counters["h"]["VCPU"] == 3


async def test_refused_commit_rolls_back_the_message_that_followed_it(worker, create_worker):
    await (await create_worker()).serve_message(create_message(build_select("other")))
    source = await stream_deliveries(worker, *(create_delivery(build_select(name)) for name in "ab"))
    assert list_completions(source) == [False, False]
    assert worker.mirror.fleet.counters["h"]["VCPU"] == 1


@pytest.mark.parametrize(
    "second_call", [build_select("a"), ("why", {"instance": "a"})], ids=["duplicate", "history"]
)
async def test_message_that_needs_the_commit_ends_the_batch(worker, second_call):
    calls = (build_select("a"), second_call, build_select("b"))
    source = await stream_deliveries(worker, *(create_delivery(call, message_id="same") for call in calls))
    assert list_completions(source) == [True, False]
