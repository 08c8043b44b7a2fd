"""The CPU time of a preempting decision, and of an ordinary one with and without quotas and reservations."""

import argparse
import statistics
import time
from itertools import count
from random import Random

from steelyard.engine.api import Engine
from steelyard.messages.codec import convert_value
from steelyard.messages.methods import METHODS
from steelyard.util.jit import compile_functions

_INSTANCE_IDS = map("instance-{}".format, count())
_SIZES = [{"VCPU": cpus, "MEMORY_MB": 4096 * cpus} for cpus in (1, 2, 4, 8)]
_INSTANCES_PER_HOST, _PROJECT_COUNT = 20, 1_000


def execute_call(engine: Engine, method: str, **params: object) -> tuple[object, float]:
    """Return the result, and the CPU time in microseconds."""
    request, started_at = convert_value(params, METHODS[method].params), time.thread_time()
    return engine.execute(method, request), (time.thread_time() - started_at) * 1e6


def build_engine(sizes_by_host: list[list[dict]]) -> Engine:
    """Return an engine whose hosts each have exactly the sum of their sizes."""
    engine = Engine(seed=1)
    engine.advance_time(1.0)
    for index, sizes in enumerate(sizes_by_host):
        inventory = {name: {"total": sum(size[name] for size in sizes)} for name in _SIZES[0]}
        execute_call(engine, "report_host", name=f"h{index}", inventory=inventory)
    return engine


def measure_preemption(sizes_by_host: list[list[dict]], rng: Random) -> None:
    """Half of the instances are preemptible, with three priorities. Victims are released at once."""
    engine = build_engine(sizes_by_host)
    for index, sizes in enumerate(sizes_by_host):
        for size in sizes:
            request = {"resources": size, "preemptible": rng.random() < 0.5, "priority": rng.randrange(3)}
            execute_call(
                engine,
                "select_destinations",
                instances=[next(_INSTANCE_IDS)],
                force_hosts=[f"h{index}"],
                **request,
            )
    durations_us = []
    for _ in range(1_000):
        response, duration_us = execute_call(
            engine,
            "select_destinations",
            instances=[next(_INSTANCE_IDS)],
            resources=rng.choice(_SIZES),
            preempt=True,
        )
        if victims := response.selections[0].preempted:
            durations_us.append(duration_us)
            execute_call(engine, "release", instances=victims)
    percentiles = statistics.quantiles(durations_us[1:], n=100)
    print(
        f"{len(durations_us):,} preempting decisions: median {percentiles[49]:,.0f} µs, "
        f"99th percentile {percentiles[98]:,.0f} µs, the first {durations_us[0]:,.0f} µs"
    )


def measure_overhead(sizes_by_host: list[list[dict]], rng: Random) -> None:
    plain, configured = (build_engine(sizes_by_host) for _ in range(2))
    projects = [f"project-{index}" for index in range(_PROJECT_COUNT)]
    limits = {"VCPU": 10**6, "MEMORY_MB": 10**9, "instances": 10**6}
    execute_call(
        configured,
        "set_config",
        config={"quotas": [{"project": name, "limits": limits} for name in projects]},
    )
    for name in projects:
        execute_call(configured, "create_reservation", name=name, project=name, count=2, resources=_SIZES[1])
    durations_us: dict[Engine, list[float]] = {plain: [], configured: []}
    for _ in range(60):
        requests = [{"resources": rng.choice(_SIZES), "project": rng.choice(projects)} for _ in range(500)]
        for engine, durations in durations_us.items():
            names = [next(_INSTANCE_IDS) for _ in requests]
            for name, request in zip(names, requests, strict=True):
                durations.append(execute_call(engine, "select_destinations", instances=[name], **request)[1])
            execute_call(engine, "release", instances=names)
    plain_us, configured_us = (
        statistics.median(durations[len(durations) // 2 :]) for durations in durations_us.values()
    )
    print(
        f"An ordinary decision: {plain_us:.0f} µs; with {_PROJECT_COUNT:,} quotas and reservations "
        f"{configured_us:.0f} µs, {configured_us / plain_us - 1:+.0%}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=10_000)
    rng = Random(1)
    sizes_by_host = [rng.choices(_SIZES, k=_INSTANCES_PER_HOST) for _ in range(parser.parse_args().hosts)]
    compile_functions()
    measure_overhead(sizes_by_host, rng)
    measure_preemption(sizes_by_host, rng)


if __name__ == "__main__":
    main()
