from base64 import b64encode

from steelyard.amqp import topology
from tests.support.raw_amqp import build_call, open_raw_client


def build_address_on_node(name):
    pid = b"\x83Xw" + bytes([len(name)]) + name + bytes(12)
    return f"amq.rabbitmq.reply-to.{b64encode(pid).decode()}.secret"


async def test_calls_from_a_node_that_is_down_do_not_block_other_calls(stack):
    """RabbitMQ 3 closes the connection that replies to one, which requeues every other call in flight."""
    stack.start_workers(1)
    call = build_call("get_status", {})
    async with open_raw_client(stack.amqp_url) as raw_client:
        valid_ids = []
        for index in range(30):
            await raw_client.send_message(call, reply_to=build_address_on_node(b"reply@%d" % (index % 2)))
            valid_ids.append(await raw_client.send_message(call))
        for correlation_id in valid_ids:
            assert (await raw_client.wait_for_reply(correlation_id))["result"]["fleet"]
        assert raw_client.replies.keys() == set(valid_ids)
        assert await raw_client.get_queue_depth(topology.DEAD_LETTER_QUEUE) == 0
