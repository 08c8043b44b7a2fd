"""Parses an AMQP URL, which may list several nodes of one cluster."""

import re
from pathlib import Path

from yarl import URL

from steelyard.messages.errors import InvalidRequest

_DEFAULT_HEARTBEAT_S = 5
_URL_PATTERN = re.compile(r"(\w+://)([^/?#]*)(.*)", re.DOTALL)
_ADDRESS = r"(?:\[[^\]]*\]|[^\s:@,\[\]]+)(?::\d+)?"
# Credentials end at the first "@", so that a password may contain a comma.
_NODE_PATTERN = re.compile(rf"\s*(?:([^\s:@,]*:[^@]*@))?({_ADDRESS})\s*(?:,|\Z)")
_BARE_NODE_PATTERN = re.compile(rf"\s*()({_ADDRESS})\s*(?:,|\Z)")
_SYNTAX_HELP = (
    "the broker's URL must look like amqp://user:password@host:5672/vhost, or amqps://;"
    " list a cluster's nodes as amqp://user:password@host1:5672,host2:5672/vhost"
)


def parse_broker_urls(text: str) -> tuple[URL, ...]:
    """Return one URL for each comma-separated node in `text`.

    The nodes share the scheme, virtual host and query. A node without credentials uses the previous node's.
    """
    match = _URL_PATTERN.fullmatch(text.strip())
    if not match or re.search(r",\s*amqps?://", text):
        raise InvalidRequest(_SYNTAX_HELP)
    scheme, authority, suffix = match.groups()
    return tuple(parse_broker_url(scheme + node + suffix) for node in _split_nodes(authority))


def parse_broker_url(text: str) -> URL:
    """Return the URL of a single node, with a default `heartbeat`. Errors never quote the password."""
    try:
        url = URL(text)
    except ValueError:
        url = URL()
    if url.scheme not in ("amqp", "amqps") or not url.host or re.search(r"[,\s]", url.host):
        raise InvalidRequest(_SYNTAX_HELP)
    for option in ("cafile", "certfile", "keyfile"):
        if option in url.query and not Path(url.query[option]).is_file():
            raise InvalidRequest(f"{option} in the broker's URL: No such file: {url.query[option]}")
    return url if "heartbeat" in url.query else url.update_query(heartbeat=_DEFAULT_HEARTBEAT_S)


def format_address(url: URL) -> str:
    """Return the `host:port` of `url`."""
    return f"{url.host_subcomponent}:{get_port(url)}"


def get_port(url: URL) -> int:
    return url.explicit_port or (5671 if url.scheme == "amqps" else 5672)


def _split_nodes(authority: str) -> list[str]:
    """Return each node's `user:password@host:port`, or `authority` whole if it is no list of nodes."""
    nodes, credentials, offset = [], "", 0
    while offset < len(authority):
        # Before the first "@", "user:123," starts a password. Afterwards it is a host and a port.
        may_be_bare = credentials or "@" not in authority
        match = may_be_bare and _BARE_NODE_PATTERN.match(authority, offset)
        match = match or _NODE_PATTERN.match(authority, offset)
        if not match or not (may_be_bare or match[1]):
            return [authority]
        credentials, offset = match[1] or credentials, match.end()
        nodes.append(credentials + match[2])
    return nodes or [authority]
