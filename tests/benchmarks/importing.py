"""Times `steelyard import` on synthetic OpenStack exports, and loading the fleet file that it prints.

python -m tests.benchmarks.importing --hosts 10000 --servers 200000
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from uuid import UUID

from steelyard.formats.fleet_file import read_fleet

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples/openstack"
Rows = list[dict[str, Any]]


def load_example(name: str) -> Rows:
    rows: Rows = json.loads((EXAMPLES_DIRECTORY / f"{name}.json").read_text())
    return rows


def write_rows(path: Path, rows: Rows) -> None:
    with path.open("w", newline="") as file:
        if path.suffix == ".json":
            json.dump(rows, file, indent=2)
        else:
            writer = csv.DictWriter(file, rows[0], quoting=csv.QUOTE_NONNUMERIC)
            writer.writeheader()
            writer.writerows(rows)


def write_exports(output_directory: Path, host_count: int, server_count: int, suffix: str) -> None:
    """Copies of the example's first host and server, with every column that the real exports have."""
    names_by_uuid = {str(UUID(int=index)): f"cmp-{index:05}" for index in range(host_count)}
    provider, service = load_example("resource-providers")[0], load_example("compute-services")[2]
    server, inventory = load_example("servers")[0], load_example(f"inventories/{provider['uuid']}")
    exports = {
        "providers": [
            provider | {"uuid": uuid, "root_provider_uuid": uuid, "name": f"{name}.example.net"}
            for uuid, name in names_by_uuid.items()
        ],
        "services": [service | {"Host": name} for name in names_by_uuid.values()],
        "aggregates": [
            aggregate | {"Hosts": list(names_by_uuid.values())}
            for aggregate in load_example("aggregates")[2:3]
        ],
        "flavors": load_example("flavors"),
        "servers": [
            server | {"ID": str(UUID(int=index)), "Host": f"cmp-{index % host_count:05}.example.net"}
            for index in range(server_count)
        ],
    }
    for name, rows in (exports | dict.fromkeys(names_by_uuid, inventory)).items():
        write_rows(output_directory / f"{name}{suffix}", rows)


def time_import(export_directory: Path, fleet_path: Path) -> str:
    started = time.perf_counter()
    with fleet_path.open("wb") as file:
        command = [sys.executable, "-m", "steelyard", "import", str(export_directory)]
        process = subprocess.Popen(command, stdout=file, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit("the import failed")
    seconds, cpu_seconds = time.perf_counter() - started, usage.ru_utime + usage.ru_stime
    return f"import {seconds:.1f} s ({cpu_seconds:.1f} s of CPU, {usage.ru_maxrss // 1024} MiB)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=10_000)
    parser.add_argument("--servers", type=int, default=200_000)
    args = parser.parse_args()
    for suffix in (".json", ".csv"):
        with tempfile.TemporaryDirectory() as temp_directory:
            export_directory, fleet_path = Path(temp_directory, "exports"), Path(temp_directory, "fleet")
            export_directory.mkdir()
            write_exports(export_directory, args.hosts, args.servers, suffix)
            import_summary = time_import(export_directory, fleet_path)
            started = time.perf_counter()
            hosts = read_fleet(fleet_path).hosts
            load_seconds = time.perf_counter() - started
        instance_count = sum(len(host.instances or ()) for host in hosts)
        print(
            f"{suffix[1:]}: {len(hosts):,} hosts, {instance_count:,} instances; {import_summary}; load "
            f"{load_seconds:.1f} s"
        )


if __name__ == "__main__":
    main()
