"""A stack with its own Redis, into which a test may inject faults, and a runner for operator commands."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from steelyard.store.connection import open_store
from tests.support import Stack, build_clean_env
from tests.support.process import TIMEOUT_S, build_python_path


class FaultHarness(Stack):
    def __init__(self, broker, redis):
        super().__init__(broker, redis.url)
        self.redis = redis
        self._vhosts = [self.vhost]

    def skip_recovery_window(self):
        """Skip the grace period in which a new store waits to be repaired."""

        async def initialize_store():
            async with self.connect_store() as store:
                await store.read_feed()
                await store.redis.hset(store.build_key("meta"), "closed_until", 0)

        with ThreadPoolExecutor() as executor:
            executor.submit(asyncio.run, initialize_store()).result()
        return self

    def create_faulty_worker(self):
        """A worker, not yet started, that fails where a message tells it to: see fault_injection.py."""
        worker = self.create_worker(env=build_python_path())
        worker.command = [sys.executable, "-m", "tests.faults.fault_injection"]
        return worker

    def create_isolated_worker(self):
        """A worker of the same store on a vhost of its own, so that a test chooses who serves a call."""
        self._vhosts.append(self.broker.add_vhost())
        return self.create_worker(env={"STEELYARD_AMQP_URL": self.broker.build_url(self._vhosts[-1])})

    def connect_store(self):
        return open_store(self.redis_url, self.prefix)

    async def run_cli(self, *arguments, expected_status=0, **env):
        """Run `steelyard`, and return its output."""
        result = await asyncio.to_thread(
            subprocess.run,
            [sys.executable, "-m", "steelyard", *map(str, arguments)],
            env=build_clean_env(self.env | env),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=TIMEOUT_S,
        )
        assert result.returncode == expected_status, result.stdout
        assert "Traceback" not in result.stdout
        return result.stdout

    def close(self):
        logs = [worker.log for worker in self.workers]
        print(*(log[-3000:] for log in logs), sep="\n")  # Shown if a test failed.
        super().close()
        for vhost in self._vhosts:
            self.broker.delete_vhost(vhost)
        assert not any(self.broker.password in log for log in logs)


def get_amqp_url(worker):
    return worker.env["STEELYARD_AMQP_URL"]
