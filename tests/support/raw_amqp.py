"""A caller built on aiormq and json alone. It never retries, so that a test sees every lost response."""

import asyncio
import json
import secrets
from collections import defaultdict
from contextlib import asynccontextmanager

import aiormq
from pamqp.commands import Basic

from tests.support.polling import wait_until_async

DIRECT_REPLY_TO = "amq.rabbitmq.reply-to"


def build_call(method, params, call_id=1):
    return build_notification(method, params) | {"id": call_id}


def build_notification(method, params):
    return {"jsonrpc": "2.0", "method": method, "params": params}


class RawAmqpClient:
    def __init__(self, channel):
        self.channel = channel
        # Decoded bodies by correlation id, in order of arrival.
        self.replies = defaultdict(list)

    async def send_message(self, body, routing_key="rpc.admin", **properties):
        """Publish `body` (bytes, or a value to encode as JSON), and return its key in `replies`.

        `properties` override the defaults: direct reply-to, and a random message and correlation id.
        """
        correlation_id = properties.get("message_id") or secrets.token_hex(8)
        defaults = {
            "message_id": correlation_id,
            "correlation_id": correlation_id,
            "reply_to": DIRECT_REPLY_TO,
        }
        await self.channel.basic_publish(
            body if isinstance(body, bytes) else json.dumps(body).encode(),
            exchange="steelyard",
            routing_key=routing_key,
            properties=Basic.Properties(**defaults | properties),
        )
        return correlation_id

    async def wait_for_reply(self, correlation_id, reply_count=1):
        await wait_until_async(lambda: len(self.replies[correlation_id]) >= reply_count, "a reply")
        return self.replies[correlation_id][reply_count - 1]

    async def send_and_wait(self, body, routing_key="rpc.admin", **properties):
        previous_count = len(self.replies.get(properties.get("message_id"), ()))
        correlation_id = await self.send_message(body, routing_key, **properties)
        return await self.wait_for_reply(correlation_id, previous_count + 1)

    async def call_method(self, method, **params):
        return (await self.send_and_wait(build_call(method, params)))["result"]

    async def get_queue_depth(self, queue):
        return (await self.channel.queue_declare(queue, passive=True)).message_count

    async def consume_replies(self, queue):
        async def store_reply(message):
            self.replies[message.header.properties.correlation_id].append(json.loads(message.body))

        await self.channel.basic_consume(queue, store_reply, no_ack=True)


@asynccontextmanager
async def open_raw_client(url):
    connection = await aiormq.connect(url)
    try:
        raw_client = RawAmqpClient(await connection.channel())
        await raw_client.consume_replies(DIRECT_REPLY_TO)
        yield raw_client
    finally:
        await asyncio.wait_for(connection.close(), 10)
