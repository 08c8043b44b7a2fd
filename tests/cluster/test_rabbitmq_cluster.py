"""Workers, an agent and a client on a three-node RabbitMQ cluster, each given every node in its URL."""

import asyncio
from contextlib import ExitStack

import pytest

import steelyard
from tests.faults.claim_checker import ClaimChecker, retry_while_unavailable
from tests.faults.fault_harness import FaultHarness
from tests.support import Process, RabbitMQ, Redis, wait_until_async
from tests.support.rabbitmq import RabbitMQCluster
from tests.support.short_timeouts import AGENT_COMMAND


@pytest.fixture
def cluster():
    with RabbitMQCluster(3) as cluster:
        yield cluster


async def assert_agent_reports(client):
    async def is_host_listed():
        return any(host.name == "real" for host in (await retry_while_unavailable(client.list_hosts)).hosts)

    await wait_until_async(is_host_listed)
    await retry_while_unavailable(client.remove_host, name="real")
    await wait_until_async(is_host_listed)


def get_consumed_urls(workers):
    events = ((worker, event) for worker in workers for event in worker.get_log_events("consuming"))
    return {(worker, event["queue"]): event["url"] for worker, event in events}.values()


@pytest.mark.parametrize("inject_fault", [RabbitMQ.kill, RabbitMQ.suspend_process], ids=["crash", "hang"])
async def test_everything_fails_over_from_the_node_that_it_uses(cluster, tmp_path, inject_fault):
    *other_nodes, failing_node = cluster.nodes
    with Redis() as redis, FaultHarness(other_nodes[0], redis) as harness, ExitStack() as exit_stack:
        exit_stack.callback(failing_node.kill)
        # Puts every connection, and so every queue's leader, on the node that will fail.
        for node in other_nodes:
            node.run_rabbitmqctl("suspend_listeners")
        harness.amqp_url = cluster.build_url(harness.vhost)
        workers = harness.start_workers(2)
        agent_env = harness.env | {"STATE_DIRECTORY": str(tmp_path)}
        exit_stack.enter_context(Process([*AGENT_COMMAND, "--name=real"], agent_env))
        async with steelyard.connect(harness.amqp_url, timeout=60) as client:
            checker = await ClaimChecker.create_with_hosts(harness, client)
            await assert_agent_reports(client)
            assert all(f":{failing_node.port}/" in url for url in get_consumed_urls(workers))
            for node in other_nodes:
                await asyncio.to_thread(node.run_rabbitmqctl, "resume_listeners")

            async with checker.generate_load():
                inject_fault(failing_node)
                await wait_until_async(
                    lambda: not any(f":{failing_node.port}/" in url for url in get_consumed_urls(workers)),
                    "the workers to fail over",
                )
            await checker.verify_claims()
            await assert_agent_reports(client)
            await harness.run_cli("call", "get_status")
