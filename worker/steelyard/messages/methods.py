"""Every method: its parameters, its result and who may call it."""

from collections.abc import Callable, Coroutine
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, cast, overload

from steelyard.messages import admin, admission, audit, placing, reports
from steelyard.messages import history as history_messages
from steelyard.messages.errors import InvalidRequest

EXCHANGE = "steelyard"
HOST_KEY_PREFIX = "host."
SCHEDULE_KEY = "rpc.schedule"
ADMIN_KEY = "rpc.admin"

Role = Literal["agent", "caller", "operator"]


@dataclass(frozen=True, slots=True)
class Method:
    """Operators may call every method, and others only those of their own role."""

    name: str
    params: type[Any]
    result: type[Any]
    role: Role
    changes_state: bool = False
    # A client may send it in one message with other calls.
    batchable: bool = False
    # Served after a total data loss, so that an operator can close reserved hosts before reinitializing.
    allowed_when_lost: bool = False
    # The store's history serves it, not the engine.
    reads_history: bool = False
    # Callers may send it too, in addition to its own role.
    allows_callers: bool = False


class MethodDescriptor[**P, R]:
    """Defines the method with its attribute's name. On a client it takes the fields of `params`."""

    def __init__(self, params: Callable[P, object], result: type[R], role: Role, **flags: bool) -> None:
        self.__doc__ = params.__doc__
        self.method = Method("", cast(type, params), result, role, **flags)

    def __set_name__(self, owner: type, name: str) -> None:
        self.method = replace(self.method, name=name)

    @overload
    def __get__(self, client: AsyncRpcMethods, owner: type) -> Callable[P, Coroutine[Any, Any, R]]: ...

    @overload
    def __get__(self, client: RpcMethods, owner: type) -> Callable[P, R]: ...

    def __get__(self, client: Any, owner: type) -> Any:
        return self if client is None else partial(self._invoke_method, client)

    def _invoke_method(self, client: Any, /, *args: Any, **fields: Any) -> Any:
        if args:
            fields |= dict(zip(self.method.params.__struct_fields__, args, strict=False))
        return client.send(self.method.name, fields)


class RpcMethods:
    """The table of methods. A client inherits it, and defines `send`."""

    report_host = MethodDescriptor(reports.HostReport, reports.Receipt, "agent", changes_state=True)
    heartbeat = MethodDescriptor(reports.Heartbeat, reports.Receipt, "agent", changes_state=True)
    report_build_failure = MethodDescriptor(
        reports.BuildFailure, placing.Done, "agent", changes_state=True, allows_callers=True
    )
    select_destinations = MethodDescriptor(
        placing.SelectDestinations, placing.Selections, "caller", changes_state=True, batchable=True
    )
    release = MethodDescriptor(placing.Release, placing.Done, "caller", changes_state=True, batchable=True)
    finish_move = MethodDescriptor(
        placing.FinishMove, placing.Done, "caller", changes_state=True, batchable=True
    )
    explain = MethodDescriptor(placing.Explain, placing.Explanation, "caller")
    capacity = MethodDescriptor(placing.Capacity, placing.Count, "caller", batchable=True)
    get_config = MethodDescriptor(admin.GetConfig, admin.StoredConfig, "operator", allowed_when_lost=True)
    set_config = MethodDescriptor(
        admin.SetConfig, admin.ConfigAccepted, "operator", changes_state=True, allowed_when_lost=True
    )
    list_config_versions = MethodDescriptor(
        admin.Nothing, audit.ConfigVersions, "operator", allowed_when_lost=True
    )
    list_audit = MethodDescriptor(audit.ListAudit, audit.AuditPage, "operator", allowed_when_lost=True)
    list_hosts = MethodDescriptor(admin.ListHosts, admin.HostPage, "operator")
    get_host = MethodDescriptor(admin.GetHost, admin.HostView, "operator", batchable=True)
    set_host = MethodDescriptor(
        admin.SetHost, placing.Done, "operator", changes_state=True, batchable=True, allowed_when_lost=True
    )
    remove_host = MethodDescriptor(
        admin.RemoveHost, placing.Done, "operator", changes_state=True, batchable=True
    )
    create_reservation = MethodDescriptor(
        admission.CreateReservation, admission.ReservationView, "operator", changes_state=True
    )
    list_reservations = MethodDescriptor(admin.Nothing, admission.ReservationList, "operator")
    delete_reservation = MethodDescriptor(
        admission.DeleteReservation, placing.Done, "operator", changes_state=True
    )
    list_quotas = MethodDescriptor(admin.Nothing, admission.QuotaList, "operator")
    list_claims = MethodDescriptor(admin.ListClaims, admin.ClaimPage, "operator", allows_callers=True)
    get_status = MethodDescriptor(admin.Nothing, admin.Status, "operator", allowed_when_lost=True)
    start_afresh = MethodDescriptor(
        admin.Nothing, placing.Done, "operator", changes_state=True, allowed_when_lost=True
    )
    export_state = MethodDescriptor(admin.ExportState, admin.StatePage, "operator")
    why = MethodDescriptor(history_messages.Why, history_messages.Decision, "operator", reads_history=True)
    history = MethodDescriptor(
        history_messages.History, history_messages.HistoryPage, "operator", reads_history=True
    )
    list_set_aside = MethodDescriptor(
        admin.Nothing, history_messages.SetAsideList, "operator", reads_history=True
    )


class AsyncRpcMethods(RpcMethods):
    """For a client whose `send` returns a coroutine."""


METHODS = {name: item.method for name, item in vars(RpcMethods).items() if isinstance(item, MethodDescriptor)}


def get_method(name: str) -> Method:
    if name not in METHODS:
        raise InvalidRequest(f"unknown method {name[:80]!r}; the methods are {', '.join(METHODS)}")
    return METHODS[name]
