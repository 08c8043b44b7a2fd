import json
from pathlib import Path
from typing import Annotated

import typer

from ops.logins import rabbitmq, redis
from ops.logins.compose import write_credentials
from ops.logins.passwords import get_or_create_passwords
from steelyard.messages.errors import Error

app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None)

PasswordsOption = Annotated[
    Path, typer.Option(metavar="FILE", help="Where passwords are kept. Those already in it stay as they are.")
]


@app.command("rabbitmq")
def print_rabbitmq_users(
    role: rabbitmq.Role,
    names: Annotated[list[str], typer.Argument(help="One for each user. For agents, the host names.")],
    passwords: PasswordsOption,
    vhost: str = rabbitmq.VHOST,
) -> None:
    """Print users of one role, for `rabbitmqctl import_definitions`."""
    users = [rabbitmq.User(role, name) for name in names]
    passwords_by_user = get_or_create_passwords((user.username for user in users), passwords)
    typer.echo(json.dumps(rabbitmq.build_definitions(users, passwords_by_user, vhost), indent=2))


@app.command("redis")
def print_redis_acl(
    passwords: PasswordsOption,
    prefix: Annotated[str, typer.Option(help="The workers' STEELYARD_REDIS_PREFIX.")] = redis.PREFIX,
) -> None:
    """Print a file for Redis's `aclfile` setting."""
    passwords_by_user = get_or_create_passwords([redis.USER, redis.ADMIN], passwords)
    typer.echo(
        redis.build_acl_file(passwords_by_user[redis.USER], passwords_by_user[redis.ADMIN], prefix), nl=False
    )


@app.command("compose")
def write_compose_files() -> None:
    """Write .env and .logins/ here, for compose.yaml."""
    write_credentials(Path())


try:
    app(prog_name="python -m ops.logins")
except (OSError, Error) as error:
    raise SystemExit(f"Error: {error}") from None
