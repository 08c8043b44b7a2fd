"""The stored records. A record is text: a version token, then a JSON array.

Fields are positional, so new ones go last and take a default.
A released format gains no field and no record type: a worker that lacks one would drop or ignore it.
"""

from typing import Any

import msgspec
from msgspec import Raw, Struct

from steelyard.engine.state.record_type import RecordType, encode_json
from steelyard.messages.audit import AuditEntry
from steelyard.messages.numa import NumaNode, NumaUse
from steelyard.messages.placing import Ask, Group
from steelyard.messages.reports import Device, DeviceUse, Inventory, ListedInstance, PoolUse

FORMAT = 2
UNKNOWN_FLEET_ID = "unknown"


class Record(Struct, array_like=True, gc=False):
    pass


class HostSpec(Record):
    """The part of a host's report that seldom changes."""

    inventory: dict[str, Inventory]
    zone: str | None
    cell: str | None
    rack: str | None
    traits: tuple[str, ...]
    labels: dict[str, str]
    hypervisor_version: int
    devices: tuple[Device, ...]
    numa_nodes: tuple[NumaNode, ...] = ()


class Host(Record):
    """Agents write `spec` and operators the rest. Every claim guards this record's version."""

    name: str
    enabled: bool
    spec: HostSpec | None = None
    reason: str | None = None
    disabled_devices: tuple[str, ...] = ()


class HostStatus(Record):
    """The part that changes often, stored separately so that heartbeats and claims do not conflict."""

    last_heartbeat_at: float = 0.0
    # The boot and seq of the last accepted report.
    report_id: tuple[str | None, int | None] = (None, None)
    # Recent boots with the highest seq of each; the last has replaced the others.
    seq_by_boot: dict[str, int] = {}
    metrics: dict[str, float] = {}
    reported_failure_count: int = 0
    reported_failures_increased_at: float = 0.0
    failed_at: dict[str, float] = {}
    # Restored from a backup, and no report has arrived since.
    is_awaited: bool = False


class HostAllocation(Record):
    """The resources of an instance on one host."""

    host: str
    resources: dict[str, int]
    # 0 once the host has listed it.
    claimed_at: float = 0.0
    # Claimed, and never yet listed without a task state.
    is_building: bool = False
    has_io_operation: bool = False
    # The pool that was chosen for a class of `resources`.
    pool_by_class: dict[str, str] | None = None
    pools: tuple[PoolUse, ...] = ()
    devices: tuple[DeviceUse, ...] = ()
    # Since when a listing with other amounts may be stale, as after a resize; else 0.
    unconfirmed_since: float = 0.0
    # Other amounts from a listing that may be stale. The host is charged the larger of each.
    stale_listing: HostAllocation | None = None
    numa: tuple[NumaUse, ...] = ()
    # The reservation whose blocks on this host it uses.
    reservation: str | None = None
    # It held these amounts before an abandoned resize, so a listing of them confirms nothing.
    is_reverted: bool = False


NO_ASK = Raw(b"null")


class Instance(Record):
    """The first allocation is on the instance's host; any others are on hosts that list it too.

        select -> claimed --listed--> listed --move--> moving --finish_move--> listed
                     | expires           | omitted        | destination expires or fails
                     +--> tombstone <----+                +--> listed
                             | listed again -> listed;  after claim_ttl_s -> deleted

    `release` deletes it in any state, or leaves a tombstone if a stale listing could break a rule.
    """

    allocations: tuple[HostAllocation, ...]
    ask: Raw
    project: str | None = None
    group: str | None = None
    # The instance as it will be if the move is kept.
    destination: Instance | None = None
    tombstone: HostAllocation | None = None
    removed_at: float = 0.0
    # When it was released, for claim_ttl_s, during which a listing of it is probably stale; else 0.
    released_at: float = 0.0
    # The project of the claim ("" for none), if a report has replaced `project` with another.
    claimed_project: str | None = None
    # The real id, in the record of one host's listing of an id that too many hosts list.
    duplicate_of: str | None = None
    # None unless it is preemptible.
    priority: int | None = None

    @property
    def is_plain(self) -> bool:
        """Whether it has one allocation, and no table tracks it but the counters, claims and groups."""
        if len(self.allocations) != 1 or self.destination or self.priority is not None:
            return False
        allocation = self.allocations[0]
        return not (
            allocation.devices
            or allocation.numa
            or allocation.stale_listing
            or allocation.reservation
            or self.released_at
            or self.duplicate_of
        )

    def get_all_allocations(self) -> tuple[HostAllocation, ...]:
        return self.allocations + self.destination.allocations if self.destination else self.allocations

    def decode_ask(self) -> Ask | None:
        return _ASK_DECODER.decode(self.ask)


