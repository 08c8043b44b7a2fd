"""Time nova-scheduler and its replacement back to back, through Nova's client, with the Placement claim.

    tests/nova_integration/with-nova python -m tests.benchmarks.nova_speed [--hosts 1000 10000] [--pinned]

For each size it makes one stack of identical empty hosts. Each caller waits for each response before its
next call. A scheduler's rate is its best run, and counts only calls whose claim is found in Placement.
With --pinned, each host has two NUMA cells, NUMATopologyFilter is enabled, and guests have dedicated CPUs.
"""

import argparse
import json
import logging
import multiprocessing
import os
import tempfile
import time
import uuid
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tests.benchmarks import nova_peer as peer
from tests.benchmarks.nova_schedulers import (
    execute_sql,
    run_nova_scheduler,
    run_stack,
    run_steelyard_scheduler,
    wait_until_idle,
)

# nova-scheduler's two workers are saturated by four callers.
CALLER_COUNTS = {"nova": (1, 2, 4, 8), "steelyard": (1, 4, 8, 32)}
MAX_CALLS_PER_S = 400
PINNED_SETTINGS = [
    "filter_scheduler.enabled_filters=ComputeFilter,ComputeCapabilitiesFilter,ImagePropertiesFilter,"
    "ServerGroupAntiAffinityFilter,ServerGroupAffinityFilter,NUMATopologyFilter",
    # Otherwise Nova queries Placement twice for each request.
    "workarounds.disable_fallback_pcpu_query=true",
]
DEDICATED_CPUS_PER_CELL = 48


class PinnedClient(peer.NovaClient):
    def build_request(self) -> tuple[Any, list[str]]:
        return super().build_request(extra_specs={"hw:cpu_policy": "dedicated"})


def add_numa_topologies(stack: peer.Stack) -> None:
    cells = [peer.build_numa_cell(cell_id, 32, DEDICATED_CPUS_PER_CELL) for cell_id in range(2)]
    topology = peer.import_nova_objects().NUMATopology(cells=cells)
    execute_sql(stack, "UPDATE nova_cell1.compute_nodes SET numa_topology = %s", topology._to_json())
    statement = """
        INSERT INTO placement.inventories
            (resource_provider_id, resource_class_id, total, max_unit, reserved, min_unit, step_size,
            allocation_ratio)
        SELECT p.id, c.id, %s, %s, 0, 1, 1, 1
        FROM placement.resource_providers p, placement.resource_classes c WHERE c.name = 'PCPU'
    """
    execute_sql(stack, statement, *[2 * DEDICATED_CPUS_PER_CELL] * 2)


def run_load(
    stack: peer.Stack, client: peer.NovaClient, name: str, caller_count: int, seconds: float
) -> dict[str, Any]:
    def send_request(request: tuple[Any, list[str]]) -> tuple[str, float] | str | None:
        sent_at = time.perf_counter()
        if sent_at > deadline:
            return None
        try:
            client.select_destinations(*request)
        except Exception as error:
            return type(error).__name__
        return request[1][0], time.perf_counter() - sent_at

    max_calls_per_s = MAX_CALLS_PER_S if name == "steelyard" else MAX_CALLS_PER_S // 10
    requests = [client.build_request() for _ in range(int(seconds * max_calls_per_s))]
    services = (name, "placement", "mariadb", "rabbitmq")
    cpu_before = [peer.get_cpu_seconds(stack.root, service) for service in services]
    started = time.perf_counter()
    deadline = started + seconds
    with ThreadPoolExecutor(caller_count) as pool:
        outcomes = list(pool.map(send_request, requests))
    elapsed = time.perf_counter() - started
    cpu = [
        peer.get_cpu_seconds(stack.root, service_name) - initial_cpu_s
        for service_name, initial_cpu_s in zip(services, cpu_before, strict=True)
    ]
    claimed_instances = {
        consumer for (consumer,) in execute_sql(stack, "SELECT consumer_id FROM placement.allocations")
    }
    latency_by_instance = dict(outcome for outcome in outcomes if isinstance(outcome, tuple))
    latencies = sorted(
        latency for instance, latency in latency_by_instance.items() if instance in claimed_instances
    )
    memory = [process.memory_full_info() for process in peer.get_process_tree(stack.root, name)]
    return {
        "callers": caller_count,
        "decisions": len(latencies),
        "decisions_per_s": round(len(latencies) / elapsed, 2),
        "p50_ms": peer.compute_percentile_ms(latencies, 0.50),
        "p99_ms": peer.compute_percentile_ms(latencies, 0.99),
        "errors": dict(Counter(outcome for outcome in outcomes if isinstance(outcome, str))),
        "answers_without_claim": len(latency_by_instance) - len(latencies),
        "cpu_ms_per_decision": {
            service: round(1000 * used / max(len(latencies), 1), 1)
            for service, used in zip(("scheduler", *services[1:]), cpu, strict=True)
        },
        "rss_mib": round(sum(memory_info.rss for memory_info in memory) / 2**20),
        "pss_mib": round(sum(memory_info.pss for memory_info in memory) / 2**20),
        "load_1m": round(os.getloadavg()[0], 2),
    }


