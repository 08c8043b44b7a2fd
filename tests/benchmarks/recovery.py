"""Seconds from a server's recovery to the first placement: python -m tests.benchmarks.recovery

The fleet is half full, and its agents keep reporting. A server has recovered when it accepts a new
connection; for FLUSHALL that is at once.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from random import Random

import steelyard
from steelyard.client.blocking import BlockingClient
from tests.benchmarks import agent_load, workload
from tests.support import Process, RabbitMQ, Redis, Stack
from tests.support.redis import SHIPPED_CONFIG

_DOWNTIME_S = 5
# Lets every worker, and the agents' backlog, catch up before the next fault.
_COOLDOWN_S = 10


def crash_and_restart(server: Process) -> None:
    server.kill()
    time.sleep(_DOWNTIME_S)
    server.start()


def time_first_placement(client: BlockingClient, instance: str) -> float:
    started = time.monotonic()
    while True:
        with suppress(steelyard.Unavailable):
            client.select_destinations(instances=(instance,), resources=workload.FLAVORS[0])
            return time.monotonic() - started
        time.sleep(0.02)


def measure_recovery(
    client: BlockingClient, faults: dict[str, Callable[[], object]], repeat_count: int
) -> None:
    instance_ids, instance_count = workload.generate_instance_ids(Random(7)), client.get_status().instances
    print(f"{instance_count:,} instances\n{'':<16}{'median s':>10}{'worst s':>10}", flush=True)
    for title, inject_fault in faults.items():
        durations = []
        for _ in range(repeat_count):
            inject_fault()
            durations.append(time_first_placement(client, next(instance_ids)))
            time.sleep(_COOLDOWN_S)
            instance_count += 1
            if client.get_status().instances != instance_count:
                raise RuntimeError(f"instances were lost or doubled by: {title}")
        print(f"{title:<16}{statistics.median(durations):>10.2f}{max(durations):>10.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=10_000)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with RabbitMQ() as broker, Redis(SHIPPED_CONFIG) as redis, Stack(broker, redis.url) as stack:
        stack.start_workers(args.workers)
        faults = {
            "Redis restart": lambda: crash_and_restart(redis),
            "FLUSHALL": lambda: redis.execute_command("FLUSHALL"),
            "broker restart": lambda: crash_and_restart(broker),
        }
        with agent_load.run_agents(stack.amqp_url, args.hosts), steelyard.blocking(stack.amqp_url) as client:
            measure_recovery(client, faults, args.rounds)


if __name__ == "__main__":
    main()
