"""The hard rules and the bookkeeping, as a simple, slow reference model. It imports nothing from Steelyard.

It knows the part of the protocol that random_calls.py uses. It receives each call and its outcome, and
asserts that the outcome was allowed.
"""

from collections import Counter
from copy import deepcopy
from dataclasses import dataclass, field, replace
from itertools import product

CONDITIONS = {
    "host.free_cpu_count < 3": lambda model, host: model.get_free_amount(host, "VCPU") < 3,
    "host.instance_count >= 2": lambda model, host: model.get_usage(host)["instances"] >= 2,
    "host.io_ops > 1": lambda model, host: model.get_usage(host)["io_ops"] > 1,
    "host.rack == 'r'": lambda model, host: model.hosts[host].get("rack") == "r",
}
FIELDS_PRESERVED_BY_MOVE = (
    "project",
    "zone",
    "required_traits",
    "forbidden_traits",
    "group",
    "tags",
    "devices",
)


@dataclass
class ModelAllocation:
    """What an instance holds on one host. Its disk is in `pool`, `is_pool_claimed` if claimed there."""

    host: str
    cpus: int
    disk: int
    pool: str | None = None
    is_pool_claimed: bool = False
    volumes: list = field(default_factory=list)
    devices: list = field(default_factory=list)
    claimed_at: float | None = None
    is_building: bool = False
    is_busy: bool = False
    resized_at: float | None = None
    is_reverted: bool = False
    # The usage in a listing that may be stale.
    stale_usage: Counter = field(default_factory=Counter)

    def compute_usage(self):
        total = Counter({(self.host, "VCPU"): self.cpus, (self.host, "instances"): 1})
        for owner, size in [(self.pool or self.host, self.disk), *self.volumes]:
            total[owner, "DISK_GB"] += size
        for device in self.devices:
            for name, amount in (
                ("slots", 1),
                ("cores", device["cores"]),
                ("memory_mb", device["memory_mb"]),
            ):
                total[self.host, (device["id"], name)] += amount
        return total | self.stale_usage


@dataclass
class ModelInstance:
    allocations: list
    ask: dict
    first_request: dict | None = None
    target: ModelAllocation | None = None
    deleted_at: float = 0
    released_at: float | None = None

    def get_all_allocations(self):
        return [*self.allocations, self.target] if self.target else self.allocations


