"""Times every method through a client, one call at a time."""

import asyncio
import itertools
import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from random import Random
from typing import NamedTuple

from msgspec.structs import replace

import steelyard
from steelyard.client.base import Client
from steelyard.messages.reports import HostReport
from tests.benchmarks import workload
from tests.benchmarks.api_fleet import CONFIG, QUOTA_PROJECT, SCARCE_CLASS
from tests.benchmarks.workload import Json

_DURATION_PER_SCENARIO_S, _MIN_SAMPLES, _MAX_SAMPLES = 0.15, 3, 100
_FLAVOR = workload.FLAVORS[2]
_SCARCE_FLAVOR = {"VCPU": 1, "MEMORY_MB": 1024, SCARCE_CLASS: 1}
_BLOCK_COUNT = 10


class Scenario(NamedTuple):
    method: str
    build_params: Callable[[], object] = dict
    # Returns how many calls are possible, if earlier scenarios limit that.
    get_max_samples: Callable[[], int] = lambda: _MAX_SAMPLES
    is_refused: bool = False


def build_scenarios(reports: list[HostReport]) -> dict[str, Scenario]:
    """Return the scenarios by name, in the order in which they must run."""
    random, counter = Random(2), itertools.count(2)
    instance_ids = workload.generate_instance_ids(random)
    hosts = [report for report in reports if report.instances]
    scarce_count = len(reports) - len(hosts)
    reported_ids = (instance.id for report in reversed(hosts) for instance in report.instances)
    placed_ids, moved_ids, reservation_names = list[str](), list[str](), list[str]()

    def choose_host() -> HostReport:
        return random.choice(hosts)

    def build_search(**fields: object) -> Json:
        return {"instances": [next(instance_ids)], "resources": _FLAVOR, **fields}

    def build_placement() -> Json:
        placed_ids.append(next(instance_ids))
        return {"instances": placed_ids[-1:], "resources": _FLAVOR}

    def build_move() -> Json:
        moved_ids.append(next(reported_ids))
        return {"instances": moved_ids[-1:], "move": True}

    def build_reservation() -> Json:
        reservation_names.append(f"reservation-{next(counter)}")
        return {"name": reservation_names[-1], "count": _BLOCK_COUNT, "resources": _FLAVOR, "project": "shop"}

    def build_group(policy: str, scope: str) -> Json:
        return {"name": f"{policy}-{random.randrange(20)}", "policy": policy, "scope": scope}

    def build_select(build_fields: Callable[[], Json], max_samples: int = _MAX_SAMPLES) -> Scenario:
        return Scenario("select_destinations", lambda: build_search(**build_fields()), lambda: max_samples)

    pinned = {"resources": {"PCPU": 4, "MEMORY_MB": 4096}, "numa": {"page_size": "large"}}
    gpu_share = {"devices": [{"memory_percent": 10, "cores": 10}]}
    return {
        "place": Scenario("select_destinations", build_placement),
        "place, a flavor by name": build_select(lambda: {"resources": None, "flavor": "size-2"}),
        "place, an uncached request": build_select(
            lambda: {"resources": _FLAVOR | {"MEMORY_MB": next(counter)}}
        ),
        "place, anti-affinity by rack": build_select(lambda: {"group": build_group("anti-affinity", "rack")}),
        "place, soft anti-affinity": build_select(
            lambda: {"group": build_group("soft-anti-affinity", "host")}
        ),
        "place, a dynamic tag": build_select(lambda: {"tags": {"free-memory": "prefer"}}),
        "place, a GPU share": build_select(lambda: gpu_share),
        "place, pinned with huge pages": build_select(lambda: pinned),
        "place, under a quota": build_select(lambda: {"project": QUOTA_PROJECT}),
        "place, refused": build_select(lambda: {"resources": {"MEMORY_MB": 10**7}})._replace(is_refused=True),
        "place, preemptible, 1% of the hosts": build_select(
            lambda: {
                "instances": list(itertools.islice(instance_ids, scarce_count)),
                "resources": _SCARCE_FLAVOR,
                "preemptible": True,
            },
            1,
        ),
        "place, preempting": build_select(
            lambda: {"resources": _SCARCE_FLAVOR, "preempt": True}, scarce_count
        ),
        "create_reservation": Scenario("create_reservation", build_reservation, lambda: len(hosts) // 30),
        "place, in a reservation": build_select(
            lambda: {"project": "shop", "reservation": reservation_names[0]}, _BLOCK_COUNT
        ),
        "list_reservations": Scenario("list_reservations"),
        "delete_reservation": Scenario(
            "delete_reservation", lambda: {"name": reservation_names.pop()}, reservation_names.__len__
        ),
        "list_quotas": Scenario("list_quotas"),
        "why": Scenario("why", lambda: {"instance": placed_ids[0]}),
        "move": Scenario("select_destinations", build_move),
        "finish_move": Scenario(
            "finish_move", lambda: {"instance": moved_ids.pop(), "keep": "source"}, moved_ids.__len__
        ),
        "release": Scenario("release", lambda: {"instances": [placed_ids.pop()]}, placed_ids.__len__),
        "explain": Scenario("explain", build_search),
        "explain, up to 10,000 hosts": Scenario("explain", lambda: build_search(limit=10_000)),
        "explain, a GPU share": Scenario("explain", lambda: build_search(**gpu_share)),
        "explain, pinned": Scenario("explain", lambda: build_search(**pinned)),
        "capacity": Scenario("capacity", lambda: {"resources": _FLAVOR}),
        "capacity, a GPU share": Scenario("capacity", lambda: {"resources": _FLAVOR, **gpu_share}),
        "capacity, pinned": Scenario("capacity", lambda: pinned),
        "heartbeat": Scenario("heartbeat", lambda: {"name": choose_host().name, "boot": "first", "seq": 1}),
        "report_host": Scenario("report_host", choose_host),
        "report_host, a changed spec": Scenario(
            "report_host", lambda: replace(choose_host(), hypervisor_version=9_000_000 + next(counter))
        ),
        "report_build_failure": Scenario(
            "report_build_failure", lambda: {"host": choose_host().name, "instance": next(instance_ids)}
        ),
        "get_host": Scenario("get_host", lambda: {"name": choose_host().name}),
        "set_host": Scenario("set_host", lambda: {"name": choose_host().name, "reason": str(next(counter))}),
        "list_hosts, a page": Scenario("list_hosts"),
        "list_claims, a page": Scenario("list_claims"),
        "list_claims, a page of one project": Scenario("list_claims", lambda: {"project": "shop"}),
        "export_state, a page": Scenario("export_state"),
        "history, a page": Scenario("history"),
        "history, of an unknown instance": Scenario("history", lambda: {"instance": "unknown"}),
        "list_set_aside": Scenario("list_set_aside"),
        "get_status": Scenario("get_status"),
        "get_config": Scenario("get_config"),
        "set_config": Scenario("set_config", lambda: {"config": _build_changed_config(next(counter))}),
        "list_config_versions": Scenario("list_config_versions"),
        "list_audit, a page": Scenario("list_audit"),
        "place, the first after set_config": build_select(dict, 1),
        "remove_host": Scenario("remove_host", lambda: {"name": hosts.pop().name, "force": True}),
    }


async def time_calls(client: Client, reports: list[HostReport]) -> dict[str, float]:
    """Return the median latency of each scenario in milliseconds. The fleet must be `reports` with CONFIG."""
    timings = {"place, from a release to a waiting call": await _time_waiting_call(client, reports[-1])}
    for name, scenario in build_scenarios(reports).items():
        durations, max_samples = list[float](), min(scenario.get_max_samples(), len(reports) // 10)
        while len(durations) < max_samples and (
            len(durations) < _MIN_SAMPLES or sum(durations) < _DURATION_PER_SCENARIO_S
        ):
            params, started_at = scenario.build_params(), time.perf_counter()
            with suppress(steelyard.NoValidHost) if scenario.is_refused else nullcontext():
                await client.send(scenario.method, params)
            durations.append(time.perf_counter() - started_at)
        timings[name] = statistics.median(durations) * 1000
    return timings


async def _time_waiting_call(client: Client, scarce_host: HostReport) -> float:
    request = {"resources": _SCARCE_FLAVOR, "force_hosts": (scarce_host.name,)}
    await client.select_destinations(instances=("running",), **request)
    waiting_call = asyncio.ensure_future(
        client.select_destinations(instances=("waiting",), wait_s=60, **request)
    )
    await asyncio.sleep(0.3)
    started_at = time.perf_counter()
    await client.release(instances=("running",))
    await waiting_call
    duration_s = time.perf_counter() - started_at
    await client.release(instances=("waiting",))
    return duration_s * 1000


def _build_changed_config(serial: int) -> Json:
    return CONFIG | {"quotas": [{"project": QUOTA_PROJECT, "limits": {"VCPU": 10**6 + serial}}]}
