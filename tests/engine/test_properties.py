"""Random sequences of calls, checked against a reference model."""

from random import Random

import numpy as np
import pytest

from steelyard import Error
from steelyard.engine.state.transaction import Transaction
from steelyard.service.in_memory import InMemoryService
from tests.engine.fleets import InMemoryFleet
from tests.engine.random_calls import RandomCallGenerator
from tests.engine.reference_model import ReferenceModel

STEP_COUNT = 150


def get_outcome(fleet, method, params, transaction=None):
    try:
        return fleet.call_method(method, transaction, **params)
    except Error as error:
        return error.type


def get_views(fleet):
    return fleet.call_method("list_hosts"), fleet.call_method("list_claims"), fleet.call_method("get_status")


def get_state_snapshot(fleet):
    fleet_state = fleet.service.fleet
    counters = {owner: dict(amounts) for owner, amounts in fleet_state.counters.items()}
    live_records = {
        key: text for key, text in fleet_state.records.items() if key not in fleet_state.tombstones
    }
    return live_records, counters, get_views(fleet)


def get_host_weights(fleet, request):
    """Less the `device` weigher, whose prices are recomputed only periodically."""
    ranked = fleet.call_method("explain", **request)["ranked"]
    return {
        ranked_host["host"]: ranked_host["weight"] - ranked_host["weights"].get("device", 0)
        for ranked_host in ranked
    }


def iter_steps(seed):
    """Yields each call before it is made, with the fleet and the model as they are then."""
    fleet, model = InMemoryFleet(seed=seed), ReferenceModel()
    generator = RandomCallGenerator(Random(seed), model)
    config = generator.generate_call()[1]
    model.apply_call("set_config", config, fleet.call_method("set_config", **config))
    for _ in range(STEP_COUNT):
        fleet.now += generator.generate_delay()
        model.now = fleet.now
        method, params = generator.generate_call()
        print(fleet.now, method, params)
        yield fleet, model, generator, method, params
        model.apply_call(method, params, get_outcome(fleet, method, params))


@pytest.mark.parametrize("seed", range(20))
def test_valid_hosts_and_usage_match_reference_model(seed):
    for fleet, model, generator, _, _ in iter_steps(seed):
        model.assert_usage_matches(fleet.call_method("list_hosts"), fleet.call_method("get_status"))
        probe = generator.generate_probe()
        assert set(get_host_weights(fleet, probe)) == model.find_valid_hosts(probe), probe


@pytest.mark.parametrize("seed", range(100, 106))
def test_rolled_back_rejected_or_dry_run_call_leaves_state_unchanged(seed):
    for fleet, _, generator, method, params in iter_steps(seed):
        probe = generator.generate_probe()
        before, transaction = (
            (get_state_snapshot(fleet), get_host_weights(fleet, probe)),
            Transaction(fleet.service.fleet),
        )
        if not isinstance(get_outcome(fleet, method, params, transaction), str) and not params.get("dry_run"):
            get_outcome(fleet, "explain", probe)
            transaction.roll_back()
        assert get_state_snapshot(fleet) == before[0]
        assert get_host_weights(fleet, probe) == pytest.approx(before[1])


@pytest.mark.parametrize("seed", range(200, 206))
def test_a_fleet_rebuilt_from_its_records_in_any_order_is_the_same(seed):
    for step_index, (fleet, model, generator, _, _) in enumerate(iter_steps(seed)):
        if step_index % 5:
            continue
        original, transaction = get_state_snapshot(fleet), Transaction(fleet.service.fleet)
        if step_index % 10:
            fleet.call_method(
                "set_config",
                transaction,
                config=model.config | {"pools": generator.generate_alternative_pools()},
            )
        before, copy = get_state_snapshot(fleet), InMemoryFleet()
        copy.service = InMemoryService.from_records({}, fleet.now)
        records = fleet.service.fleet.records
        for key in np.random.default_rng(step_index).permutation(list(records)).tolist():
            copy.service.fleet.apply_record(key, records[key])
        assert get_state_snapshot(copy) == before
        if step_index % 15 == 0:
            copy.service = InMemoryService.from_records(records, fleet.now)
            assert get_state_snapshot(copy) == before
        for probe in (generator.generate_probe() for _ in range(3)):
            assert get_host_weights(copy, probe) == pytest.approx(get_host_weights(fleet, probe)), probe
        transaction.roll_back()
        assert get_state_snapshot(fleet) == original


@pytest.mark.parametrize("seed", range(300, 308))
def test_capacity_is_the_largest_request_that_succeeds(seed):
    for step_index, (fleet, model, generator, _, _) in enumerate(iter_steps(seed)):
        ask = generator.generate_probe()
        # Where hosts share several pools, the room that is left depends on how ties fall.
        if (
            step_index % 3
            or model.is_scope_changing(ask)
            or ask.get("move")
            or (model.config["pools"] and (ask["resources"]["DISK_GB"] or "pools" in ask))
        ):
            continue
        del ask["instances"]
        count = fleet.call_method("capacity", **ask)["count"]
        for size in {count, count + 1} - {0}:
            request = ask | {"instances": list(map(str, range(size))), "dry_run": True}
            assert isinstance(get_outcome(fleet, "select_destinations", request), dict) == (size == count), (
                ask
            )
