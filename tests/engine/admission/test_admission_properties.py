"""Random calls with reservations, quotas and preemption, checked against the rules written out plainly."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from random import Random

from steelyard import Conflict, NoValidHost, QuotaExceeded
from steelyard.engine.api import Engine
from tests.engine.fleets import InMemoryFleet

CAPACITY = Counter(VCPU=12, MEMORY_MB=12)
HOSTS = ("a", "b", "c", "d")
QUOTA = {"VCPU": 10, "preemptible_instances": 6}


@dataclass
class ModelInstance:
    host: str
    resources: Counter
    project: str
    priority: int | None
    reservation: str | None


class AdmissionModel:
    def __init__(self, seed):
        self.rng, self.counts = Random(seed), Counter()
        inventory = {name: {"total": total} for name, total in CAPACITY.items()}
        self.fleet = InMemoryFleet(
            *({"name": name, "inventory": inventory} for name in HOSTS),
            seed=seed,
            quotas=[{"project": "p", "limits": QUOTA}],
            scheduler={"host_down_after_s": 10_000},
        )
        self.instances, self.disabled_hosts = {}, set()
        # The ids of the claims, and of the victims, of each request on each host.
        self.preemptions = []

    def sum_resources(self, names):
        return sum((self.instances[name].resources for name in names if name in self.instances), Counter())

    def compute_charge(self, host, reservation, without=()):
        """Return the charge of the host's instances that are in `reservation`, or with None in none."""
        names = {
            name
            for name, instance in self.instances.items()
            if (instance.host, instance.reservation) == (host, reservation) and name not in without
        }
        charge = Counter()
        for claims, victims in self.preemptions:
            claims, victims = claims & names, victims & names
            if claims and victims:
                charge += self.sum_resources(claims) | self.sum_resources(victims)
                names -= claims | victims
        return charge + self.sum_resources(names)

    def get_blocks(self, host):
        views = self.fleet.call_method("list_reservations")["reservations"]
        return {
            view["name"]: Counter(
                {
                    name: amount * view["hosts"].get(host, 0)
                    for name, amount in view["block"]["resources"].items()
                }
            )
            for view in views
        }

    def compute_host_usage(self, host, without=()):
        charges = (blocks | self.compute_charge(host, name) for name, blocks in self.get_blocks(host).items())
        return sum(charges, self.compute_charge(host, None, without))

    def can_fit(self, host, resources, reservation, without=()):
        if host in self.disabled_hosts:
            return False
        if reservation:
            return (
                self.compute_charge(host, reservation, without) + resources
                <= self.get_blocks(host)[reservation]
            )
        return self.compute_host_usage(host, without) + resources <= CAPACITY

    def list_allowed_victims(self, host, request):
        taken_names = set()
        for claims, victims in self.preemptions:
            if claims & self.instances.keys() and victims & self.instances.keys():
                taken_names |= claims | victims
        return [
            name
            for name, instance in self.instances.items()
            if (instance.host, instance.reservation) == (host, request["reservation"])
            and request["preempt"]
            and name not in taken_names
            and instance.priority is not None
            and (not request["preemptible"] or instance.priority < request["priority"])
        ]

    def compute_quota_usage(self):
        usage = Counter()
        for instance in self.instances.values():
            if instance.project == "p":
                usage += (
                    Counter(VCPU=instance.resources["VCPU"])
                    if instance.priority is None
                    else Counter(preemptible_instances=1)
                )
        return usage

    def generate_resources(self):
        return Counter(VCPU=self.rng.randint(1, 5), MEMORY_MB=self.rng.randint(1, 5))

    def place_instances(self):
        rng, resources = self.rng, self.generate_resources()
        project = rng.choice("pq")
        names = [f"vm{self.counts['requests']}-{index}" for index in range(rng.choice([1, 1, 1, 3]))]
        self.counts["requests"] += 1
        request = {
            "resources": resources,
            "project": project,
            "reservation": project if project in self.get_blocks("a") and rng.random() < 0.6 else None,
            "preemptible": rng.random() < 0.6,
            "priority": rng.randrange(6),
            "preempt": rng.random() < 0.6,
        }
        requested = Counter(
            {"preemptible_instances": len(names)}
            if request["preemptible"]
            else {"VCPU": len(names) * resources["VCPU"]}
        )
        is_over_quota = project == "p" and not self.compute_quota_usage() + requested <= Counter(QUOTA)
        best_priority = self.find_best_priority(request)
        try:
            selections = self.fleet.call_method("select_destinations", instances=names, **request)[
                "selections"
            ]
        except QuotaExceeded:
            assert is_over_quota
            self.counts["over quota"] += 1
            return
        except NoValidHost:
            assert not is_over_quota and (len(names) > 1 or best_priority is None)
            return
        assert not is_over_quota
        victims_by_host = {selection["host"]: set(selection["preempted"]) for selection in selections}
        for host, victims in victims_by_host.items():
            assert victims <= set(self.list_allowed_victims(host, request))
            total = Counter(
                {
                    name: amount * [s["host"] for s in selections].count(host)
                    for name, amount in resources.items()
                }
            )
            assert self.can_fit(host, total, request["reservation"], victims)
            assert not any(
                self.can_fit(host, total, request["reservation"], victims - {name}) for name in victims
            )
            if len(names) == 1:
                assert max((self.instances[name].priority for name in victims), default=-1) == best_priority
            if victims:
                claims = {s["instance"] for s in selections if s["host"] == host and s["preempted"]}
                self.preemptions.append((claims, victims))
                self.counts["preempted in reservation" if request["reservation"] else "preempted"] += 1
        priority = request["priority"] if request["preemptible"] else None
        for selection in selections:
            self.instances[selection["instance"]] = ModelInstance(
                selection["host"], resources, project, priority, request["reservation"]
            )

    def find_best_priority(self, request):
        """Return the lowest highest victim priority for one instance: -1 for no victim, None if none fits."""
        victims_by_host = {host: self.list_allowed_victims(host, request) for host in HOSTS}
        for priority in range(-1, 6):
            for host, names in victims_by_host.items():
                victims = [name for name in names if self.instances[name].priority <= priority]
                if self.can_fit(host, request["resources"], request["reservation"], victims):
                    return priority
        return None

    def release_instance(self):
        if self.instances:
            name = self.rng.choice(list(self.instances))
            self.fleet.call_method("release", instances=[name])
            del self.instances[name]

    def move_instance(self):
        name = self.rng.choice([*self.instances, None])
        if name is None or any(name in claims for claims, _ in self.preemptions):
            return
        with suppress(NoValidHost, Conflict):
            (host,) = self.fleet.place_instances(name, move=True)
            keep = self.rng.choice(["source", "destination"])
            self.fleet.call_method("finish_move", instance=name, keep=keep)
            if keep == "destination":
                self.instances[name].host, self.instances[name].reservation = host, None

    def toggle_reservation(self):
        name = self.rng.choice("pq")
        if name not in self.get_blocks("a"):
            with suppress(NoValidHost):
                self.fleet.call_method(
                    "create_reservation",
                    name=name,
                    project=name,
                    count=3,
                    resources=self.generate_resources(),
                )
        elif self.rng.random() < 0.3:
            self.fleet.call_method("delete_reservation", name=name)
            for instance in self.instances.values():
                instance.reservation = None if instance.reservation == name else instance.reservation

    def toggle_host(self):
        self.disabled_hosts = set(self.rng.sample(HOSTS, self.rng.randrange(2)))
        for host in HOSTS:
            self.fleet.call_method("set_host", name=host, enabled=host not in self.disabled_hosts)

    def check_usage(self):
        for host in HOSTS:
            assert Counter(self.fleet.get_host_usage(host)) == self.compute_host_usage(host) <= CAPACITY
        for view in self.fleet.call_method("list_reservations")["reservations"]:
            assert sum(view["hosts"].values()) + view["unplaced"] == view["count"]
            assert view["instance_count"] == sum(
                instance.reservation == view["name"] for instance in self.instances.values()
            )
        (quota,) = self.fleet.call_method("list_quotas")["quotas"]
        assert (
            Counter({key: usage["used"] for key, usage in quota["usage"].items()})
            == self.compute_quota_usage()
        )

    def check_reload(self):
        fleet, copy = self.fleet.service.engine.fleet, Engine().fleet
        for key in self.rng.sample(list(fleet.records), len(fleet.records)):
            copy.apply_record(key, fleet.records[key])
        assert copy.counters == fleet.counters == Engine.from_records(fleet.records, 1.0).fleet.counters
        assert copy.admission.preemption_id_by_victim == fleet.admission.preemption_id_by_victim


def test_charges_quotas_and_victims_match_the_rules():
    counts = Counter()
    for seed in range(8):
        model = AdmissionModel(seed)
        actions = {
            model.place_instances: 50,
            model.release_instance: 30,
            model.move_instance: 6,
            model.toggle_reservation: 10,
            model.toggle_host: 3,
            model.check_reload: 3,
        }
        for action in model.rng.choices(list(actions), list(actions.values()), k=300):
            action()
            model.fleet.now += 1
            model.check_usage()
        counts += model.counts
    assert min(counts[event] for event in ("over quota", "preempted", "preempted in reservation")) >= 3
