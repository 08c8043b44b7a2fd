"""Steelyard's own processes, on a vhost and key prefix that nothing else uses."""

import json
import secrets
import subprocess
import sys
from collections.abc import Mapping
from functools import cache
from typing import Any, Self

from tests.support.process import Process
from tests.support.rabbitmq import Broker


@cache
def _fill_kernel_cache() -> None:
    """Compile the ranking kernel once, so that concurrent workers do not each do so while they start."""
    source = "import steelyard.engine.api, steelyard.util.jit as jit; jit.compile_functions()"
    subprocess.run([sys.executable, "-c", source], check=True)


class Worker(Process):
    """`steelyard worker ARGUMENTS`, ready once it has logged so."""

    def __init__(self, env: Mapping[str, str], *arguments: str) -> None:
        super().__init__([sys.executable, "-m", "steelyard", "worker", *arguments], env)
        self._previous_ready_count = 0

    def get_log_events(self, event_name: str) -> list[dict[str, Any]]:
        """The log's records of this event, of every run so far."""
        complete_lines = self.log.split("\n")[:-1]
        records = (json.loads(line) for line in complete_lines if line.startswith("{"))
        return [record for record in records if record.get("event") == event_name]

    def spawn_process(self) -> Self:
        _fill_kernel_cache()
        if not self.is_running:
            self._previous_ready_count = len(self.get_log_events("ready"))
        return super().spawn_process()

    def is_ready(self) -> bool:
        return len(self.get_log_events("ready")) > self._previous_ready_count


class Stack:
    """An empty fleet. `env` points a Steelyard process at it."""

    def __init__(self, broker: Broker, redis_url: str) -> None:
        self.broker = broker
        self.vhost = broker.add_vhost()
        self.amqp_url = broker.build_url(self.vhost)
        self.redis_url = redis_url
        self.prefix = f"test-{secrets.token_hex(4)}"
        self.workers: list[Worker] = []

    @property
    def env(self) -> dict[str, str]:
        return {
            "STEELYARD_AMQP_URL": self.amqp_url,
            "STEELYARD_REDIS_URL": self.redis_url,
            "STEELYARD_REDIS_PREFIX": self.prefix,
        }

    def create_worker(self, *arguments: str, env: Mapping[str, str] | None = None) -> Worker:
        """A worker that is not yet started, and that ends with the stack."""
        worker = Worker({**self.env, **(env or {})}, *arguments)
        self.workers.append(worker)
        return worker

    def start_workers(self, count: int = 1, env: Mapping[str, str] | None = None) -> list[Worker]:
        workers = [self.create_worker(env=env).spawn_process() for _ in range(count)]
        return [worker.wait_until_ready() for worker in workers]

    def close(self) -> None:
        for worker in self.workers:
            worker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
