"""CPU time of a worker and of Redis, without a broker: python -m tests.benchmarks.commit_path

A pair is one placement and its release. With two workers, commits carry guards, and each worker applies the
other's writes. The last row is the loading of a mirror, which dominates a worker's start.
"""

import argparse
import cProfile
import gc
import time
from contextlib import AsyncExitStack
from itertools import batched, islice
from pathlib import Path
from random import Random

import uvloop

from steelyard.engine.api import Engine
from steelyard.store.connection import open_store
from steelyard.store.recovery import load_mirror
from steelyard.util.gc import pause_gc
from steelyard.util.jit import compile_functions
from tests.benchmarks import workload
from tests.service.conftest import BrokerlessWorker, create_delivery, parse_delivery
from tests.support import Redis
from tests.support.redis import SHIPPED_CONFIG

_BATCH_CALLS = 256


def read_redis_cpu_s(redis):
    info = redis.execute_command("INFO", "cpu")
    return info["used_cpu_user"] + info["used_cpu_sys"]


def build_batches(pair_count, calls_per_message, random):
    instance_ids, flavors = workload.generate_instance_ids(random), workload.generate_flavors(random)
    batches = []
    for names in batched(islice(instance_ids, pair_count), _BATCH_CALLS, strict=False):
        selections = [
            ("select_destinations", {"instances": [name], "resources": next(flavors)}) for name in names
        ]
        releases = [("release", {"instances": [name]}) for name in names]
        for calls in (selections, releases):
            chunks = batched(calls, calls_per_message, strict=False)
            batches.append([create_delivery(*chunk, message_id=f"{random.random()}") for chunk in chunks])
    return batches


async def serve_batches(workers, batches):
    for index, deliveries in enumerate(batches):
        messages = [parse_delivery(delivery) for delivery in deliveries]
        while calls := [call for message in messages for call in message.get_pending_calls()]:
            await workers[index // 2 % len(workers)].processor.process_batch(calls)
        for message in messages:
            assert b'"error"' not in (reply := message.encode_reply()), reply
            message.close()


async def run_benchmark(redis, args):
    reports = workload.generate_fleet(args.hosts, instances_per_host=10, gpu_share=0.02)
    service = workload.build_in_memory_service(reports)
    service.engine.set_external_config({"scheduler": {"host_down_after_s": 86_400}})
    random, profile = Random(2), cProfile.Profile()
    async with AsyncExitStack() as exit_stack:
        stores = [await exit_stack.enter_async_context(open_store(redis.url, "bench")) for _ in range(2)]
        position = (await stores[0].read_feed()).position
        await stores[0].replace_state(position, service.fleet.records, service.fleet.counters, None)
        del reports, service
        workers = [BrokerlessWorker(store, Engine(seed=1)) for store in stores]
        with pause_gc():
            started_s = time.process_time()
            await load_mirror(workers[0].mirror)
            load_s = time.process_time() - started_s
            await load_mirror(workers[1].mirror)
        gc.freeze()
        print(f"{'':<32}{'workers, us a pair':>20}{'Redis, us a pair':>20}")
        for worker_count in (1, 2):
            for calls_per_message in (128, 1):
                batches = build_batches(args.pairs, calls_per_message, random)
                time.sleep(
                    2.1 if worker_count == 1 else 0
                )  # Until the worker takes itself for the only writer.
                started_s, redis_started_s = time.process_time(), read_redis_cpu_s(redis)
                if args.profile:
                    profile.enable()
                await serve_batches(workers[:worker_count], batches)
                profile.disable()
                costs_s = time.process_time() - started_s, read_redis_cpu_s(redis) - redis_started_s
                title = f"{worker_count} worker(s), {calls_per_message} a message"
                print(f"{title:<32}" + "".join(f"{1e6 * cost_s / args.pairs:>20.1f}" for cost_s in costs_s))
        print(f"{'loading a mirror, s':<32}{load_s:>20.2f}")
    if args.profile:
        profile.dump_stats(args.profile)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=10_000)
    parser.add_argument("--pairs", type=int, default=10_240)
    parser.add_argument("--profile", type=Path, metavar="FILE", help="write a cProfile of the calls here")
    args = parser.parse_args()
    compile_functions()
    with Redis(SHIPPED_CONFIG) as redis:
        uvloop.run(run_benchmark(redis, args))


if __name__ == "__main__":
    main()
