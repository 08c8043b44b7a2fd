"""A private RabbitMQ node or cluster."""

import base64
import http.client
import json
import os
import secrets
import socket
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

from ops.logins.rabbitmq import ALL_PERMISSIONS
from tests.support.certificates import Certificates
from tests.support.process import TIMEOUT_S, Process, allocate_port, build_clean_env

# Not the wrappers in /usr/sbin: Debian's run only as root or as the rabbitmq user.
_DEBIAN_BIN = "/usr/lib/rabbitmq/bin"
# Erlang's schedulers spin while idle, which starves the other processes on a small machine.
_NO_BUSY_WAIT = "+sbwt none +sbwtdcpu none +sbwtdio none"
_CLUSTER_ON_LOOPBACK = "-kernel inet_dist_use_interface {127,0,0,1}"


class Broker(ABC):
    """The ports and administrator of a broker on loopback, however it is run."""

    user = "admin"

    def __init__(self) -> None:
        self.port = allocate_port()
        self.management_port = allocate_port()
        self.password = secrets.token_hex(12)

    def build_url(self, vhost: str, user: str | None = None, password: str | None = None) -> str:
        credentials = f"{quote(user or self.user, safe='')}:{quote(password or self.password, safe='')}"
        return f"amqp://{credentials}@127.0.0.1:{self.port}/{quote(vhost, safe='')}"

    @abstractmethod
    def run_rabbitmqctl(self, *arguments: str) -> str:
        """Run rabbitmqctl, one at a time, and return what it prints."""

    def call_management_api(self, method: str, path: str, body: object = None) -> Any:
        """Call the management API, which responds in milliseconds where rabbitmqctl takes a second."""
        credentials = base64.b64encode(f"{self.user}:{self.password}".encode()).decode()
        headers = {"Authorization": f"Basic {credentials}", "Content-Type": "application/json"}
        connection = http.client.HTTPConnection("127.0.0.1", self.management_port, timeout=TIMEOUT_S)
        try:
            connection.request(method, f"/api/{path}", None if body is None else json.dumps(body), headers)
            response = connection.getresponse()
            response_body = response.read()
        finally:
            connection.close()
        if response.status >= 300:
            raise RuntimeError(f"{method} /api/{path}: {response.status} {response_body.decode()}")
        return json.loads(response_body) if response_body else None

    def add_vhost(self) -> str:
        name = f"test-{secrets.token_hex(4)}"
        self.call_management_api("PUT", f"vhosts/{name}", {})
        self.call_management_api("PUT", f"permissions/{name}/{self.user}", ALL_PERMISSIONS)
        return name

    def delete_vhost(self, name: str) -> None:
        self.call_management_api("DELETE", f"vhosts/{name}")


