"""Agents as processes, against real workers and servers."""

import asyncio
import subprocess

import pytest

import steelyard
from tests.agent.libvirt_node import UUID_A, UUID_B, build_domain_xml, write_node
from tests.support import Process, build_clean_env, wait_until, wait_until_async
from tests.support.short_timeouts import AGENT_COMMAND


@pytest.fixture
def env(stack, tmp_path):
    return {**stack.env, "STATE_DIRECTORY": str(tmp_path / "state")}


@pytest.fixture
async def client(stack):
    stack.start_workers(1)
    async with steelyard.connect(stack.amqp_url) as client:
        yield client


def run_agent(env, *arguments):
    return subprocess.run(
        [*AGENT_COMMAND, *arguments], env=build_clean_env(env), capture_output=True, text=True
    )


async def wait_for_status(client, condition):
    async def get_matching_status():
        return condition(status := await client.get_status()) and status

    return await wait_until_async(get_matching_status)


async def test_host_tracks_domains_and_frees_nothing_while_libvirt_is_unreachable(client, env, tmp_path):
    node_path = tmp_path / "node.xml"
    totals = ("VCPU=16", "MEMORY_MB=65536", "DISK_GB=100", "PGPU=1")
    flags = ["--name=h1", *(f"--total={total}" for total in totals)]
    assert run_agent(env, *flags, "--once").stdout == "Reported h1.\n"
    await client.select_destinations(instances=(UUID_A,), resources={"VCPU": 1, "DISK_GB": 40, "PGPU": 1})

    with Process(
        [
            *AGENT_COMMAND,
            *flags,
            "--libvirt",
            write_node(node_path, build_domain_xml(UUID_A), build_domain_xml(UUID_B)),
        ],
        env,
    ) as agent:
        await wait_for_status(client, lambda status: status.instances == 2)
        expected_usage = {"VCPU": 4, "MEMORY_MB": 8192, "DISK_GB": 40, "PGPU": 1}
        assert (await client.get_host(name="h1")).used == expected_usage

        node_path.unlink()
        wait_until(lambda: "reading libvirt failed" in agent.log, "the agent to notice")
        await asyncio.sleep(0.6)
        assert (await client.get_host(name="h1")).used == expected_usage

        write_node(node_path, build_domain_xml(UUID_B))
        await wait_for_status(client, lambda status: status.instances == 1)
        assert agent.stop() == 0


async def test_agent_waits_for_workers_and_reregisters(stack, env, tmp_path):
    with Process([*AGENT_COMMAND, "--name", "h1", "--zone", "az1"], env) as agent:
        stack.start_workers(1)
        async with steelyard.connect(stack.amqp_url) as client:
            status = await wait_for_status(client, lambda status: status.up == 1)
            fleet_id_path = tmp_path / "state" / "fleet-id"
            wait_until(fleet_id_path.exists, "the fleet's id to be saved")
            assert fleet_id_path.read_text() == f"{status.fleet}\n"

            await client.remove_host(name="h1")
            await wait_for_status(client, lambda status: status.up == 1)

            await client.report_host(name="h1", inventory={}, boot="a twin's", seq=1)
            await wait_for_status(
                client, lambda status: "VCPU" in status.resources and status.resources["VCPU"].capacity
            )
            assert (await client.get_host(name="h1")).zone == "az1"

        stack.broker.run_rabbitmqctl("close_all_connections", "-p", stack.vhost, "a test")
        async with steelyard.connect(stack.amqp_url) as client:
            await client.remove_host(name="h1")
            await wait_for_status(client, lambda status: status.up == 1)
        assert "Traceback" not in agent.log


async def test_saved_fleet_id_distinguishes_data_loss_from_first_start(stack, env, tmp_path):
    fleet_id_path = tmp_path / "state" / "fleet-id"
    fleet_id_path.parent.mkdir()
    fleet_id_path.write_text("the-old-fleet\n")
    with Process([*AGENT_COMMAND, "--name", "h1"], env) as agent:
        stack.start_workers(1)
        async with steelyard.connect(stack.amqp_url) as client:
            await wait_for_status(client, lambda status: status.lost)
            wait_until(lambda: "reporting failed" in agent.log, "the agent to be told")
            assert fleet_id_path.read_text() == "the-old-fleet\n"

            await client.start_afresh()
            status = await wait_for_status(client, lambda status: status.up == 1)
            wait_until(lambda: fleet_id_path.read_text() == f"{status.fleet}\n", "the fleet's id to be saved")


async def test_only_host_caused_build_failures_are_counted(client, env):
    await client.call("report_host", {"name": "h1", "inventory": {"VCPU": {"total": 8}}})
    await client.select_destinations(instances=("a", "b"), resources={"VCPU": 1})
    for instance, cause, expected in (("a", "request", (1, 0)), ("b", "host", (0, 1))):
        assert run_agent(env, "build-failure", instance, "--name", "h1", "--cause", cause).returncode == 0
        host = await client.get_host(name="h1")
        assert (host.instance_count, host.failed_builds) == expected


async def test_synthetic_hosts_accept_placements_and_never_mix_with_real_hosts(client, env, tmp_path):
    with Process([*AGENT_COMMAND, "--simulate", "20"], env) as simulation:
        await wait_for_status(client, lambda status: status.up == 20)
        response = await client.select_destinations(instances=("a",), resources={"VCPU": 2})
        assert response.selections[0].host.startswith("sim-")

        await client.call("report_host", {"name": "cmp-01", "inventory": {"VCPU": {"total": 8}}})
        assert simulation.wait() == 5
    rejected_run = run_agent(env, "--simulate", "30")
    assert (rejected_run.returncode, (await client.get_status()).hosts) == (5, 1)
    assert "real host, 'cmp-01'" in rejected_run.stderr
    assert not (tmp_path / "state").exists()


def test_agent_survives_authentication_failure_and_logs_no_password(stack, env):
    wrong_password_url = stack.broker.build_url(stack.vhost, password="not-yet-set")
    with Process(AGENT_COMMAND, env | {"STEELYARD_AMQP_URL": wrong_password_url}) as agent:
        wait_until(lambda: "connecting failed" in agent.log, "the first attempt")
        assert agent.stop() == 0
        assert "ACCESS_REFUSED" in agent.log
        assert "not-yet-set" not in agent.log
