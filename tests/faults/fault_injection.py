"""A worker whose clock is a day ahead, and which fails where a marker in a message tells it to."""

import asyncio
import os
import signal
import time
from pathlib import Path

from steelyard.amqp import frames
from steelyard.service.hooks import WorkerHooks
from tests.support.hooked_worker import run_hooked_worker


def signal_once(marker, signal_number, payload):
    """The file outlives the process, so that the redelivery is served."""
    if marker in repr(payload) and not Path(marker).exists():
        Path(marker).touch()
        os.kill(os.getpid(), signal_number)


def raise_on_marker(marker, payload):
    if marker in repr(payload):
        raise ZeroDivisionError(marker)


def list_written_keys(transactions):
    return [key for transaction in transactions for key in transaction.writes]


class FaultHooks(WorkerHooks):
    def on_delivery(self, delivery):
        raise_on_marker("crash-parsing", delivery.body)
        signal_once("die-on-delivery", signal.SIGKILL, delivery.body)

    def on_result(self, call, transaction):
        raise_on_marker("crash-deciding", call.params)
        if "burn-cpu" in repr(call.params):
            with Path("executions.log").open("a") as log:
                print(call.index, file=log)
            deadline = time.thread_time() + 0.3
            while time.thread_time() < deadline:
                pass

    def on_commit_start(self, transactions):
        keys = list_written_keys(transactions)
        raise_on_marker("crash-committing", keys)
        signal_once("die-before-commit", signal.SIGKILL, keys)
        signal_once("freeze-before-commit", signal.SIGSTOP, keys)

    def on_commit_end(self, transactions):
        signal_once("die-after-commit", signal.SIGKILL, list_written_keys(transactions))

    async def on_reply(self, messages):
        for message in messages:
            delivery, marker = message.delivery, "die-after-reply"
            if marker.encode() in delivery.body and message.is_complete() and not Path(marker).exists():
                channel, properties = delivery.subscription.channel, delivery.properties
                reply_properties = frames.encode_reply_properties(properties.correlation_id)
                channel.publish_message("", properties.reply_to, message.encode_reply(), reply_properties)
                channel.flush_frames()
                await asyncio.sleep(1)  # Lets the broker route the reply.
                signal_once(marker, signal.SIGKILL, marker)


if __name__ == "__main__":
    true_time = time.time
    time.time = lambda: true_time() + 86_400
    run_hooked_worker(FaultHooks())