class RabbitMQ(Process, Broker):
    """`config` adds to rabbitmq.conf. With `tls` it also listens on `tls_port`.

    To load definitions: `call_management_api("POST", "definitions", document)`.
    """

    def __init__(self, config: Mapping[str, object] | None = None, tls: Certificates | None = None) -> None:
        Broker.__init__(self)
        self._bin_directory = Path(os.environ.get("TEST_RABBITMQ_BIN", _DEBIAN_BIN))
        Process.__init__(self, [str(self._bin_directory / "rabbitmq-server")])
        self.tls_port = allocate_port()
        self.env = self._build_environment()
        # An epmd started by the node would outlive it.
        self._epmd = Process(["epmd"], self.env)
        settings = {
            **self._build_settings(),
            **(self._build_tls_settings(tls) if tls else {}),
            **(config or {}),
        }
        (self.directory / "rabbitmq.conf").write_text(
            "".join(f"{key} = {value}\n" for key, value in settings.items())
        )
        (self.directory / "enabled_plugins").write_text("[rabbitmq_management].\n")

    @property
    def url(self) -> str:
        """The administrator's URL for the vhost `/`."""
        return self.build_url("/")

    def _build_settings(self) -> dict[str, object]:
        return {
            "listeners.tcp.1": f"127.0.0.1:{self.port}",
            "management.tcp.ip": "127.0.0.1",
            "management.tcp.port": self.management_port,
            "management_agent.disable_metrics_collector": "true",
            "default_user": self.user,
            "default_pass": self.password,
            "log.console": "true",
            "log.file": "false",
        }

    def _build_tls_settings(self, tls: Certificates) -> dict[str, object]:
        return {
            "listeners.ssl.1": f"127.0.0.1:{self.tls_port}",
            "ssl_options.cacertfile": tls.ca_certificate,
            "ssl_options.certfile": tls.certificate,
            "ssl_options.keyfile": tls.key,
            "ssl_options.verify": "verify_none",
            "ssl_options.fail_if_no_peer_cert": "false",
        }

    def _build_environment(self) -> dict[str, str]:
        ctl_port = str(allocate_port())
        return {
            "PATH": f"{self._bin_directory}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(self.directory),
            "LANG": "C.UTF-8",
            # Makes the start script become the node, so that signals reach it.
            "RUNNING_UNDER_SYSTEMD": "true",
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": str(allocate_port()),
            "ERL_AFLAGS": f"{_NO_BUSY_WAIT} +Bd -start_epmd false {_CLUSTER_ON_LOOPBACK}",
            "RABBITMQ_NODENAME": "test@localhost",
            "RABBITMQ_DIST_PORT": str(allocate_port()),
            "RABBITMQ_CTL_DIST_PORT_MIN": ctl_port,
            "RABBITMQ_CTL_DIST_PORT_MAX": ctl_port,
            "RABBITMQ_CONFIG_FILE": str(self.directory / "rabbitmq.conf"),
            "RABBITMQ_CONF_ENV_FILE": str(self.directory / "rabbitmq-env.conf"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(self.directory / "advanced.config"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.directory / "enabled_plugins"),
            "RABBITMQ_MNESIA_BASE": str(self.directory / "data"),
            "RABBITMQ_LOG_BASE": str(self.directory / "log"),
        }

    def spawn_process(self) -> Self:
        self._epmd.spawn_process()
        return super().spawn_process()

    def is_ready(self) -> bool:
        """The AMQP listener is the last thing that a node starts."""
        try:
            with socket.create_connection(("127.0.0.1", self.port), timeout=5) as connection:
                connection.sendall(b"AMQP\x00\x00\x09\x01")
                return bool(connection.recv(1))
        except OSError:
            return False

    def run_rabbitmqctl(self, *arguments: str) -> str:
        command = [str(self._bin_directory / "rabbitmqctl"), "--quiet", *arguments]
        result = subprocess.run(command, env=build_clean_env(self.env), capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(f"rabbitmqctl {arguments[0]} failed:\n{result.stdout}{result.stderr}")
        return result.stdout

    def close(self) -> None:
        super().close()
        self._epmd.close()


class RabbitMQCluster:
    """`node_count` nodes that share the first one's administrator, Erlang cookie and epmd."""

    def __init__(self, node_count: int) -> None:
        self.nodes = [RabbitMQ() for _ in range(node_count)]
        self._exit_stack = ExitStack()
        first_node, cookie = self.nodes[0], secrets.token_hex(16)
        for index, node in enumerate(self.nodes):
            node.password = first_node.password
            node.env["ERL_EPMD_PORT"] = first_node.env["ERL_EPMD_PORT"]
            node.env["RABBITMQ_NODENAME"] = f"node{index}@localhost"
            # Shortens the default minute in which the others notice a hung node.
            node.env["ERL_AFLAGS"] += " -kernel net_ticktime 12"
            if node is not first_node:
                node._epmd.close()
                node._epmd = first_node._epmd
            cookie_path = node.directory / ".erlang.cookie"
            cookie_path.write_text(cookie)
            cookie_path.chmod(0o400)

    def build_url(self, vhost: str) -> str:
        addresses = [f"127.0.0.1:{node.port}" for node in self.nodes]
        return self.nodes[0].build_url(vhost).replace(addresses[0], ",".join(addresses))

    def __enter__(self) -> Self:
        with ExitStack() as exit_stack:
            for node in self.nodes:
                exit_stack.callback(node.close)
                node.spawn_process()
            for node in self.nodes:
                node.wait_until_ready()
            for node in self.nodes[1:]:
                for arguments in (["stop_app"], ["join_cluster", "node0@localhost"], ["start_app"]):
                    node.run_rabbitmqctl(*arguments)
            self._exit_stack = exit_stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()
