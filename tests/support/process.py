"""A child process with its own working directory and log."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from tests.support.polling import TIMEOUT_S, wait_until

# Below the kernel's range for outgoing connections, which could take a port while its server restarts.
_PORT_RANGE = range(10_000, 32_000)
_allocated_ports: set[int] = set()


def allocate_port() -> int:
    while True:
        port = secrets.choice(_PORT_RANGE)
        if port in _allocated_ports:
            continue
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        _allocated_ports.add(port)
        return port


def build_clean_env(extra_env: Mapping[str, str] | None = None) -> dict[str, str]:
    """Return the environment without the variables that point at a real fleet, plus `extra_env`."""
    inherited_env = {
        name: value for name, value in os.environ.items() if not name.startswith(("STEELYARD_", "RABBITMQ_"))
    }
    return {**inherited_env, **(extra_env or {})}


def build_python_path() -> dict[str, str]:
    """Return a PYTHONPATH that adds the checkout's `tests` to the build under test."""
    directories = [*filter(None, [os.environ.get("PYTHONPATH")]), str(Path(__file__).parents[2])]
    return {"PYTHONPATH": os.pathsep.join(directories)}


class Process:
    """Runs `command`. Its directory persists across restarts, until `close`."""

    def __init__(self, command: Sequence[str] = (), env: Mapping[str, str] | None = None) -> None:
        self.directory = Path(tempfile.mkdtemp(prefix=f"steelyard-{type(self).__name__.lower()}-"))
        self.log_path = self.directory / "output.log"
        self.log_path.touch()
        self.command = list(command)
        self.env = dict(env or {})
        self._child: subprocess.Popen[bytes] | None = None

    def is_ready(self) -> bool:
        return True

    @property
    def child(self) -> subprocess.Popen[bytes]:
        if self._child is None:
            raise RuntimeError(f"{type(self).__name__} was never started")
        return self._child

    @property
    def pid(self) -> int:
        return self.child.pid

    @property
    def is_running(self) -> bool:
        return self._child is not None and self._child.poll() is None

    @property
    def log(self) -> str:
        """Standard output and error, of every run so far."""
        return self.log_path.read_text(errors="replace")

    def spawn_process(self) -> Self:
        """Start without waiting, so that several can start concurrently."""
        if not self.is_running:
            with self.log_path.open("ab") as log_file:
                self._child = subprocess.Popen(
                    self.command,
                    env=build_clean_env(self.env),
                    cwd=self.directory,
                    stdin=subprocess.DEVNULL,
                    stdout=log_file,
                    stderr=log_file,
                )
        return self

    def wait_until_ready(self) -> Self:
        try:
            wait_until(lambda: not self.is_running or self.is_ready(), f"{type(self).__name__} to start")
        except TimeoutError as error:
            error.add_note(self.log[-4000:])
            raise
        if not self.is_running:
            raise RuntimeError(f"{self.command[0]} exited with {self.child.returncode}:\n{self.log[-4000:]}")
        return self

    def start(self) -> Self:
        return self.spawn_process().wait_until_ready()

    def send_signal(self, signal_number: int) -> None:
        self.child.send_signal(signal_number)

    def suspend_process(self) -> None:
        self.send_signal(signal.SIGSTOP)

    def resume_process(self) -> None:
        self.send_signal(signal.SIGCONT)

    def wait(self, timeout: float = TIMEOUT_S) -> int:
        """Wait for the exit status."""
        return self.child.wait(timeout)

    def stop(self) -> int:
        """Send SIGTERM and wait for the exit status."""
        self.send_signal(signal.SIGTERM)
        self.resume_process()
        return self.wait()

    def kill(self) -> None:
        if self.is_running:
            self.send_signal(signal.SIGKILL)
            self.wait()

    def restart(self) -> None:
        """Stop cleanly if running, then start on the same ports and data."""
        self.stop()
        self.start()

    def close(self) -> None:
        self.kill()
        shutil.rmtree(self.directory, ignore_errors=True)

    def __enter__(self) -> Self:
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_: object) -> None:
        self.close()
