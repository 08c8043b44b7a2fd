"""An engine with a clock and a history, and no servers: for the embedded client and for planning."""

import asyncio
import time
from collections.abc import Callable, Mapping
from typing import Any

from steelyard.engine.api import Deadline, DeadlineExceededError, Engine, Fleet, Transaction
from steelyard.messages import limits
from steelyard.messages.admin import SetConfig, SetHost
from steelyard.messages.base import normalize_host_name
from steelyard.messages.errors import Error, InvalidRequest
from steelyard.messages.fleet_file import FleetFile
from steelyard.messages.methods import Method
from steelyard.messages.placing import SelectDestinations
from steelyard.service.wait_policy import compute_signature, get_retry_order, is_capacity_error
from steelyard.store.history import InMemoryHistory, query_history
from steelyard.util import jit
from steelyard.util.gc import pause_gc

_MAINTENANCE_INTERVAL_S = 0.1
# A call with more instances, or a client that has reported more hosts, is not a short command.
_MAX_INTERPRETED_INSTANCES = _MAX_INTERPRETED_HOSTS = 2_000


class InMemoryService:
    def __init__(
        self, clock: Callable[[], float] = time.time, seed: int | None = None, engine: Engine | None = None
    ) -> None:
        """`clock` returns seconds since the epoch. `seed` is for the engine created if none is given."""
        self.clock = clock
        self.engine = engine or Engine(seed)
        self.history = InMemoryHistory()
        self._next_maintenance_at = 0.0
        self._waiting_requests: dict[asyncio.Future[Any], SelectDestinations] = {}

    @property
    def fleet(self) -> Fleet:
        return self.engine.fleet

    @property
    def waiting_call_count(self) -> int:
        return len(self._waiting_requests)

    @classmethod
    def from_file(
        cls, fleet_file: FleetFile, seed: int | None = None, deadline: Deadline | None = None
    ) -> InMemoryService:
        """Return a service that holds `fleet_file`. Its clock is frozen, since no agent will report."""
        now = time.time()
        service = cls(lambda: now, engine=Engine(seed, deadline))
        service.call_method("set_config", SetConfig(fleet_file.config))
        host_keys: set[str] = set()
        for host in fleet_file.hosts:
            key = normalize_host_name(host.name)
            if key in host_keys:
                raise InvalidRequest(f"hosts: {host.name!r} is listed twice")
            host_keys.add(key)
            service.call_method("report_host", host)
            if host.enabled is not None or host.reason or host.disabled_devices:
                service.call_method(
                    "set_host", SetHost(host.name, host.enabled, host.reason, host.disabled_devices)
                )
            if not host.up:
                service.engine.mark_host_down(host.name)
        for instance_id, ask in fleet_file.requests.items():
            service.engine.set_instance_ask(instance_id, ask)
        for reservation in fleet_file.reservations:
            try:
                if reservation.blocks is None and not reservation.instances:
                    service.call_method("create_reservation", reservation)
                else:
                    service.engine.load_reservation(reservation)
            except Error as error:
                raise InvalidRequest(f"reservations: {reservation.name}: {error}") from None
        return service

    @classmethod
    def from_records(cls, records: Mapping[str, str], now: float, seed: int | None = None) -> InMemoryService:
        """Return a service that holds the `records` of `export_state`, with its clock frozen at `now`."""
        return cls(lambda: now, engine=Engine.from_records(records, now, seed))

    async def dispatch_call(self, method: Method, params: Any) -> Any:
        """Run any wire method with its params struct, and return its result struct."""
        if method.reads_history:
            return await query_history(self.history, method.name, params)
        if method.name == "report_host" and self.engine.view.row_count > _MAX_INTERPRETED_HOSTS:
            # As a worker does at its start, so that no placement waits for it.
            jit.compile_functions()
        if method.name == "select_destinations" and params.wait_s and not params.dry_run:
            return await self._wait_for_capacity(params)
        try:
            return self.call_method(method.name, params)
        finally:
            if self._waiting_requests and method.changes_state:
                self._retry_waiting_requests()

    async def _wait_for_capacity(self, request: SelectDestinations) -> Any:
        future: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        if (
            not self._try_waiting_request(future, request)
            and len(self._waiting_requests) < limits.WAITING_CALLS
        ):
            self._waiting_requests[future] = request
            try:
                await asyncio.wait([future], timeout=min(request.wait_s, limits.MESSAGE_TTL_S))
            finally:
                del self._waiting_requests[future]
        return future.result() if future.done() else self.call_method("select_destinations", request)

    def _retry_waiting_requests(self) -> None:
        rejected_signatures: set[bytes] = set()
        # The sort is stable, and the requests are in order of arrival.
        for future, request in sorted(
            self._waiting_requests.items(), key=lambda item: get_retry_order(item[1], 0)
        ):
            signature = compute_signature(request)
            if not (
                future.done()
                or signature in rejected_signatures
                or self._try_waiting_request(future, request)
            ):
                rejected_signatures.add(signature)

    def _try_waiting_request(self, future: asyncio.Future[Any], request: SelectDestinations) -> bool:
        """Resolve `future` and return True, unless `request` is rejected for lack of capacity."""
        transaction = self._begin_call()
        try:
            future.set_result(self._execute_method("select_destinations", request, transaction))
        except Error as error:
            if is_capacity_error(error):
                return False
            future.set_exception(error)
        self.history.record_events(transaction)
        return True

    def call_method(self, method: str, params: Any, transaction: Transaction | None = None) -> Any:
        """Run one of the engine's methods synchronously. See `Engine.execute`."""
        transaction = self._begin_call(transaction)
        try:
            return self._execute_method(method, params, transaction)
        finally:
            self.history.record_events(transaction)

    def _execute_method(self, method: str, params: Any, transaction: Transaction) -> Any:
        """Execute a call so that neither interpreting nor compiling the kernel counts toward its deadline."""
        if method == "select_destinations" and len(params.instances) > _MAX_INTERPRETED_INSTANCES:
            jit.compile_functions()
            with pause_gc():
                return self.engine.execute(method, params, transaction)
        was_compiled = jit.is_compiled()
        try:
            return self.engine.execute(method, params, transaction)
        except DeadlineExceededError:
            if was_compiled:
                raise
            jit.compile_functions()
            return self.engine.execute(method, params, transaction)

    def _begin_call(self, transaction: Transaction | None = None) -> Transaction:
        engine, now = self.engine, self.clock()
        engine.advance_time(now)
        if now >= self._next_maintenance_at:
            self._next_maintenance_at = now + _MAINTENANCE_INTERVAL_S
            engine.run_maintenance()
        return transaction or engine.begin_transaction()
