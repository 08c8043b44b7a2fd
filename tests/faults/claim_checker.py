"""A caller that records its responses, and verifies the stored claims against them."""

import asyncio
import itertools
import secrets
from collections import Counter
from contextlib import asynccontextmanager

import steelyard
from steelyard.store.counter_check import find_counter_mismatches
from tests.support import wait_until_async
from tests.support.process import TIMEOUT_S

CONFIG = {"scheduler": {"host_down_after_s": 3600}}
HOST_COUNT, VCPUS_PER_HOST = 4, 10
_CALLER_COUNT = 8


async def retry_while_unavailable(method, **params):
    """Call `method` until it returns, or raises anything but Unavailable."""
    async with asyncio.timeout(TIMEOUT_S):
        while True:
            try:
                return await method(**params)
            except steelyard.Unavailable:
                await asyncio.sleep(0.05)


class ClaimChecker:
    def __init__(self, harness, client):
        self.harness, self.client = harness, client
        self.name_prefix = secrets.token_hex(3)
        self.hosts = [f"{self.name_prefix}-h{index}" for index in range(HOST_COUNT)]
        self.expected_claims = {}
        self.response_count = 0
        self._instance_counter = itertools.count()

    @classmethod
    async def create_with_hosts(cls, harness, client):
        checker = cls(harness, client)
        await retry_while_unavailable(client.set_config, config=CONFIG)
        await checker.report_hosts()
        return checker

    async def report_hosts(self, **fields):
        for host in self.hosts:
            await self.client.report_host(name=host, inventory={"VCPU": {"total": VCPUS_PER_HOST}}, **fields)

    def build_request(self, instance=None):
        instance = instance or f"{self.name_prefix}-vm{next(self._instance_counter)}"
        return {"instances": [instance], "resources": {"VCPU": 1}, "force_hosts": self.hosts}

    def record_selection(self, selection):
        self.expected_claims[selection["instance"]] = selection["host"]
        assert Counter(self.expected_claims.values())[selection["host"]] <= VCPUS_PER_HOST, "overbooked"

    async def place_instance(self, instance=None, client=None):
        call = (client or self.client).call
        response = await retry_while_unavailable(
            lambda request: call("select_destinations", request), request=self.build_request(instance)
        )
        self.record_selection(response["selections"][0])
        return response["selections"][0]["instance"]

    async def release_instance(self, instance, client=None):
        del self.expected_claims[instance]
        await retry_while_unavailable((client or self.client).release, instances=[instance])

    @asynccontextmanager
    async def generate_load(self):
        """Keeps the hosts nearly full, with calls in flight from before the block until after it."""
        is_stopping = False

        async def run_caller():
            while not is_stopping:
                try:
                    await self.place_instance()
                except steelyard.NoValidHost:
                    for instance in list(self.expected_claims)[:2]:
                        if instance in self.expected_claims:
                            await self.release_instance(instance)
                self.response_count += 1
                await asyncio.sleep(0.005)

        async with asyncio.TaskGroup() as task_group:
            for _ in range(_CALLER_COUNT):
                task_group.create_task(run_caller())
            await self.wait_for_progress()
            yield
            await self.wait_for_progress()
            is_stopping = True

    async def wait_for_progress(self):
        target_count = self.response_count + 2 * HOST_COUNT * VCPUS_PER_HOST
        await wait_until_async(lambda: self.response_count >= target_count)

    async def get_active_claims(self, client=None):
        pages = [
            await retry_while_unavailable((client or self.client).list_claims, host=host)
            for host in self.hosts
        ]
        return {claim.instance: claim.host for page in pages for claim in page.claims}

    async def verify_claims(self, client=None):
        """Assert that the stored claims equal the acknowledged ones, and that the counters match."""
        claims = await self.get_active_claims(client)
        assert claims == self.expected_claims, (
            f"stored or acknowledged, but not both: {claims.items() ^ self.expected_claims.items()}"
        )
        async with self.harness.connect_store() as store:
            assert await find_counter_mismatches(store) == []
