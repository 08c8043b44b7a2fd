"""The passwords and users of the compose stack."""

import json
import shlex
from pathlib import Path

from ops.logins import rabbitmq, redis
from ops.logins.passwords import get_or_create_passwords, write_private_file
from ops.logins.redis import ADMIN

_WORKER = rabbitmq.User("worker", "compose")
_OPERATOR = rabbitmq.User("operator", "compose")


def write_credentials(output_directory: Path) -> dict[str, str]:
    """Write .env for compose and .logins/ for the servers, and return the variables of .env."""
    credentials_directory = output_directory.resolve() / ".logins"
    credentials_directory.mkdir(mode=0o700, exist_ok=True)
    passwords = get_or_create_passwords(
        [ADMIN, redis.USER, _WORKER.username, _OPERATOR.username], credentials_directory / "passwords.json"
    )

    definitions = rabbitmq.build_definitions([_WORKER, _OPERATOR], passwords, rabbitmq.VHOST)
    definitions["users"].append(rabbitmq.build_account(ADMIN, passwords[ADMIN], ["administrator"]))
    definitions["permissions"].append({"user": ADMIN, "vhost": rabbitmq.VHOST, **rabbitmq.ALL_PERMISSIONS})
    hashed_files = {
        "definitions.json": json.dumps(definitions, indent=2),
        "users.acl": redis.build_acl_file(passwords[redis.USER], passwords[ADMIN]),
    }
    for name, text in hashed_files.items():
        (credentials_directory / name).write_text(text)
        # Each container reads its file as a user of its own.
        (credentials_directory / name).chmod(0o644)

    variables = {
        "LOGINS": str(credentials_directory),
        "ADMIN_PASSWORD": passwords[ADMIN],
        "REDIS_PASSWORD": passwords[redis.USER],
        "WORKER_PASSWORD": passwords[_WORKER.username],
        "OPERATOR_PASSWORD": passwords[_OPERATOR.username],
    }
    lines = [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
    address = f"127.0.0.1:${{AMQP_PORT:-5672}}/{rabbitmq.VHOST}"
    lines.append(f"STEELYARD_AMQP_URL=amqp://{_OPERATOR.username}:${{OPERATOR_PASSWORD}}@{address}")
    write_private_file(output_directory / ".env", "\n".join(lines) + "\n")
    return variables
