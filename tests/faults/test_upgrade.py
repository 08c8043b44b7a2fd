"""The first release, taken from the repository's history, runs beside this one."""

import asyncio
import subprocess
import tarfile
from io import BytesIO
from pathlib import Path

import pytest

import steelyard
from steelyard.engine.api import FORMAT
from steelyard.store.backup import read_backup
from steelyard.store.counter_check import find_counter_mismatches
from tests.faults.claim_checker import CONFIG, ClaimChecker
from tests.faults.fault_harness import FaultHarness
from tests.support import Redis
from tests.support.process import TIMEOUT_S
from tests.support.raw_amqp import build_call, open_raw_client
from tests.support.redis import SHIPPED_CONFIG

FORMAT_1_COMMIT = "40878fa"
POOL = {"name": "ceph", "kind": "storage", "hosts": ["gpu"], "inventory": {"DISK_GB": {"total": 100}}}
GPU_HOST = {
    "name": "gpu",
    "inventory": {"VCPU": {"total": 8}},
    "devices": [{"id": "0", "model": "A", "memory_mb": 100}],
}
JOB = {
    "instances": ["job"],
    "resources": {"VCPU": 1, "DISK_GB": 40},
    "devices": [{"memory_mb": 30}],
    "group": {"name": "g", "policy": "anti-affinity"},
}


@pytest.fixture(scope="module")
def released_env(tmp_path_factory):
    """The environment in which `python -m steelyard` is the first release."""
    command = ["git", "archive", FORMAT_1_COMMIT, "worker"]
    archive = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout lacks the commit {FORMAT_1_COMMIT}")
    directory = tmp_path_factory.mktemp("released")
    with tarfile.open(fileobj=BytesIO(archive.stdout)) as tar:
        tar.extractall(directory)
    return {"PYTHONPATH": str(directory / "worker"), "STATE_DIRECTORY": str(directory)}


async def test_first_new_worker_migrates_under_load_and_stops_released_workers(
    broker, released_env, tmp_path
):
    with Redis(SHIPPED_CONFIG) as redis, FaultHarness(broker, redis) as harness:

        def get_stored_format():
            return int(redis.execute_command("HGET", f"{harness.prefix}:meta", "format"))

        busy_worker, paused_worker = harness.create_worker(env=released_env), harness.create_isolated_worker()
        paused_worker.env |= released_env
        for worker in (busy_worker, paused_worker):
            worker.start()
        agent_arguments = "agent", "--once", "--name=h1", "--total=VCPU=8"
        async with (
            steelyard.connect(harness.amqp_url, timeout=TIMEOUT_S) as client,
            open_raw_client(harness.amqp_url) as raw_client,
        ):
            checker = await ClaimChecker.create_with_hosts(harness, client)
            request = build_call("set_config", {"config": CONFIG | {"pools": [POOL]}})
            response = await raw_client.send_and_wait(request, message_id="once")
            await client.call("report_host", GPU_HOST)
            selection = await client.call("select_destinations", JOB)
            decision, status = await client.why(instance="job"), await client.get_status()
            await harness.run_cli(*agent_arguments, **released_env)
            await harness.run_cli("backup", tmp_path / "released.backup", **released_env)

            # This release's commands leave the store to the released workers.
            await harness.run_cli("backup", tmp_path / "new.backup")
            assert "not checked in format 1" in await harness.run_cli("doctor")
            assert (
                read_backup(tmp_path / "new.backup").records
                == read_backup(tmp_path / "released.backup").records
            )
            assert get_stored_format() == 1

            paused_worker.suspend_process()
            async with checker.generate_load():
                [new_worker] = await asyncio.to_thread(harness.start_workers)
                assert await asyncio.to_thread(busy_worker.wait) == 2
            paused_worker.resume_process()
            assert await asyncio.to_thread(paused_worker.wait) == 2
            assert f"the store has format {FORMAT}, and this release reads 1" in paused_worker.log
            assert get_stored_format() == FORMAT
            assert len(new_worker.get_log_events("store_migrated")) == 1

            await checker.verify_claims()
            assert (await client.get_status()).fleet == status.fleet
            assert await client.why(instance="job") == decision
            assert await raw_client.send_and_wait(request, message_id="once") == response
            [repeated_selection] = (await client.call("select_destinations", JOB))["selections"]
            for field in ("host", "pools", "devices"):
                assert repeated_selection[field] == selection["selections"][0][field]

            await harness.run_cli(*agent_arguments, **released_env)
            released_call = '{"instances": ["old"], "resources": {"VCPU": 1}, "force_hosts": ["h1"]}'
            assert '"h1"' in await harness.run_cli(
                "call", "select_destinations", released_call, **released_env
            )
            for command in ("hosts", "claims", "history"):
                assert "h1" in await harness.run_cli(command, **released_env)

            await harness.run_cli("restore", "--force", tmp_path / "released.backup")
            assert [claim.instance for claim in (await client.list_claims()).claims] == ["job"]
            assert (await client.get_status()).pools["ceph"]["DISK_GB"].used == 40
            async with harness.connect_store() as store:
                assert await find_counter_mismatches(store) == []
