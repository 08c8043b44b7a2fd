"""What the agent sends, poll by poll, for each response that a worker can send."""

import pytest
from msgspec.structs import replace

from steelyard.agent import main_loop
from steelyard.agent.fleet_id import FleetId
from steelyard.agent.reporter import Reporter
from steelyard.messages.errors import Forbidden, Unavailable
from steelyard.messages.reports import HostReport, Inventory, Receipt
from steelyard.util.retry import FailureLogger

EMPTY_REPORT = HostReport("h1", {"VCPU": Inventory(8)}, instances=())
REPORT_WITHOUT_INSTANCE_LIST = replace(EMPTY_REPORT, instances=None)
ACCEPTED_RECEIPT = Receipt("accepted", "f1")


class ScriptedClient:
    """Returns the responses in order, and then OK."""

    def __init__(self, responses):
        self.responses = iter(responses)
        self.messages = []
        self.sent_per_poll = []

    async def send(self, method, message):
        self.messages.append(message)
        self.sent_per_poll[-1] += f"{method[0]}{message.seq}"
        response = next(self.responses, ACCEPTED_RECEIPT)
        if isinstance(response, Exception):
            raise response
        return response


@pytest.fixture
def report_loop_runner(monkeypatch):
    monkeypatch.setattr(main_loop, "POLL_INTERVAL_S", 0)

    async def run_loop(states, responses=()):
        client, remaining_states = ScriptedClient(responses), list(states)

        async def collect_report():
            if not remaining_states:
                raise EOFError
            client.sent_per_poll.append("")
            return remaining_states.pop(0)

        with pytest.raises(EOFError):
            await main_loop.run_report_loop(
                Reporter(client, FleetId()), collect_report, FailureLogger.for_operation("reporting")
            )
        return client

    return run_loop


# r2 is a report with seq 2, and h2 a heartbeat that repeats it.
CASES = {
    "a steady host sends heartbeats": ([EMPTY_REPORT] * 7, [], ["r1", "", "", "h1", "", "", "h1"]),
    "a change is reported at once": (
        [EMPTY_REPORT, REPORT_WITHOUT_INSTANCE_LIST, EMPTY_REPORT],
        [],
        ["r1", "r2", "r3"],
    ),
    "no heartbeat repeats a list that can no longer be read": (
        [
            EMPTY_REPORT,
            EMPTY_REPORT,
            EMPTY_REPORT,
            REPORT_WITHOUT_INSTANCE_LIST,
            REPORT_WITHOUT_INSTANCE_LIST,
            REPORT_WITHOUT_INSTANCE_LIST,
            REPORT_WITHOUT_INSTANCE_LIST,
        ],
        [],
        ["r1", "", "", "r2", "", "", "h2"],
    ),
    "a host that cannot be read falls silent": (
        [EMPTY_REPORT, None, None, None, EMPTY_REPORT],
        [],
        ["r1", "", "", "", "h1"],
    ),
    "a forgotten report is sent again at once": (
        [EMPTY_REPORT] * 4,
        [ACCEPTED_RECEIPT, Receipt("unknown_report")],
        ["r1", "", "", "h1r2"],
    ),
    "a failed heartbeat is tried again at the next look": (
        [EMPTY_REPORT] * 6,
        [ACCEPTED_RECEIPT, Unavailable("away")],
        ["r1", "", "", "h1", "h1", ""],
    ),
    "a report that may have arrived is corrected": (
        [EMPTY_REPORT, REPORT_WITHOUT_INSTANCE_LIST, EMPTY_REPORT],
        [ACCEPTED_RECEIPT, Unavailable("no answer")],
        ["r1", "r2", "r3"],
    ),
    "a refusal does not end the agent": ([EMPTY_REPORT] * 3, [Forbidden("not yet")], ["r1", "r2", ""]),
    "receipts that never accept do not cause a flood": ([EMPTY_REPORT], [Receipt("stale")] * 9, ["r1r2r3"]),
}


@pytest.mark.parametrize(("states", "responses", "expected"), CASES.values(), ids=CASES)
async def test_messages_sent_per_poll(report_loop_runner, states, responses, expected):
    assert (await report_loop_runner(states, responses)).sent_per_poll == expected


async def test_replaced_boot_generates_new_boot_id(report_loop_runner):
    first_report, ignored_report, retried_report = (
        await report_loop_runner(
            [EMPTY_REPORT, REPORT_WITHOUT_INSTANCE_LIST], [ACCEPTED_RECEIPT, Receipt("replaced_boot")]
        )
    ).messages
    assert first_report.boot == ignored_report.boot != retried_report.boot
    assert retried_report.instances is None


async def test_only_an_accepted_receipt_changes_the_fleet_id(report_loop_runner):
    responses = [
        ACCEPTED_RECEIPT,
        Unavailable("lost"),
        Receipt("unknown_report", "f9"),
        Receipt("accepted", "f2"),
    ]
    client = await report_loop_runner([EMPTY_REPORT] * 8, responses)
    assert [message.fleet for message in client.messages] == [None, "f1", "f1", "f1", "f2"]
