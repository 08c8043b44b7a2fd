"""Workers without a broker: a mirror, a batch processor and messages that the test builds."""

import json
import math
import secrets
import time
from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest

from steelyard.amqp.consumer import Delivery
from steelyard.engine.api import Engine
from steelyard.service.batch import BatchProcessor
from steelyard.service.rpc import RpcMessage
from steelyard.service.stats import WorkerStats
from steelyard.store.connection import open_store
from steelyard.store.mirror import Mirror
from steelyard.store.recovery import load_mirror
from steelyard.util.jit import compile_functions
from tests.support import Redis
from tests.support.raw_amqp import build_call


def create_delivery(*calls, message_id=None, routing_key="rpc.admin"):
    """Each of `calls` is a method and its params."""
    delivery = Delivery.__new__(Delivery)
    delivery.body = json.dumps([build_call(*call, index) for index, call in enumerate(calls)]).encode()
    delivery.properties = SimpleNamespace(message_id=message_id, user_id=None)
    delivery.routing_key, delivery.rejection_reason, delivery.expires_at = routing_key, None, math.inf
    delivery.received_at = time.monotonic()
    return delivery


def parse_delivery(delivery):
    message = RpcMessage(delivery)
    message.parse_calls()
    return message


def create_message(*calls, **options):
    return parse_delivery(create_delivery(*calls, **options))


class BrokerlessWorker:
    def __init__(self, store, engine=None):
        self.mirror, self.stats = Mirror(store, engine or Engine(seed=1)), WorkerStats()
        self.processor = BatchProcessor(self.mirror, self.stats)

    async def serve_message(self, message):
        while not message.is_complete():
            await self.processor.process_batch(message.get_pending_calls(), message.is_slow)
        return json.loads(message.encode_reply())


@pytest.fixture(scope="module")
def redis():
    # Compiling in the middle of a test would block the event loop past the Redis timeout.
    compile_functions()
    with Redis() as redis:
        yield redis


@pytest.fixture
async def create_worker(redis):
    """Returns a factory of workers that share one new fleet."""
    prefix = secrets.token_hex(4)
    async with AsyncExitStack() as exit_stack:

        async def create(engine=None):
            store = await exit_stack.enter_async_context(open_store(redis.url, prefix))
            worker = BrokerlessWorker(store, engine)
            await load_mirror(worker.mirror)
            await store.redis.hset(store.build_key("meta"), "closed_until", 0)
            await worker.mirror.sync_from_feed()
            return worker

        yield create
