"""One valid call of each method, in an order in which all succeed, and a raw AMQP sender."""

import asyncio
import json

import aio_pika

from tests.support.process import TIMEOUT_S

HOST = "h1.example.org"
_BASIC_REQUEST = {"resources": {"VCPU": 1}}
_CONFIG = {
    "pools": [{"name": "ceph", "kind": "storage", "hosts": [HOST], "inventory": {"DISK_GB": {"total": 99}}}],
    "tags": [{"name": "ssd", "default": "prefer", "members": [HOST]}],
}
_REPORT = {
    "name": HOST,
    "inventory": {"VCPU": {"total": 64}},
    "devices": [{"id": "gpu0", "model": "A100", "memory_mb": 40960}],
    "boot": "b",
    "seq": 1,
}
_FULL_REQUEST = {"resources": {"VCPU": 1, "DISK_GB": 1}, "devices": [{"memory_mb": 1024}], "project": "p"}

SAMPLE_PARAMS = {
    "start_afresh": {},
    "set_config": {"config": _CONFIG},
    "get_config": {},
    "report_host": _REPORT,
    "heartbeat": {"name": HOST, "boot": "b", "seq": 1},
    "select_destinations": {"instances": ["a", "b", "c"], **_FULL_REQUEST},
    "explain": {"instances": ["d"], **_FULL_REQUEST},
    "capacity": _BASIC_REQUEST,
    "finish_move": {"instance": "a", "keep": "source"},
    "report_build_failure": {"host": HOST, "instance": "b", "cause": "request"},
    "release": {"instances": ["c"]},
    "get_host": {"name": HOST},
    "list_hosts": {},
    "set_host": {"name": "spare", "create": True},
    "remove_host": {"name": "spare"},
    "create_reservation": {"name": "r", "count": 1, **_FULL_REQUEST},
    "list_reservations": {},
    "delete_reservation": {"name": "r"},
    "list_quotas": {},
    "list_audit": {},
    "list_config_versions": {},
    "list_claims": {},
    "get_status": {},
    "export_state": {},
    "why": {"instance": "a"},
    "history": {},
    "list_set_aside": {},
}


def build_envelope(method, params=None):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params or SAMPLE_PARAMS[method]}


async def send_and_wait(url, routing_key, body, reply_queue="amq.rabbitmq.reply-to", **properties):
    """Send `body` as JSON and return the reply. With `reply_queue=None` the broker names an ordinary one."""
    async with asyncio.timeout(TIMEOUT_S), await aio_pika.connect(url) as connection:
        channel = await connection.channel()
        if reply_queue:
            queue = await channel.get_queue(reply_queue, ensure=False)
        else:
            queue = await channel.declare_queue(exclusive=True)
        replies = asyncio.Queue()
        await queue.consume(replies.put, no_ack=True)
        message = aio_pika.Message(json.dumps(body).encode(), reply_to=queue.name, **properties)
        await (await channel.get_exchange("steelyard", ensure=False)).publish(message, routing_key)
        return json.loads((await replies.get()).body)
