"""A short soak, and proof that the soak can fail."""

import pytest

from tests.soak import fleet
from tests.soak.invariant_checker import InvariantChecker
from tests.soak.run import has_memory_growth, run_soak

VCPU_REQUEST = {"resources": {"VCPU": 1}}
ANTI_AFFINITY_REQUEST = VCPU_REQUEST | {"group": {"name": "g", "policy": "anti-affinity"}}
AFFINITY_REQUEST = VCPU_REQUEST | {"group": {"name": "g", "policy": "affinity"}}


async def test_short_soak_violates_no_invariant(broker):
    checker = await run_soak(broker, call_count=20_000, fault_count=5, seed=1)
    assert not checker.violations
    assert checker.outcomes["ok"] > checker.outcomes["NoValidHost"] > 0
    assert {
        "adoption",
        "abandoned move",
        "growth",
        "preemption",
        "delayed message",
    } <= checker.step_counts.keys()


async def test_soak_fails_when_workers_overbook(broker):
    checker = await run_soak(broker, call_count=4_000, fault_count=0, seed=1, has_overbooking_workers=True)
    assert checker.violations["overbooked"]


def build_checker(request, hosts):
    checker = InvariantChecker()
    for index, host in enumerate(hosts):
        devices = [{"id": "gpu0"} for _ in request.get("devices", ())]
        checker.record_claim(
            request,
            {"instance": f"vm{index}", "host": host, "pools": [{"name": "east"}], "devices": devices},
        )
    return checker


@pytest.mark.parametrize(
    ("request_", "hosts", "invariant"),
    [
        ({"resources": {"VCPU": fleet.VCPUS_PER_HOST}}, ["host10", "host10"], "overbooked"),
        ({"resources": {"VCPU": 1, "DISK_GB": fleet.POOL_GB}}, ["host10", "host11"], "overbooked"),
        (VCPU_REQUEST | {"devices": [{"memory_mb": 1, "cores": 51}]}, ["host10", "host10"], "overbooked"),
        (ANTI_AFFINITY_REQUEST, ["host10", "host16", "host22"], "overbooked"),
        ({"resources": {"VCPU": 21}, "project": fleet.QUOTA_PROJECT}, ["host10", "host11"], "overbooked"),
        ({"resources": {"VCPU": 17}, "reservation": "gold"}, ["host10", "host11"], "overbooked"),
        (AFFINITY_REQUEST, ["host10", "host11"], "rule ignored"),
        (VCPU_REQUEST, ["host10", fleet.RESERVED_HOSTS[0]], "rule ignored"),
    ],
    ids=["host", "pool", "device", "anti-affinity", "quota", "reservation", "affinity", "reserved host"],
)
def test_checker_detects_first_violating_claim(request_, hosts, invariant):
    assert not build_checker(request_, hosts[:-1]).violations
    assert build_checker(request_, hosts).violations == {invariant: 1}


def test_checker_detects_lost_and_leaked_claims():
    checker = build_checker(VCPU_REQUEST, ["host10"])
    checker.check_final_claims({("released", "host10")})
    assert checker.violations == {"claim lost": 1, "not exactly once": 1}


@pytest.mark.parametrize(("counted_vcpus", "expected"), [(1, {}), (0, {"undercounted": 1})])
def test_checker_requires_usage_only_for_claims_active_throughout(counted_vcpus, expected):
    checker = build_checker(VCPU_REQUEST, ["host10"] * 2)
    initial_vcpus = checker.get_claimed_vcpus("host10")
    checker.record_release({"instance": "vm0", "host": "host10", "devices": []})
    checker.record_claim(VCPU_REQUEST, {"instance": "later", "host": "host10", "devices": []})
    checker.check_usage("host10", initial_vcpus, [{"instance": "vm1", "resources": {"VCPU": counted_vcpus}}])
    assert checker.violations == expected


@pytest.mark.parametrize(
    ("memory_samples", "expected"), [([95, 126, 120, 138], False), ([150, 500, 900, 1_600], True)]
)
def test_leak_check_distinguishes_fluctuation_from_growth(memory_samples, expected):
    assert has_memory_growth(memory_samples) is expected
