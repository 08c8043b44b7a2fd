import pytest

import steelyard
from steelyard.messages import limits


@pytest.fixture
async def client():
    async with steelyard.embedded() as client:
        await client.report_host(name="a", inventory={"VCPU": {"total": 8}})
        yield client


async def test_each_change_is_recorded_with_its_difference(client):
    await client.set_config(config={"quotas": [{"project": "p", "limits": {"VCPU": 4}}]})
    await client.set_host(name="A", enabled=False, reason="fan")
    assert (await client.set_host(name="A", enabled=False, list_unchanged=True)).unchanged == ("A",)
    await client.set_host(name="a", enabled=True)
    await client.create_reservation(name="r", count=1, resources={"VCPU": 1})
    await client.delete_reservation(name="r")
    with pytest.raises(steelyard.Conflict):
        await client.set_config(config={}, if_version=0)
    await client.remove_host(name="a")
    entries = (await client.list_audit()).entries[::-1]
    assert [(entry.method, entry.target) for entry in entries] == [
        ("set_config", "version 1"),
        ("set_host", "a"),
        ("set_host", "a"),
        ("create_reservation", "r"),
        ("delete_reservation", "r"),
        ("remove_host", "a"),
    ]
    assert entries[0].changes == ['+ quotas.p: {"limits": {"VCPU": 4}}']
    assert entries[1].changes == ["~ enabled: true -> false", '~ reason: unset -> "fan"']


async def test_log_is_bounded_in_entries_and_paged(client, monkeypatch):
    monkeypatch.setattr(limits, "AUDIT_ENTRIES", 5)
    for index in range(8):
        await client.set_host(name="a", reason=str(index))
    first_page = await client.list_audit(limit=3)
    last_page = await client.list_audit(before=first_page.next)
    assert ([entry.id for entry in first_page.entries + last_page.entries], last_page.next) == (
        [8, 7, 6, 5, 4],
        None,
    )


async def test_large_difference_is_truncated(client):
    await client.set_config(
        config={
            "tags": [{"name": f"tag{index}", "members": [f"h{n}" for n in range(200)]} for index in range(50)]
        }
    )
    [entry] = (await client.list_audit()).entries
    assert sum(map(len, entry.changes)) < 2 * limits.AUDIT_ENTRY_LENGTH
    assert entry.changes[-1] == f"... and {51 - len(entry.changes)} more"


async def test_recent_config_versions_are_kept(client):
    for attempts in range(1, 26):
        await client.set_config(config={"scheduler": {"max_attempts": attempts}})
    assert [item.version for item in (await client.list_config_versions()).versions] == list(range(25, 4, -1))
    assert (await client.get_config(version=5)).config == {"scheduler": {"max_attempts": 5}}
    with pytest.raises(steelyard.NotFound, match="4 is not among them"):
        await client.get_config(version=4)
