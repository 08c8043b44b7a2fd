"""One handler for each wire method. Handlers change the fleet only through their Transaction."""

from collections.abc import Callable
from typing import Any

from steelyard.engine.operations import (
    admin,
    admission_capacity,
    audit,
    explain,
    flavors,
    fleet_identity,
    instances,
    queries,
    quotas,
    reports,
    reservations,
    select_destinations,
)
from steelyard.engine.scheduling.request_cache import RequestCache
from steelyard.engine.state.transaction import Transaction
from steelyard.messages import limits
from steelyard.messages.methods import METHODS
from steelyard.messages.placing import Search

# The keys are the released wire method names.
OPERATIONS: dict[str, Callable[[RequestCache, Transaction, Any], Any]] = {
    "report_host": reports.report_host,
    "heartbeat": reports.handle_heartbeat,
    "report_build_failure": reports.report_build_failure,
    "select_destinations": select_destinations.select_destinations,
    "release": instances.release_instances,
    "finish_move": instances.finish_move,
    "explain": explain.explain_placement,
    "capacity": admission_capacity.compute_admitted_capacity,
    "get_config": admin.get_config,
    "set_config": admin.set_config,
    "list_config_versions": admin.list_config_versions,
    "list_audit": audit.list_audit,
    "set_host": admin.set_host,
    "remove_host": admin.remove_host,
    "start_afresh": fleet_identity.reinitialize_fleet,
    "create_reservation": reservations.create_reservation,
    "list_reservations": reservations.list_reservations,
    "delete_reservation": reservations.delete_reservation,
    "list_quotas": quotas.list_quotas,
    "get_host": queries.get_host,
    "list_hosts": queries.list_hosts,
    "list_claims": queries.list_claims,
    "get_status": queries.get_status,
    "export_state": queries.export_state,
}


def execute_method(
    request_cache: RequestCache,
    transaction: Transaction,
    method: str,
    params: Any,
    cpu_timeout_s: float = limits.CALL_CPU_TIMEOUT_S,
) -> Any:
    """Run the handler of `method` under the call deadline. See `Engine.execute`."""
    if not METHODS[method].allowed_when_lost:
        fleet_identity.check_fleet_identity(transaction, getattr(params, "fleet", None))
    if isinstance(params, Search) and params.flavor is not None:
        params = flavors.expand_flavor(transaction.fleet.config, params)
    deadline = transaction.fleet.deadline
    deadline.start_call(cpu_timeout_s)
    try:
        return OPERATIONS[method](request_cache, transaction, params)
    except BaseException:
        transaction.roll_back()
        raise
    finally:
        deadline.end_call()
