"""Starts either scheduler on a stack made by nova_peer.py. Runs in Nova's virtual environment."""

import os
import socket
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tests.benchmarks import nova_peer as peer

STEELYARD_COMMAND = os.environ.get(
    "STEELYARD_COMMAND", str(Path(__file__).parents[2] / ".venv/bin/steelyard")
)
STEELYARD_PYTHON = Path(STEELYARD_COMMAND).with_name("python")


@contextmanager
def run_stack(root: Path, host_count: int, settings: Sequence[str] = ()) -> Iterator[peer.Stack]:
    """MariaDB, RabbitMQ and Placement, with no scheduler. Each setting is `section.key=value`."""
    command = [sys.executable, peer.__file__]
    options = ["--hosts", str(host_count), "--port-base", str(find_free_port_range()), "--no-scheduler"]
    options += [f"--set={setting}" for setting in settings]
    subprocess.run([*command, "up", "--dir", root, *options], check=True, stdout=subprocess.DEVNULL)
    try:
        yield peer.Stack.load_state(root)
    finally:
        subprocess.run([*command, "down", "--dir", root], check=True)


def find_free_port_range() -> int:
    """Return the first of ten consecutive free ports below the ephemeral range."""
    for base_port in range(21000, 30000, 10):
        with suppress(OSError), ExitStack() as exit_stack:
            for port in range(base_port, base_port + 10):
                exit_stack.enter_context(socket.create_server((peer.LOOPBACK, port)))
            return base_port
    sys.exit("no free ports")


def get_log_path(stack: peer.Stack, name: str) -> Path:
    return stack.root / "log" / f"{name}.log"


def build_config_options(stack: peer.Stack, extra_config: str) -> list[str]:
    extra_config_path = stack.root / f"{uuid.uuid4()}.conf"
    extra_config_path.write_text(extra_config)
    # An explicit directory keeps both schedulers from reading the machine's own nova.conf.d.
    (stack.root / "conf.d").mkdir(exist_ok=True)
    return [
        "--config-dir",
        str(stack.root / "conf.d"),
        "--config-file",
        str(stack.nova_conf),
        "--config-file",
        str(extra_config_path),
    ]


@contextmanager
def run_steelyard_scheduler(
    stack: peer.Stack, extra_config: str = "", name: str = "steelyard"
) -> Iterator[None]:
    get_log_path(stack, name).unlink(missing_ok=True)
    peer.spawn_service(
        stack, name, [STEELYARD_COMMAND, "nova-scheduler", *build_config_options(stack, extra_config)]
    )
    try:
        peer.wait_until(stack, name, lambda: '"ready"' in get_log_path(stack, name).read_text())
        yield
    finally:
        peer.stop_service(stack.root, name)


@contextmanager
def run_nova_scheduler(
    stack: peer.Stack, extra_config: str = "", name: str = "nova", module: str = "nova.cmd.scheduler"
) -> Iterator[None]:
    def is_consuming() -> bool:
        with peer.connect_broker(stack) as broker:
            return broker.channel().queue_declare("scheduler", passive=True).consumer_count >= stack.workers

    get_log_path(stack, name).unlink(missing_ok=True)
    program = peer.build_entry_point_argv(module, "nova-scheduler")
    env = {"PYTHONPATH": str(Path(__file__).parents[2])}
    peer.spawn_service(stack, name, [*program, *build_config_options(stack, extra_config)], env)
    try:
        peer.wait_until(stack, name, is_consuming)
        wait_until_idle(stack, name)
        yield
    finally:
        # Its graceful shutdown waits for minutes.
        for process in peer.get_process_tree(stack.root, name):
            process.kill()


def wait_until_idle(stack: peer.Stack, name: str) -> None:
    def is_idle() -> bool:
        initial_cpu_s = peer.get_cpu_seconds(stack.root, name)
        time.sleep(1)
        return peer.get_cpu_seconds(stack.root, name) - initial_cpu_s < 0.05

    peer.wait_until(stack, name, is_idle, timeout=900)


def execute_sql(stack: peer.Stack, statement: str, *values: object) -> list[tuple]:
    with peer.connect_database(stack) as database, database.cursor() as cursor:
        cursor.execute(statement, values or None)
        database.commit()
        return list(cursor.fetchall())
