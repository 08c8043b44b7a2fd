"""A worker retains nothing of a completed call except its cached response."""

import asyncio
import gc
from collections import Counter

import steelyard
from steelyard.amqp.consumer import Delivery
from steelyard.engine.state.transaction import Transaction
from steelyard.service.rpc import RpcCall, RpcMessage
from steelyard.service.worker import Worker
from steelyard.store.connection import open_store
from tests.support import wait_until_async
from tests.support.process import TIMEOUT_S

CALL_COUNT = 600


def count_live_objects():
    gc.collect()
    return Counter(
        type(live_object)
        for live_object in gc.get_objects()
        if type(live_object) in (RpcCall, Transaction, Delivery, RpcMessage)
    )


async def test_placements_and_rejections_leak_no_objects(stack):
    initial_counts = count_live_objects()
    async with open_store(stack.redis_url, stack.prefix) as store, asyncio.TaskGroup() as tasks:
        worker = Worker(stack.amqp_url, store)
        tasks.create_task(worker.run_until_stopped())
        await wait_until_async(lambda: worker.is_ready() and worker.mirror.is_single_writer)
        async with steelyard.connect(stack.amqp_url, timeout=TIMEOUT_S) as client:
            await client.report_host(name="a", inventory={"VCPU": {"total": CALL_COUNT // 2}})
            outcomes = await asyncio.gather(
                *(
                    client.select_destinations(instances=[f"vm{index}"], resources={"VCPU": 1})
                    for index in range(CALL_COUNT)
                ),
                return_exceptions=True,
            )
            await client.get_status()
        leaked_counts = count_live_objects() - initial_counts
        worker.request_stop()
    assert sum(isinstance(outcome, steelyard.NoValidHost) for outcome in outcomes) == CALL_COUNT // 2
    assert leaked_counts.total() < 10, leaked_counts
