"""python -m tests.soak [--calls N] [--faults N] [--seed N]"""

import argparse
import sys

import uvloop

from tests.soak.run import run_soak
from tests.support import RabbitMQ


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m tests.soak",
        description="Load private servers while injecting faults. Exits with 1 if a guarantee is violated.",
    )
    parser.add_argument("--calls", type=int, default=1_000_000, help="run for at least this many calls")
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1, help="fixes the requests and faults, not their timing")
    arguments = parser.parse_args()
    with RabbitMQ() as broker:
        checker = uvloop.run(run_soak(broker, arguments.calls, arguments.faults, arguments.seed))
    return 1 if checker.violations else 0


sys.exit(main())
