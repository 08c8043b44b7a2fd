"""Connecting with several nodes in the URL, and heartbeats under the buffered reader."""

import asyncio
import socket

import pytest

import steelyard
from steelyard.amqp import frames
from steelyard.amqp.channel import open_channel
from steelyard.amqp.connection import BrokerNodes
from tests.support import allocate_port, wait_until_async
from tests.support.proxy import FaultProxy


def build_url(broker, vhost, *ports):
    addresses = ",".join(f"127.0.0.1:{port}" for port in ports)
    return broker.build_url(vhost).replace(f"127.0.0.1:{broker.port}", addresses)


async def test_refusing_and_unresponsive_nodes_are_skipped(broker, module_stack):
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_node:
        ports = (allocate_port(), unresponsive_node.getsockname()[1], broker.port)
        async with open_channel(nodes := BrokerNodes(build_url(broker, module_stack.vhost, *ports))):
            pass
        # The working node is now tried last.
        async with open_channel(nodes) as channel:
            assert channel.url.port == broker.port


async def test_error_names_each_node_and_no_password(broker, module_stack):
    ports = (allocate_port(), allocate_port())
    with pytest.raises(steelyard.Unavailable) as raised:
        async with steelyard.connect(build_url(broker, module_stack.vhost, *ports), timeout=1):
            pass
    assert all(f"127.0.0.1:{port}: ConnectionRefusedError" in str(raised.value) for port in ports)
    assert broker.password not in str(raised.value)


async def test_worker_and_client_fail_over_in_both_directions(broker, stack):
    with FaultProxy(broker.port) as first_node, FaultProxy(broker.port) as second_node:
        first_node.start_listening()
        stack.amqp_url = build_url(broker, stack.vhost, first_node.port, second_node.port)
        [worker] = stack.start_workers(1)
        async with steelyard.connect(stack.amqp_url, timeout=60) as client:
            fleet_id = (await client.get_status()).fleet
            second_node.start_listening()
            for failed_node, working_node in ((first_node, second_node), (second_node, first_node)):
                working_node.end_partition()
                failed_node.start_partition()
                failed_node.close_connections()
                assert (await client.get_status()).fleet == fleet_id
                assert client._channel.url.port == working_node.port
    assert broker.password not in worker.log


async def test_connection_that_receives_only_deliveries_outlives_the_heartbeat_timeout(broker, module_stack):
    """aiormq closes a connection after three intervals of (heartbeat + 1) seconds without a frame."""
    messages = []
    async with open_channel(BrokerNodes(module_stack.amqp_url + "?heartbeat=1")) as channel:
        queue = await (await channel.connection.channel()).declare_queue(exclusive=True)
        await channel.consume_queue(queue.name, messages.append, None)
        for index in range(80):
            channel.publish_message(
                "", queue.name, b"%d" % index * 100_000, frames.encode_reply_properties(None)
            )
            channel.flush_frames()
            await asyncio.sleep(0.1)
        await wait_until_async(lambda: len(messages) == 80, timeout=20)
    assert all(message.body == b"%d" % index * 100_000 for index, message in enumerate(messages))


async def test_channel_is_stalled_only_if_its_message_is_not_confirmed(broker, module_stack, monkeypatch):
    monkeypatch.setattr("steelyard.amqp.channel._CONFIRM_TIMEOUT_S", 0)
    with FaultProxy(broker.port).start_listening() as proxy:
        async with open_channel(BrokerNodes(proxy.rewrite_url(module_stack.amqp_url))) as channel:

            def publish_messages():
                channel.publish_message("", "no-such-queue", b"", frames.encode_properties())
                channel.expect_confirm()
                channel.publish_message("", "no-such-queue", b"", frames.encode_properties())
                channel.flush_frames()

            for _ in range(2):
                publish_messages()
                assert channel.is_stalled
                await wait_until_async(lambda: not channel.is_stalled, "the confirm")
            proxy.start_partition()
            publish_messages()
            await asyncio.sleep(0.5)
            assert channel.is_stalled