def measure_scheduler(
    stack: peer.Stack, client: peer.NovaClient, name: str, seconds: float
) -> dict[str, Any]:
    with ThreadPoolExecutor(stack.workers) as warmup_pool:
        list(
            warmup_pool.map(
                lambda _: client.select_destinations(*client.build_request()), range(2 * stack.workers)
            )
        )
    runs = [run_load(stack, client, name, caller_count, seconds) for caller_count in CALLER_COUNTS[name]]
    best_run = max(runs, key=lambda run_result: run_result["decisions_per_s"])
    summary = {key: best_run[key] for key in ("decisions_per_s", "callers", "rss_mib", "pss_mib")}
    return {**summary, "lone_p50_ms": runs[0]["p50_ms"], "lone_p99_ms": runs[0]["p99_ms"], "runs": runs}


def report_instances(stack: peer.Stack, client: peer.NovaClient) -> None:
    """Until a host has reported, Nova queries the database for it on every request, which would be unfair.

    It takes a report of more than one instance as the whole list. These weigh nothing.
    """
    objects = client.objects
    for host in stack.host_names:
        instance_list = objects.InstanceList(
            objects=[objects.Instance(uuid=str(uuid.uuid4())) for _ in range(2)]
        )
        client.api.update_instance_info(client.create_context(), host, instance_list)


def compare_schedulers(
    host_count: int, seconds: float, settings: list[str], is_pinned: bool
) -> dict[str, Any]:
    with (
        tempfile.TemporaryDirectory() as directory,
        run_stack(Path(directory), host_count, [*PINNED_SETTINGS * is_pinned, *settings]) as stack,
    ):
        client = (PinnedClient if is_pinned else peer.NovaClient)(stack)
        if is_pinned:
            add_numa_topologies(stack)
        with run_nova_scheduler(stack):
            report_instances(stack, client)
            wait_until_idle(stack, "nova")
            nova_result = measure_scheduler(stack, client, "nova", seconds)
        for table in ("allocations", "consumers"):
            execute_sql(stack, f"DELETE FROM placement.{table}")
        started = time.perf_counter()
        with run_steelyard_scheduler(stack):
            start_s = round(time.perf_counter() - started, 1)
            steelyard_result = {**measure_scheduler(stack, client, "steelyard", seconds), "start_s": start_s}
        # Nova's client logs errors when the broker stops.
        logging.disable()
    ratio = round(steelyard_result["decisions_per_s"] / nova_result["decisions_per_s"], 1)
    return {"hosts": host_count, "nova": nova_result, "steelyard": steelyard_result, "ratio": ratio}


def print_result(result: dict[str, Any]) -> None:
    for name in CALLER_COUNTS:
        scheduler_result = result[name]
        failure_count = sum(
            sum(run_result["errors"].values()) + run_result["answers_without_claim"]
            for run_result in scheduler_result["runs"]
        )
        print(
            f"{result['hosts']:>7,} hosts  {name:<9}"
            f" {scheduler_result['decisions_per_s']:>7.2f}/s ({scheduler_result['callers']} callers)"
            f"  lone p50 {scheduler_result['lone_p50_ms']} ms, p99 {scheduler_result['lone_p99_ms']} ms"
            f"  RSS {scheduler_result['rss_mib']} MiB, PSS {scheduler_result['pss_mib']} MiB  failed "
            f"{failure_count}"
        )
    nova_rates = {run["callers"]: run["decisions_per_s"] for run in result["nova"]["runs"]}
    equal_caller_ratios = ", ".join(
        f"{run['decisions_per_s'] / nova_rates[run['callers']]:.1f} with {run['callers']}"
        for run in result["steelyard"]["runs"]
        if nova_rates.get(run["callers"])
    )
    print(
        f"{result['hosts']:>7,} hosts  {result['ratio']} times Nova's best throughput"
        f" ({result['steelyard']['callers']} callers against {result['nova']['callers']});"
        f" with equal callers: {equal_caller_ratios}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--hosts", type=peer.parse_positive_int, nargs="+", default=[1_000, 10_000])
    parser.add_argument("--seconds", type=peer.parse_positive_int, default=8, help="the length of each run")
    parser.add_argument(
        "--set", action="append", default=[], metavar="SECTION.KEY=VALUE", help="for nova.conf"
    )
    parser.add_argument("--pinned", action="store_true", help="request dedicated CPUs on NUMA hosts")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every run's figures here")
    args = parser.parse_args()
    results = []
    for host_count in args.hosts:
        # Nova's client reads its config once in a process.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
            results.append(
                executor.submit(compare_schedulers, host_count, args.seconds, args.set, args.pinned).result()
            )
        print_result(results[-1])
    if args.json:
        args.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
