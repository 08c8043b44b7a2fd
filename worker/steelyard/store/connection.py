"""Connects to Redis, directly or through Sentinel."""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import urlsplit

from redis.asyncio import Redis, Sentinel
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError, ResponseError

from steelyard.messages.errors import InvalidRequest, Unavailable
from steelyard.store.redis_store import REDIS_ERRORS, RedisStore
from steelyard.util.logs import redact_passwords

_SENTINEL_SCHEME_SUFFIX = "+sentinel"
_URL_FORMATS = (
    "redis://[user:password@]host:6379/0, rediss://..., or redis+sentinel://host:26379,host:26379/service"
)
_RESERVED_OPTIONS = {"protocol", "legacy_responses", "decode_responses", "retry_on_timeout", "retry_on_error"}


def connect_redis(url: str) -> Redis:
    """Return a client that never retries: after a timeout a script may have run, and its caller must know."""
    client = _build_client(url)
    try:
        # This opens no socket, but makes redis-py validate the URL's options.
        client.connection_pool.make_connection()  # type: ignore[no-untyped-call]
    except (TypeError, RedisError) as error:
        # The error ends with the option, which in a malformed URL can contain the password.
        option_match = re.search(r" '?(\w+)'?$", str(error))
        option_suffix = f": {option_match[1]}" if option_match else ""
        raise InvalidRequest(f"the Redis URL has an option that cannot be used{option_suffix}") from None
    return client


def _build_client(url: str) -> Redis:
    options: dict[str, Any] = {
        # FAILOVER_GRACE_MS in lua/prelude.lua must exceed this.
        "socket_timeout": 3,
        "socket_connect_timeout": 1,
        "retry": Retry(NoBackoff(), 0),
        # It would send CLIENT SETINFO, which an ACL of Redis 7.0 cannot grant.
        "driver_info": None,
    }
    try:
        parts = urlsplit(url)
        credentials, _, addresses = parts.netloc.rpartition("@")
        service, _, database = parts.path.lstrip("/").partition("/")
        uses_sentinel = parts.scheme.endswith(_SENTINEL_SCHEME_SUFFIX)
        if uses_sentinel:
            url = f"{parts.scheme.removesuffix(_SENTINEL_SCHEME_SUFFIX)}://{credentials}@primary/{database}?{parts.query}"
            parsed_addresses = [urlsplit(f"//{address}") for address in addresses.split(",")]
            sentinels = [(address.hostname or "", address.port or 26379) for address in parsed_addresses]
        url_options: dict[str, Any] = dict(parse_url(url))
    except ValueError:
        raise InvalidRequest(f"the Redis URL must look like {_URL_FORMATS}") from None
    if reserved_options := _RESERVED_OPTIONS & url_options.keys():
        raise InvalidRequest(f"the Redis URL may not set {', '.join(sorted(reserved_options))}")
    if not uses_sentinel:
        client: Redis = Redis.from_url(url, **options)
        return client
    if not service:
        raise InvalidRequest(
            "a Sentinel URL ends with the name of the service: redis+sentinel://host:26379/service"
        )
    del url_options["host"]
    tls_options = {name: value for name, value in url_options.items() if name.startswith("ssl_")}
    if url_options.pop("connection_class", None):
        tls_options["ssl"] = True
    sentinel_credentials = {
        name: url_options.pop(f"sentinel_{name}", None) for name in ("username", "password")
    }
    sentinel = Sentinel(
        sentinels,
        sentinel_kwargs=options
        | tls_options
        | sentinel_credentials
        | {"socket_timeout": 0.5, "socket_connect_timeout": 0.5},
    )
    primary: Redis = sentinel.master_for(service, **options | url_options | tls_options)
    return primary


def raise_on_format_mismatch(error: Exception) -> None:
    """Raise InvalidRequest if `error` is the one with which lua/prelude.lua refuses a later format."""
    if isinstance(error, ResponseError) and str(error).startswith("FORMAT "):
        raise InvalidRequest(str(error).removeprefix("FORMAT ")) from None


@asynccontextmanager
async def open_store(url: str | None, prefix: str) -> AsyncIterator[RedisStore]:
    """Open the store for a one-off command. A Redis error raises Unavailable and is not retried."""
    if not url:
        raise InvalidRequest("no Redis URL: set STEELYARD_REDIS_URL, or give --redis-url")
    redis = connect_redis(url)
    try:
        yield RedisStore(redis, prefix)
    except REDIS_ERRORS as error:
        raise_on_format_mismatch(error)
        raise Unavailable(redact_passwords(f"Redis failed: {type(error).__name__}: {error}")) from None
    finally:
        await redis.aclose()


# Each with sample arguments, so that `steelyard doctor` can ask Redis whether it would be allowed.
REQUIRED_COMMANDS = {
    "del": "KEY",
    "evalsha": "sha 1 KEY",
    "hdel": "KEY field",
    "hget": "KEY field",
    "hgetall": "KEY",
    "hlen": "KEY",
    "hmget": "KEY field",
    "hscan": "KEY 0",
    "hset": "KEY field value",
    "info": "memory",
    "lpush": "KEY value",
    "lrange": "KEY 0 1",
    "ltrim": "KEY 0 1",
    "mget": "KEY",
    "persist": "KEY",
    "pexpire": "KEY 1",
    "ping": "",
    "rename": "KEY KEY",
    "script|load": "text",
    "select": "0",
    "set": "KEY value",
    "time": "",
    "unlink": "KEY",
    "wait": "1 1",
    "xadd": "KEY * field value",
    "xrange": "KEY - +",
    "xrevrange": "KEY + -",
}
