"""Converts a worker's counters to Prometheus metrics at each scrape."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from heapq import nlargest
from itertools import accumulate, product

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from steelyard.messages.admin import DeviceTotals, Status, Usage
from steelyard.messages.errors import ERROR_CLASSES
from steelyard.messages.methods import METHODS
from steelyard.monitoring.flavor_counts import FlavorCounter
from steelyard.service.stats import LATENCY_BUCKETS_S, WorkerStats
from steelyard.service.worker import Worker
from steelyard.util.version import get_build_type, get_version

# Agents and operators choose these names, so each metric exports a bounded number of them.
MAX_SERIES = 200


class WorkerMetrics(Collector):
    """Reads the mirror, so it must run on the worker's event loop. No label names a host or a project."""

    def __init__(self, worker: Worker) -> None:
        self._worker, self._flavor_counter = worker, FlavorCounter()

    def collect(self) -> Iterator[Metric]:
        yield from _collect_call_metrics(self._worker.stats)
        yield from _collect_health_metrics(self._worker)
        if status := self._worker.get_status():
            yield from _collect_fleet_metrics(status)
            yield from _collect_device_metrics(status.devices)
            counts = {} if status.lost else self._flavor_counter.refresh_counts(self._worker.mirror.engine)
            rows = (((name,), count) for name, count in sorted(counts.items()))
            yield _build_labelled_gauge(
                "flavor_remaining", "More instances of a flavor that fit.", ["flavor"], rows
            )


def _collect_call_metrics(stats: WorkerStats) -> Iterator[Metric]:
    calls = CounterMetricFamily("steelyard_calls", "Calls completed.", labels=["method", "outcome"])
    # A series that began at 1 would hide its first event from rate().
    for labels in sorted({*product(METHODS, ("ok", *ERROR_CLASSES)), *stats.calls}):
        calls.add_metric(labels, stats.calls[labels])
    yield calls

    rejections = CounterMetricFamily(
        "steelyard_refusals",
        "Refused requests, by the kind of rule that rejected the most hosts.",
        labels=["reason"],
    )
    for reason, count in sorted(stats.rejections.items()):
        rejections.add_metric([reason], count)
    yield rejections

    buckets = list(zip([*map(str, LATENCY_BUCKETS_S), "+Inf"], accumulate(stats.latency_counts), strict=True))
    yield HistogramMetricFamily(
        "steelyard_call_duration_seconds",
        "Latency from a call's delivery to its reply.",
        buckets,
        stats.latency_sum_s,
    )
    yield _build_counter("instances_placed", "Instances placed on a host.", stats.placed_instances)
    yield _build_counter("decisions", "Calls executed on the mirror, retries included.", stats.executed_calls)
    yield _build_counter(
        "decisions_redone", "Decisions retried after a commit conflict.", stats.retried_calls
    )
    yield _build_counter(
        "messages_set_aside", "Invalid messages rejected without a reply.", stats.rejected_messages
    )
    yield _build_counter("messages_expired", "Messages that expired in this worker.", stats.expired_messages)
    yield _build_counter("store_errors", "Failed attempts to use Redis.", stats.store_errors)


def _collect_health_metrics(worker: Worker) -> Iterator[Metric]:
    mirror = worker.mirror
    lag_s = time.monotonic() - mirror.caught_up_at
    build_rows = [((get_version(), get_build_type()), 1)]
    yield _build_labelled_gauge(
        "build_info", "This worker's version and build.", ["version", "build"], build_rows
    )
    yield _build_gauge("ready", "1 while this worker can serve.", worker.is_ready())
    yield _build_gauge(
        "mirror_lag_seconds", "Time since this worker last read the change feed to its end.", lag_s
    )
    yield _build_gauge(
        "waiting_calls", "Requests that wait for capacity in this worker.", worker.waiting_call_count
    )
    yield _build_counter("mirror_loads", "Full loads of the store by this worker.", mirror.load_count)
    yield _build_counter("store_repairs", "Restores of lost writes by this worker.", mirror.repair_count)


def _collect_fleet_metrics(status: Status) -> Iterator[Metric]:
    yield _build_gauge(
        "fleet_lost", "1 while the fleet is out of service after losing its store.", bool(status.lost)
    )
    yield _build_gauge("config_version", "The version of the current config.", status.config_version)
    yield _build_gauge("hosts", "Known hosts.", status.hosts)
    yield _build_gauge("hosts_up", "Hosts with a recent report or heartbeat.", status.up)
    yield _build_gauge("hosts_disabled", "Hosts that an operator has disabled.", status.disabled)
    yield _build_gauge("instances", "Instances, claimed or listed.", status.instances)
    yield _build_gauge("instances_duplicated", "Instances that several hosts report.", status.duplicated)

    resources = [((name,), usage) for name, usage in status.resources.items()]
    yield from _collect_usage_metrics("resource", "hosts that are up and enabled", ["resource"], resources)
    yield from _collect_usage_metrics(
        "pool", "the most utilized pools", ["pool", "resource"], _flatten_usage(status.pools)
    )
    yield from _collect_usage_metrics(
        "zone", "a zone's hosts that are up and enabled", ["zone", "resource"], _flatten_usage(status.zones)
    )


def _collect_device_metrics(totals_by_model: Mapping[str, DeviceTotals]) -> Iterator[Metric]:
    models = nlargest(MAX_SERIES, totals_by_model.items(), key=lambda item: item[1].total)
    for name, field, description in (
        ("devices", "total", "Known devices."),
        ("devices_unhealthy", "unhealthy", "Devices that their host reports as unhealthy."),
        ("devices_available", "available", "Healthy, enabled devices of hosts that are up and enabled."),
        ("devices_unused", "unused", "Available devices that no instance uses."),
    ):
        rows = (((model,), getattr(totals, field)) for model, totals in models)
        yield _build_labelled_gauge(name, description, ["model"], rows)
    usage = {model: {"memory_mb": totals.memory_mb, "cores": totals.cores} for model, totals in models}
    yield from _collect_usage_metrics(
        "device", "available devices", ["model", "resource"], _flatten_usage(usage)
    )


def _flatten_usage(usage: Mapping[str, Mapping[str, Usage]]) -> list[tuple[tuple[str, str], Usage]]:
    """Return the most utilized pairs of owner and resource."""
    rows = (((owner, name), amounts) for owner in usage for name, amounts in usage[owner].items())
    return nlargest(MAX_SERIES, rows, key=lambda row: row[1].used / (row[1].capacity or 1))


def _collect_usage_metrics(
    name: str, scope: str, labels: list[str], rows: Sequence[tuple[Sequence[str], Usage]]
) -> Iterator[Metric]:
    capacities = ((label_values, usage.capacity) for label_values, usage in rows)
    used_amounts = ((label_values, usage.used) for label_values, usage in rows)
    yield _build_labelled_gauge(f"{name}_capacity", f"The capacity of {scope}.", labels, capacities)
    yield _build_labelled_gauge(f"{name}_used", f"The used amount of {scope}.", labels, used_amounts)


def _build_labelled_gauge(
    name: str, description: str, labels: list[str], rows: Iterable[tuple[Sequence[str], float]]
) -> Metric:
    gauge = GaugeMetricFamily(f"steelyard_{name}", description, labels=labels)
    for label_values, value in rows:
        gauge.add_metric(label_values, value)
    return gauge


def _build_counter(name: str, description: str, value: float) -> Metric:
    return CounterMetricFamily(f"steelyard_{name}", description, value)


def _build_gauge(name: str, description: str, value: float) -> Metric:
    return GaugeMetricFamily(f"steelyard_{name}", description, value)
