"""The servers of compose.yaml, under a project name, ports, passwords and volumes of their own."""

import os
import secrets
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Self

from ops.logins.compose import write_credentials
from tests.support.process import allocate_port, build_clean_env
from tests.support.rabbitmq import Broker

COMPOSE_FILE = Path(__file__).parents[2] / "compose.yaml"


def is_compose_available() -> bool:
    """Whether a Docker engine responds, and no particular server build was requested."""
    if {"TEST_RABBITMQ_BIN", "TEST_REDIS_SERVER"} & os.environ.keys() or not shutil.which("docker"):
        return False
    checks = (["docker", "compose", "version"], ["docker", "info"])
    return all(subprocess.run(check, capture_output=True).returncode == 0 for check in checks)


class ComposeServers(Broker):
    def __init__(self) -> None:
        super().__init__()
        self._project = f"steelyard-test-{secrets.token_hex(4)}"
        self._directory = Path(tempfile.mkdtemp(prefix=self._project))
        redis_port = allocate_port()
        self._env_variables = write_credentials(self._directory) | {
            "AMQP_PORT": str(self.port),
            "MANAGEMENT_PORT": str(self.management_port),
            "REDIS_PORT": str(redis_port),
        }
        self.password = self._env_variables["ADMIN_PASSWORD"]
        self.redis_url = f"redis://{self.user}:{self.password}@127.0.0.1:{redis_port}"

    def _run_compose(self, *arguments: str) -> str:
        file_options = ["--file", str(COMPOSE_FILE), "--env-file", str(self._directory / ".env")]
        command = ["docker", "compose", "--project-name", self._project, *file_options, *arguments]
        return subprocess.check_output(command, env=build_clean_env(self._env_variables), text=True)

    def run_rabbitmqctl(self, *arguments: str) -> str:
        return self._run_compose("exec", "-T", "rabbitmq", "rabbitmqctl", "--quiet", *arguments)

    def __enter__(self) -> Self:
        try:
            self._run_compose("up", "--wait", "rabbitmq", "redis")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._run_compose("down", "--volumes")
        shutil.rmtree(self._directory)
