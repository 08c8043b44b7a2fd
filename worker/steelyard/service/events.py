"""Derives the events that a worker publishes from the responses to a message's calls."""

import msgspec

from steelyard.engine.api import Engine
from steelyard.messages.events import Preemption
from steelyard.messages.placing import Selections
from steelyard.service.rpc import RpcCall

_RESULT_PREFIX = '"result":'


def list_preemptions(call: RpcCall, engine: Engine) -> list[Preemption]:
    """Return one event for each victim in the response to a `select_destinations` call.

    A stored response gives the same events, so a redelivery publishes those that a dead worker did not.
    """
    if call.params.dry_run or not call.response or not call.response.startswith(_RESULT_PREFIX):
        return []
    events: dict[str, Preemption] = {}
    for selection in msgspec.json.decode(
        call.response.removeprefix(_RESULT_PREFIX), type=Selections
    ).selections:
        for name in selection.preempted:
            if name not in events and (victim := engine.view.get_instance(name)):
                events[name] = Preemption(
                    name, victim.project, selection.host, selection.instance, engine.fleet.now
                )
    return list(events.values())
