"""Saves a fleet's records to a backup file, and restores them."""

import asyncio
from hashlib import sha256
from pathlib import Path

import msgspec

from steelyard.engine.api import FORMAT, HOST, IDENTITY, Engine, migrate_records
from steelyard.messages.errors import Conflict, InvalidRequest, NotFound
from steelyard.messages.json_depth import check_json_depth
from steelyard.store.recovery import is_populated_fleet
from steelyard.store.redis_store import NO_POSITION, RedisStore
from steelyard.util.files import replace_file


class _BackupHeader(msgspec.Struct):
    """The one field that a backup of any format has."""

    steelyard_backup_format: int


class _BackupFile[R](_BackupHeader):
    taken_at: float
    # Of `_encode_records`.
    sha256: str
    records: R


class Backup(msgspec.Struct):
    format_version: int
    taken_at: float
    records: dict[str, str]

    @property
    def fleet_id(self) -> str:
        return IDENTITY.decode_record(self.records[IDENTITY.prefix]).id

    @property
    def host_count(self) -> int:
        return sum(key.startswith(HOST.prefix) for key in self.records)


def write_backup(backup: Backup, path: Path) -> None:
    """Atomically replace the file at `path`."""
    if path.exists() and not path.is_file():
        raise InvalidRequest(f"{path} is not a file")
    records = _encode_records(backup.records)
    document = _BackupFile(
        backup.format_version, backup.taken_at, sha256(records).hexdigest(), msgspec.Raw(records)
    )
    try:
        replace_file(path, msgspec.json.format(msgspec.json.encode(document), indent=1) + b"\n")
    except OSError as error:
        raise InvalidRequest(f"cannot write {path}: {error.strerror}") from None


def read_backup(path: Path) -> Backup:
    text = path.read_bytes()
    try:
        check_json_depth(text)
        format_version = msgspec.json.decode(text, type=_BackupHeader).steelyard_backup_format
        if not 1 <= format_version <= FORMAT:
            raise InvalidRequest(f"{path} has format {format_version}, and this release reads 1 to {FORMAT}")
        document = msgspec.json.decode(text, type=_BackupFile[dict[str, str]])
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidRequest(f"{path} is truncated, or is not a Steelyard backup: {error}") from None
    if document.sha256 != sha256(_encode_records(document.records)).hexdigest():
        raise InvalidRequest(f"{path} is corrupt or was edited: its checksum does not match")
    return Backup(format_version, document.taken_at, document.records)


def _encode_records(records: dict[str, str]) -> bytes:
    return msgspec.json.encode(records, order="sorted")


async def create_backup(store: RedisStore) -> Backup:
    """Return a consistent snapshot, in the store's format.

    An empty or lost fleet is NotFound, so that a scheduled run never overwrites a good backup with it.
    """
    if await store.read_fleet_identity():
        records, status = await store.read_snapshot()
        while status.is_closed:
            # A worker may be about to repair the store.
            await asyncio.sleep(0.5)
            records, status = await store.read_snapshot()
        identity_text = records.get(IDENTITY.prefix)
        if identity_text and is_populated_fleet(IDENTITY.decode_record(identity_text), len(records)):
            return Backup(status.format, status.now_ms / 1000, records)
    raise NotFound(f"nothing to back up: the store under the prefix {store.prefix!r} is empty, or was lost")


async def restore_backup(store: RedisStore, backup: Backup, *, force: bool) -> None:
    """Atomically replace the stored state. Without `force`, a store that holds a fleet is a Conflict."""
    records = migrate_records(backup.records, backup.format_version)
    engine = Engine.from_records(records, (await store.read_feed()).now_ms / 1000)
    engine.prepare_restore()
    while True:
        status = await store.read_feed(NO_POSITION, "acquire" if force else "keep")
        if status.is_closed or status.is_leased_by_other:
            await asyncio.sleep(0.05)
            continue
        identity = await store.read_fleet_identity()
        if identity and not force and is_populated_fleet(identity, await store.count_records()):
            raise Conflict(f"the store holds fleet {identity.id}: give --force to replace all of it")
        fleet = engine.fleet
        if new_status := await store.replace_state(status.position, fleet.records, fleet.counters, None):
            await store.wait_for_replicas(new_status)
            return
