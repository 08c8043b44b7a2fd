"""A private Redis, alone or with a replica and Sentinels."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import redis

from tests.support.certificates import Certificates
from tests.support.polling import wait_until
from tests.support.process import Process, allocate_port
from tests.support.proxy import FaultProxy

SHIPPED_CONFIG = f"include {Path(__file__).parents[2]}/ops/redis/redis.conf"


class Redis(Process):
    """Each of `config` is a line of redis.conf, such as "appendonly yes". Without one, nothing is saved.

    With `tls` it also listens on `tls_port`.
    """

    def __init__(self, *config: str, tls: Certificates | None = None) -> None:
        super().__init__([os.environ.get("TEST_REDIS_SERVER", "redis-server"), "redis.conf"])
        self.port = allocate_port()
        self.tls_port = allocate_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        lines = ["bind 127.0.0.1", f"port {self.port}", 'save ""', *config]
        if tls:
            lines += [
                f"tls-port {self.tls_port}",
                f"tls-cert-file {tls.certificate}",
                f"tls-key-file {tls.key}",
                "tls-auth-clients no",
            ]
        (self.directory / "redis.conf").write_text("\n".join(lines) + "\n")

    def execute_command(self, *command: str | int) -> Any:
        """Run one command as the default user, on a connection of its own."""
        with redis.Redis.from_url(self.url, decode_responses=True) as client:
            return client.execute_command(*command)

    def is_ready(self) -> bool:
        try:
            return bool(self.execute_command("PING"))
        except redis.AuthenticationError:
            return True
        except (redis.ConnectionError, redis.TimeoutError):
            return False


class SentinelSet:
    """A primary, `replica_count` replicas, and Sentinels that fail over after one second.

    With `behind_proxy`, the replicas, the Sentinels and their clients reach the primary through `proxy`.
    """

    service_name = "steelyard"

    def __init__(
        self, *config: str, sentinel_count: int = 1, replica_count: int = 1, behind_proxy: bool = False
    ) -> None:
        config = ("repl-diskless-sync-delay 0", *config)
        primary = Redis(*config)
        self.proxy, self._exit_stack = FaultProxy(primary.port), ExitStack()
        self._behind_proxy = behind_proxy
        port = self.proxy.port if behind_proxy else primary.port
        replicas = [Redis(*config, f"replicaof 127.0.0.1 {port}") for _ in range(replica_count)]
        self.nodes = [primary, *replicas]
        self._node_by_port = {port: primary} | {node.port: node for node in self.nodes}
        self.sentinels = [
            self._create_sentinel(port, quorum=sentinel_count // 2 + 1) for _ in range(sentinel_count)
        ]
        addresses = ",".join(f"127.0.0.1:{sentinel.port}" for sentinel in self.sentinels)
        self.url = f"redis+sentinel://{addresses}/{self.service_name}"

    def _create_sentinel(self, primary_port: int, quorum: int) -> Redis:
        sentinel = Redis(
            f"sentinel monitor {self.service_name} 127.0.0.1 {primary_port} {quorum}",
            f"sentinel down-after-milliseconds {self.service_name} 1000",
            f"sentinel failover-timeout {self.service_name} 3000",
        )
        sentinel.command.append("--sentinel")
        return sentinel

    @property
    def primary(self) -> Redis:
        """The node that the first Sentinel now names."""
        _, port = self.sentinels[0].execute_command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self.service_name)
        return self._node_by_port[int(port)]

    @property
    def replica(self) -> Redis:
        primary = self.primary
        return next(node for node in self.nodes if node is not primary)

    def can_fail_over(self) -> bool:
        """Whether every Sentinel knows its peers and a replica that is synchronized."""
        for sentinel in self.sentinels:
            replicas = sentinel.execute_command("SENTINEL", "REPLICAS", self.service_name)
            peers = sentinel.execute_command("SENTINEL", "SENTINELS", self.service_name)
            has_synced_replica = any(
                replica["flags"] == "slave" and replica["master-link-status"] == "ok" for replica in replicas
            )
            if not has_synced_replica or len(peers) < len(self.sentinels) - 1:
                return False
        return True

    def __enter__(self) -> Self:
        with ExitStack() as exit_stack:
            for server in self.nodes + self.sentinels:
                exit_stack.callback(server.close)
            self.nodes[0].start()
            if self._behind_proxy:
                exit_stack.enter_context(self.proxy).start_listening()
            replicas = [node.start() for node in self.nodes[1:]]
            # Sentinel asks for replicas at its start and then only every ten seconds.
            wait_until(
                lambda: all(node.execute_command("INFO")["master_link_status"] == "up" for node in replicas),
                "the replicas",
            )
            for sentinel in self.sentinels:
                sentinel.start()
            wait_until(self.can_fail_over, "the Sentinels")
            self._exit_stack = exit_stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()
