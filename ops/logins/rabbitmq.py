"""RabbitMQ definitions for the four roles."""

import base64
import hashlib
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from steelyard.amqp.topology import QUEUES
from steelyard.messages.events import EVENTS_EXCHANGE
from steelyard.messages.methods import EXCHANGE, HOST_KEY_PREFIX, SCHEDULE_KEY

Role = Literal["agent", "caller", "operator", "worker"]

VHOST = "steelyard"
ALL_PERMISSIONS = {"configure": ".*", "write": ".*", "read": ".*"}


def _build_anchored_pattern(*patterns: str) -> str:
    # `$` would also match before a final newline.
    return rf"^({'|'.join(patterns)})\z"


_DENY_ALL_PATTERN = _build_anchored_pattern("")
_STEELYARD_RESOURCE_PATTERN = rf"{EXCHANGE}(\..+)?"
# Named by the broker, for callers that want an ordinary reply queue. Direct reply-to needs no permission.
_REPLY_QUEUE_PATTERN = r"amq\.gen-.+"
_CLIENT_PERMISSIONS = {
    "configure": _build_anchored_pattern(_REPLY_QUEUE_PATTERN),
    # A binding needs write permission on its queue, and read permission on its exchange.
    "write": _build_anchored_pattern(EXCHANGE, _REPLY_QUEUE_PATTERN),
    "read": _build_anchored_pattern(_REPLY_QUEUE_PATTERN, re.escape(EVENTS_EXCHANGE)),
}
_RESOURCE_PERMISSIONS: dict[Role, dict[str, str]] = {
    "agent": {
        "configure": _DENY_ALL_PATTERN,
        "write": _build_anchored_pattern(EXCHANGE),
        "read": _DENY_ALL_PATTERN,
    },
    "caller": _CLIENT_PERMISSIONS,
    # `doctor` declares the queues passively, which needs some permission on them from RabbitMQ 4.2.6. On a
    # queue, write allows only binding it, and only to an exchange that the user may read.
    "operator": _CLIENT_PERMISSIONS
    | {"write": _build_anchored_pattern(EXCHANGE, _REPLY_QUEUE_PATTERN, *map(re.escape, QUEUES))},
    "worker": {
        "configure": _build_anchored_pattern(_STEELYARD_RESOURCE_PATTERN),
        "write": _build_anchored_pattern(_STEELYARD_RESOURCE_PATTERN, r"amq\.default"),
        "read": _build_anchored_pattern(_STEELYARD_RESOURCE_PATTERN),
    },
}


@dataclass(frozen=True)
class User:
    """An agent's name is its host's."""

    role: Role
    name: str

    @property
    def username(self) -> str:
        # An import replaces users of the same name, and a shared broker may have its own `nova`.
        return f"steelyard-{self.role}-{self.name}"

    @property
    def topic_permissions(self) -> dict[str, str]:
        """The keys that it may publish on and bind to. A user with no such rule may use any."""
        match self.role:
            case "agent":
                # Not RabbitMQ's {username}: 3.10 reads the dots of a host name as wildcards.
                return {
                    "write": "(?i)" + _build_anchored_pattern(re.escape(HOST_KEY_PREFIX + self.name)),
                    "read": _DENY_ALL_PATTERN,
                }
            case "caller":
                return {"write": _build_anchored_pattern(re.escape(SCHEDULE_KEY)), "read": _DENY_ALL_PATTERN}
            case "operator":
                return {"write": ".*", "read": _DENY_ALL_PATTERN}
            case "worker":
                return {"write": _DENY_ALL_PATTERN, "read": ".*"}


def build_definitions(
    users: Sequence[User], passwords: Mapping[str, str], vhost: str
) -> dict[str, list[Any]]:
    """A document for `rabbitmqctl import_definitions`. It holds hashes, not passwords."""
    return {
        "vhosts": [{"name": vhost}],
        "users": [build_account(user.username, passwords[user.username]) for user in users],
        "permissions": [
            {"user": user.username, "vhost": vhost, **_RESOURCE_PERMISSIONS[user.role]} for user in users
        ],
        "topic_permissions": [
            {"user": user.username, "vhost": vhost, "exchange": EXCHANGE, **user.topic_permissions}
            for user in users
        ],
    }


def build_account(username: str, password: str, tags: Sequence[str] = ()) -> dict[str, Any]:
    salt = secrets.token_bytes(4)
    return {
        "name": username,
        "password_hash": base64.b64encode(salt + hashlib.sha256(salt + password.encode()).digest()).decode(),
        "hashing_algorithm": "rabbit_password_hashing_sha256",
        "tags": list(tags),
    }
