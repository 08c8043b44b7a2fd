"""A fleet's keys in Redis, and the scripts that read and write them."""

import asyncio
import math
import secrets
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping, Sequence
from contextlib import aclosing
from hashlib import sha1
from importlib.resources import files
from itertools import batched, chain
from typing import Any, Literal

import hiredis
import msgspec
from redis.asyncio import Redis
from redis.asyncio.connection import AbstractConnection
from redis.exceptions import NoScriptError, RedisError

from steelyard.engine.api import FORMAT, IDENTITY, Counters, FleetIdentity
from steelyard.messages import limits
from steelyard.messages.errors import InvalidRequest

# What a Redis that is unreachable, unhealthy or refusing a command raises.
REDIS_ERRORS = (RedisError, OSError)
# An epoch and a head: see lua/prelude.lua.
type FeedPosition = tuple[int, int]
NO_POSITION: FeedPosition = (0, 0)
# While a worker holds the lease, no other commits a write.
#   keep       leave it as it is
#   release    give it up
#   acquire    take or extend it
#   follow     acquire it during a serial period, in which the workers take turns, and else release it
#   serialize  start a serial period, and acquire it
#   repair     acquire it, and keep the store closed to reads too
type LeaseMode = Literal["keep", "release", "acquire", "follow", "serialize", "repair"]
# Whoever prepares `replace_state` holds a lease of this duration, and keeps extending it.
LEASE_DURATION_S = 3.0

# It must stay below the socket timeout in connection.py.
_REPLICA_TIMEOUT_MS = 2_000
_STAGING_PAGE_SIZE = 10_000
_STAGING_TTL_MS = 120_000


class ReplicationError(RedisError):
    """Too few replicas acknowledged a commit. It is applied on the primary, but a failover may lose it."""


class StoreStatus(msgspec.Struct, array_like=True, gc=False):
    """The store after a script has run. lua/prelude.lua defines the terms."""

    now_ms: int
    format: int
    epoch: int
    head: int
    origin: FeedPosition
    base: FeedPosition
    is_closed: bool
    is_checked: bool
    has_lease: bool
    is_leased_by_other: bool
    # The most replicas that have been online at once since this node became the primary.
    replica_count: int
    # False if the feed cannot bring the caller up to `head`.
    is_continuous: bool
    verdict: Literal["", "stale", "duplicate", "locked", "committed"]
    # If committed, the indices of the failed transactions. If duplicate, message indices and responses.
    details: list[Any]
    # Other workers' writes, oldest first, each with the head after it.
    feed: list[tuple[int, dict[str, str]]] = []
    # The encoded responses of those commits, and of the caller's.
    response_entries: list[bytes] = []

    @property
    def position(self) -> FeedPosition:
        return self.epoch, self.head

    @property
    def required_replica_count(self) -> int:
        """The replicas that form a majority together with the primary."""
        return (self.replica_count + 1) // 2


class CommitBatch(msgspec.Struct, omit_defaults=True, gc=False):
    """The input of lua/commit.lua. RedisStore.build_batch creates it."""

    not_after_ms: float
    responses_prefix: str
    responses_ttl_ms: str
    # For each message: its key, and how many of its responses the worker knows to be stored.
    dedup_keys: Sequence[str]
    response_counts: Sequence[int]
    has_writes: bool = False
    has_barrier: bool = False
    keeps_lease: bool = False
    # Lock the first message for this long, so that no other worker executes a duplicate of it.
    lock_ms: int = 0
    # An exclusive batch commits only if the mirror is at the head, so it needs no `transactions` with guards.
    is_exclusive: bool = False
    emptied_owners: Sequence[str] = ()
    transactions: Sequence[tuple[Any, ...]] = ()


encode_msgpack = msgspec.msgpack.Encoder().encode
_decode_status = msgspec.msgpack.Decoder(StoreStatus).decode
_decode_writes = msgspec.msgpack.Decoder(dict[str, str]).decode


def read_lua_script(name: str) -> str:
    return (files("steelyard.store") / "lua" / f"{name}.lua").read_text()


class _FeedScript:
    """A script that begins with lua/prelude.lua."""

    def __init__(self, name: str, flags: str = "") -> None:
        self.source = f"#!lua{flags}\n{read_lua_script('prelude')}{read_lua_script(name)}"
        self.sha = sha1(self.source.encode(), usedforsecurity=False).hexdigest()


# Reads must continue when Redis is out of memory. A commit is then refused before it starts.
_CATCH_UP_SCRIPT = _FeedScript("catch_up", " flags=allow-oom")
_COMMIT_SCRIPT = _FeedScript("commit")
_REPLACE_STATE_SCRIPT = _FeedScript("replace_state")
_RESTORE_RESPONSES_SCRIPT = _FeedScript("restore_responses")


