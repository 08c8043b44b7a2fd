"""Times every command that exits by itself, on a live fleet."""

import shlex
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path

from steelyard.cli.errors import EXIT_CODES
from steelyard.messages.reports import HostReport
from tests.support.process import build_clean_env

# `doctor` exits with 1 for a finding, and a plan with NoValidHost's code if an instance is stuck.
_RESULT_EXIT_CODES = {"doctor": 1, "drain": EXIT_CODES["NoValidHost"], "failover": EXIT_CODES["NoValidHost"]}

# In order. `> FILE` keeps the output for a later command.
COMMANDS = (
    "--help",
    "place one --flavor size-2",
    "why one",
    "explain --flavor size-2",
    "place one --move",
    "finish-move one --keep destination",
    "release one",
    "history",
    "hosts show {host}",
    "hosts disable {host}",
    "hosts enable {host}",
    "hosts list",
    "claims",
    "claims --project shop",
    "config show > config.yaml",
    "tag add spare --member {host}",
    "policy add shop --tag spare --strategy prefer --when true",
    "quota set shop VCPU=1000",
    "config history",
    "config rollback --yes",
    "config apply config.yaml --yes",
    "reservation create spare --count 10 --flavor size-2 --project shop",
    "reservation delete spare",
    "audit",
    "call get_status",
    "top",
    "capacity",
    "drain {host} --json > plan.json",
    "apply plan.json --command 'true {{instance}} {{destination}}' --dry-run",
    "drain --rack {rack}",
    "rebalance",
    "failover --by rack",
    "forecast --growth 3%/month --months 2",
    "simulate --arrivals 1000",
    "export fleet.json",
    "capacity --fleet fleet.json",
    "doctor",
    "backup fleet.backup",
    "restore fleet.backup --force",
)


def time_commands(env: Mapping[str, str], directory: Path, host: HostReport) -> dict[str, float]:
    """Return the duration of each command in milliseconds. They run in `directory`."""
    # An installed package has its bytecode cached.
    env, timings = build_clean_env({**env, "PYTHONDONTWRITEBYTECODE": ""}), {}
    for template in COMMANDS:
        command, _, output_name = template.partition(" > ")
        arguments = shlex.split(command.format(host=host.name, rack=host.rack))
        with (directory / (output_name or "output")).open("wb") as output:
            started_at = time.perf_counter()
            result = subprocess.run(
                [sys.executable, "-m", "steelyard", *arguments],
                env=env,
                cwd=directory,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.PIPE,
            )
        timings[f"steelyard {command.format(host='HOST', rack='RACK')}"] = (
            time.perf_counter() - started_at
        ) * 1000
        if result.returncode not in (0, _RESULT_EXIT_CODES.get(arguments[0])):
            raise RuntimeError(
                f"steelyard {command} exited with {result.returncode}: {result.stderr.decode()}"
            )
    return timings
