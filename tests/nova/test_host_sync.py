"""Provider trees whose query overlaps a claim or a release."""

import copy
import time

import pytest

from steelyard.nova.host_sync import HostSynchronizer


class FakePlacement:
    """Returns the tree of `host` with `used_vcpus`, after calling `on_query`."""

    def __init__(self, host, used_vcpus, on_query):
        self._trees, self._on_query = {host.node.uuid: copy.deepcopy(host.providers)}, on_query
        self._trees[host.node.uuid][host.node.uuid].resources["VCPU"].used = used_vcpus

    async def fetch_provider_trees(self, classes, uuid):
        self._on_query()
        return self._trees


@pytest.fixture
async def pending_claim(fleet_factory, nova):
    """A fleet of one host, on which the instance `vm` has an uncommitted claim of 2 VCPU."""
    fleet = fleet_factory()
    host = fleet.add_host("a")
    assert await fleet.create_selector(nova.build_spec(flavor={"vcpus": 2})).select_hosts(["vm"], {})
    return fleet, host


async def sync_host(fleet, host, used_vcpus, on_query=lambda: None):
    synchronizer = HostSynchronizer(fleet.settings, None, FakePlacement(host, used_vcpus, on_query))
    synchronizer.host_manager = fleet.host_manager
    assert host.node.uuid in fleet.host_manager.stale_host_uuids
    await synchronizer._sync_stale_trees()


def get_used_vcpus(host):
    return host.providers[host.node.uuid].resources["VCPU"].used


async def test_claim_in_flight_is_counted_once(pending_claim):
    fleet, host = pending_claim
    await sync_host(fleet, host, 2)
    fleet.host_manager.end_claim(host, "vm", time.monotonic())
    assert get_used_vcpus(host) == 2
    await sync_host(fleet, host, 5)
    assert get_used_vcpus(host) == 5


async def test_tree_from_before_a_release_is_discarded(pending_claim):
    fleet, host = pending_claim
    fleet.host_manager.end_claim(host, "vm", time.monotonic())
    await sync_host(fleet, host, 2, lambda: fleet.host_manager.on_instance_deleted("a", "vm"))
    assert get_used_vcpus(host) == 0
    await sync_host(fleet, host, 5)
    assert get_used_vcpus(host) == 5
