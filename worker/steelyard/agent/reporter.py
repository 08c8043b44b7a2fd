"""The agent's side of the reporting protocol: reports, heartbeats and receipts."""

from uuid import uuid4

import structlog
from msgspec.structs import replace

from steelyard.agent.fleet_id import FleetId
from steelyard.client.base import Client
from steelyard.messages.errors import Unavailable
from steelyard.messages.reports import Heartbeat, HostReport, Receipt

log = structlog.get_logger()

# The worst case: an unknown heartbeat, a report under a replaced boot id, a report under a new one.
_MAX_ATTEMPTS = 3


class Reporter:
    def __init__(self, client: Client, fleet_id: FleetId) -> None:
        self._client = client
        self._fleet_id = fleet_id
        self._boot_id = uuid4().hex
        self._seq = 0
        self._accepted_state: HostReport | None = None

    def is_reported(self, state: HostReport) -> bool:
        return state == self._accepted_state

    async def send_report(self, state: HostReport) -> None:
        """Send a heartbeat if the workers already have `state`, and otherwise a report.

        `state` must be current: a heartbeat confirms all of it, including its instances.
        """
        for _ in range(_MAX_ATTEMPTS):
            receipt = await (
                self._send_heartbeat(state) if self.is_reported(state) else self._send_full_report(state)
            )
            if receipt.outcome == "accepted":
                self._accepted_state = state
                if receipt.fleet:
                    self._fleet_id.set_value(receipt.fleet)
                return
            self._accepted_state = None
            if receipt.outcome == "replaced_boot":
                log.warning("another agent has reported under this name", host=state.name)
                self._boot_id, self._seq = uuid4().hex, 0
        raise Unavailable(f"the workers did not accept the report: {receipt.outcome}")

    async def _send_heartbeat(self, state: HostReport) -> Receipt:
        heartbeat = Heartbeat(state.name, boot=self._boot_id, seq=self._seq, fleet=self._fleet_id.value)
        receipt: Receipt = await self._client.send("heartbeat", heartbeat)
        return receipt

    async def _send_full_report(self, state: HostReport) -> Receipt:
        # After a timeout, the workers may have either this report or the previous one.
        self._accepted_state = None
        self._seq += 1
        report = replace(state, boot=self._boot_id, seq=self._seq, fleet=self._fleet_id.value)
        receipt: Receipt = await self._client.send("report_host", report)
        return receipt
