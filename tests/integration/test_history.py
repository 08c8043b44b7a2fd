"""`why`, `history` and `list_claims` return the same results through workers as in memory."""

import secrets

import pytest

import steelyard
from tests.engine.fleets import build_host
from tests.support import wait_until_async

CPU = {"VCPU": 1}


@pytest.fixture(scope="module")
def amqp_url(module_stack):
    module_stack.start_workers(2)
    return module_stack.amqp_url


@pytest.fixture(params=["embedded", "live"])
async def client(request, amqp_url):
    async with steelyard.connect(amqp_url) if request.param == "live" else steelyard.embedded() as client:
        for report in (build_host("Big", 64), build_host("small", 8)):
            await client.call("report_host", report)
        yield client
        for name in ("big", "small"):
            await client.remove_host(name=name, force=True)


@pytest.fixture
def unique_name():
    """The workers' history outlives a test."""
    return secrets.token_hex(4)


async def test_why_returns_selected_host_runner_up_and_decisive_weigher(client, unique_name):
    await client.select_destinations(instances=[unique_name], resources=CPU)
    await client.release(instances=[unique_name])
    decision = await client.why(instance=unique_name)
    assert (decision.outcome, decision.host, decision.settled_by) == ("placed", "Big", "cpu")
    assert [(contender.host, contender.weight) for contender in decision.contenders] == [
        ("Big", 1),
        ("small", 0),
    ]
    assert decision.ask.resources == CPU


async def test_why_returns_rejection_reason(client, unique_name):
    with pytest.raises(steelyard.NoValidHost) as exc_info:
        await client.select_destinations(instances=[unique_name], resources={"VCPU": 65})
    assert (await client.why(instance=unique_name)).reason == str(exc_info.value)


async def test_dry_run_and_explain_are_not_recorded(client, unique_name):
    await client.select_destinations(instances=[unique_name], resources=CPU, dry_run=True)
    await client.explain(instances=[unique_name], resources=CPU)
    with pytest.raises(steelyard.NotFound, match=unique_name):
        await client.why(instance=unique_name)


async def test_history_is_newest_first_and_filterable(client, unique_name):
    for _ in range(2):
        await client.select_destinations(instances=[unique_name], resources=CPU, project=unique_name)
    await client.select_destinations(instances=[unique_name], move=True)
    await client.release(instances=[unique_name])

    async def get_outcomes(**filters):
        return [decision.outcome for decision in (await client.history(**filters)).decisions]

    assert (
        await get_outcomes(instance=unique_name)
        == await get_outcomes(project=unique_name)
        == ["released", "moved", "placed"]
    )
    assert (
        await get_outcomes(project=unique_name, host="SMALL")
        == await get_outcomes(instance=unique_name, outcome="moved")
        == ["moved"]
    )


async def test_history_pagination_is_stable_during_appends(client, unique_name):
    names = [f"{unique_name}-{index}" for index in range(12)]
    for batch in (names[:7], names[7:8], names[8:]):
        await client.select_destinations(instances=batch, resources=CPU, project=unique_name)
    pages = [await client.history(project=unique_name, limit=3)]
    await client.release(instances=names)
    while pages[-1].next:
        pages.append(await client.history(project=unique_name, limit=3, before=pages[-1].next))
    assert [decision.instance for page in pages for decision in page.decisions] == names[::-1]


@pytest.mark.parametrize(
    "cursor", ["", "yesterday", "-1", "1-2-3-4", "9" * 400, "²"], ids=lambda text: text[:9]
)
async def test_invalid_cursor_is_rejected(client, cursor):
    with pytest.raises(steelyard.InvalidRequest, match="before"):
        await client.history(before=cursor)


async def test_claims_are_listed_with_their_state(client):
    await client.select_destinations(
        instances=["fresh", "moving"], resources=CPU, project="p", force_hosts=["big"]
    )
    await client.call(
        "report_host", build_host("Big", 64, instances=[{"id": "found", "resources": CPU, "group": "g"}])
    )
    await client.select_destinations(instances=["moving"], move=True)

    async def get_claims(**filters):
        return [
            (claim.instance, claim.host, claim.state)
            for claim in (await client.list_claims(**filters)).claims
        ]

    reported_claim, *project_claims = await get_claims()
    assert [reported_claim] == await get_claims(group="g") == [("found", "Big", "listed")]
    assert project_claims == [
        ("fresh", "Big", "claimed"),
        ("moving", "Big", "source"),
        ("moving", "small", "destination"),
    ]
    assert project_claims == await get_claims(project="p") == await get_claims(unlisted=True)
    first_page = await client.list_claims(limit=1)
    assert await get_claims(after=first_page.next) == await get_claims(host="SMALL") == project_claims[-1:]


async def test_adoption_build_failure_and_expiry_are_recorded(client, unique_name):
    adopted, failed, expired = (f"{unique_name}-{suffix}" for suffix in ("adopted", "failed", "expired"))
    report = build_host("Big", 64) | {"instances": [{"id": adopted, "resources": CPU}]}
    await client.call("report_host", report)
    await client.select_destinations(instances=(failed, expired), resources=CPU, force_hosts=("big",))
    await client.report_build_failure(host="big", instance=failed, cause="request")
    await client.set_config(config={"scheduler": {"claim_ttl_s": 0.001}})
    try:

        async def has_claim_expired():
            await client.call("report_host", report)
            return not (await client.list_claims(instance=expired)).claims

        await wait_until_async(has_claim_expired)
    finally:
        await client.set_config(config={})
    for name, expected_outcomes in (
        (adopted, ["adopted"]),
        (failed, ["placed", "build_failed"]),
        (expired, ["placed", "expired"]),
    ):
        decision = await client.why(instance=name)
        assert [event.outcome for event in (decision, *decision.later_events)] == expected_outcomes
