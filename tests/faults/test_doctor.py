"""`steelyard doctor` finds what is wrong, and nothing else."""

import json

import msgspec
import pytest

from steelyard.doctor.broker import check_broker
from steelyard.doctor.store import check_store
from steelyard.store.connection import REQUIRED_COMMANDS
from steelyard.store.counter_check import find_counter_mismatches
from tests.support import allocate_port, wait_until_async
from tests.support.raw_amqp import build_call, open_raw_client


async def collect_problems(checks):
    findings = {finding.check: finding async for finding in checks if finding.level != "ok"}
    assert all(finding.remedy for finding in findings.values())
    return findings


async def test_healthy_fleet_under_load_has_no_problems(harness, checker):
    async with checker.generate_load(), harness.connect_store() as store:
        findings = json.loads(await harness.run_cli("doctor", "--json"))["findings"]
        for _ in range(30):
            assert await find_counter_mismatches(store) == []
    assert {finding["level"] for finding in findings} == {"ok"}
    assert {"service", "permissions", "persistence", "counters"} < {finding["check"] for finding in findings}


async def test_wrong_counters_are_detected_and_repaired_under_load(harness, checker):
    counters_key = f"{harness.prefix}:counters"
    harness.redis.execute_command("HSET", counters_key, "idle", msgspec.msgpack.encode({"DISK_GB": 500}))
    harness.redis.execute_command("HSET", counters_key, "ghost", "no MessagePack")
    async with checker.generate_load():
        report = await harness.run_cli("doctor", expected_status=1)
        assert "wrong for 2 host(s)" in report
        assert "--mend" in report
        assert "repaired for 2 host(s)" in await harness.run_cli("doctor", "--mend")
    await checker.verify_claims()


@pytest.mark.parametrize(
    ("setting", "value", "check", "level"),
    [
        ("appendonly", "no", "persistence", "problem"),
        ("appendfsync", "everysec", "persistence", "problem"),
        ("no-appendfsync-on-rewrite", "yes", "persistence", "problem"),
        ("maxmemory-policy", "allkeys-lru", "memory", "problem"),
        ("maxmemory", 1, "memory", "problem"),
    ],
)
async def test_unsafe_redis_setting_is_detected(harness, setting, value, check, level):
    original_value = harness.redis.execute_command("CONFIG", "GET", setting)[setting]
    harness.redis.execute_command("CONFIG", "SET", setting, value)
    findings = await collect_problems(check_store(harness.redis_url, harness.prefix, repair=False))
    harness.redis.execute_command("CONFIG", "SET", setting, original_value)
    assert {name: finding.level for name, finding in findings.items()} == {check: level}


async def test_missing_permission_is_reported(harness):
    allowed = [f"+{command}" for command in REQUIRED_COMMANDS if command != "xadd"]
    harness.redis.execute_command(
        "ACL", "SETUSER", "narrow", "on", ">secret", f"~{harness.prefix}:*", *allowed
    )
    findings = await collect_problems(
        check_store(harness.redis_url.replace("//", "//narrow:secret@"), harness.prefix, repair=False)
    )
    assert {name: finding.level for name, finding in findings.items()} == {
        "permissions": "problem",
        "persistence": "warning",
    }
    assert findings["permissions"].remedy.endswith(":* +xadd")


async def test_connection_and_authentication_failures_are_reported_without_password(harness):
    unreachable_address = f"127.0.0.1:{allocate_port()}"
    for amqp_url, redis_url in [
        (f"amqp://u:hush-hush@{unreachable_address}/", f"redis://u:hush-hush@{unreachable_address}"),
        (
            harness.broker.build_url(harness.vhost, password="hush-hush"),
            harness.redis_url.replace("//", "//u:hush-hush@"),
        ),
    ]:
        report = await harness.run_cli(
            "doctor", "--amqp-url", amqp_url, "--redis-url", redis_url, expected_status=1
        )
        problems = [line.split()[1] for line in report.splitlines() if line.startswith("problem")]
        assert problems == ["broker", "redis"]
        assert "hush-hush" not in report


async def test_missing_workers_and_dead_letters_are_detected(isolated_harness):
    harness = isolated_harness
    assert (await collect_problems(check_broker(harness.amqp_url)))[
        "steelyard.calls"
    ].detail == "there is no such queue"
    assert "fleet" in await collect_problems(check_store(harness.redis_url, harness.prefix, repair=False))
    harness.start_workers()[0].stop()
    async with open_raw_client(harness.amqp_url) as raw_client:
        await raw_client.send_message(build_call("get_status", {}), expiration="1")
        await wait_until_async(lambda: raw_client.get_queue_depth("steelyard.dead"))
        await raw_client.send_message(build_call("get_status", {}))
    findings = await collect_problems(check_broker(harness.amqp_url))
    assert findings["steelyard.calls"].detail == "0 worker(s), 1 message(s) waiting"
    assert findings["steelyard.dead"].detail.startswith("1 message(s) expired")


async def test_corrupt_record_is_detected(harness):
    harness.redis.execute_command("HSET", f"{harness.prefix}:records", "icorrupt", "x" * 30)
    findings = await collect_problems(check_store(harness.redis_url, harness.prefix, repair=False))
    assert "steelyard doctor" in await harness.run_cli("worker", expected_status=2)
    harness.redis.execute_command("HDEL", f"{harness.prefix}:records", "icorrupt")
    assert "restore" in findings["records"].remedy
