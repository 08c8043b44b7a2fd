"""`steelyard backup` and `restore`."""

import asyncio
import json
import stat
from pathlib import Path

import pytest

import steelyard
from steelyard.store.backup import create_backup, read_backup, restore_backup, write_backup
from steelyard.store.counter_check import find_counter_mismatches
from steelyard.store.redis_store import RedisStore
from tests.faults.claim_checker import CONFIG, retry_while_unavailable

# Written by the first release. Never regenerate it: every later release must restore it as it is.
FORMAT_1_BACKUP = Path(__file__).with_name("format-1.backup")


async def test_backup_under_load_is_consistent_snapshot(harness, client, checker):
    """Between any two pages of the scan, one batch of instances is replaced by the next."""
    for host_index in range(5):
        instances = [{"id": f"filler-{host_index}-{index}", "resources": {}} for index in range(200)]
        await client.report_host(name=f"filler-{host_index}", inventory={}, instances=instances)
    placed_batches = []

    class BusyStore(RedisStore):
        scan_page_size = 100

        async def scan_records(self):
            async for page in super().scan_records():
                while checker.expected_claims:
                    await checker.release_instance(next(iter(checker.expected_claims)))
                placed_batches.append({await checker.place_instance() for _ in range(5)})
                yield page

    async with harness.connect_store() as store:
        backup = await create_backup(BusyStore(store.redis, store.prefix))
    assert len(placed_batches) > 5
    assert {key[1:] for key in backup.records if key.startswith(f"i{checker.name_prefix}")} == placed_batches[
        -1
    ]


async def test_restore_requires_force_and_workers_do_not_revert_it(harness, client, checker, tmp_path):
    backup_path = tmp_path / "fleet.backup"
    await checker.place_instance()
    assert "Saved fleet" in await harness.run_cli("backup", backup_path)
    assert stat.S_IMODE(backup_path.stat().st_mode) == 0o600
    saved_claims = dict(checker.expected_claims)
    await checker.place_instance()
    await client.set_config(config={})

    assert "--force" in await harness.run_cli("restore", backup_path, expected_status=5)
    await checker.verify_claims()

    assert "Restored fleet" in await harness.run_cli("restore", "--force", backup_path)
    checker.expected_claims = saved_claims
    await checker.verify_claims()
    assert (await client.get_config()).config == CONFIG
    assert not any(worker.get_log_events("store_restored") for worker in harness.workers)

    # The hosts may have filled since, so a heartbeat is not enough.
    assert (await client.heartbeat(name=checker.hosts[0])).outcome == "unknown_report"
    with pytest.raises(steelyard.Unavailable):
        await client.call("select_destinations", checker.build_request())
    await checker.report_hosts()
    await checker.place_instance()

    harness.redis.execute_command("FLUSHALL")
    await checker.verify_claims()


async def test_interrupted_restore_changes_nothing(harness, checker):
    await checker.place_instance()

    class InterruptedStore(RedisStore):
        async def read_feed(self, *arguments):
            if harness.redis.execute_command("KEYS", "*staged*"):
                raise ConnectionError
            return await super().read_feed(*arguments)

    async with harness.connect_store() as store:
        with pytest.raises(ConnectionError):
            await restore_backup(
                InterruptedStore(store.redis, store.prefix), read_backup(FORMAT_1_BACKUP), force=True
            )
    assert all(
        harness.redis.execute_command("TTL", key) > 0
        for key in harness.redis.execute_command("KEYS", "*staged*")
    )
    await checker.place_instance()
    await checker.verify_claims()


async def test_backup_of_format_1_restores(isolated_harness):
    harness = isolated_harness
    worker = harness.create_worker().spawn_process()
    await harness.run_cli("restore", FORMAT_1_BACKUP)
    await asyncio.to_thread(worker.wait_until_ready)
    async with steelyard.connect(harness.amqp_url) as client, harness.connect_store() as store:
        status = await retry_while_unavailable(client.get_status)
        assert (status.fleet, status.hosts, status.instances) == (read_backup(FORMAT_1_BACKUP).fleet_id, 3, 4)
        assert status.pools["ceph"]["DISK_GB"].used == 40
        claims = {(claim.instance, claim.state): claim for claim in (await client.list_claims()).claims}
        assert {key: claim.host for key, claim in claims.items()} == {
            ("web-1", "source"): "cmp-1",
            ("web-1", "destination"): "cmp-2",
            ("old", "listed"): "cmp-1",
            ("job", "claimed"): "gpu-1",
        }
        assert claims["web-1", "source"].group == "web"
        assert (await client.get_host(name="gpu-1")).devices[0].used.memory_mb == 4096
        assert (await client.get_host(name="cmp-1")).reason == "a fan"
        assert await find_counter_mismatches(store) == []
        # The restored id is confirmed, so a host from another fleet does not look like a loss.
        assert (await client.heartbeat(name="cmp-1", fleet="another")).fleet == status.fleet


def test_truncated_backup_is_rejected(tmp_path):
    content, backup_path = FORMAT_1_BACKUP.read_bytes().rstrip(), tmp_path / "cut"
    for length in [*range(0, len(content), 37), len(content) - 1]:
        backup_path.write_bytes(content[:length])
        with pytest.raises(steelyard.InvalidRequest, match="truncated"):
            read_backup(backup_path)


@pytest.mark.parametrize(
    ("corrupt_text", "message"),
    [
        (lambda text: text.replace("4096", "4097"), "checksum"),
        (lambda text: json.dumps({"steelyard_backup_format": 99}), "has format 99"),
        (lambda text: "hosts: []", "not a Steelyard backup"),
    ],
)
def test_invalid_backup_is_rejected(tmp_path, corrupt_text, message):
    (backup_path := tmp_path / "invalid").write_text(corrupt_text(FORMAT_1_BACKUP.read_text()))
    with pytest.raises(steelyard.InvalidRequest, match=message):
        read_backup(backup_path)


def test_failed_write_preserves_previous_backup(tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    (backup_path := tmp_path / "fleet.backup").write_text("the last one")
    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(steelyard.InvalidRequest, match="No space left"):
        write_backup(read_backup(FORMAT_1_BACKUP), backup_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["the last one"]


async def test_mistyped_prefix_is_not_backed_up(harness, tmp_path):
    assert "nothing to back up" in await harness.run_cli(
        "backup", tmp_path / "f", "--redis-prefix=typo", expected_status=6
    )
    assert not harness.redis.execute_command("KEYS", "typo*")
