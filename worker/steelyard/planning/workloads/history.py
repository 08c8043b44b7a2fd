"""The live fleet's history as a workload."""

from collections.abc import Sequence

from steelyard.client.base import Client
from steelyard.engine.api import FleetView
from steelyard.formats.text import prefix_errors
from steelyard.messages import limits
from steelyard.messages.history import Decision
from steelyard.planning.workloads.model import Arrival, Workload


async def fetch_history(client: Client) -> list[Decision]:
    """Return every recorded decision, oldest first."""
    decisions: list[Decision] = []
    before = None
    while True:
        page = await client.history(before=before, limit=limits.PAGE_SIZE)
        decisions += page.decisions
        if (before := page.next) is None:
            return decisions[::-1]


def from_history(decisions: Sequence[Decision], view: FleetView) -> Workload:
    """An instance arrives when it was first requested, placed or not, and departs when it was released."""
    placed_ids = {decision.instance for decision in decisions if decision.outcome == "placed"}
    existing_ids = {decision.instance for decision in decisions if decision.outcome in ("moved", "released")}
    preemptor_ids = {decision.preempted_by for decision in decisions}
    arrivals: list[Arrival] = []
    active_indices: dict[str, int] = {}
    for decision in decisions:
        name, timestamp = decision.instance, max(decision.at - decisions[0].at, 0)
        if decision.outcome == "released" and name in active_indices:
            index = active_indices.pop(name)
            arrivals[index] = arrivals[index]._replace(lifetime=max(timestamp - arrivals[index].timestamp, 0))
        elif decision.outcome in ("placed", "refused") and decision.ask and name not in active_indices:
            # A refusal for an instance that predates the history is a move.
            predates_history = name in existing_ids or view.get_instance(name) is not None
            if name in placed_ids or not predates_history:
                active_indices[name] = len(arrivals)
                arrivals.append(Arrival(timestamp, decision.ask, preempt=name in preemptor_ids))
    running_ids = [
        name for name in active_indices if (instance := view.get_instance(name)) and instance.allocations
    ]
    notes = []
    if unknown_count := len(active_indices) - len(running_ids):
        notes.append(
            f"Refused or deleted without a release, so assumed to stay to the end: {unknown_count:,} of the "
            "instances."
        )
    with prefix_errors("the history"):
        return Workload("the live history", arrivals, running_ids, notes)
