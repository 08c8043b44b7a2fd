import logging

import pytest

from tests.benchmarks.nova_schedulers import get_log_path, run_stack, run_steelyard_scheduler
from tests.nova_integration import heterogeneous_hosts
from tests.nova_integration.conductor import Conductor
from tests.nova_integration.placement_proxy import run_placement_proxy


@pytest.fixture(scope="session")
def stack(tmp_path_factory):
    with run_stack(tmp_path_factory.mktemp("nova"), heterogeneous_hosts.HOST_COUNT) as stack:
        yield stack
        # Nova's client logs errors when the broker stops.
        logging.disable()


@pytest.fixture(scope="session")
def session_conductor(stack):
    conductor = Conductor(stack)
    heterogeneous_hosts.build_fleet(stack)
    return conductor


@pytest.fixture
def conductor(stack, session_conductor):
    yield session_conductor
    session_conductor.release_all_instances()
    if (log := get_log_path(stack, "steelyard")).exists():
        print(log.read_text()[-2500:])  # Shown if the test failed.
        assert '"fault"' not in log.read_text()


@pytest.fixture
def steelyard_conductor(stack, conductor):
    """A conductor served by the replacement, with Nova's default settings."""
    with run_steelyard_scheduler(stack):
        yield conductor


@pytest.fixture
def placement_proxy(stack):
    with run_placement_proxy(stack) as proxy:
        yield proxy


@pytest.fixture
def assert_rejected(conductor):
    """A function that sends a request, asserts that it fails without a claim, and returns the reason."""
    from nova.exception import NoValidHost

    def send_rejected_request(request):
        with pytest.raises(NoValidHost) as raised:
            conductor.select_destinations(request)
        assert not conductor.get_allocated_instances(request[1])
        return raised.value.format_message().removeprefix("No valid host was found. ")

    return send_rejected_request
