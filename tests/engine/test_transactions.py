"""Savepoints and the call deadline."""

from itertools import count

import pytest

from steelyard.engine.api import Deadline, DeadlineExceededError, Engine
from steelyard.engine.state.records import INSTANCE
from steelyard.messages.placing import Release, SelectDestinations
from steelyard.messages.reports import HostReport, Inventory


def create_engine(deadline=None):
    engine = Engine(0, deadline)
    engine.advance_time(1_000.0)
    engine.execute("report_host", HostReport("a", {"VCPU": Inventory(100)}))
    return engine


def build_request(*names):
    return SelectDestinations(instances=names, resources={"VCPU": 1})


def test_transaction_rolls_back_to_nested_savepoints():
    engine = create_engine()
    engine.execute("select_destinations", build_request("old"))
    transaction = engine.begin_transaction()
    engine.execute("select_destinations", build_request("x"), transaction)
    states = []
    for name in ("x", "old"):
        state = dict(engine.view.records), dict(transaction.writes), dict(transaction.deltas.get("a", {}))
        states.append((transaction.create_savepoint(), state))
        transaction.write_record(INSTANCE, name, None)
    assert engine.view.free["VCPU"][0] == 100
    for savepoint, state in reversed(states):
        transaction.rollback_to(savepoint)
        assert (engine.view.records, transaction.writes, transaction.deltas.get("a", {})) == state
    assert engine.view.free["VCPU"][0] == 98


def test_engine_savepoint_undoes_several_calls():
    engine = create_engine()
    engine.execute("select_destinations", build_request("old"))
    records, savepoint = dict(engine.view.records), engine.create_savepoint()
    engine.execute("select_destinations", build_request("x", "y"))
    engine.execute("release", Release(("old", "x")))
    engine.rollback_to(savepoint)
    assert engine.view.records == records


def test_call_past_its_deadline_is_rolled_back():
    ticks = count()
    engine = create_engine(Deadline(lambda: next(ticks) * 0.1))
    records, transaction = dict(engine.view.records), engine.begin_transaction()
    with pytest.raises(DeadlineExceededError, match="2 s of CPU time") as exc_info:
        engine.execute("select_destinations", build_request(*map(str, range(50))), transaction)
    assert exc_info.value.data == {"type": "InvalidRequest", "deadline_exceeded": True}
    assert (engine.view.records, transaction.writes, transaction.events) == (records, {}, [])
    assert len(engine.execute("select_destinations", build_request("x", "y")).selections) == 2


def test_each_placed_instance_extends_only_a_final_deadline():
    def has_expired(timeout_s):
        clock = iter([0.0, timeout_s + 0.7])
        deadline = Deadline(clock.__next__)
        deadline.start_call(timeout_s)
        deadline.check_expiry()
        for _ in range(10_000):
            deadline.add_instance_allowance()
        try:
            deadline.check_expiry()
        except DeadlineExceededError:
            return True
        return False

    assert (has_expired(2.0), has_expired(0.2)) == (False, True)
