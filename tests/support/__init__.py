"""Private servers on loopback for tests, benchmarks and the soak. Each starts and stops in a `with` block.

    with RabbitMQ() as broker, Redis() as redis, Stack(broker, redis.url) as stack:
        stack.start_workers(3)

TEST_RABBITMQ_BIN (a directory) and TEST_REDIS_SERVER (a program) choose other builds than the system's.
"""

from tests.support.certificates import Certificates
from tests.support.polling import wait_until, wait_until_async
from tests.support.process import Process, allocate_port, build_clean_env
from tests.support.rabbitmq import Broker, RabbitMQ
from tests.support.redis import Redis, SentinelSet
from tests.support.stack import Stack, Worker

__all__ = [
    "Broker",
    "Certificates",
    "Process",
    "RabbitMQ",
    "Redis",
    "SentinelSet",
    "Stack",
    "Worker",
    "allocate_port",
    "build_clean_env",
    "wait_until",
    "wait_until_async",
]