class ReferenceModel:
    def __init__(self):
        self.now, self.config = 0, {}
        self.hosts, self.last_heartbeat_at, self.disabled_hosts = {}, {}, set()
        self.instances, self.tombstones = {}, {}
        # By project and name: the group of the last claim.
        self.policies = {}

    def apply_call(self, method, params, outcome):
        error_type = outcome if isinstance(outcome, str) else None
        self._delete_expired_tombstones()
        if method == "select_destinations":
            self._apply_selection(params, error_type, outcome)
        else:
            assert getattr(self, method)(**params) == error_type
        self._delete_unused_policies()

    def _delete_unused_policies(self):
        group_keys = {self._get_group_key(instance.ask) for instance in self.instances.values()}
        self.policies = {key: group for key, group in self.policies.items() if key in group_keys}

    @staticmethod
    def _get_group_key(ask):
        return ask.get("project"), ask.get("group", {}).get("name")

    def is_scope_changing(self, request):
        """Whether a member of the request's affinity group is moving to another scope."""
        group = request.get("group", {})
        for instance in self.instances.values() if group.get("policy") == "affinity" else ():
            if instance.target and self._get_group_key(instance.ask) == self._get_group_key(request):
                source, target = (self.hosts[end.host] for end in (instance.allocations[0], instance.target))
                scope = source.get(group.get("scope", "name"))
                if source is not target and (
                    scope is None or scope != target.get(group.get("scope", "name"))
                ):
                    return True
        return False

    def _delete_expired_tombstones(self):
        self.tombstones = {
            key: tombstone
            for key, tombstone in self.tombstones.items()
            if not self._is_expired(tombstone.deleted_at)
        }

    # What is in use.

    def get_usage(self, owner):
        total = Counter()
        for instance_state in self.instances.values():
            peak_usage = Counter()
            for allocation in instance_state.get_all_allocations():
                peak_usage |= allocation.compute_usage()
                has_active_claim = allocation.claimed_at and not self._is_expired(allocation.claimed_at)
                peak_usage[allocation.host, "io_ops"] |= bool(has_active_claim or allocation.is_busy)
            total.update(
                {name: amount for (usage_owner, name), amount in peak_usage.items() if usage_owner == owner}
            )
        return total

    def get_free_amount(self, owner, resource_class):
        inventory = (self.hosts.get(owner) or self._get_pools()[owner])["inventory"][resource_class]
        capacity = int(
            (inventory["total"] - inventory.get("reserved", 0)) * inventory.get("allocation_ratio", 1)
        )
        return capacity - inventory.get("used", 0) - self.get_usage(owner)[resource_class]

    def assert_usage_matches(self, host_listing, status):
        assert {
            view["name"]: self._convert_host_view(view) for view in host_listing["hosts"]
        } == self._build_host_views()
        pools = {name: usage["DISK_GB"]["used"] for name, usage in status["pools"].items()}
        assert pools == {name: self.get_usage(name)["DISK_GB"] for name in self._get_pools()}

    def _build_host_views(self):
        views = {name: self.get_usage(name) for name in self.hosts}
        for name, used in views.items():
            used["VCPU"] += self.hosts[name]["inventory"]["VCPU"].get("used", 0)
            used.update(up=int(self._is_up(name)), enabled=int(name not in self.disabled_hosts))
            used.update(tag["name"] for tag in self.config["tags"] if self._has_tag(name, tag))
        return {name: dict(+used) for name, used in views.items()}

    @staticmethod
    def _convert_host_view(view):
        used = Counter(view["used"]) + Counter(view["tags"])
        used.update(
            instances=view["instance_count"], **{key: view[key] for key in ("io_ops", "up", "enabled")}
        )
        used.update(
            {
                (device["id"], name): used_amount
                for device in view["devices"]
                for name, used_amount in device["used"].items()
            }
        )
        return {name: amount for name, amount in used.items() if amount}

    def _get_pools(self):
        return {pool["name"]: pool for pool in self.config.get("pools", ())}

    def _list_serving_pools(self, host):
        return [
            name
            for name, pool in self._get_pools().items()
            if host in pool["hosts"] and not pool["on_request"]
        ]

    def _is_expired(self, timestamp):
        return self.now - timestamp > self.config["scheduler"]["claim_ttl_s"]

    def _is_up(self, host):
        return self.now - self.last_heartbeat_at[host] < self.config["scheduler"]["host_down_after_s"]

    def _has_tag(self, name, tag):
        return name in tag.get("members", ()) or ("when" in tag and CONDITIONS[tag["when"]](self, name))

    # The hard rules.

    def find_valid_hosts(self, request, key=None, pending_keys=()):
        key = key or request["instances"][0]
        moving_instance = self.instances[key] if request.get("move") else None
        ask = self._build_ask(request, moving_instance)
        return {
            host
            for host in self.hosts
            if self._passes_static_filters(host, ask, request, moving_instance)
            and self._has_capacity(host, ask, moving_instance)
            and self._list_disk_assignments(host, ask, moving_instance)
            and self._has_devices(host, ask, moving_instance)
            and self._passes_group_policy(host, ask, key, pending_keys)
        }

    def _build_ask(self, request, moving_instance):
        if moving_instance is None:
            return request
        resources = {
            "VCPU": moving_instance.allocations[0].cpus,
            "DISK_GB": moving_instance.allocations[0].disk,
        } | request.get("resources", {})
        ask = {
            key: moving_instance.ask[key] for key in FIELDS_PRESERVED_BY_MOVE if key in moving_instance.ask
        }
        if group := self.policies.get(self._get_group_key(ask)):
            ask["group"] = group
        return ask | {"resources": resources}

    def _passes_tag_rules(self, name, kind, ask):
        for tag in (tag for tag in self.config["tags"] if tag.get("kind", "host") == kind):
            policies = [
                policy
                for policy in self.config["policies"]
                if policy["tag"] == tag["name"] and ask.get("project") == "p"
            ]
            requested_strategy = ask.get("tags", {}).get(tag["name"])
            effective_strategy = (
                max(policies, key=lambda policy: policy["priority"])["strategy"]
                if policies
                else tag["default"]
            )
            if requested_strategy and not policies and tag.get("on_request"):
                effective_strategy = requested_strategy
            rejecting_strategy = "exclude" if name and self._has_tag(name, tag) else "require"
            if rejecting_strategy in (effective_strategy, requested_strategy):
                return False
        return True

    def _passes_static_filters(self, host, ask, request, moving_instance):
        host_spec, traits = self.hosts[host], set(self.hosts[host].get("traits", ()))
        if (
            moving_instance
            and host == moving_instance.allocations[0].host
            and not request.get("allow_same_host")
        ):
            return False
        if (
            moving_instance
            and host_spec.get("cell") != self.hosts[moving_instance.allocations[0].host].get("cell")
            and not request.get("allow_cross_cell")
        ):
            return False
        return (
            self._is_up(host)
            and host not in self.disabled_hosts
            and host in request.get("force_hosts", [host])
            and host not in request.get("ignore_hosts", ())
            and ask.get("zone") in (None, host_spec.get("zone"))
            and traits >= set(ask.get("required_traits", ()))
            and traits.isdisjoint(ask.get("forbidden_traits", ()))
            and self._passes_tag_rules(host, "host", ask)
        )

    def _fits_amount(self, owner, resource_class, amount, moving_instance):
        existing_amount = (
            replace(moving_instance.allocations[0], stale_usage=Counter()).compute_usage()[
                owner, resource_class
            ]
            if moving_instance
            else 0
        )
        return amount <= existing_amount or amount - existing_amount <= self.get_free_amount(
            owner, resource_class
        )

    def _is_within_max_unit(self, host, resource_class, amount):
        inventory = self.hosts[host]["inventory"][resource_class]
        return amount <= inventory.get("max_unit", inventory["total"])

    def _has_capacity(self, host, ask, moving_instance):
        settings, used, cpus = self.config["filter_scheduler"], self.get_usage(host), ask["resources"]["VCPU"]
        is_same_host = moving_instance and moving_instance.allocations[0].host == host
        return (
            self._fits_amount(host, "VCPU", cpus, moving_instance)
            and self._is_within_max_unit(host, "VCPU", cpus)
            and (is_same_host or used["instances"] < settings.get("max_instances_per_host", 99))
            and used["io_ops"] < settings.get("max_io_ops_per_host", 99)
        )

    def _list_disk_assignments(self, host, ask, moving_instance):
        """Each way to serve the request: the pool of its disk, or None, and then those of its volumes."""
        disk, attached = (
            ask["resources"]["DISK_GB"],
            [
                pool_name
                for pool_name, pool_config in self._get_pools().items()
                if host in pool_config["hosts"]
            ],
        )
        allowed = [name for name in attached if self._passes_tag_rules(name, "storage", ask)]
        if not disk:
            root_pools = [None]
        elif moving_instance and moving_instance.allocations[0].pool and moving_instance.allocations[0].disk:
            root_pools = [name for name in attached if name == moving_instance.allocations[0].pool]
        elif self._list_serving_pools(host):
            root_pools = [name for name in self._list_serving_pools(host) if name in allowed]
        else:
            fits = self._fits_amount(host, "DISK_GB", disk, moving_instance) and self._is_within_max_unit(
                host, "DISK_GB", disk
            )
            root_pools = [None] if fits and self._passes_tag_rules(None, "storage", ask) else []
        volumes = [
            [(pool, size)] if pool in attached else []
            for pool, size in (moving_instance.allocations[0].volumes if moving_instance else ())
        ]
        for entry in ask.get("pools", ()):
            size = entry["resources"]["DISK_GB"]
            volumes.append([(name, size) for name in allowed if entry.get("name", name) == name])
        assignments = []
        for root_pool, *volume_usages in product(root_pools, *volumes):
            totals = sum(
                (Counter({pool: size}) for pool, size in [(root_pool, disk), *volume_usages] if pool),
                Counter(),
            )
            if all(
                self._fits_amount(pool, "DISK_GB", size, moving_instance) for pool, size in totals.items()
            ):
                assignments.append((root_pool, volume_usages))
        return assignments

    def _find_available_devices(self, host, entry, moving_instance):
        used = self.get_usage(host)
        used.subtract(
            {
                name: amount
                for (usage_owner, name), amount in moving_instance.allocations[0].compute_usage().items()
                if usage_owner == host
            }
            if moving_instance
            else {}
        )
        cores = entry.get("cores", 0)
        return {
            key
            for device in self.hosts[host].get("devices", ())
            if used[key := device["id"], "slots"] < (1 if cores == 100 else device["slots"])
            and used[key, "cores"] + max(cores, 1) <= 100
            and used[key, "memory_mb"] + entry["memory_mb"] <= device["memory_mb"]
        }

    def _has_devices(self, host, ask, moving_instance):
        return all(
            len(self._find_available_devices(host, entry, moving_instance)) >= entry["count"]
            for entry in ask.get("devices", ())
        )

    def _passes_group_policy(self, host, ask, key, pending_keys):
        group = ask.get("group", {})
        if group.get("policy") not in ("affinity", "anti-affinity"):
            return True
        is_affinity, scope_field = group["policy"] == "affinity", group.get("scope", "name")
        member_scopes = []
        for other_key, instance_state in self.instances.items():
            is_same_group = (
                instance_state.ask.get("project"),
                instance_state.ask.get("group", {}).get("name"),
            ) == (
                ask.get("project"),
                group["name"],
            )
            if is_same_group and other_key != key and not (is_affinity and other_key in pending_keys):
                allocations = instance_state.get_all_allocations()
                if is_affinity and instance_state.target:
                    allocations = [instance_state.target]
                elif is_affinity:
                    allocations = [] if instance_state.released_at else allocations[:1]
                member_scopes += [
                    self.hosts[name].get(scope_field)
                    for name in {allocation.host for allocation in allocations}
                ]
        scope = self.hosts[host].get(scope_field)
        if scope is None:
            return False
        return (
            not member_scopes or scope in member_scopes
            if is_affinity
            else member_scopes.count(scope) < group.get("max_members", 1)
        )

    # Placing.

    def _apply_selection(self, request, error_type, response):
        snapshot, keys = deepcopy((self.instances, self.policies)), request["instances"]
        existing_allocations = {key: self._find_existing_allocation(key, request) for key in keys}
        unplaced_keys = [key for key in keys if not existing_allocations[key]]
        if error := next(
            (existing for existing in existing_allocations.values() if isinstance(existing, str)), None
        ):
            assert error_type == error
        elif unplaced_keys and not request.get("move") and self.is_scope_changing(request):
            assert error_type == "Conflict"
        elif error_type:
            assert error_type == ("NoValidHost" if any(map(self._is_up, self.hosts)) else "Unavailable")
            assert unplaced_keys
            assert len(unplaced_keys) > 1 or not self.find_valid_hosts(request, unplaced_keys[0]), (
                "refused although a host is valid"
            )
        else:
            for key, selection in zip(keys, response["selections"], strict=True):
                if existing_allocations[key]:
                    assert selection["host"] == existing_allocations[key].host
                else:
                    self._apply_claim(
                        key,
                        request,
                        selection,
                        unplaced_keys[unplaced_keys.index(key) :] if request.get("move") else (),
                    )
        if error_type or request.get("dry_run"):
            self.instances, self.policies = snapshot
        for key in self.instances:
            self.tombstones.pop(key, None)

    def _find_existing_allocation(self, key, request):
        """The allocation that already satisfies the request, or an error, or None."""
        instance_state = self.instances.get(key)
        if request.get("move"):
            return instance_state.target if instance_state else "NotFound"
        if instance_state is None or instance_state.allocations[0].host not in request.get(
            "ignore_hosts", ()
        ):
            return instance_state and instance_state.allocations[0]
        if instance_state.target or not instance_state.allocations[0].claimed_at:
            return "Conflict"
        return self._remove_allocation(key, instance_state.allocations[0].host)

    def _apply_claim(self, key, request, selection, pending_keys):
        host, moving_instance = selection["host"], self.instances[key] if request.get("move") else None
        ask, valid_hosts = (
            self._build_ask(request, moving_instance),
            self.find_valid_hosts(request, key, pending_keys),
        )
        assert {host, *selection["alternates"]} <= valid_hosts
        disk, pool_usages = (
            ask["resources"]["DISK_GB"],
            [(usage["name"], usage["resources"]["DISK_GB"]) for usage in selection["pools"]],
        )
        assignments = [
            (root_pool, volumes)
            for root_pool, volumes in self._list_disk_assignments(host, ask, moving_instance)
            if sorted(pool_usages) == sorted(volumes + ([(root_pool, disk)] if root_pool else []))
        ]
        assert assignments, "the pools do not fit"
        for entry in ask.get("devices", ()):
            assert (
                len(
                    {device["id"] for device in selection["devices"]}
                    & self._find_available_devices(host, entry, moving_instance)
                )
                == entry["count"]
            )
        root_pool, volumes = assignments[0]
        allocation = ModelAllocation(
            host,
            ask["resources"]["VCPU"],
            disk,
            root_pool,
            bool(root_pool),
            volumes,
            selection["devices"],
            self.now,
            True,
        )
        other_allocations = (
            self.instances[key].allocations[bool(moving_instance) :] if key in self.instances else []
        )
        if any(other.host == host for other in other_allocations):
            allocation.resized_at = self.now
        if "policy" in ask.get("group", {}):
            self.policies[self._get_group_key(ask)] = ask["group"]
        if moving_instance:
            moving_instance.target, moving_instance.first_request = allocation, None
        else:
            other_allocations = (
                [
                    other_allocation
                    for other_allocation in self.instances[key].allocations
                    if other_allocation.host != host
                ]
                if key in self.instances
                else []
            )
            self.instances[key] = ModelInstance([allocation, *other_allocations], ask, request)

    def finish_move(self, instance, keep):
        instance_state = self.instances.get(instance)
        if instance_state is None:
            return "NotFound"
        if instance_state.target and keep == "destination":
            target = instance_state.target
            if target.claimed_at or target.host == instance_state.allocations[0].host:
                target.resized_at = self.now
            self._commit_move(instance_state)
        elif target := instance_state.target:
            source = instance_state.allocations[0]
            if target.host == source.host and source.compute_usage() - target.compute_usage():
                source.resized_at, source.is_reverted = self.now, True
        instance_state.target = None
        return None

    def _commit_move(self, instance_state):
        source, target, instance_state.target = instance_state.allocations[0], instance_state.target, None
        instance_state.released_at = None
        if source.host == target.host:
            target.claimed_at, target.is_building = source.claimed_at, source.is_building
        instance_state.allocations = [
            target,
            *(allocation for allocation in instance_state.allocations[1:] if allocation.host != target.host),
        ]

    def _remove_allocation(self, key, host):
        instance_state = self.instances[key]
        if instance_state.target and instance_state.target.host == host:
            instance_state.target = None
        if instance_state.target and instance_state.allocations[0].host == host:
            self._commit_move(instance_state)
        instance_state.allocations = [
            allocation for allocation in instance_state.allocations if allocation.host != host
        ]
        if not instance_state.allocations:
            del self.instances[key]

    def release(self, instances):
        for key in instances:
            instance = self.instances.pop(key, None)
            tombstone = self.tombstones.pop(key, None)
            if tombstone and tombstone.released_at:
                self.tombstones[key] = tombstone
            elif (instance := instance or tombstone) and instance.ask.get("group", {}).get(
                "policy"
            ) == "affinity":
                self.tombstones[key] = replace(
                    instance,
                    allocations=instance.allocations[:1],
                    target=None,
                    deleted_at=self.now,
                    released_at=self.now,
                )

    # Agents and operators.

    def report_host(self, name, **report):
        self.hosts[name] = {"name": name, **report}
        self.heartbeat(name, is_repeat=False)

    def heartbeat(self, name, is_repeat=True):
        if name not in self.hosts:
            return
        self.last_heartbeat_at[name] = self.now
        if (listing := self.hosts[name].get("instances")) is not None:
            for key in self.instances.keys() - {reported_instance["id"] for reported_instance in listing}:
                self._handle_omitted_instance(key, name)
            for reported_instance in listing:
                self._handle_reported_instance(reported_instance, name, is_repeat)

    def _handle_omitted_instance(self, key, host):
        instance_state = self.instances[key]
        allocation = next(
            (
                allocation
                for allocation in reversed(instance_state.get_all_allocations())
                if allocation.host == host
            ),
            None,
        )
        if allocation is None or (instance_state.target and instance_state.allocations[0].host == host):
            return
        if (
            self._is_expired(allocation.claimed_at)
            if allocation.claimed_at
            else allocation is not instance_state.target
        ):
            self._remove_allocation(key, host)
            if key not in self.instances:
                self.tombstones[key] = replace(instance_state, allocations=[allocation], deleted_at=self.now)

    def _handle_reported_instance(self, reported_instance, host, is_repeat):
        key = reported_instance["id"]
        if tombstone := self.tombstones.pop(key, None):
            self.instances[key] = tombstone
            tombstone.allocations[0].claimed_at = None
            if tombstone.allocations[0].host != host:
                tombstone.allocations = [
                    replace(
                        tombstone.allocations[0], host=host, devices=[], is_building=False, resized_at=None
                    )
                ]
        instance_state = self.instances.setdefault(key, ModelInstance([], {}))
        if instance_state.released_at and self._is_expired(instance_state.released_at):
            instance_state.released_at = None
        if all(allocation.host != host for allocation in instance_state.get_all_allocations()):
            primary_allocation = (
                instance_state.allocations[0] if instance_state.allocations else ModelAllocation(host, 0, 0)
            )
            instance_state.allocations.append(
                ModelAllocation(
                    host,
                    0,
                    primary_allocation.disk,
                    primary_allocation.pool,
                    primary_allocation.is_pool_claimed,
                )
            )
        if instance_state.allocations[0].host == host:
            instance_state.ask = instance_state.ask | {
                name: reported_instance[name] for name in ("project",) if name in reported_instance
            }
            if (
                "group" in reported_instance
                and instance_state.ask.get("group", {}).get("name") != reported_instance["group"]
            ):
                instance_state.ask["group"] = {"name": reported_instance["group"]}
        for allocation in instance_state.get_all_allocations():
            if (
                allocation is instance_state.target
                and instance_state.allocations[0].host == allocation.host == host
            ):
                allocation.claimed_at, allocation.is_building = None, False
            elif allocation.host == host:
                self._apply_listing(
                    allocation,
                    reported_instance,
                    is_repeat,
                    keep_larger_amounts=bool(instance_state.target)
                    and allocation is instance_state.allocations[0],
                )

    def _apply_listing(self, allocation, reported_instance, is_repeat, keep_larger_amounts):
        allocation.stale_usage = Counter()
        listed = deepcopy(allocation)
        self._replace_amounts(listed, reported_instance, keep_larger_amounts=False)
        is_before_claim = is_repeat and allocation.claimed_at and not self._is_expired(allocation.claimed_at)
        is_resizing = allocation.resized_at and not self._is_expired(allocation.resized_at)
        if is_before_claim or (
            is_resizing and (allocation.is_reverted or +listed.compute_usage() != +allocation.compute_usage())
        ):
            allocation.stale_usage = listed.compute_usage()
            if not is_before_claim:
                allocation.claimed_at, allocation.is_building, allocation.is_busy = (
                    None,
                    listed.is_building,
                    listed.is_busy,
                )
        else:
            allocation.resized_at, allocation.is_reverted = None, False
            self._replace_amounts(allocation, reported_instance, keep_larger_amounts)

    def _replace_amounts(self, allocation, reported_instance, keep_larger_amounts):
        cpus, disk = (
            reported_instance["resources"]["VCPU"],
            reported_instance["resources"].get(
                "DISK_GB", allocation.disk if allocation.is_pool_claimed else 0
            ),
        )
        if "pools" in reported_instance:
            allocation.volumes = [
                (usage["name"], usage["resources"]["DISK_GB"]) for usage in reported_instance["pools"]
            ]
            if allocation.is_pool_claimed:
                allocation.pool, disk = allocation.volumes.pop()
        elif not (allocation.is_pool_claimed and self._list_serving_pools(allocation.host)):
            allocation.pool = next(iter(self._list_serving_pools(allocation.host)), None)
        allocation.cpus, allocation.disk = (
            (max(cpus, allocation.cpus), max(disk, allocation.disk)) if keep_larger_amounts else (cpus, disk)
        )
        allocation.claimed_at, allocation.is_busy = None, reported_instance.get("task_state") == "spawning"
        allocation.is_building &= "task_state" in reported_instance

    def report_build_failure(self, host, instance):
        if host not in self.hosts:
            return "NotFound"
        instance_state = self.instances.get(instance)
        if instance_state and instance_state.target and instance_state.target.host == host:
            instance_state.target = None
        elif instance_state and any(
            allocation.host == host and allocation.is_building for allocation in instance_state.allocations
        ):
            self._remove_allocation(instance, host)
        return None

    def set_config(self, config):
        self.config = config
        self._delete_expired_tombstones()

    def set_host(self, name, enabled):
        if name not in self.hosts:
            return "NotFound"
        self.disabled_hosts = self.disabled_hosts - {name} if enabled else self.disabled_hosts | {name}
        return None

    def remove_host(self, name, force):
        if name not in self.hosts:
            return "NotFound"
        if self.get_usage(name)["instances"] and not force:
            return "Conflict"
        for key in list(self.instances):
            self._remove_allocation(key, name)
        del self.hosts[name]
        self.disabled_hosts.discard(name)
        return None
