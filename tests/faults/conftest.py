"""A module's tests share one fleet, on a Redis of its own; each test has its own hosts in it."""

import pytest

import steelyard
from tests.faults.claim_checker import ClaimChecker
from tests.faults.fault_harness import FaultHarness
from tests.support import Redis
from tests.support.process import TIMEOUT_S
from tests.support.redis import SHIPPED_CONFIG


@pytest.fixture(scope="module")
def harness(broker):
    with Redis(SHIPPED_CONFIG) as redis, FaultHarness(broker, redis) as harness:
        harness.skip_recovery_window().start_workers(2)
        yield harness


@pytest.fixture
def isolated_harness(broker):
    """With no workers yet, for a test that leaves its fleet unusable."""
    with Redis() as redis, FaultHarness(broker, redis) as harness:
        yield harness.skip_recovery_window()


@pytest.fixture
async def client(harness):
    async with steelyard.connect(harness.amqp_url, timeout=TIMEOUT_S) as client:
        yield client


@pytest.fixture
async def checker(harness, client):
    return await ClaimChecker.create_with_hosts(harness, client)
