"""Every case in tests/cases, in memory."""

import pytest

from steelyard.client.embedded import EmbeddedClient
from tests.cases.runner import load_cases, run_case
from tests.engine.fleets import InMemoryFleet


@pytest.mark.parametrize("case", load_cases())
async def test_case(case):
    fleet = InMemoryFleet()

    async def advance_clock(seconds):
        fleet.now += seconds

    await run_case(EmbeddedClient(fleet.service), case, advance_clock)
