"""Checks RabbitMQ, its queues, and that a worker responds."""

import asyncio
from collections.abc import AsyncIterator

import aiormq
from aio_pika.abc import AbstractConnection

from steelyard.amqp import topology
from steelyard.amqp.channel import open_channel
from steelyard.amqp.connection import AMQP_ERRORS, BrokerNodes
from steelyard.client.live import connect
from steelyard.doctor.finding import Finding
from steelyard.messages.admin import Status
from steelyard.messages.errors import Forbidden, Unavailable
from steelyard.util.logs import format_error

_RESPONSE_TIMEOUT_S = 10
_QUEUE_DEPTH_WARNING_THRESHOLD = 1_000
_START_WORKER_ADVICE = "Start `steelyard worker`. If one runs, read its log."


async def check_broker(url: str | None) -> AsyncIterator[Finding]:
    if not url:
        yield Finding("broker", "warning", "not checked", "Set STEELYARD_AMQP_URL, or give --amqp-url.")
        return
    nodes = BrokerNodes(url)
    try:
        async with asyncio.timeout(3 * _RESPONSE_TIMEOUT_S), open_channel(nodes) as channel:
            queue_findings = [await _check_queue(channel.connection, name) for name in topology.QUEUES]
    except AMQP_ERRORS as error:
        advice = "Check the URL, the credentials and the virtual host, and that RabbitMQ runs."
        yield Finding("broker", "problem", format_error(error), advice)
        return
    yield Finding("broker", "ok", "it accepts the credentials")
    for finding in queue_findings:
        yield finding
    if all(finding.level != "problem" for finding in queue_findings):
        for finding in await _check_service(url):
            yield finding


async def _check_queue(connection: AbstractConnection, name: str) -> Finding:
    # A refused declaration closes its channel, so each has its own.
    channel = await connection.channel(publisher_confirms=False)
    try:
        declare_ok = (await channel.declare_queue(name, passive=True)).declaration_result
    except aiormq.ChannelNotFoundEntity:
        if name == topology.WAITING_QUEUE:
            return Finding(name, "warning", "there is no such queue", "Start a worker of this release.")
        return Finding(name, "problem", "there is no such queue", _START_WORKER_ADVICE)
    except aiormq.ChannelAccessRefused:
        advice = (
            "Import the operator's definitions again, or use a worker's credentials. See docs/security.md."
        )
        return Finding(name, "warning", "this user may not see it", advice)
    message_count, consumer_count = declare_ok.message_count or 0, declare_ok.consumer_count or 0
    if name == topology.DEAD_LETTER_QUEUE:
        if not message_count:
            return Finding(name, "ok", "empty")
        detail = (
            f"{message_count:,} message(s) expired, overflowed or were delivered too often in the last day"
        )
        advice = f"Usual after an outage. To clear them: `rabbitmqctl purge_queue -p <vhost> {name}`."
        return Finding(name, "warning", detail, advice)
    detail = f"{consumer_count:,} worker(s), {message_count:,} message(s) waiting"
    if not consumer_count:
        return Finding(name, "problem", detail, _START_WORKER_ADVICE)
    if message_count > _QUEUE_DEPTH_WARNING_THRESHOLD:
        return Finding(name, "warning", detail, "If this lasts, start more workers.")
    return Finding(name, "ok", detail)


async def _check_service(url: str) -> list[Finding]:
    try:
        async with connect(url, timeout=_RESPONSE_TIMEOUT_S) as client:
            status = await client.get_status()
    except Forbidden:
        advice = "Run this with an operator's credentials too."
        return [Finding("service", "warning", "this user may not call the workers", advice)]
    except Unavailable as error:
        advice = "Read the workers' logs, and run `rabbitmq-diagnostics alarms`."
        return [Finding("service", "problem", str(error), advice)]
    return [_check_status(status), _check_duplicates(status)]


def _check_duplicates(status: Status) -> Finding:
    if not status.duplicated:
        return Finding("duplicates", "ok", "no instance is reported by several hosts")
    examples = "; ".join(f"{name} on {', '.join(hosts)}" for name, hosts in status.duplicates.items())
    detail = (
        f"{status.duplicated:,} instance(s) are reported by several hosts, and charged to each: {examples}"
    )
    advice = "After a move, the source's next report ends this. If it lasts, delete the stale copy."
    return Finding("duplicates", "warning", detail, advice)


def _check_status(status: Status) -> Finding:
    if status.lost:
        return Finding("service", "problem", "the fleet is out of service", status.lost)
    detail = f"a worker responds; {status.up:,} of {status.hosts:,} host(s) are up"
    if not status.up:
        return Finding("service", "warning", detail, "Start `steelyard agent` on the hosts, or read its log.")
    return Finding("service", "ok", detail)
