"""CommitPipeline and BatchProcessor on a real Redis, with conflicts that the test forces."""

import asyncio
import itertools
import math
import time

import pytest
from redis.exceptions import RedisError

from steelyard.engine.api import Deadline, Engine
from steelyard.messages import jsonrpc
from steelyard.service.chunk import Chunk, PendingResult
from steelyard.service.contention import ContentionTracker
from steelyard.service.pipeline import CommitPipeline
from steelyard.store import recent_responses
from steelyard.store.counter_check import find_counter_mismatches
from steelyard.store.recovery import load_mirror
from tests.service.conftest import create_message


def build_select(name, vcpus=1, **params):
    return "select_destinations", {"instances": [name], "resources": {"VCPU": vcpus}, **params}


def build_report(name, vcpus):
    return "report_host", {"name": name, "inventory": {"VCPU": {"total": vcpus}}}


def decide_chunk(worker, message, is_exclusive, expires_at=math.inf):
    chunk, engine = Chunk(worker.mirror.fleet, expires_at, is_exclusive), worker.mirror.engine
    for call in message.get_pending_calls():
        transaction = engine.begin_transaction()
        response = jsonrpc.encode_result(engine.execute(call.method.name, call.params, transaction))
        assert call.reserve_response(response)
        chunk.add_transaction(transaction, PendingResult(call, response, None, True))
    return chunk


async def assert_mirror_equals_store(worker):
    store = worker.mirror.store
    assert worker.mirror.fleet.records == (await store.read_snapshot())[0]
    assert await find_counter_mismatches(store) == []


@pytest.fixture
async def worker(create_worker):
    worker = await create_worker()
    await worker.serve_message(create_message(build_report("h", 4)))
    return worker


@pytest.fixture
def pipeline(worker):
    return CommitPipeline(worker.mirror, worker.stats, ContentionTracker(), None)


async def test_response_is_final_only_after_its_commit(worker, pipeline):
    first, second = create_message(build_select("a")), create_message(("release", {"instances": ["a"]}))
    assert await pipeline.submit(decide_chunk(worker, first, True))
    second_chunk = decide_chunk(worker, second, True)
    assert not first.is_complete()
    assert await pipeline.submit(second_chunk)
    assert (first.is_complete(), second.is_complete()) == (True, False)
    assert await pipeline.drain()
    assert second.is_complete()
    assert worker.mirror.fleet.counters == {}
    await assert_mirror_equals_store(worker)


async def test_stale_exclusive_chunk_rolls_back_its_dependent(worker, pipeline, create_worker):
    await (await create_worker()).serve_message(create_message(build_select("other")))
    messages = [create_message(build_select(name)) for name in "ab"]
    assert await pipeline.submit(decide_chunk(worker, messages[0], True))
    assert not await pipeline.submit(decide_chunk(worker, messages[1], True))
    assert [(message.is_complete(), message.reply_bytes) for message in messages] == [(False, 0)] * 2
    assert worker.mirror.fleet.counters["h"]["VCPU"] == 1
    await assert_mirror_equals_store(worker)


async def test_only_transactions_with_a_failed_guard_are_retried(worker, pipeline, create_worker):
    await (await create_worker()).serve_message(create_message(build_select("other", 2)))
    message = create_message(build_select("a"), build_select("b", 2), build_select("c"))
    await pipeline.submit(decide_chunk(worker, message, False))
    assert await pipeline.drain()
    assert [call.index for call in message.get_pending_calls()] == [1]
    assert worker.stats.retried_calls == 1
    await assert_mirror_equals_store(worker)
    assert (await worker.serve_message(message))[1]["error"]["data"]["type"] == "NoValidHost"


@pytest.mark.parametrize("is_exclusive", [True, False])
async def test_duplicate_gets_the_stored_responses(worker, pipeline, is_exclusive):
    calls = [("set_config", {"config": {}}), build_select("a")]
    original, duplicate = (create_message(*calls, message_id="same") for _ in range(2))
    await pipeline.submit(decide_chunk(worker, original, is_exclusive))
    await pipeline.drain()
    await pipeline.submit(decide_chunk(worker, duplicate, is_exclusive))
    assert not await pipeline.drain()
    assert duplicate.encode_reply() == original.encode_reply()
    assert worker.mirror.fleet.config_version == 1


async def test_expired_chunk_does_not_commit(worker, pipeline):
    await pipeline.submit(decide_chunk(worker, create_message(build_select("a")), True, time.monotonic() - 1))
    assert not await pipeline.drain()
    assert worker.mirror.fleet.counters == {}
    await assert_mirror_equals_store(worker)


async def test_store_error_rolls_back_both_chunks(worker, pipeline, redis):
    redis.execute_command("CONFIG", "SET", "maxmemory", 1)
    try:
        await pipeline.submit(decide_chunk(worker, create_message(build_select("a")), True))
        with pytest.raises(RedisError, match="maxmemory"):
            await pipeline.submit(decide_chunk(worker, create_message(build_select("b")), True))
    finally:
        redis.execute_command("CONFIG", "SET", "maxmemory", 0)
    assert worker.mirror.fleet.counters == {}
    await assert_mirror_equals_store(worker)


