"""Tells a store that has lost everything from a first start, by the fleet id that agents remember."""

from msgspec.structs import replace

from steelyard.engine.operations.audit import record_change
from steelyard.engine.scheduling.request_cache import RequestCache
from steelyard.engine.state.fleet import Fleet
from steelyard.engine.state.records import IDENTITY, UNKNOWN_FLEET_ID, FleetIdentity
from steelyard.engine.state.transaction import Transaction
from steelyard.messages.admin import Nothing
from steelyard.messages.errors import Unavailable
from steelyard.messages.placing import Done

# After hosts have reported for this long, one that remembers another fleet has merely moved here.
_LOSS_DETECTION_WINDOW_S = 300


def get_data_loss_reason(fleet: Fleet) -> str | None:
    if fleet.identity is None or fleet.identity.lost_id is None:
        return None
    lost_id = fleet.identity.lost_id
    evidence = (
        "the broker has served a fleet before"
        if lost_id == UNKNOWN_FLEET_ID
        else f"agents remember fleet {lost_id}"
    )
    return (
        f"the store is new, but {evidence}: its config and claims were lost. "
        "Run `steelyard restore` with a backup, or `steelyard start-afresh` to continue without them"
    )


def check_fleet_identity(transaction: Transaction, agent_fleet_id: str | None) -> None:
    """Raises Unavailable if the fleet is lost. The write that records a loss is to be kept."""
    fleet, identity = transaction.fleet, transaction.fleet.identity
    if identity is None:
        return
    if (
        agent_fleet_id not in (None, identity.id)
        and not identity.confirmed
        and identity.lost_id in (None, UNKNOWN_FLEET_ID)
    ):
        first_report_at = identity.first_report_at or fleet.now
        if fleet.now - first_report_at < _LOSS_DETECTION_WINDOW_S:
            transaction.write_record(IDENTITY, "", replace(identity, lost_id=agent_fleet_id))
            transaction.barrier = True
    if reason := get_data_loss_reason(fleet):
        raise Unavailable(reason, lost=True)


def create_identity(transaction: Transaction, fleet_id: str, is_lost: bool) -> None:
    identity = FleetIdentity(fleet_id, lost_id=UNKNOWN_FLEET_ID if is_lost else None)
    transaction.write_record(IDENTITY, "", identity)


def record_clock_jump(transaction: Transaction) -> None:
    if identity := transaction.read_record(IDENTITY):
        transaction.write_record(IDENTITY, "", replace(identity, clock_jumped_at=transaction.fleet.now))


def record_first_report(transaction: Transaction) -> None:
    identity = transaction.fleet.identity
    if identity and not identity.first_report_at:
        transaction.write_record(IDENTITY, "", replace(identity, first_report_at=transaction.fleet.now))


def reinitialize_fleet(request_cache: RequestCache, transaction: Transaction, request: Nothing) -> Done:
    if identity := transaction.read_record(IDENTITY):
        transaction.write_record(IDENTITY, "", replace(identity, confirmed=True, lost_id=None))
        changes = ["~ back in service without a backup"] if identity.lost_id else []
        record_change(transaction, "start_afresh", f"fleet {identity.id}", changes)
    return Done()
