"""Avoids the direct reply-to addresses on which RabbitMQ 3 closes the replier's connection.

Those are a malformed address, and one on a cluster node that is down. The connection would close again
at each redelivery, until the valid messages behind that one were dead-lettered too.
"""

import re
import time
from base64 import b64decode
from functools import lru_cache

from aiormq.exceptions import ConnectionInternalError

from steelyard.amqp import frames
from steelyard.amqp.channel import AmqpChannel

_DIRECT_REPLY_PREFIX = "amq.rabbitmq.reply-to."
# An Erlang process id in its external form: tags, a length, the node's name and three numbers.
_ERLANG_PID_PATTERN = re.compile(rb"\x83X(?:[dv]\x00|w)(.)(.*).{12}", re.DOTALL)
_NODE_NAME_PATTERN = re.compile(rb"reply@[0-9]+")
# A node may return at any time. Its new callers then wait for their next retry.
_NODE_DOWN_TTL_S = 5.0


@lru_cache(maxsize=4_096)
def parse_reply_node(address: str | None) -> bytes | None:
    """Return the node that a direct reply-to `address` names, b"" for another address, None if malformed."""
    if address is None or not address.startswith(_DIRECT_REPLY_PREFIX):
        return b""
    try:
        pid_match = _ERLANG_PID_PATTERN.fullmatch(b64decode(address.split(".")[3], validate=True))
    except ValueError:
        return None
    if pid_match and ord(pid_match[1]) == len(pid_match[2]) and _NODE_NAME_PATTERN.fullmatch(pid_match[2]):
        return pid_match[2]
    return None


class ReplyNodes:
    """Finds out which nodes are down, by probing those that a lost connection had replied to."""

    def __init__(self) -> None:
        # A sample address for each node that has been replied to since it was last probed.
        self._unverified_addresses: dict[bytes, str] = {}
        self._down_until: dict[bytes, float] = {}

    def accept_reply(self, address: str) -> bool:
        """Return False if `address` is on a node that is down, so that its caller is gone."""
        if node := parse_reply_node(address):
            if node in self._down_until:
                if time.monotonic() < self._down_until[node]:
                    return False
                del self._down_until[node]
            self._unverified_addresses[node] = address
        return True

    async def probe_nodes(self, channel: AmqpChannel) -> None:
        """Probe on a `channel` that does not consume yet. Record the first node that is down, and raise."""
        for node, address in list(self._unverified_addresses.items()):
            # The last part is a secret that the caller's channel checks, so the caller receives nothing.
            probe_address = ".".join([*address.split(".")[:4], ""])[:254] + "0"
            channel.publish_message("", probe_address, b"", frames.encode_reply_properties(None))
            try:
                await channel.wait_for_broker()
            except ConnectionInternalError:
                self._down_until[node] = time.monotonic() + _NODE_DOWN_TTL_S
                raise
            finally:
                self._unverified_addresses.pop(node, None)
