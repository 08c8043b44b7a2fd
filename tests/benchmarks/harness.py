"""A private fleet for benchmarks, and the metrics and CPU time of its processes."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from urllib.request import ProxyHandler, build_opener

import psutil

from tests.support import RabbitMQ, Redis, Stack, Worker
from tests.support.process import allocate_port, build_python_path
from tests.support.redis import SHIPPED_CONFIG


@dataclass
class BenchmarkHarness:
    broker: RabbitMQ
    redis: Redis
    stack: Stack
    # The metrics port of each worker.
    workers: dict[Worker, int] = field(default_factory=dict)

    @property
    def url(self) -> str:
        return self.stack.amqp_url

    def scale_workers(self, worker_count: int, module: str = "steelyard") -> None:
        """Start or stop workers until there are `worker_count`."""
        while len(self.workers) > worker_count:
            self.workers.popitem()[0].stop()
        while len(self.workers) < worker_count:
            port = allocate_port()
            worker = self.stack.create_worker("--metrics-port", str(port), env=build_python_path())
            worker.command[2] = module
            self.workers[worker.spawn_process()] = port
        for worker in self.workers:
            worker.wait_until_ready()

    def wait_for_writer_detection(self) -> None:
        """A worker takes a few seconds to detect that it is the only writer."""
        time.sleep(2.5)

    def sum_metrics(self, pattern: str) -> float:
        """The sum, over all workers, of the metrics whose line starts with `pattern`."""
        opener = build_opener(ProxyHandler({}))
        pages = (
            opener.open(f"http://127.0.0.1:{port}/metrics").read().decode() for port in self.workers.values()
        )
        return sum(
            float(value)
            for page in pages
            for value in re.findall(rf"^steelyard_{pattern}.* (\S+)$", page, re.M)
        )

    def get_cpu_seconds(self) -> dict[str, float]:
        def sum_cpu_seconds(*pids: int) -> float:
            return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids)

        worker_seconds = sum_cpu_seconds(*(worker.pid for worker in self.workers))
        return {
            "worker": worker_seconds,
            "broker": sum_cpu_seconds(self.broker.pid),
            "redis": sum_cpu_seconds(self.redis.pid),
        }


@contextmanager
def start_harness(worker_count: int = 1) -> Iterator[BenchmarkHarness]:
    with RabbitMQ() as broker, Redis(SHIPPED_CONFIG) as redis, Stack(broker, redis.url) as stack:
        harness = BenchmarkHarness(broker, redis, stack)
        harness.scale_workers(worker_count)
        yield harness
