"""History events. They are plain tuples, which the store packs once for each commit."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

import msgspec

from steelyard.engine.scheduling.selection import SelectionResult
from steelyard.engine.state.fleet import Fleet
from steelyard.engine.state.record_type import encode_json
from steelyard.engine.state.records import Instance
from steelyard.engine.state.transaction import Transaction
from steelyard.messages.history import Contender, Decision, Outcome
from steelyard.messages.placing import Ask

# Time, instance, outcome, ask as JSON, the contenders, their weighted scores by weigher, and a text:
# the reason for a refusal, the preemptor of a victim, or what settled a placement if no weigher did.
Event = tuple[float, str, Outcome, bytes, list[str], Mapping[str, Sequence[float]], str | None]

unpack_event = msgspec.msgpack.Decoder(Event).decode


def build_selected_event(
    fleet: Fleet,
    name: str,
    outcome: Outcome,
    ask: msgspec.Raw,
    selection: SelectionResult,
    settled_by: str | None = None,
) -> Event:
    names, weighted_scores = fleet.hosts.names, selection.weighted_scores
    hosts = [names[row] for row in selection.contender_rows]
    return (fleet.now, name, outcome, bytes(ask), hosts, weighted_scores, settled_by)


def build_refused_event(fleet: Fleet, name: str, ask: msgspec.Raw, reason: str) -> Event:
    return (fleet.now, name, "refused", bytes(ask), [], {}, reason)


def build_preempted_event(fleet: Fleet, name: str, victim: Instance, preempted_by: str) -> Event:
    host = fleet.hosts.names[fleet.hosts.row_by_key[victim.allocations[0].host]]
    return (fleet.now, name, "preempted", bytes(victim.ask), [host], {}, preempted_by)


def record_event(
    transaction: Transaction,
    name: str,
    instance: Instance,
    host: str,
    outcome: Outcome,
    reason: str | None = None,
) -> None:
    """Add an event without a ranking, about `instance` on the host whose key is `host`."""
    _add_host_event(transaction, instance.duplicate_of or name, instance.project, host, outcome, reason)


def record_adoption(transaction: Transaction, name: str, project: str | None, host: str) -> None:
    """Add the event of an instance that the host whose key is `host` lists without a claim."""
    _add_host_event(transaction, name, project, host, "adopted", None)


def record_removal(
    transaction: Transaction, name: str, instance: Instance, host: str, outcome: Outcome, reason: str | None
) -> None:
    """Record that `instance` loses its allocation on `host`, which ends a move from or to that host."""
    destination_host = instance.destination.allocations[0].host if instance.destination else None
    if destination_host and host == instance.allocations[0].host:
        if host != destination_host:
            record_event(transaction, name, instance, destination_host, "move_finished", reason)
            return
    elif host == destination_host:
        outcome = "move_abandoned"
    record_event(transaction, name, instance, host, outcome, reason)


def _add_host_event(
    transaction: Transaction, name: str, project: str | None, host: str, outcome: Outcome, reason: str | None
) -> None:
    fleet = transaction.fleet
    host_name = fleet.hosts.names[fleet.hosts.row_by_key[host]]
    event: Event = (fleet.now, name, outcome, _encode_project_ask(project), [host_name], {}, reason)
    transaction.events.append(event)


@lru_cache(maxsize=1_024)
def _encode_project_ask(project: str | None) -> bytes:
    return encode_json(Ask(project=project))


def to_decision(event: Event) -> Decision:
    timestamp, instance, outcome, ask, hosts, weighted_scores, reason = event
    decision = Decision(
        timestamp, instance, outcome, msgspec.json.decode(ask, type=Ask | None), reason=reason
    )
    if hosts:
        decision.host = hosts[0]
    if outcome in ("placed", "moved"):
        for index, host in enumerate(hosts):
            weights = {weigher: host_scores[index] + 0 for weigher, host_scores in weighted_scores.items()}
            decision.contenders.append(Contender(host, sum(weights.values()), weights))
        decision.settled_by, decision.reason = reason or _find_tiebreaker(decision.contenders), None
    elif outcome == "preempted":
        decision.preempted_by, decision.reason = reason, f"preempted by {reason}"
    return decision


def _find_tiebreaker(contenders: list[Contender]) -> str:
    if len(contenders) == 1:
        return "only host"
    winner, runner_up = contenders[:2]
    if winner.weight <= runner_up.weight:
        return "tie" if winner.weight == runner_up.weight else "draw"
    return max(winner.weights, key=lambda name: winner.weights[name] - runner_up.weights[name])
