"""Compares the stored counters with the sums of the records, and rebuilds them."""

import asyncio
from contextlib import suppress

import msgspec

from steelyard.engine.api import Engine
from steelyard.store.mirror import Mirror, MirrorOutOfSyncError
from steelyard.store.recovery import load_mirror
from steelyard.store.redis_store import LEASE_DURATION_S, RedisStore, read_lua_script


async def find_counter_mismatches(store: RedisStore) -> list[str]:
    """Return the owners whose counters are wrong. Both sides are read at one head, even under load."""
    read_counters = store.redis.register_script(read_lua_script("read_counters"))
    mirror = Mirror(store, Engine())
    while True:
        await load_mirror(mirror)
        head, pairs = await read_counters([store.build_key("meta"), store.build_key("counters")])
        status = await store.read_feed(mirror.position)
        if status.is_continuous:
            break
    for offset, writes in status.feed:
        for key, text in writes.items() if offset <= int(head) else ():
            mirror.fleet.apply_record(key, text)
    stored_counters = dict(zip(map(bytes.decode, pairs[::2]), map(_decode_counter, pairs[1::2]), strict=True))
    expected_counters = mirror.fleet.counters
    return sorted(
        owner
        for owner in stored_counters.keys() | expected_counters.keys()
        if stored_counters.get(owner) != expected_counters.get(owner)
    )


async def rebuild_counters(store: RedisStore) -> None:
    """Recompute the counters from the records. Commits pause while the state is written."""
    mirror = Mirror(store, Engine())
    while True:
        if not mirror.is_loaded:
            await load_mirror(mirror)
        with suppress(MirrorOutOfSyncError):
            await mirror.sync_from_feed("acquire", LEASE_DURATION_S)
        fleet = mirror.fleet
        if mirror.is_writable and await store.replace_state(
            mirror.position, fleet.records, fleet.counters, mirror.origin
        ):
            return
        await asyncio.sleep(0.02)


def _decode_counter(encoded: bytes) -> object:
    try:
        return msgspec.msgpack.decode(encoded)
    except msgspec.DecodeError, UnicodeError:
        return encoded
