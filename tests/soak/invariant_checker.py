"""Checks the guarantees against what clients saw and what really runs. It imports nothing of Steelyard's.

A claim is active from the arrival of its response until just before the call that ends it is sent. The
fleet must hold it for all that time, so whatever exceeds a limit here was overbooked there.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from tests.soak import fleet
from tests.soak.fleet import Json

_MAX_EXAMPLES = 20
# The counter, the amount, and its limit.
Usage = tuple[tuple[str, ...], int, int]


class InvariantChecker:
    def __init__(self) -> None:
        self.outcomes: Counter[str] = Counter()
        self.step_counts: Counter[str] = Counter()
        self.violations: Counter[str] = Counter()
        self.examples: list[str] = []
        # By host and instance: the request and its selection.
        self.claims_by_host: dict[str, dict[str, tuple[Json, Json]]] = {host: {} for host in fleet.HOSTS}
        # By host and instance: the resources in real use, which is what agents report. Each has a claim.
        self.running_by_host: dict[str, dict[str, Json]] = {host: {} for host in fleet.HOSTS}
        # A call that ended in Unavailable may still take effect later.
        self.indeterminate_instances: set[str] = set()
        self._steps_by_instance: dict[str, list[str]] = {}
        self._used: Counter[tuple[str, ...]] = Counter()
        self._affinity_host_counts: defaultdict[str, Counter[str]] = defaultdict(Counter)

    @property
    def call_count(self) -> int:
        return self.outcomes.total()

    def record_violation(self, invariant: str, detail: str) -> None:
        self.violations[invariant] += 1
        if len(self.examples) < _MAX_EXAMPLES:
            self.examples.append(f"{invariant}, at call {self.call_count:,}: {detail}")

    def record_claim(self, request: Json, selection: Json) -> None:
        host, instance_id = selection["host"], selection["instance"]
        self.claims_by_host[host][instance_id] = (request, selection)
        for counter_key, amount, limit in _iter_usage(request, selection):
            self._used[counter_key] += amount
            if self._used[counter_key] > limit:
                self.record_violation(
                    "overbooked",
                    f"{instance_id} takes {' '.join(counter_key)} to {self._used[counter_key]} of {limit}",
                )
        if host in fleet.RESERVED_HOSTS and request.get("project") != fleet.OWNER_PROJECT:
            self.record_violation("rule ignored", f"{instance_id} is on {host}, which is reserved")
        if group := _get_affinity_group(request):
            self._affinity_host_counts[group][host] += 1
            if len(+self._affinity_host_counts[group]) > 1:
                self.record_violation("rule ignored", f"{instance_id} splits affinity group {group}")

    def record_step(self, instance_id: str, step: str) -> None:
        self.step_counts[step] += 1
        self._steps_by_instance.setdefault(instance_id, []).append(step)

    def record_deletion(self, selection: Json) -> None:
        self.record_release(selection)
        self._steps_by_instance.pop(selection["instance"], None)

    def record_running(self, host: str, instance_id: str, resources: Json) -> None:
        self.running_by_host[host][instance_id] = resources

    def record_resize(self, request: Json, selection: Json) -> None:
        """Replace the amounts of an active claim by those of `request`."""
        self._remove_claim(selection)
        self.record_claim(request, selection)

    def record_release(self, selection: Json) -> None:
        """Stop the instance on the host of `selection`, and end its claim there."""
        self.running_by_host[selection["host"]].pop(selection["instance"], None)
        self._remove_claim(selection)

    def _remove_claim(self, selection: Json) -> None:
        request, _ = self.claims_by_host[selection["host"]].pop(selection["instance"])
        for counter_key, amount, _ in _iter_usage(request, selection):
            self._used[counter_key] -= amount
        if group := _get_affinity_group(request):
            self._affinity_host_counts[group][selection["host"]] -= 1

    def get_active_claims(self) -> set[tuple[str, str]]:
        return {(instance_id, host) for host, claims in self.claims_by_host.items() for instance_id in claims}

    def get_claimed_vcpus(self, host: str) -> dict[str, int]:
        """Return the VCPU of each active claim on `host`."""
        return {
            name: request["resources"]["VCPU"] for name, (request, _) in self.claims_by_host[host].items()
        }

    def check_usage(self, host: str, initial_vcpus: Mapping[str, int], claims: list[Json]) -> None:
        """`claims`, read after `initial_vcpus`, must cover each claim that was active throughout."""
        for name, vcpus in self.get_claimed_vcpus(host).items():
            required = min(vcpus, initial_vcpus.get(name, 0))
            counted = max(
                (claim["resources"]["VCPU"] for claim in claims if claim["instance"] == name), default=0
            )
            if counted < required:
                steps = ", ".join(self._steps_by_instance.get(name, ())) or "placement"
                self.record_violation(
                    "undercounted", f"{name} has {counted} of {required} VCPU on {host} after {steps}"
                )

    def check_lost_claims(
        self, expected_claims: set[tuple[str, str]], actual_claims: set[tuple[str, str]]
    ) -> None:
        """`expected_claims` were active when `actual_claims` were requested."""
        for instance_id, host in (expected_claims & self.get_active_claims()) - actual_claims:
            self.record_violation("claim lost", f"{instance_id} is not on {host}")

    def check_final_claims(self, actual_claims: set[tuple[str, str]]) -> None:
        """With no call in flight, the fleet must hold exactly the active claims."""
        expected_claims = self.get_active_claims()
        self.check_lost_claims(expected_claims, actual_claims)
        for instance_id, host in actual_claims - expected_claims:
            if instance_id not in self.indeterminate_instances:
                self.record_violation("not exactly once", f"{instance_id} was released, but {host} holds it")


def _get_affinity_group(request: Json) -> str | None:
    group = request.get("group")
    return group["name"] if group and group["policy"] == "affinity" else None


def _iter_usage(request: Json, selection: Json) -> Iterator[Usage]:
    """Amounts come from the request, so a response cannot understate them."""
    host, resources = selection["host"], request["resources"]
    yield (host, "VCPU"), resources["VCPU"], fleet.VCPUS_PER_HOST
    if request.get("project") == fleet.QUOTA_PROJECT:
        yield ("quota", "VCPU"), resources["VCPU"], fleet.QUOTA_VCPUS
    if "reservation" in request:
        reserved_vcpus = fleet.RESERVATION["count"] * fleet.RESERVATION["resources"]["VCPU"]
        yield ("reservation", "VCPU"), resources["VCPU"], reserved_vcpus
    if "DISK_GB" in resources:
        yield (selection["pools"][0]["name"], "DISK_GB"), resources["DISK_GB"], fleet.POOL_GB
    for device_request, device in zip(request.get("devices", ()), selection["devices"], strict=True):
        for name, capacity in fleet.DEVICE_CAPACITY.items():
            yield (host, device["id"], name), device_request.get(name, 1), capacity
    if "group" in request and not _get_affinity_group(request):
        yield (request["group"]["name"], fleet.RACK_BY_HOST[host]), 1, fleet.MAX_MEMBERS_PER_RACK
