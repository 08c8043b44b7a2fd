"""Each method injects a fault, then restarts what a supervisor would. They block, so run them in a thread."""

import itertools
import os
import time
from collections.abc import Callable
from random import Random

from tests.support import RabbitMQ, Stack, Worker
from tests.support.power_loss import PowerLossRedis

_AOF_TRUNCATION_BYTES = 500_000


class FaultInjector:
    def __init__(self, stack: Stack, redis: PowerLossRedis, rng: Random) -> None:
        self._stack, self._redis, self._rng = stack, redis, rng

    def build_plan(self, fault_count: int) -> list[Callable[[], None]]:
        """A plan of seven or fewer leaves the broker's other virtual hosts alone."""
        fast_faults = [
            self.kill_worker,
            self.cut_power,
            self.pause_worker,
            self.flush_redis,
            self.drop_broker_connections,
            self.drop_redis_connections,
            self.stop_worker,
        ]
        other_faults = [self.fill_redis, self.restart_redis, self.truncate_redis_log, self.raise_broker_alarm]
        fault_cycle = [
            *fast_faults,
            *other_faults,
            *fast_faults,
            self.restart_broker,
            *fast_faults,
            self.kill_worker,
            self.fill_redis,
        ]
        plan = list(itertools.islice(itertools.cycle(fault_cycle), fault_count))
        self._rng.shuffle(plan)
        return plan

    def kill_worker(self) -> None:
        worker = self._choose_restartable_worker()
        worker.kill()
        worker.start()

    def stop_worker(self) -> None:
        self._choose_restartable_worker().restart()

    def pause_worker(self) -> None:
        worker = self._rng.choice(self._stack.workers)
        worker.suspend_process()
        time.sleep(self._rng.uniform(0.5, 7))
        worker.resume_process()

    def drop_broker_connections(self) -> None:
        self._stack.broker.run_rabbitmqctl("close_all_connections", "--vhost", self._stack.vhost, "soak")

    def raise_broker_alarm(self) -> None:
        for watermark in ("0", "0.4"):
            self._stack.broker.run_rabbitmqctl("set_vm_memory_high_watermark", watermark)

    def restart_broker(self) -> None:
        broker = self._stack.broker
        assert isinstance(broker, RabbitMQ), "only a broker of the soak's own may be restarted"
        broker.kill()
        broker.start()

    def drop_redis_connections(self) -> None:
        self._redis.execute_command("CLIENT", "KILL", "TYPE", "normal")

    def flush_redis(self) -> None:
        self._redis.execute_command("FLUSHALL")

    def fill_redis(self) -> None:
        self._redis.execute_command("CONFIG", "SET", "maxmemory", 1)
        time.sleep(self._rng.uniform(0.2, 4))
        self._redis.execute_command("CONFIG", "SET", "maxmemory", 0)

    def restart_redis(self) -> None:
        self._redis.restart()

    def cut_power(self) -> None:
        """Redis loses its unsynced bytes, and no worker's mirror can restore them before the next calls."""
        paused_worker, *other_workers = self._stack.workers
        paused_worker.suspend_process()
        for worker in other_workers:
            worker.kill()
        self._redis.cut_power()
        self._redis.start()
        for worker in [worker.spawn_process() for worker in other_workers]:
            worker.wait_until_ready()
        time.sleep(1)
        paused_worker.resume_process()

    def truncate_redis_log(self) -> None:
        """As after a disk that ignores fsync: the workers must restore the end of the append-only file."""
        self._redis.kill()
        newest_aof_path = max(self._redis.directory.rglob("*.incr.aof"), key=os.path.getmtime)
        os.truncate(newest_aof_path, max(newest_aof_path.stat().st_size - _AOF_TRUNCATION_BYTES, 0))
        self._redis.start()

    def _choose_restartable_worker(self) -> Worker:
        """The first worker is never restarted, so that its memory usage would show a leak."""
        return self._rng.choice(self._stack.workers[1:])
