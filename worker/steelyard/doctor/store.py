"""Checks Redis and the stored fleet."""

from collections.abc import AsyncIterator
from typing import Any

import msgspec
from redis.exceptions import ResponseError

from steelyard.doctor.finding import Finding
from steelyard.engine.api import FORMAT
from steelyard.messages.errors import Error, InvalidRequest
from steelyard.store.connection import REQUIRED_COMMANDS, open_store
from steelyard.store.counter_check import find_counter_mismatches, rebuild_counters
from steelyard.store.history import RedisHistory
from steelyard.store.redis_store import RedisStore, StoreStatus, read_lua_script

_MEMORY_WARNING_RATIO = 0.8
_MAX_EXAMPLES = 3
_DAY_S = 24 * 3600
_UPGRADE_ADVICE = "The first worker of this release migrates the store."
_DURABLE_SETTINGS = {"appendfsync": "always", "no-appendfsync-on-rewrite": "no"}


async def check_store(
    url: str | None, prefix: str, *, repair: bool, reset_replicas: bool = False
) -> AsyncIterator[Finding]:
    """With `repair`, rebuild wrong counters. With `reset_replicas`, stop waiting for offline replicas."""
    if not url:
        yield Finding("redis", "warning", "not checked", "Set STEELYARD_REDIS_URL, or give --redis-url.")
        return
    try:
        async with open_store(url, prefix) as store:
            info = await store.redis.info()
            version = info.get("valkey_version") or info["redis_version"]
            yield Finding("redis", "ok", f"{info.get('server_name', 'redis')} {version} responds")
            yield await _check_permissions(store)
            yield await _check_persistence(store, info)
            yield await _check_memory(store, info)
            yield await _check_fleet_identity(store)
            if await store.read_fleet_identity():
                if reset_replicas:
                    await store.reset_replica_count()
                status = await store.read_feed()
                yield _check_replication(status, info)
                # Loading a mirror would migrate the store, and so stop the earlier release's workers.
                yield (
                    await _check_counters(store, repair=repair)
                    if status.format == FORMAT
                    else Finding(
                        "counters", "warning", f"not checked in format {status.format}", _UPGRADE_ADVICE
                    )
                )
                yield await _check_rejected_messages(store, since=info["server_time_usec"] / 1e6 - _DAY_S)
    except Error as error:
        advice = "Check the URL and credentials, and that the server is the primary of Redis 7.0 or later."
        yield Finding("redis", "problem", str(error), advice)
    except msgspec.DecodeError as error:
        advice = "Run `steelyard restore --force` with a backup."
        yield Finding("records", "problem", f"one cannot be read: {error}", advice)


async def _check_permissions(store: RedisStore) -> Finding:
    check_acl = store.redis.register_script(read_lua_script("check_acl"))
    denied_indices = await check_acl(
        [store.build_key("meta")],
        [f"{name} {sample_arguments}" for name, sample_arguments in REQUIRED_COMMANDS.items()],
    )
    if denied_commands := [list(REQUIRED_COMMANDS)[index] for index in denied_indices]:
        advice = f"ACL SETUSER <user> ~{store.prefix}:* +{' +'.join(denied_commands)}"
        return Finding(
            "permissions", "problem", f"the Redis user may not run {', '.join(denied_commands)}", advice
        )
    return Finding("permissions", "ok", "the Redis user may run every command that workers need")


