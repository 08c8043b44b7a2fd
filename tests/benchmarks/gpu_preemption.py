"""Alibaba's trace with its best-effort pods preemptible: python -m tests.benchmarks.gpu_preemption DIRECTORY

Pods are drawn at random from the default list until they request `--load` percent of the GPUs. None departs,
and a victim is not retried.
"""

import argparse
from contextlib import suppress
from pathlib import Path
from random import Random

from steelyard.engine.api import Engine
from steelyard.messages.codec import convert_value
from steelyard.messages.errors import NoValidHost
from steelyard.messages.placing import Release, SelectDestinations
from steelyard.messages.reports import HostReport
from tests.benchmarks.trace import MILLI_PER_GPU, Node, Pod, read_nodes, read_pods


def replay_pods(nodes: list[Node], pods: list[Pod], seed: int, *, preempt: bool) -> str:
    engine, running, refused_count, victim_count = Engine(seed), dict[str, Pod](), 0, 0
    engine.advance_time(1.0)
    for node in nodes:
        engine.execute("report_host", convert_value(node.build_report(), HostReport))
    for index, pod in enumerate(pods):
        name, fields = str(index), {"preemptible": True} if pod.is_best_effort else {"preempt": preempt}
        request = convert_value(pod.build_request(name) | fields, SelectDestinations)
        with suppress(NoValidHost):
            (selection,) = engine.execute("select_destinations", request).selections
            engine.execute("release", Release(tuple(selection.preempted)))
            engine.mark_instance_running(name)
            running[name] = pod
            victim_count += len([running.pop(victim) for victim in selection.preempted])
        refused_count += name not in running and not pod.is_best_effort
    capacity = MILLI_PER_GPU * sum(node.gpu_count for node in nodes)
    other_count = sum(not pod.is_best_effort for pod in pods)
    return (
        f"{sum(pod.total_gpu_milli for pod in running.values()) / capacity:.2%} of the GPUs allocated; "
        f"{refused_count:,} of {other_count:,} other pods refused; {victim_count:,} preempted"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace_directory", type=Path)
    parser.add_argument("--load", type=int, default=130)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    nodes, trace_pods = read_nodes(options.trace_directory), read_pods(options.trace_directory, "default")
    remaining_milli = MILLI_PER_GPU * sum(node.gpu_count for node in nodes) * options.load / 100
    random, pods = Random(options.seed), list[Pod]()
    while remaining_milli > 0:
        pods.append(random.choice(trace_pods))
        remaining_milli -= pods[-1].total_gpu_milli
    for label, preempt in (("Without preemption", False), ("With preemption", True)):
        print(f"{label}: {replay_pods(nodes, pods, options.seed, preempt=preempt)}", flush=True)


if __name__ == "__main__":
    main()
