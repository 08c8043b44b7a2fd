"""Replays a workload on copies of the fleet, under several configs."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any

import numpy as np

from steelyard.engine.api import Engine
from steelyard.formats.text import prefix_errors
from steelyard.messages.admin import GetConfig, SetConfig
from steelyard.messages.base import Result
from steelyard.messages.placing import Release
from steelyard.planning.move_planner import ProgressCallback, ignore_progress
from steelyard.planning.simulation.configs import CURRENT_CONFIG_NAME, list_changes, merge_config
from steelyard.planning.simulation.replay import RejectionSummary, WorkloadReplay
from steelyard.planning.simulation.sampling import Sample
from steelyard.planning.simulation.sizing import count_required_hosts
from steelyard.planning.snapshot import Snapshot
from steelyard.planning.workloads.model import Workload
from steelyard.util.gc import pause_gc

# No agent reports in a simulation, so missed heartbeats must not take hosts down.
_NO_HEARTBEAT_TIMEOUT_CONFIG = {"scheduler": {"host_down_after_s": 1e9}}


class SimulationRun(Result):
    """The outcome under one config. Means are over the samples. `changes` lists its overrides.

    `first_refusal_at` has the unit of a sample's `at`. `hosts_needed` is None if it is beyond the search.
    """

    config: str
    placed: int
    refused: int
    mean_hosts_in_use: float
    mean_used: dict[str, float]
    mean_stranded: dict[str, float]
    refusals: list[RejectionSummary]
    samples: list[Sample]
    first_refusal_at: float | None
    hosts_needed: int | None
    changes: list[str]
    preempted: int


class Simulation(Result):
    """If `span_s` is 0, all requests arrived at once, and a sample's `at` is a request's number.

    `hosts` counts the fleet's schedulable hosts.
    """

    workload: str
    instances: int
    span_s: float
    notes: list[str]
    runs: list[SimulationRun]
    hosts: int


def release_all_instances(snapshot: Snapshot) -> None:
    snapshot.engine.execute("release", Release(tuple(name for name, _ in snapshot.view.iter_instances())))


def simulate_workload(
    snapshot: Snapshot,
    workload: Workload,
    configs: Mapping[str, Mapping[str, Any]],
    seed: int,
    on_progress: ProgressCallback = ignore_progress,
) -> Simulation:
    """Replay `workload` under the fleet's config, and then under each set of overrides in `configs`."""
    engine, view = snapshot.engine, snapshot.view
    engine.execute("release", Release(tuple(workload.replaced_instances)))
    for row in np.flatnonzero(view.known & ~view.up).tolist():
        engine.mark_host_down(view.host_names[row])
    current_config, runs, completed_count = engine.execute("get_config", GetConfig()).config, [], 0

    def count_arrival(instance_count: int) -> None:
        nonlocal completed_count
        completed_count += instance_count
        on_progress(completed_count, 2 * workload.instance_count * (len(configs) + 1))

    copy = Snapshot(Engine(), snapshot.groups, snapshot.assumptions)

    @pause_gc()
    def copy_with_config(overrides: Mapping[str, Any]) -> Snapshot:
        """The result is valid until the next call, which undoes its changes."""
        copy.engine.reset_to_records(view.records, view.now, seed)
        config = merge_config(merge_config(current_config, overrides), _NO_HEARTBEAT_TIMEOUT_CONFIG)
        copy.engine.execute("set_config", SetConfig(config))
        return copy

    for name, overrides in {CURRENT_CONFIG_NAME: {}, **configs}.items():
        with prefix_errors(f"under config {name}"):
            replay = WorkloadReplay(copy_with_config(overrides).engine, workload, count_arrival)
            replay.run_events()
            hosts_needed = count_required_hosts(copy_with_config(overrides), workload, count_arrival)
        samples = replay.samples
        runs.append(
            SimulationRun(
                name,
                workload.instance_count - replay.refused_count,
                replay.refused_count,
                fmean(sample.hosts_in_use for sample in samples),
                {key: fmean(sample.used[key] for sample in samples) for key in samples[0].used},
                {key: fmean(sample.stranded[key] for sample in samples) for key in samples[0].stranded},
                sorted(replay.rejections_by_size.values(), key=lambda summary: -summary.instances),
                samples,
                replay.first_refusal_at,
                hosts_needed,
                list_changes(current_config, overrides),
                replay.preempted_count,
            )
        )
    asks = [arrival.ask for arrival in workload.arrivals] if snapshot.assumptions else []
    assumptions = snapshot.list_assumptions(
        {name for ask in asks for name in ask.resources or ()},
        ((ask.labels or {}).get("flavor") for ask in asks),
    )
    return Simulation(
        workload.source,
        workload.instance_count,
        workload.duration_s,
        [*workload.notes, *assumptions],
        runs,
        int((view.up & view.enabled).sum()),
    )
