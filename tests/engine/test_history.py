"""The history records each step of an instance's life, and `why` explains its current host."""

import pytest

from steelyard.messages.codec import convert_value
from steelyard.messages.errors import NotFound
from steelyard.messages.methods import METHODS
from steelyard.service.in_memory import InMemoryService

CPU = {"VCPU": 1}


class TimedFleet:
    def __init__(self):
        self.now = 1_000.0
        self.service = InMemoryService(lambda: self.now, seed=0)

    async def call_method(self, method, **params):
        return await self.service.dispatch_call(
            METHODS[method], convert_value(params, METHODS[method].params)
        )

    async def report_host(self, name, *instances):
        listing = [{"id": instance, "resources": CPU} for instance in instances]
        await self.call_method("report_host", name=name, inventory={"VCPU": {"total": 8}}, instances=listing)

    async def list_events(self):
        page = await self.call_method("history", instance="vm")
        return [(event.outcome, event.host) for event in reversed(page.decisions)]

    async def start_move(self):
        await self.report_host("a", "vm")
        await self.call_method("select_destinations", instances=["vm"], move=True)


@pytest.fixture
async def fleet():
    fleet = TimedFleet()
    await fleet.report_host("a")
    await fleet.report_host("b")
    await fleet.call_method("select_destinations", instances=["vm"], resources=CPU, force_hosts=["a"])
    return fleet


@pytest.mark.parametrize(
    ("keep", "expected_decision", "expected_later"),
    [
        ("source", ("placed", "a"), ["moved", "move_abandoned"]),
        ("destination", ("moved", "b"), ["move_finished"]),
    ],
)
async def test_why_returns_decision_behind_current_host(fleet, keep, expected_decision, expected_later):
    await fleet.start_move()
    await fleet.call_method("finish_move", instance="vm", keep=keep)
    decision = await fleet.call_method("why", instance="vm")
    assert (decision.outcome, decision.host) == expected_decision
    assert [event.outcome for event in decision.later_events] == expected_later


async def test_claim_expiry_adoption_and_departure_are_recorded(fleet):
    fleet.now += 601
    await fleet.report_host("a")
    await fleet.report_host("b", "vm")
    await fleet.report_host("b", "vm")
    await fleet.report_host("b")
    assert await fleet.list_events() == [
        ("placed", "a"),
        ("expired", "a"),
        ("adopted", "b"),
        ("released", "b"),
    ]


async def test_build_failure_is_recorded_once(fleet):
    for _ in range(2):
        await fleet.call_method("report_build_failure", host="a", instance="vm")
    assert await fleet.list_events() == [("placed", "a"), ("build_failed", "a")]


@pytest.mark.parametrize("cause", ["expiry", "build failure", "host removal"])
async def test_losing_the_destination_abandons_the_move(fleet, cause):
    await fleet.start_move()
    if cause == "expiry":
        fleet.now += 601
        await fleet.report_host("b")
    elif cause == "build failure":
        await fleet.call_method("report_build_failure", host="b", instance="vm")
    else:
        await fleet.call_method("remove_host", name="b", force=True)
    assert (await fleet.list_events())[-1] == ("move_abandoned", "b")
    assert (await fleet.call_method("why", instance="vm")).host == "a"


async def test_removing_the_source_finishes_the_move(fleet):
    await fleet.start_move()
    await fleet.call_method("remove_host", name="a", force=True)
    assert (await fleet.list_events())[-1] == ("move_finished", "b")


async def test_finish_move_of_several_instances_is_atomic(fleet):
    await fleet.start_move()
    await fleet.report_host("b", "idle")
    with pytest.raises(NotFound):
        await fleet.call_method("finish_move", instances=["vm", "unknown"], keep="source")
    assert (await fleet.list_events())[-1] == ("moved", "b")
    assert (
        await fleet.call_method("finish_move", instances=["vm", "idle"], keep="source", list_unchanged=True)
    ).unchanged == ("idle",)
    assert [claim.host for claim in (await fleet.call_method("list_claims", instance="vm")).claims] == ["a"]
