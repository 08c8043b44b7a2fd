"""Times the planning commands on a large fleet, from a file and live: python -m tests.benchmarks.planning"""

import argparse
import asyncio
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from itertools import batched
from pathlib import Path

from msgspec.structs import asdict

import steelyard
from steelyard.formats.fleet_file import dump_fleet_json, read_fleet
from steelyard.messages.fleet_file import FleetFile, FleetHost
from steelyard.planning.move_planner import MoveOptions
from steelyard.planning.rebalance import RebalanceOptions, plan_rebalance
from steelyard.planning.snapshot import Snapshot
from tests.benchmarks.workload import FLAVORS, generate_fleet
from tests.support import RabbitMQ, Redis, Stack

CONFIG = {
    "flavors": [{"name": f"size-{number}", "resources": size} for number, size in enumerate(FLAVORS)],
    # No agent sends heartbeats.
    "scheduler": {"host_down_after_s": 86_400},
}


def time_commands(fleet_file: FleetFile, target_options: list[str], title_pattern: str) -> None:
    host_names = [host.name for host in fleet_file.hosts]
    commands = {
        "capacity": ["capacity"],
        "drain a rack": ["drain", "--rack", fleet_file.hosts[0].rack],
        "drain 100 hosts": ["drain", *host_names[:100]],
        "rebalance": ["rebalance"],
        "rebalance --goal empty": ["rebalance", "--goal", "empty", "--moves", "100"],
        "failover by rack": ["failover", "--by", "rack"],
        "failover by host": ["failover"],
        "forecast": ["forecast", "--growth", "3%/month", "--months", "6"],
        "simulate 10,000": ["simulate", "--arrivals", "10000"],
    }
    for title, arguments in commands.items():
        if not re.search(title_pattern, title):
            continue
        started, cpu_before = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run(
            [sys.executable, "-m", "steelyard", *arguments, *target_options],
            check=True,
            stdout=subprocess.DEVNULL,
        )
        cpu_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(cpu_before[:2])
        print(
            f"  {title:24}{time.perf_counter() - started:6.1f} s, {cpu_seconds:5.1f} s of the command's CPU",
            flush=True,
        )


def measure_consolidation(path: Path) -> None:
    for max_moves in (50, 10_000):
        started, snapshot = time.process_time(), Snapshot.from_file(read_fleet(path))
        plan = plan_rebalance(snapshot, "empty", RebalanceOptions(max_moves), MoveOptions())
        print(
            f"--moves {max_moves}: {len(plan.emptied)} of {plan.before.hosts_in_use} hosts emptied "
            f"in {len(plan.moves)} moves, {time.process_time() - started:.1f} s of CPU"
        )


async def report_fleet(amqp_url: str, fleet_file: FleetFile) -> None:
    async with steelyard.connect(amqp_url, timeout=120) as client:
        await client.set_config(config=fleet_file.config)
        for batch in batched(fleet_file.hosts, 100, strict=False):
            await asyncio.gather(*(client.send("report_host", host) for host in batch))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=10_000)
    parser.add_argument("--only", choices=["file", "live"])
    parser.add_argument("--commands", default="", metavar="REGEX", help="time only the matching commands")
    parser.add_argument("--snapshot", type=Path, metavar="FILE", help="instead, consolidate this fleet file")
    options = parser.parse_args()
    if options.snapshot:
        measure_consolidation(options.snapshot)
        return
    reports = generate_fleet(options.hosts, instances_per_host=20)
    fleet_file = FleetFile(CONFIG, tuple(FleetHost(**asdict(host)) for host in reports))
    instance_count = sum(len(host.instances or ()) for host in reports)
    print(
        f"{len(reports):,} hosts, {instance_count:,} instances, {len(FLAVORS)} flavors, "
        f"{os.cpu_count()} cores"
    )
    if options.only != "live":
        print("From a JSON fleet file")
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "fleet.json")
            path.write_text(dump_fleet_json(fleet_file))
            time_commands(fleet_file, ["--fleet", str(path)], options.commands)
    if options.only != "file":
        print("Live, with one worker")
        with RabbitMQ() as broker, Redis() as redis, Stack(broker, redis.url) as stack:
            stack.start_workers()
            asyncio.run(report_fleet(stack.amqp_url, fleet_file))
            time_commands(fleet_file, ["--amqp-url", stack.amqp_url], options.commands)


if __name__ == "__main__":
    main()
