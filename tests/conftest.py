"""Real servers for the tests. One that stops or harms a server starts its own, from tests.support."""

import os
from contextlib import contextmanager, nullcontext

import pytest
from hypothesis import settings

from tests.support import RabbitMQ, Redis, Stack
from tests.support.compose import ComposeServers, is_compose_available

# A developer's own settings must not lead a test to a real fleet.
for name in [name for name in os.environ if name.startswith("STEELYARD_")]:
    del os.environ[name]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def compose_servers():
    with ComposeServers() if is_compose_available() else nullcontext() as servers:
        yield servers


@pytest.fixture(scope="session")
def broker(compose_servers):
    with nullcontext(compose_servers) if compose_servers else RabbitMQ() as broker:
        yield broker


@pytest.fixture(scope="session")
def redis_url(compose_servers):
    if compose_servers:
        yield compose_servers.redis_url
    else:
        with Redis() as redis:
            yield redis.url


@contextmanager
def create_empty_stack(broker, redis_url):
    with Stack(broker, redis_url) as stack:
        yield stack
        for worker in stack.workers:
            print(worker.log[-4000:])  # Shown if the test failed.
    broker.delete_vhost(stack.vhost)


@pytest.fixture
def stack(broker, redis_url):
    """An empty fleet with no workers yet: call `stack.start_workers(n)`."""
    with create_empty_stack(broker, redis_url) as stack:
        yield stack


@pytest.fixture(scope="module")
def module_stack(broker, redis_url):
    """As `stack`, shared by a module's tests."""
    with create_empty_stack(broker, redis_url) as stack:
        yield stack
