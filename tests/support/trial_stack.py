"""A live trial fleet without Docker, in the background: `make start` and `make stop`."""

import argparse
import fcntl
import secrets
import shlex
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil

import steelyard
from steelyard.util.files import replace_file
from tests.support.polling import wait_until
from tests.support.process import Process
from tests.support.rabbitmq import RabbitMQ
from tests.support.redis import Redis
from tests.support.stack import Stack

_REDIS_CONFIG = Path(__file__).parents[2] / "ops/redis/redis.conf"


def serve_stack(directory: Path, worker_count: int, host_count: int) -> None:
    """Run the stack until SIGTERM. `directory` gets the locked file `pid`, and `env` once it is ready."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with ExitStack() as exit_stack:
        pid_file = exit_stack.enter_context((directory / "pid").open("a"))
        fcntl.flock(pid_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        pid_file.truncate(0)
        print(psutil.Process().pid, file=pid_file, flush=True)
        exit_stack.callback((directory / "env").unlink, missing_ok=True)
        password = secrets.token_hex(12)
        redis = exit_stack.enter_context(Redis(f'include "{_REDIS_CONFIG}"', f"requirepass {password}"))
        broker = exit_stack.enter_context(RabbitMQ())
        stack = exit_stack.enter_context(Stack(broker, redis.url.replace("//", f"//:{password}@")))
        stack.start_workers(worker_count)
        agent_command = [sys.executable, "-m", "steelyard", "agent", "--simulate", str(host_count)]
        exit_stack.enter_context(Process(agent_command, stack.env))
        with steelyard.blocking(stack.amqp_url) as client:
            wait_until(lambda: client.get_status().up == host_count, "the hosts' first reports")
        exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in stack.env.items())
        replace_file(directory / "env", exports.encode(), 0o600)
        signal.pause()


def find_supervisor(directory: Path) -> psutil.Process | None:
    """Return the process that serves the stack in `directory`. A pid file that is not locked is stale."""
    with (directory / "pid").open("a+") as pid_file:
        try:
            fcntl.flock(pid_file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return psutil.Process(int((directory / "pid").read_text()))
    return None


def start_stack(directory: Path, worker_count: int, host_count: int) -> None:
    env_path, log_path = directory / "env", directory / "log"
    if find_supervisor(directory):
        print("The stack is already running.")
    else:
        env_path.unlink(missing_ok=True)
        options = [f"--directory={directory}", f"--workers={worker_count}", f"--hosts={host_count}"]
        with log_path.open("w") as log_file:
            supervisor = subprocess.Popen(
                [sys.executable, "-m", "tests.support.trial_stack", "serve", *options],
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
                start_new_session=True,
            )
        wait_until(lambda: env_path.exists() or supervisor.poll() is not None, "the stack to start")
        if not env_path.exists():
            sys.exit(f"The stack did not start:\n{log_path.read_text()}")
        print(f"RabbitMQ, Redis, {worker_count} workers and {host_count} synthetic hosts are running.")
    print(f"To use the stack:  . {env_path.absolute()} && steelyard hosts")


def stop_stack(directory: Path) -> None:
    if supervisor := find_supervisor(directory):
        supervisor.terminate()
        wait_until(lambda: find_supervisor(directory) is None, "the stack to stop")
        print("The stack is stopped, and its data is deleted.")
    else:
        print("No stack is running.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=("start", "stop", "serve"))
    parser.add_argument("--directory", type=Path, default=Path(".stack"))
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--hosts", type=int, default=50)
    arguments = parser.parse_args()
    arguments.directory.mkdir(mode=0o700, exist_ok=True)
    if arguments.action == "stop":
        stop_stack(arguments.directory)
    else:
        action = start_stack if arguments.action == "start" else serve_stack
        action(arguments.directory, arguments.workers, arguments.hosts)


if __name__ == "__main__":
    main()
