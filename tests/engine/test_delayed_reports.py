"""Simulated hosts whose reports arrive late, twice and out of order, checked against what really runs."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from random import Random

import pytest

from steelyard import Conflict, NotFound, NoValidHost, Unavailable
from steelyard.service.in_memory import InMemoryService
from tests.engine.fleets import InMemoryFleet, build_host, build_pool

HOSTS = ("a", "b", "c")
HOST_CPUS, POOL_GB, DISK_GB = 10, 80, 10
GROUPS = [
    None,
    None,
    {"name": "apart", "policy": "anti-affinity"},
    {"name": "together", "policy": "affinity"},
]
# A run takes less time than claim_ttl_s, so no claim expires before its instance starts.
STEP_COUNT, STEP_S = 500, 0.1


@dataclass
class RealInstance:
    host: str
    cpus: int
    group: dict | None
    is_started: bool = False
    # The host and size that an open move was granted.
    target: tuple[str, int] | None = None
    is_target_started: bool = False

    def get_cpus_by_host(self, *, only_started):
        ends = [((self.host, self.cpus), self.is_started), (self.target, self.is_target_started)]
        return dict(end for end, is_started in ends if end and (is_started or not only_started))


class SimulatedFleet:
    """The ground truth, and a well-behaved caller: it stops an instance before it gives up its capacity."""

    def __init__(self, seed):
        self.rng, self.instances, self.counts = Random(seed), {}, Counter()
        self.fleet = InMemoryFleet(seed=seed, pools=[build_pool("ceph", POOL_GB, *HOSTS)])
        self.fleet.service.engine.create_identity("fleet-id", is_lost=False)
        self.in_flight, self.latest_reports, self.backup = [], {}, None
        for host in HOSTS:
            self.fleet.call_method("report_host", **self.build_report(host))

    def build_report(self, host):
        listing = [
            {
                "id": name,
                "resources": {"VCPU": cpus, "DISK_GB": DISK_GB},
                "group": instance.group and instance.group["name"],
            }
            for name, instance in self.instances.items()
            if (cpus := instance.get_cpus_by_host(only_started=True).get(host))
        ]
        self.counts["seq"] += 1
        self.latest_reports[host] = build_host(
            host, HOST_CPUS, instances=listing, boot="boot", seq=self.counts["seq"]
        )
        return self.latest_reports[host]

    def queue_report(self):
        self.in_flight.append(("report_host", self.build_report(self.rng.choice(HOSTS))))

    def queue_heartbeat(self):
        report = self.latest_reports[self.rng.choice(HOSTS)]
        self.in_flight.append(("heartbeat", {field: report[field] for field in ("name", "boot", "seq")}))

    def deliver_message(self):
        if self.in_flight:
            index = self.rng.randrange(len(self.in_flight))
            method, params = self.in_flight[index] if self.rng.random() < 0.2 else self.in_flight.pop(index)
            self.counts[self.fleet.call_method(method, **params)["outcome"]] += 1

    def place_instance(self):
        name, cpus, group = f"vm{self.counts['placed']}", self.rng.randint(1, 5), self.rng.choice(GROUPS)
        (host,) = self.fleet.place_instances(name, resources={"VCPU": cpus, "DISK_GB": DISK_GB}, group=group)
        self.instances[name] = RealInstance(host, cpus, group)
        self.counts["placed"] += 1

    def advance_instance(self):
        if not self.instances:
            return
        name, instance = self.rng.choice(list(self.instances.items()))
        if self.rng.random() < 0.2:
            del self.instances[name]
            self.fleet.call_method("release", instances=[name])
        elif not instance.is_started:
            instance.is_started = True
        elif instance.target is None:
            self._begin_move(name, instance)
        elif not instance.is_target_started and self.rng.random() < 0.7:
            instance.is_target_started = True
        else:
            keep = "destination" if instance.is_target_started and self.rng.random() < 0.8 else "source"
            if keep == "destination":
                instance.host, instance.cpus = instance.target
            instance.target, instance.is_target_started = None, False
            self.fleet.call_method("finish_move", instance=name, keep=keep)
            self.counts[keep] += 1

    def _begin_move(self, name, instance):
        # A report in flight that lists an earlier copy, or an earlier size, looks the same as one of the new.
        ambiguous_hosts = [
            params["name"]
            for _, params in self.in_flight
            for listed in params.get("instances", ())
            if listed["id"] == name
            and (params["name"], listed["resources"]["VCPU"]) != (instance.host, instance.cpus)
        ]
        cpus = self.rng.choice([instance.cpus, self.rng.randint(1, 6)])
        (selection,) = self.fleet.call_method(
            "select_destinations",
            instances=[name],
            move=True,
            allow_same_host=True,
            resources={"VCPU": cpus},
            ignore_hosts=ambiguous_hosts,
            group=instance.group if self.counts["restored"] else None,
        )["selections"]
        instance.target = selection["host"], cpus

    def restore_or_write_backup(self):
        """Both happen while no move is open. A restore loses the claims that have not started."""
        if any(instance.target for instance in self.instances.values()):
            return
        if self.backup is None:
            self.backup = dict(self.fleet.service.engine.view.records)
            return
        self.instances = {name: instance for name, instance in self.instances.items() if instance.is_started}
        # A host is trusted from its first report on, so only reports that cover what runs stay in flight.
        self.in_flight = [
            (method, params)
            for method, params in self.in_flight
            if method == "heartbeat"
            or all(listed in params["instances"] for listed in self.build_report(params["name"])["instances"])
        ]
        self.fleet.service = InMemoryService.from_records(self.backup, self.fleet.now, 0)
        self.fleet.service.clock = lambda: self.fleet.now
        self.fleet.service.engine.prepare_restore()
        self.backup = None
        self.counts["restored"] += 1

    def check_invariants(self):
        cpus_by_host, apart_counts, together_hosts = Counter(), Counter(), set()
        for instance in self.instances.values():
            granted_cpus = instance.get_cpus_by_host(only_started=False)
            if instance.target and instance.target[0] == instance.host:
                granted_cpus[instance.host] = max(instance.cpus, instance.target[1])
            cpus_by_host.update(granted_cpus)
            if instance.group and instance.group["name"] == "apart":
                apart_counts.update(granted_cpus.keys())
            elif instance.group:
                together_hosts.add(instance.host)
        assert max(cpus_by_host.values(), default=0) <= HOST_CPUS
        assert len(self.instances) * DISK_GB <= POOL_GB
        assert max(apart_counts.values(), default=0) <= 1
        # A backup may hold claims of members that never started, which make their host valid.
        assert len(together_hosts) <= 1 or self.counts["restored"]


@pytest.mark.parametrize("with_restores", [False, True])
def test_delayed_and_duplicated_reports_break_no_rule(with_restores):
    counts = Counter()
    for seed in range(60):
        simulation = SimulatedFleet(seed)
        actions = {
            simulation.queue_report: 15,
            simulation.queue_heartbeat: 8,
            simulation.deliver_message: 30,
            simulation.place_instance: 15,
            simulation.advance_instance: 30,
            simulation.restore_or_write_backup: 3 * with_restores,
        }
        for step, action in enumerate(
            simulation.rng.choices(list(actions), list(actions.values()), k=STEP_COUNT)
        ):
            simulation.fleet.now += STEP_S
            with suppress(Conflict, NotFound, NoValidHost, Unavailable):
                action()
            try:
                simulation.check_invariants()
            except AssertionError as error:
                error.add_note(f"seed {seed}, step {step}: {simulation.instances}")
                raise
        counts += simulation.counts
    assert min(counts[event] for event in ("placed", "stale", "source", "destination")) > 100
    assert (counts["restored"] > 30) == with_restores
