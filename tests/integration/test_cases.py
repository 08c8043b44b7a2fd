"""The cases in tests/cases, through three workers. Nova's weights do not depend on the servers."""

import asyncio

import pytest

import steelyard
from tests.cases.runner import load_cases, run_case


@pytest.fixture(scope="module")
def amqp_url(module_stack):
    module_stack.start_workers(3)
    return module_stack.amqp_url


@pytest.mark.parametrize("case", load_cases(excluded_stem="nova"))
async def test_case(amqp_url, case):
    async with steelyard.connect(amqp_url) as client:
        for host in (await client.list_hosts()).hosts:
            await client.remove_host(name=host.name, force=True)
        for reservation in (await client.list_reservations()).reservations:
            await client.delete_reservation(name=reservation.name)
        await run_case(client, case, asyncio.sleep)
