"""Subscribes to the events that workers publish."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

import aiormq

from steelyard.amqp.channel import open_channel
from steelyard.amqp.connection import AMQP_ERRORS, BrokerNodes
from steelyard.messages.codec import decode_message
from steelyard.messages.errors import Forbidden, Unavailable
from steelyard.messages.events import EVENTS_EXCHANGE, PREEMPTED_KEY, Preemption, build_preemption_key
from steelyard.util.logs import format_error


@asynccontextmanager
async def subscribe_preemptions(
    amqp_url: str | None = None, *, project: str | None = None
) -> AsyncIterator[AsyncIterator[Preemption]]:
    """Yield an iterator of the preemptions of `project`, or of all projects, from now on.

    The iterator raises Unavailable when the connection is lost, since events may then be missed.
    """
    nodes = BrokerNodes(amqp_url or os.environ.get("STEELYARD_AMQP_URL", ""))
    bodies: asyncio.Queue[bytes | None] = asyncio.Queue()

    async def iter_events() -> AsyncIterator[Preemption]:
        while body := await bodies.get():
            event = decode_message(body, Preemption)
            # A binding treats `*` and `#` in a project's name as wildcards.
            if project in (None, event.project):
                yield event
        raise Unavailable("the connection to the broker was lost, and events may be missed")

    async with AsyncExitStack() as exit_stack:
        try:
            channel = await exit_stack.enter_async_context(open_channel(nodes))
            async with channel.connection.channel(publisher_confirms=False) as declaring_channel:
                underlay = await declaring_channel.get_underlay_channel()
                queue_name = (await underlay.queue_declare(exclusive=True)).queue or ""
                binding_key = build_preemption_key(project) if project else f"{PREEMPTED_KEY}.#"
                await underlay.queue_bind(queue_name, EVENTS_EXCHANGE, binding_key)
            await channel.consume_queue(queue_name, lambda message: bodies.put_nowait(message.body), None)
        except aiormq.ChannelAccessRefused as error:
            raise Forbidden(f"the broker refused: {error}") from None
        except AMQP_ERRORS as error:
            raise Unavailable(f"cannot subscribe to events: {format_error(error)}") from None
        closed = asyncio.create_task(channel.run_until_closed())
        closed.add_done_callback(lambda task: task.cancelled() or task.exception())
        closed.add_done_callback(lambda _: bodies.put_nowait(None))
        exit_stack.callback(closed.cancel)
        yield iter_events()
