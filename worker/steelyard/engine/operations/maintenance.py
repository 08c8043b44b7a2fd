"""Work that the passage of time makes due."""

from steelyard.engine.operations.instances import delete_expired_tombstones
from steelyard.engine.operations.reservations import update_reservations
from steelyard.engine.scheduling.request_cache import RequestCache
from steelyard.engine.state.transaction import Transaction


def run_maintenance(request_cache: RequestCache, transaction: Transaction) -> None:
    delete_expired_tombstones(request_cache, transaction)
    if transaction.fleet.admission.reservations:
        update_reservations(request_cache, transaction)
