"""Starts the workers, the load and the faults, and prints what happens."""

import asyncio
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from random import Random

import psutil

import steelyard
from tests.soak import fleet
from tests.soak.agents import SimulatedAgent
from tests.soak.faults import FaultInjector
from tests.soak.invariant_checker import InvariantChecker
from tests.soak.load import LoadGenerator
from tests.soak.preemption import PreemptionLoad
from tests.soak.rpc import RetryingClient
from tests.support import Broker, Stack
from tests.support.power_loss import PowerLossRedis

_WORKER_COUNT = 3
_CLIENT_COUNT = 4
_FAST_CALLER_COUNT, _SLOW_CALLER_COUNT = 250, 250
_AUDITOR_COUNT, _PREEMPTION_CALLER_COUNT = 8, 24
_ROW_COUNT = 20
_RECOVERY_TIMEOUT_S = 90
# A worker's caches are full by half of this many calls. After that its memory may fluctuate, but not grow.
_MIN_CALLS_FOR_LEAK_CHECK, _MAX_MEMORY_GROWTH = 1_000_000, 1.25
_MODULE_DIRECTORY = Path(__file__).parent
_ROW_FORMAT = "{:>7} {:>10} {:>6} {:>9} {:>11} {:>10} {:>10} {:>9}"


async def run_soak(
    broker: Broker, call_count: int, fault_count: int, seed: int, *, has_overbooking_workers: bool = False
) -> InvariantChecker:
    async with AsyncExitStack() as exit_stack:
        redis = exit_stack.enter_context(PowerLossRedis())
        stack = exit_stack.enter_context(Stack(broker, redis.url))
        for _ in range(_WORKER_COUNT):
            worker = stack.create_worker()
            if has_overbooking_workers:
                worker.command = [
                    sys.executable,
                    "-P",
                    str(_MODULE_DIRECTORY / "overbooking_worker.py"),
                    "worker",
                ]
            worker.spawn_process()
        for worker in stack.workers:
            worker.wait_until_ready()
        run = SoakRun(stack, redis, Random(seed))
        clients = [
            RetryingClient(
                await exit_stack.enter_async_context(steelyard.connect(stack.amqp_url)), run.checker
            )
            for _ in range(_CLIENT_COUNT)
        ]
        try:
            await run.run_workload(clients, call_count, fault_count)
        except* TimeoutError:
            run.checker.record_violation(
                "service did not recover", f"no response for {_RECOVERY_TIMEOUT_S} s"
            )
        run.summarize_results()
        return run.checker