async def _check_persistence(store: RedisStore, info: dict[str, Any]) -> Finding:
    if "err" in (info["aof_last_write_status"], info["rdb_last_bgsave_status"]):
        return Finding("persistence", "problem", "Redis cannot write to disk", "See its log, and free space.")
    if not info["aof_enabled"]:
        detail = "the append-only file is off, so a crash loses every write since the last dump"
        advice = "CONFIG SET appendonly yes appendfsync always, and set both in redis.conf."
        return Finding("persistence", "problem", detail, advice)
    try:
        settings = await store.redis.config_get(*_DURABLE_SETTINGS)
    except ResponseError:
        detail = "the append-only file is on, but this user may not read appendfsync, which must be always"
        return Finding("persistence", "warning", detail, "Run this with a user that may run CONFIG GET.")
    for name, required_value in _DURABLE_SETTINGS.items():
        if settings[name] != required_value:
            detail = f"{name} is {settings[name]}, so a power loss can lose acknowledged writes"
            advice = f"CONFIG SET {name} {required_value}, and set it in redis.conf."
            return Finding("persistence", "problem", detail, advice)
    return Finding("persistence", "ok", "every commit is synced to the append-only file")


def _check_replication(status: StoreStatus, info: dict[str, Any]) -> Finding:
    if not status.replica_count:
        return Finding("replication", "ok", "no replicas")
    online_count = sum(
        info[f"slave{index}"]["state"] == "online" for index in range(info["connected_slaves"])
    )
    detail = (
        f"{online_count} of {status.replica_count} replica(s) online; "
        f"a commit waits for {status.required_replica_count}"
    )
    if online_count >= status.replica_count:
        return Finding("replication", "ok", detail)
    advice = "Start the others. If they are gone for good, run `steelyard doctor --reset-replicas`."
    return Finding(
        "replication",
        "problem" if online_count < status.required_replica_count else "warning",
        detail,
        advice,
    )


async def _check_memory(store: RedisStore, info: dict[str, Any]) -> Finding:
    try:
        await store.check_settings()
    except InvalidRequest as error:
        advice = "CONFIG SET maxmemory-policy noeviction, and set it in redis.conf."
        return Finding("memory", "problem", str(error), advice)
    used_bytes, max_bytes = info["used_memory"], info["maxmemory"]
    detail = f"{used_bytes / 2**20:,.0f} MiB used" + (f" of {max_bytes / 2**20:,.0f}" if max_bytes else "")
    if max_bytes and used_bytes > _MEMORY_WARNING_RATIO * max_bytes:
        advice = "Raise maxmemory: a full Redis refuses claims."
        return Finding("memory", "problem" if used_bytes >= max_bytes else "warning", detail, advice)
    return Finding("memory", "ok", f"{detail}; nothing is evicted")


async def _check_fleet_identity(store: RedisStore) -> Finding:
    identity = await store.read_fleet_identity()
    if identity is None:
        advice = "Check --redis-prefix and the database number. A new fleet needs a worker started."
        return Finding("fleet", "problem", f"there is none under the prefix {store.prefix!r}", advice)
    if identity.lost_id:
        advice = "Run `steelyard restore` with a backup, or else `steelyard start-afresh`."
        return Finding("fleet", "problem", "the store is new, and the fleet's data was lost", advice)
    return Finding("fleet", "ok", f"its id is {identity.id}")


async def _check_counters(store: RedisStore, *, repair: bool) -> Finding:
    mismatches = await find_counter_mismatches(store)
    if not mismatches:
        return Finding("counters", "ok", "they agree with the records")
    summary = f"{len(mismatches):,} host(s) or pool(s), such as {', '.join(mismatches[:_MAX_EXAMPLES])}"
    if not repair:
        return Finding("counters", "problem", f"wrong for {summary}", "Run `steelyard doctor --mend`.")
    await rebuild_counters(store)
    return Finding("counters", "ok", f"repaired for {summary}")


async def _check_rejected_messages(store: RedisStore, since: float) -> Finding:
    messages = [
        message
        for message in (await RedisHistory(store).list_rejected_messages()).messages
        if message.at > since
    ]
    if not messages:
        return Finding("set aside", "ok", "no message in the last day")
    latest = max(messages, key=lambda message: message.at)
    detail = f"{len(messages):,} in the last day; the latest, on {latest.routing_key!r}: {latest.reason}"
    return Finding(
        "set aside", "warning", detail, "`steelyard call list_set_aside` shows each; fix the sender."
    )
