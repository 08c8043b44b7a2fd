"""Neither interpreting nor compiling the kernel counts toward an embedded call's deadline."""

from itertools import count
from types import SimpleNamespace

import pytest

from steelyard.client.embedded import EmbeddedClient
from steelyard.engine.api import Deadline, DeadlineExceededError, Engine
from steelyard.service import in_memory

INVENTORY = {"VCPU": {"total": 8}}
REQUEST = {"instances": ["a", "b", "c"], "resources": {"VCPU": 1}}


@pytest.fixture
def compilations(monkeypatch):
    """Replaces the compiler with a mock, and has one item for each call to it."""
    calls = []
    compiler = SimpleNamespace(compile_functions=lambda: calls.append(1), is_compiled=lambda: bool(calls))
    monkeypatch.setattr(in_memory, "jit", compiler)
    return calls


async def create_client(cpu_clock=None):
    client = EmbeddedClient(in_memory.InMemoryService(engine=Engine(0, Deadline(cpu_clock))))
    await client.call("report_host", {"name": "h", "inventory": INVENTORY})
    return client


@pytest.mark.parametrize("wait_s", [0, 1])
async def test_call_that_expires_before_compilation_runs_again(compilations, wait_s):
    seconds = count(step=10)
    client = await create_client(lambda: 0 if compilations else next(seconds))
    assert len((await client.call("select_destinations", REQUEST | {"wait_s": wait_s}))["selections"]) == 3
    assert compilations


async def test_call_that_expires_after_compilation_fails(compilations):
    client = await create_client(count(step=10).__next__)
    with pytest.raises(DeadlineExceededError):
        await client.call("select_destinations", REQUEST)


async def test_reporting_many_hosts_compiles_the_kernel(compilations, monkeypatch):
    monkeypatch.setattr(in_memory, "_MAX_INTERPRETED_HOSTS", 100)
    client = await create_client()
    for index in range(100):
        assert index > 50 or not compilations
        await client.call("report_host", {"name": f"h{index}", "inventory": INVENTORY})
    assert compilations