def has_memory_growth(memory_samples: Sequence[float]) -> bool:
    return max(memory_samples) > _MAX_MEMORY_GROWTH * max(memory_samples[: len(memory_samples) // 2])


class SoakRun:
    def __init__(self, stack: Stack, redis: PowerLossRedis, rng: Random) -> None:
        self.checker = InvariantChecker()
        self._stack, self._redis, self._rng = stack, redis, rng
        self._start_time = time.monotonic()
        self._fault_counts: Counter[str] = Counter()
        self._max_recovery_s: dict[str, float] = {}
        self._worker_mib: list[float] = []

    async def run_workload(
        self, clients: Sequence[RetryingClient], call_count: int, fault_count: int
    ) -> None:
        client = clients[0]
        agents = {host: SimulatedAgent(client, host, self._create_rng()) for host in fleet.HOSTS}
        load = LoadGenerator(agents)
        await load.set_config(client, 1)
        await asyncio.gather(*(agent.send_current_report() for agent in agents.values()))
        await client.call_method("create_reservation", fleet.RESERVATION)
        print(
            _ROW_FORMAT.format(
                "seconds",
                "calls",
                "faults",
                "refused",
                "unavailable",
                "violations",
                "worker MiB",
                "Redis MiB",
            )
        )
        async with asyncio.timeout(None) as timeout, asyncio.TaskGroup() as tasks:
            callers = [load.run_fast_caller] * _FAST_CALLER_COUNT + [
                load.run_slow_caller
            ] * _SLOW_CALLER_COUNT
            for index, run_caller in enumerate(callers):
                tasks.create_task(run_caller(clients[index % len(clients)], self._create_rng()))
            for agent in agents.values():
                tasks.create_task(agent.run_until_stopped(lambda: load.is_stopping))
            preemption_load = PreemptionLoad(lambda: load.is_stopping)
            for index in range(_PREEMPTION_CALLER_COUNT):
                tasks.create_task(
                    preemption_load.run_caller(clients[index % len(clients)], self._create_rng())
                )
            for _ in range(_AUDITOR_COUNT):
                tasks.create_task(load.run_auditor(client, self._create_rng()))
            tasks.create_task(load.run_operator(client, self._create_rng()))
            plan = FaultInjector(self._stack, self._redis, self._create_rng()).build_plan(fault_count)
            step_count = fault_count or _ROW_COUNT
            for step in range(step_count):
                await self._wait_for_calls(call_count * (step + 0.5) / step_count)
                if plan:
                    await self._inject_fault(plan[step], client)
                if (step + 1) % max(step_count // _ROW_COUNT, 1) == 0:
                    self._print_row()
            await self._wait_for_calls(call_count)
            load.is_stopping = True
            timeout.reschedule(asyncio.get_running_loop().time() + _RECOVERY_TIMEOUT_S)
        async with asyncio.timeout(_RECOVERY_TIMEOUT_S):
            await asyncio.gather(*(agent.send_current_report() for agent in agents.values()))
            self.checker.check_final_claims(await client.list_claims())
        self._print_row()

    def summarize_results(self) -> None:
        checker = self.checker
        for index, worker in enumerate(self._stack.workers):
            if not worker.is_running or "Traceback" in worker.log:
                checker.record_violation("worker crashed", f"worker {index}: {worker.log[-1_500:]}")
        if checker.call_count >= _MIN_CALLS_FOR_LEAK_CHECK and has_memory_growth(self._worker_mib):
            checker.record_violation("memory grew", f"to {max(self._worker_mib):,.0f} MiB")
        print(f"\n{'fault':<28} {'times':>5}  slowest response after it")
        for name, fault_count in sorted(self._fault_counts.items()):
            print(f"{name:<28} {fault_count:>5}  {self._max_recovery_s[name]:.1f} s")
        print(
            f"\n{checker.call_count:,} calls: "
            + ", ".join(
                f"{outcome_count:,} {outcome}" for outcome, outcome_count in checker.outcomes.most_common()
            )
        )
        print(
            "Steps: " + ", ".join(f"{count:,} {step}" for step, count in sorted(checker.step_counts.items()))
        )
        print(*checker.examples, f"Violations: {dict(checker.violations) or 'none'}", sep="\n")

    def _create_rng(self) -> Random:
        return Random(self._rng.random())

    async def _wait_for_calls(self, call_count: float) -> None:
        success_count, last_success_time = 0, time.monotonic()
        while self.checker.call_count < call_count:
            if self.checker.outcomes["ok"] > success_count:
                success_count, last_success_time = self.checker.outcomes["ok"], time.monotonic()
            elif time.monotonic() - last_success_time > _RECOVERY_TIMEOUT_S:
                raise TimeoutError
            await asyncio.sleep(0.02)

    async def _inject_fault(self, fault: Callable[[], None], client: RetryingClient) -> None:
        await asyncio.to_thread(fault)
        name, fault_end_time = fault.__name__.replace("_", " "), time.monotonic()
        async with asyncio.timeout(_RECOVERY_TIMEOUT_S):
            expected_claims = self.checker.get_active_claims()
            self.checker.check_lost_claims(expected_claims, await client.list_claims())
        self._fault_counts[name] += 1
        self._max_recovery_s[name] = max(self._max_recovery_s.get(name, 0), time.monotonic() - fault_end_time)

    def _print_row(self) -> None:
        checker = self.checker
        self._worker_mib.append(psutil.Process(self._stack.workers[0].pid).memory_info().rss / 2**20)
        values = (
            time.monotonic() - self._start_time,
            checker.call_count,
            self._fault_counts.total(),
            checker.outcomes["NoValidHost"],
            checker.outcomes["Unavailable"],
            checker.violations.total(),
            self._worker_mib[-1],
            self._redis.execute_command("INFO")["used_memory"] / 2**20,
        )
        print(_ROW_FORMAT.format(*(f"{value:,.0f}" for value in values)), flush=True)
