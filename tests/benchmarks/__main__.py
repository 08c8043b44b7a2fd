"""Steelyard on default settings and its baselines, in one run: make bench [ARGS="SECTION..."]"""

import argparse
from collections.abc import Callable
from pathlib import Path

from steelyard.util.version import get_build_type, get_version
from tests.benchmarks import api_latency, baselines, contention, engine, throughput
from tests.benchmarks.throughput import Measurements

_BASELINE_DESCRIPTIONS = {
    "the echo": "moves a message each way through a quorum queue, and decides and stores nothing",
    "kube-scheduler": "writes each binding through its API server and etcd, and scores a sample of the nodes",
    "nova-scheduler": "reads hosts from MariaDB for each request, claims through Placement, and weighs 1,000",
}


def print_measurements(measurements: Measurements) -> None:
    for name, value in measurements.items():
        print(f"  {name:<56}{value:>12,.2f}", flush=True)


def print_ratios(measurements: Measurements, baseline_rates: dict[str, float | None]) -> None:
    reference_rates = {"the echo": measurements["echo"]} | {
        name: rate for name, rate in baseline_rates.items() if rate
    }
    print_measurements(measurements | {name: rate for name, rate in baseline_rates.items() if rate})
    for mode in (mode for mode in throughput.MODES if mode in measurements):
        print(
            f"  {mode}: "
            + ", ".join(
                f"{measurements[mode] / rate:,.2f} times {name}" for name, rate in reference_rates.items()
            )
        )
    print(f"  a lone call: {measurements['lone p50'] / measurements['echo p50']:.2f} times the echo's median")
    for name in reference_rates:
        print(f"  ({name} {_BASELINE_DESCRIPTIONS[name]})")


def compare_with_baselines(args: argparse.Namespace) -> None:
    measurements = throughput.measure_realistic_load(args.hosts, args.rounds)
    baseline_rates = (
        {}
        if args.no_peers
        else {
            "kube-scheduler": baselines.measure_kube_scheduler(args.hosts),
            "nova-scheduler": baselines.measure_nova_scheduler(args.hosts),
        }
    )
    print_ratios(measurements, baseline_rates)
    if args.plot:
        from tests.benchmarks.throughput_plot import plot_throughput

        plot_throughput(measurements, baseline_rates, args.plot)


SECTIONS: dict[str, Callable[[argparse.Namespace], None]] = {
    "realistic": compare_with_baselines,
    "claims-only": lambda args: print_ratios(throughput.measure_claims_only(args.hosts, args.rounds), {}),
    "engine": lambda args: engine.print_latencies([args.hosts, 10 * args.hosts]),
    "workers": lambda args: print_measurements(contention.measure_worker_counts(args.hosts, args.rounds)),
    "subset": lambda args: print_measurements(contention.measure_subset_sizes()),
    "costs": lambda args: print_measurements(throughput.measure_cpu_costs(args.hosts, args.rounds)),
    "wide": lambda args: api_latency.print_latencies([100, args.hosts, 10 * args.hosts]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sections", nargs="*", metavar="SECTION", help=f"of {', '.join(SECTIONS)}; default all"
    )
    parser.add_argument("--hosts", type=int, default=10_000, help="claims-only can fill fewer than 3,000")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-peers", action="store_true", help="skip kube-scheduler and nova-scheduler")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="plot the realistic section")
    args = parser.parse_args()
    if unknown_sections := set(args.sections) - SECTIONS.keys():
        parser.error(f"no section is named {unknown_sections.pop()}")
    print(f"steelyard {get_version()} ({get_build_type()}), Redis with ops/redis/redis.conf")
    for name in args.sections or SECTIONS:
        print(name, flush=True)
        SECTIONS[name](args)


if __name__ == "__main__":
    main()