class Reservation(Record):
    """`ask` is that of one block. The version changes whenever blocks are placed or unplaced."""

    ask: Ask
    count: int
    expires_in_s: float | None
    expires_at: float | None
    unplaced_count: int = 0


class ReservedBlocks(Record):
    """The blocks of one reservation on one host, each distinct block with its count.

    `used` is what the reservation's instances there hold, and `unused` what the blocks hold beyond that.
    The record is charged `unused`. Both are amounts by counter owner and name.
    """

    reservation: str
    host: str
    blocks: tuple[tuple[HostAllocation, int], ...] = ()
    used: dict[str, dict[str, int]] = {}
    unused: dict[str, dict[str, int]] = {}


class Preemption(Record):
    """The instances of one request on one host, and their victims, by id. A victim may be a tombstone.

    `overlap` is what both sides hold, which is subtracted from the counters. `running_claims` were listed
    together with a victim, and are left out of it.
    """

    host: str
    reservation: str | None
    claims: tuple[str, ...] = ()
    victims: tuple[str, ...] = ()
    running_claims: tuple[str, ...] = ()
    victim_usage: dict[str, dict[str, int]] = {}
    # The claims that preempted for the destination of their current move. Their source runs meanwhile.
    moving_claims: tuple[str, ...] = ()
    overlap: dict[str, dict[str, int]] = {}


class StoredConfig(Record):
    version: int
    document: dict[str, Any]
    change: AuditEntry | None = None


class FleetIdentity(Record):
    """Agents persist `id`, which distinguishes an emptied store from a first start."""

    id: str
    first_report_at: float = 0.0
    confirmed: bool = False
    # Set while out of service after a total data loss: the earlier fleet's id, or UNKNOWN_FLEET_ID.
    lost_id: str | None = None
    # When the store's clock was last seen to jump forward. No claim is older than this for its expiry.
    clock_jumped_at: float = 0.0


CONFIG = RecordType("c", StoredConfig)
# A replaced config, by version.
PAST_CONFIG = RecordType("o", StoredConfig)
# An entry by id, and the id of the newest.
AUDIT_ENTRY = RecordType("a", AuditEntry)
AUDIT_POSITION = RecordType("n", int)
IDENTITY = RecordType("f", FleetIdentity)
HOST = RecordType("h", Host)
HOST_STATUS = RecordType("p", HostStatus)
# The instances of a host's last report, which its heartbeats repeat.
LISTING = RecordType("l", tuple[ListedInstance, ...])
INSTANCE = RecordType("i", Instance, encode_json(Instance((), NO_ASK, group="")).decode().partition('""')[2])
# The policy of the group's last claim, or true if there was none. The version changes with the members.
GROUP: RecordType[Group | bool] = RecordType("g", Group | bool)
RESERVATION = RecordType("r", Reservation)
BLOCKS = RecordType("b", ReservedBlocks)
PREEMPTION = RecordType("v", Preemption)
# Counters of a host whose instances another system tracks. It is never stored.
EXTERNAL_USAGE = RecordType("x", dict[str, int])

_ASK_DECODER: msgspec.json.Decoder[Ask | None] = msgspec.json.Decoder(Ask | None)


def encode_plain_instance(token: str, host: str, resources: dict[str, int], project: str | None) -> str:
    """Return the record of an adopted instance, without the fields that have their defaults."""
    return token + encode_json((((host, resources),), None, project)).decode()


def build_blocks_key(reservation: str, host: str) -> str:
    return f"{len(reservation)}:{reservation}{host}"


def build_group_key(project: str | None, name: str) -> str:
    return f"{len(project or '')}:{project or ''}{name}"