async def test_call_over_the_deadline_is_locked_and_executed_once(create_worker):
    """Each check of the deadline takes a simulated 0.3 s, so ten instances exceed it."""
    clock = itertools.count(step=0.3)
    first = await create_worker(Engine(deadline=Deadline(lambda: next(clock))))
    second = await create_worker()
    await first.serve_message(create_message(build_report("h", 10_000)))
    params = {"instances": [f"vm{index}" for index in range(5_000)], "resources": {"VCPU": 1}}
    original, duplicate = (create_message(("select_destinations", params), message_id="m") for _ in range(2))

    await first.processor.process_batch(original.calls)
    assert original.is_slow
    assert not original.is_complete()
    assert await first.processor.lock_message(original)
    assert not await second.processor.lock_message(duplicate)
    [response] = await first.serve_message(original)
    assert response["error"]["data"]["deadline_exceeded"]
    assert first.mirror.fleet.counters == {}

    assert not await second.processor.lock_message(duplicate)
    assert duplicate.encode_reply() == original.encode_reply()
    assert second.stats.executed_calls == 0


@pytest.mark.parametrize(("scope", "max_retried_ratio"), [("fleet", 0.02), ("aggregate", 0.1)])
async def test_workers_that_pack_take_turns(create_worker, scope, max_retried_ratio):
    """Packing of the whole fleet shows in the config. That of an aggregate is learned from conflicts."""
    workers = [await create_worker() for _ in range(4)]
    multipliers = {"cpu_weight_multiplier": -1.0, "io_ops_weight_multiplier": 0.0}
    metadata = {name: str(value) for name, value in multipliers.items()}
    aggregate = {"name": "packed", "hosts": [f"h{index}" for index in range(800)], "metadata": metadata}
    config = {"filter_scheduler": multipliers} if scope == "fleet" else {"aggregates": [aggregate]}
    reports = [build_report(f"h{index}", 16) for index in range(800)]
    await workers[0].serve_message(create_message(("set_config", {"config": config}), *reports))

    async def place_instances(worker_index):
        for batch_index in range(100):
            names = [f"vm-{worker_index}-{batch_index}-{index}" for index in range(32)]
            responses = await workers[worker_index].serve_message(create_message(*map(build_select, names)))
            assert all("result" in response for response in responses)

    await asyncio.gather(*map(place_instances, range(4)))
    assert sum(worker.stats.retried_calls for worker in workers) < max_retried_ratio * 12_800
    await workers[0].mirror.sync_from_feed()
    assert {values["VCPU"] for values in workers[0].mirror.fleet.counters.values()} == {16}
    await assert_mirror_equals_store(workers[0])


async def test_clock_jump_is_detected_and_restarts_claim_expiry(worker):
    mirror, listing = worker.mirror, {**build_report("h", 4)[1], "instances": []}
    await worker.serve_message(create_message(build_select("a")))
    status = await mirror.store.read_feed(mirror.position)
    assert not mirror.has_clock_jumped
    status.now_ms += 3_600_000
    mirror.apply_feed(status)
    assert mirror.has_clock_jumped

    mirror.engine.create_identity("fleet", is_lost=False)
    mirror.engine.record_clock_jump()
    [report] = create_message(("report_host", listing)).calls
    for elapsed_s, expected_vcpus in ((599, 1), (601, 0)):
        mirror.engine.advance_time(status.now_ms / 1000 + elapsed_s)
        mirror.engine.execute("report_host", report.params)
        assert mirror.fleet.get_counter("h", "VCPU") == expected_vcpus


async def reload_after_flush(redis, *workers):
    redis.execute_command("FLUSHALL")
    for worker in workers:
        await load_mirror(worker.mirror)
    store = workers[0].mirror.store
    await store.redis.hset(store.build_key("meta"), "closed_until", 0)


@pytest.mark.parametrize("is_exclusive", [True, False])
@pytest.mark.parametrize("repairing_role", ["writer", "other worker"])
async def test_duplicate_is_executed_once_after_a_data_loss(
    worker, pipeline, create_worker, redis, is_exclusive, repairing_role
):
    other_worker = await create_worker()
    original, duplicate = (create_message(build_select("a"), message_id="same") for _ in range(2))
    await pipeline.submit(decide_chunk(worker, original, is_exclusive))
    await pipeline.drain()
    await worker.serve_message(create_message(("release", {"instances": ["a"]})))
    await worker.processor.commit_transaction(worker.mirror.engine.create_identity("f", is_lost=False))
    await other_worker.mirror.sync_from_feed()
    repairing_worker = worker if repairing_role == "writer" else other_worker
    await reload_after_flush(redis, repairing_worker)
    await repairing_worker.serve_message(duplicate)
    assert duplicate.encode_reply() == original.encode_reply()
    assert repairing_worker.mirror.fleet.counters == {}


async def test_responses_to_lost_writes_are_not_restored(worker, redis):
    await worker.serve_message(create_message(build_select("a"), message_id="same"))
    # Without an identity, the mirror does not repair the store.
    await reload_after_flush(redis, worker)
    assert worker.mirror.fleet.records == {}
    assert not redis.execute_command("KEYS", "*answers*")


async def test_only_the_newest_responses_are_restored_past_the_size_limit(worker, redis, monkeypatch):
    monkeypatch.setattr(recent_responses, "MAX_BYTES", 1_000)
    await worker.processor.commit_transaction(worker.mirror.engine.create_identity("f", is_lost=False))
    messages = [create_message(build_select(name)) for name in "abcd"]
    for message in messages:
        await worker.serve_message(message)
    await reload_after_flush(redis, worker)
    restored_keys = {key.rpartition(":")[2] for key in redis.execute_command("KEYS", "*answers*")}
    assert restored_keys == {message.dedup_key for message in messages[2:]}