class RedisStore:
    """For one task at a time. The feed scripts share a connection, since WAIT covers only its writes."""

    scan_page_size = 5_000

    def __init__(self, redis: Redis, prefix: str) -> None:
        self.redis, self.prefix = redis, prefix
        self.worker_id = secrets.token_hex(8)
        self._keys = [self.build_key(name) for name in ("meta", "records", "counters", "feed", "history")]
        self._responses_prefix = self.build_key("answers:")
        self._connection: AbstractConnection | None = None
        # The script whose reply is outstanding, its encoded command, and the caller's head.
        self._running_script: tuple[_FeedScript, bytes, int] | None = None

    def build_key(self, name: str) -> str:
        return f"{self.prefix}:{name}"

    async def check_settings(self) -> None:
        memory = await self.redis.info("memory")
        if memory["maxmemory_policy"] != "noeviction":
            raise InvalidRequest(
                f"Redis's maxmemory-policy is {memory['maxmemory_policy']}, which silently deletes claims: "
                "set it to noeviction"
            )

    async def read_fleet_identity(self) -> FleetIdentity | None:
        """Writes nothing, so that a mistyped prefix leaves no keys behind."""
        text: Any = await self.redis.hget(self.build_key("records"), IDENTITY.prefix)
        return IDENTITY.decode_record(text.decode()) if text else None

    async def count_records(self) -> int:
        return await self.redis.hlen(self.build_key("records"))

    async def read_feed(
        self,
        position: FeedPosition = NO_POSITION,
        lease_mode: LeaseMode = "keep",
        lease_s: float = LEASE_DURATION_S,
    ) -> StoreStatus:
        """Return the status, with the feed entries after `position`."""
        await self._send_script(_CATCH_UP_SCRIPT, position, (lease_mode, int(lease_s * 1000)))
        return await self._receive_status()

    def build_batch(
        self, not_after: float, dedup_keys: Sequence[str] = (), response_counts: Sequence[int] = ()
    ) -> CommitBatch:
        """Return an empty batch that cannot commit after the store's time `not_after`."""
        return CommitBatch(
            not_after * 1000,
            self._responses_prefix,
            str(limits.DEDUP_WINDOW_S * 1000),
            dedup_keys,
            response_counts,
        )

    async def send_commit(
        self,
        position: FeedPosition,
        batch: CommitBatch,
        history_entry: bytes = b"",
        merged_writes: Sequence[bytes | str] = (),
    ) -> None:
        """Return once the commit is written to the socket. lua/commit.lua describes `merged_writes`."""
        await self._send_script(
            _COMMIT_SCRIPT, position, (encode_msgpack(batch), history_entry, *merged_writes)
        )
        # uvloop flushes its write buffers at the end of a loop iteration.
        await asyncio.sleep(0)

    async def receive_commit(self) -> StoreStatus:
        """Return the outcome of `send_commit` once it is durable. After an error the outcome is unknown."""
        status = await self._receive_status()
        if status.verdict in ("committed", "duplicate"):
            await self.wait_for_replicas(status)
        return status

    async def wait_for_replicas(self, status: StoreStatus) -> None:
        """Raise ReplicationError unless enough replicas have the writes of the last script."""
        if required_count := status.required_replica_count:
            connection = await self._send_commands(_pack_command("WAIT", required_count, _REPLICA_TIMEOUT_MS))
            if (acknowledged_count := await connection.read_response()) < required_count:
                raise ReplicationError(
                    f"{acknowledged_count} of {status.replica_count} replicas acknowledged a commit within "
                    f"{_REPLICA_TIMEOUT_MS} ms, and it needs {required_count}"
                )

    async def reset_replica_count(self) -> None:
        """Accept the replicas that are online now as all that there are."""
        await self.redis.hset(self.build_key("meta"), "replica_count", "0")

    async def replace_state(
        self,
        position: FeedPosition,
        records: Mapping[str, str],
        counters: Counters,
        origin: FeedPosition | None,
        lease_mode: LeaseMode = "acquire",
    ) -> StoreStatus | None:
        """Atomically replace all records and counters. Return None if the store has left `position`.

        `origin` identifies the state, if it is one that the store has held. With None it starts an epoch.
        """
        staged_keys = [self.build_key(f"staged:{self.worker_id}:{name}") for name in ("records", "counters")]
        await self.redis.unlink(*staged_keys)
        encoded_counters = {owner: encode_msgpack(values) for owner, values in counters.items()}
        for key, fields in zip(staged_keys, (records, encoded_counters), strict=True):
            for page in batched(fields.items(), _STAGING_PAGE_SIZE, strict=False):
                connection = await self._send_commands(
                    _pack_command("HSET", key, *chain.from_iterable(page)),
                    _pack_command("PEXPIRE", key, _STAGING_TTL_MS),
                )
                await self._read_replies(connection, 2)
                await self.read_feed(NO_POSITION, lease_mode)
        arguments = (len(records), len(counters), *(origin or ()))
        await self._send_script(_REPLACE_STATE_SCRIPT, position, arguments, staged_keys)
        status = await self._receive_status()
        return status if status.verdict == "committed" else None

    async def restore_responses(self, entries: Iterable[tuple[bytes, float]]) -> None:
        """Store the responses that Redis lacks. Each of `entries` comes with its lifetime in seconds."""
        arguments = [value for entry, ttl_s in entries for value in (entry, math.ceil(ttl_s * 1000))]
        await self._send_script(_RESTORE_RESPONSES_SCRIPT, NO_POSITION, (self._responses_prefix, *arguments))
        await self._receive_status()

    async def scan_records(self) -> AsyncGenerator[Iterator[tuple[str, str]]]:
        """Yield all records in pages. They are consistent only once the feed has been applied to them."""
        pool = self.redis.connection_pool
        connection, cursor = await pool.get_connection(), b"0"  # type: ignore[no-untyped-call]

        async def request_page() -> None:
            command = _pack_command("HSCAN", self._keys[1], cursor, "COUNT", self.scan_page_size)
            await connection.send_packed_command(command, check_health=False)
            await asyncio.sleep(0)

        try:
            await request_page()
            while True:
                cursor, keys_and_texts = await connection.read_response()
                # Redis scans the next page while the caller decodes this one.
                if cursor != b"0":
                    await request_page()
                strings = map(bytes.decode, keys_and_texts)
                yield zip(strings, strings, strict=True)
                if cursor == b"0":
                    return
        finally:
            if cursor != b"0":
                await connection.disconnect()
            await pool.release(connection)

    async def read_snapshot(self, lease_mode: LeaseMode = "keep") -> tuple[dict[str, str], StoreStatus]:
        """Return all records as of the returned status, regardless of concurrent writes."""
        while True:
            status = await self.read_feed(NO_POSITION, lease_mode)
            records: dict[str, str] = {}
            concurrent_writes: dict[str, str] = {}
            async with aclosing(self.scan_records()) as pages:
                async for page in pages:
                    records.update(page)
                    status = await self.read_feed(status.position, lease_mode)
                    if not status.is_continuous:
                        break
                    for _, writes in status.feed:
                        concurrent_writes.update(writes)
            if status.is_continuous:
                records.update(concurrent_writes)
                for key, text in concurrent_writes.items():
                    if not text:
                        del records[key]
                return records, status

    async def disconnect(self) -> None:
        """The next command asks Sentinel or DNS again, and so leaves a primary that has been replaced."""
        await self.redis.connection_pool.disconnect()

    async def _send_commands(self, *commands: bytes) -> Any:
        """Write `commands`, and return the connection from which to read their replies."""
        if self._connection is None:
            self._connection = await self.redis.connection_pool.get_connection()  # type: ignore[no-untyped-call]
        connection = self._connection
        if self._running_script:
            # Its reply was abandoned, and would be taken for that of the next command.
            self._running_script = None
            await connection.disconnect()
        if not connection.is_connected:
            await connection.connect()
        await connection.send_packed_command(commands, check_health=False)
        return connection

    async def _read_replies(self, connection: AbstractConnection, reply_count: int) -> Any:
        """Return the last of `reply_count` replies."""
        try:
            return [await connection.read_response() for _ in range(reply_count)][-1]
        except RedisError:
            await connection.disconnect()
            raise

    async def _send_script(
        self,
        script: _FeedScript,
        position: FeedPosition,
        arguments: tuple[Any, ...],
        extra_keys: Sequence[str] = (),
    ) -> None:
        keys = (*self._keys, *extra_keys)
        command = _pack_command(
            "EVALSHA", script.sha, len(keys), *keys, FORMAT, self.worker_id, *position, *arguments
        )
        await self._send_commands(command)
        self._running_script = script, command, position[1]

    async def _receive_status(self) -> StoreStatus:
        assert self._running_script and self._connection
        (script, command, head), self._running_script = self._running_script, None
        try:
            reply: Any = await self._connection.read_response()
        except NoScriptError:
            connection = await self._send_commands(_pack_command("SCRIPT", "LOAD", script.source), command)
            reply = await self._read_replies(connection, 2)
        status = _decode_status(reply[0])
        for writes, response_entry in batched(reply[1], 2, strict=True):
            head += len(writes) + len(response_entry)
            status.feed.append((head, _decode_writes(writes)))
        status.response_entries = list(filter(None, (*reply[1][1::2], reply[2])))
        return status


def _pack_command(*arguments: Any) -> bytes:
    """redis-py's asyncio client would encode each argument in Python."""
    command: bytes = hiredis.pack_command(arguments)
    return command
