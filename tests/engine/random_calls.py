"""Random calls over so few hosts, names and sizes that they often interact."""

from tests.engine.fleets import build_pool
from tests.engine.reference_model import CONDITIONS

HOSTS = ["a", "b", "c", "d", "e"]
INSTANCES = [f"i{index}" for index in range(24)]
GROUPS = [
    {"name": "apart", "policy": "anti-affinity"},
    {"name": "racks", "policy": "anti-affinity", "scope": "rack", "max_members": 2},
    {"name": "together", "policy": "affinity"},
    {"name": "zone", "policy": "affinity", "scope": "zone"},
    {"name": "soft", "policy": "soft-anti-affinity"},
]
STRATEGIES = ["prefer", "avoid", "exclude", "require"]


class RandomCallGenerator:
    def __init__(self, rng, model):
        self.rng, self.model = rng, model
        self.host_specs = {name: self._generate_host_spec(name) for name in HOSTS}

    def generate_delay(self):
        return self.rng.choices([1, 130], [20, 1])[0]

    def generate_call(self):
        rng, name = self.rng, self.rng.choice(HOSTS)
        if not self.model.config:
            return "set_config", {"config": self._generate_config()}
        instance_id = rng.choice(list(self.model.instances) or INSTANCES)
        moving_instance_id = rng.choice(
            [key for key, instance in self.model.instances.items() if instance.target] or INSTANCES
        )
        host = (
            self.model.instances[instance_id].allocations[0].host
            if instance_id in self.model.instances
            else name
        )
        options = [
            (22, "report_host", lambda: self._generate_report(name)),
            (8, "heartbeat", lambda: {"name": name}),
            (30, "select_destinations", self._generate_placement),
            (14, "select_destinations", self._generate_move),
            (3, "select_destinations", lambda: self._generate_retry(instance_id, host)),
            (
                6,
                "finish_move",
                lambda: {"instance": moving_instance_id, "keep": rng.choice(["source", "destination"])},
            ),
            (6, "release", lambda: {"instances": [instance_id]}),
            (3, "report_build_failure", lambda: {"host": rng.choice([host, name]), "instance": instance_id}),
            (2, "set_host", lambda: {"name": name, "enabled": rng.random() < 0.7}),
            (1, "remove_host", lambda: {"name": name, "force": rng.random() < 0.5}),
            (3, "set_config", lambda: {"config": self._generate_config()}),
        ]
        ((_, method, build_params),) = rng.choices(options, [weight for weight, *_ in options])
        return method, build_params()

    def generate_probe(self):
        """A request for one instance that is not placed yet."""
        request = self._generate_move()
        instance = self.model.instances.get(request["instances"][0])
        if instance and not instance.target and self.rng.random() < 0.5:
            return request | {"instances": request["instances"][:1]}
        return self._generate_placement() | {"instances": ["probe"]}

    def generate_alternative_pools(self):
        """Some of the same names, in another order and on other hosts."""
        names = self.rng.sample(["ceph", "nfs", "volumes", "new"], self.rng.randint(0, 3))
        return [build_pool(name, 80, *self.rng.sample(HOSTS, 3)) for name in names]

    def _sample_fields(self, probability, **fields):
        return {key: value for key, value in fields.items() if self.rng.random() < probability}

    def _generate_host_spec(self, name):
        rng = self.rng
        cpus = {"total": rng.choice([4, 8, 12])}
        cpus |= self._sample_fields(0.3, reserved=1, allocation_ratio=1.5, used=1, max_unit=3)
        host_spec = {
            "name": name,
            "inventory": {"VCPU": cpus, "DISK_GB": {"total": rng.choice([0, 50, 100])}},
        }
        host_spec |= self._sample_fields(0.85, zone=rng.choice("yz"), rack=rng.choice("rst"))
        devices = [{"id": f"g{index}", "memory_mb": 100, "slots": 3} for index in range(rng.randint(1, 2))]
        return (
            host_spec
            | self._sample_fields(0.2, cell="far")
            | self._sample_fields(0.6, traits=["AVX"], devices=devices)
        )

    def _generate_config(self):
        rng = self.rng
        sizes = {"ceph": 120, "nfs": 60, "volumes": 50}
        pools = [
            {"name": name, "kind": "storage", "inventory": {"DISK_GB": {"total": size}}}
            | {"hosts": hosts, "on_request": name == "volumes"}
            for (name, size), hosts in zip(
                sizes.items(), (["a", "b", "c"], ["b", "c"], HOSTS[1:]), strict=True
            )
        ]
        defaults = ["none", "prefer", "exclude"]
        tags = [
            {"name": "own", "members": rng.sample(HOSTS, 2), "on_request": rng.random() < 0.5},
            {"name": "live", "when": rng.choice(list(CONDITIONS))},
            {"name": "fast", "kind": "storage", "members": [rng.choice(list(sizes))]},
        ]
        policies = [
            {"name": f"p{index}", "when": "request.project == 'p'", "priority": rng.randint(0, 1)}
            | {"tag": rng.choice(tags)["name"], "strategy": rng.choice(STRATEGIES)}
            for index in range(rng.randint(0, 2))
        ]
        return {
            "filter_scheduler": self._sample_fields(
                0.3,
                max_instances_per_host=3,
                max_io_ops_per_host=2,
                host_subset_size=3,
                cpu_weight_multiplier=-1,
            ),
            "scheduler": {"claim_ttl_s": rng.choice([100.5, 200.5]), "host_down_after_s": 250.5},
            "pools": self.model.config.get("pools", pools if rng.random() < 0.7 else []),
            "tags": [tag | {"default": rng.choice(defaults)} for tag in tags],
            "policies": policies,
        }

    def _generate_report(self, name):
        rng, reported_instances = self.rng, {}
        if rng.random() < 0.1:
            self.host_specs[name] = self._generate_host_spec(name) | {
                "devices": self.host_specs[name].get("devices", [])
            }
        if rng.random() < 0.1:
            return self.host_specs[name]
        for key, instance in (self.model.tombstones | self.model.instances).items():
            allocations = [
                allocation for allocation in instance.get_all_allocations() if allocation.host == name
            ]
            if allocations and rng.random() < 0.75:
                reported_instances[key] = self._generate_reported_instance(key, allocations[0])
        if rng.random() < 0.3 and (key := rng.choice(INSTANCES)) not in self.model.tombstones:
            unclaimed_instance = {"id": key, "resources": {"VCPU": 1, "DISK_GB": 10}}
            is_known = key in self.model.instances
            reported_instances.setdefault(
                key,
                unclaimed_instance
                | ({} if is_known else self._sample_fields(0.4, group="apart", project="p")),
            )
        return self.host_specs[name] | {"instances": list(reported_instances.values())}

    def _generate_reported_instance(self, key, allocation):
        """Agents differ in where they list a disk that is in a pool, and in whether they know of it."""
        reported_instance = {"id": key, "resources": {"VCPU": allocation.cpus + (self.rng.random() < 0.1)}}
        style = self.rng.randrange(3)
        if allocation.is_pool_claimed and allocation.pool and allocation.disk and style == 0:
            pool_usages = [*allocation.volumes, (allocation.pool, allocation.disk)]
            reported_instance["pools"] = [
                {"name": pool, "resources": {"DISK_GB": size}} for pool, size in pool_usages
            ]
        elif not allocation.pool or style == 1 or not allocation.is_pool_claimed:
            reported_instance["resources"]["DISK_GB"] = allocation.disk
        return reported_instance | self._sample_fields(
            0.3, task_state=self.rng.choice(["spawning", "powering-off"])
        )

    def _generate_placement(self):
        rng = self.rng
        unplaced = [key for key in INSTANCES if key not in self.model.instances] or ["extra"]
        request = {
            "instances": rng.sample(unplaced, min(rng.choice([1, 1, 1, 2, 3]), len(unplaced))),
            "resources": {"VCPU": rng.randint(1, 4), "DISK_GB": rng.choice([0, 10, 30])},
        }
        device_request = rng.choice(
            [{"memory_mb": 40}, {"memory_mb": 10, "cores": 60}, {"memory_mb": 10, "cores": 100}]
        )
        volume = {"kind": "storage", "resources": {"DISK_GB": 15}} | self._sample_fields(0.5, name="volumes")
        request |= self._sample_fields(0.45, group=rng.choice(GROUPS), project="p")
        request |= self._sample_fields(
            0.2, devices=[device_request | {"count": rng.choice([1, 1, 2])}], pools=[volume]
        )
        return request | self._sample_fields(
            0.08,
            zone="z",
            required_traits=["AVX"],
            forbidden_traits=["AVX"],
            force_hosts=rng.sample(HOSTS, 2),
            ignore_hosts=rng.sample(HOSTS, 1),
            tags={rng.choice(["own", "live", "fast"]): rng.choice(STRATEGIES)},
            dry_run=True,
        )

    def _generate_move(self):
        rng = self.rng
        instance_ids = list(self.model.instances) or INSTANCES
        request = {
            "instances": rng.sample(instance_ids, min(rng.choice([1, 1, 2]), len(instance_ids))),
            "move": True,
        }
        moving_instances = [
            instance for key, instance in self.model.instances.items() if key in request["instances"]
        ]
        # Of an adopted instance's pools nobody can say which holds the disk that a resize means.
        if not any(
            instance.target or (instance.allocations[0].volumes and not instance.first_request)
            for instance in moving_instances
        ):
            request |= self._sample_fields(
                0.3, resources=rng.choice([{"VCPU": 1}, {"VCPU": 4}, {"DISK_GB": 40}])
            )
        return request | self._sample_fields(0.35, allow_same_host=True, allow_cross_cell=True)

    def _generate_retry(self, key, host):
        instance = self.model.instances.get(key)
        if instance is None or not instance.first_request:
            return self._generate_placement()
        return instance.first_request | {"instances": [key]} | self._sample_fields(0.7, ignore_hosts=[host])
