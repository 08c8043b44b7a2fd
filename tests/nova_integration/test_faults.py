"""Races, crashes and service failures."""

import itertools
import shutil
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.benchmarks import nova_peer as peer
from tests.benchmarks.nova_schedulers import execute_sql, get_log_path, run_steelyard_scheduler
from tests.nova_integration import heterogeneous_hosts as fleet
from tests.nova_integration.placement_api import call_placement, get_allocations, get_selection_allocations

OVERCOMMITTED_INVENTORIES_QUERY = """
    SELECT i.id FROM placement.inventories i
    JOIN placement.allocations a USING (resource_provider_id, resource_class_id)
    GROUP BY i.id HAVING SUM(a.used) > MAX((i.total - i.reserved) * i.allocation_ratio)
"""


def kill_service(stack, name):
    peer.get_process_tree(stack.root, name)[0].kill()


def assert_claimed_once(stack, request, selections):
    for instance, row in zip(request[1], selections, strict=True):
        assert get_allocations(stack, instance) == get_selection_allocations(row[0])
        assert call_placement(stack, "GET", f"/allocations/{instance}")["consumer_generation"] == 1


def test_concurrent_schedulers_fill_fleet_while_one_is_killed(stack, conductor, capsys):
    from nova.exception import NoValidHost

    flavor, response_counter = {"memory_mb": 8192, "vcpus": 2, "root_gb": 10}, itertools.count(1)
    requests = [conductor.build_request((1, 1, 2, 3)[index % 4], flavor=flavor) for index in range(240)]

    def send_request(request):
        try:
            return conductor.select_destinations(request)
        except NoValidHost as error:
            assert "not enough hosts" in str(error)
        finally:
            if next(response_counter) == 90:
                kill_service(stack, "other")

    with (
        run_steelyard_scheduler(stack),
        run_steelyard_scheduler(stack, name="other"),
        ThreadPoolExecutor(24) as executor,
    ):
        responses = list(executor.map(send_request, requests))
    assert '"placed"' in get_log_path(stack, "other").read_text()
    assert not execute_sql(stack, OVERCOMMITTED_INVENTORIES_QUERY)
    for request, selections in zip(requests, responses, strict=True):
        if selections:
            assert_claimed_once(stack, request, selections)
        else:
            assert not conductor.get_allocated_instances(request[1])
    # Single instances were refused, so no capacity for one may remain.
    query = "resources=MEMORY_MB:8192,VCPU:2,DISK_GB:10&root_required=!COMPUTE_STATUS_DISABLED"
    candidates = call_placement(stack, "GET", f"/allocation_candidates?{query}")["allocation_requests"]
    assert {uuid for candidate in candidates for uuid in candidate["allocations"]} <= {
        fleet.make_uuid(host)
        for host in (fleet.FORCED_DOWN_HOST, fleet.STALE_HEARTBEAT_HOST, *fleet.ARM_HOSTS)
    }
    assert 20 < responses.count(None) < 200
    with capsys.disabled():
        print(f"\n{len(responses) - responses.count(None)} placed, {responses.count(None)} refused")


@pytest.mark.parametrize("policy", ["anti-affinity", "affinity"])
def test_two_schedulers_do_not_break_hard_group(stack, conductor, placement_proxy, policy):
    """Neither request lists the other's instance, and both select a host before either claims."""
    group_uuid, barrier = str(uuid.uuid4()), threading.Barrier(2)
    requests = [conductor.build_request(group=(policy, {})) for _ in range(2)]
    fleet.insert_row(stack, "nova_api.instance_groups", uuid=group_uuid)
    ((group_id,),) = execute_sql(stack, "SELECT id FROM nova_api.instance_groups WHERE uuid = %s", group_uuid)
    for spec, (instance,) in requests:
        spec.instance_group.uuid = group_uuid
        fleet.insert_row(stack, "nova_api.instance_group_member", group_id=group_id, instance_uuid=instance)

    def block_until_both_claim(send_upstream):
        if placement_proxy.calls.count("POST /allocations") <= 2:
            barrier.wait(30)
        return send_upstream()

    placement_proxy.on_claim = block_until_both_claim
    # The schedulers prefer the same host under anti-affinity, and different hosts under affinity.
    other_config = "[filter_scheduler]\nram_weight_multiplier = -100" * (policy == "affinity")
    with (
        run_steelyard_scheduler(stack, placement_proxy.config),
        run_steelyard_scheduler(stack, placement_proxy.config + other_config, name="other"),
        ThreadPoolExecutor(2) as executor,
    ):
        responses = list(executor.map(conductor.select_destinations, requests))
    assert len({response[0][0].service_host for response in responses}) == (1 if policy == "affinity" else 2)
    assert placement_proxy.calls.count("POST /allocations") > 2
    for (_, (instance,)), response in zip(requests, responses, strict=True):
        assert get_allocations(stack, instance) == get_selection_allocations(response[0][0])


def test_claim_that_placement_overcommits_is_released_and_retried(stack, conductor, placement_proxy):
    """An allocation inserted right after the commit has the same effect as Placement's race."""
    request, overcommitted = conductor.build_request(), {}

    def claim_and_overcommit(send_upstream):
        placement_proxy.on_claim = lambda send_upstream: send_upstream()
        status = send_upstream()
        (overcommitted["provider"],) = get_allocations(stack, request[1][0])
        fleet.insert_row(
            stack,
            "placement.allocations",
            consumer_id="racer",
            used=10**9,
            **find_memory_inventory(stack, overcommitted["provider"]),
        )
        return status

    placement_proxy.on_claim = claim_and_overcommit
    try:
        with run_steelyard_scheduler(stack, placement_proxy.config):
            ((selection, *_),) = conductor.select_destinations(request)
    finally:
        execute_sql(stack, "DELETE FROM placement.allocations WHERE consumer_id = 'racer'")
    assert selection.compute_node_uuid != overcommitted["provider"]
    assert get_allocations(stack, request[1][0]) == get_selection_allocations(selection)


def find_memory_inventory(stack, provider_uuid):
    query = """
        SELECT p.id, c.id FROM placement.resource_providers p, placement.resource_classes c
        WHERE p.uuid = %s AND c.name = 'MEMORY_MB'
    """
    (row,) = execute_sql(stack, query, provider_uuid)
    return dict(zip(("resource_provider_id", "resource_class_id"), row, strict=True))


def test_scheduler_killed_between_claim_and_reply(stack, conductor, placement_proxy):
    """The request consumes the last capacity, so its redelivery must find the existing claim."""
    request, claimed = conductor.build_request(8, specs={"resources1:VGPU": "2"}), threading.Event()

    def claim_and_kill_scheduler(send_upstream):
        status = send_upstream()
        kill_service(stack, "other")
        claimed.set()
        return status

    placement_proxy.on_claim = claim_and_kill_scheduler
    with (
        ThreadPoolExecutor(1) as executor,
        run_steelyard_scheduler(stack, placement_proxy.config, name="other"),
    ):
        future = executor.submit(conductor.select_destinations, request)
        assert claimed.wait(30)
        with run_steelyard_scheduler(stack):
            assert_claimed_once(stack, request, future.result())


@pytest.mark.parametrize("is_committed", [True, False], ids=["committed", "not committed"])
def test_lost_claim_response_results_in_one_claim(stack, conductor, placement_proxy, is_committed):
    def drop_one_response(send_upstream):
        placement_proxy.on_claim = lambda send_upstream: send_upstream()
        if is_committed:
            send_upstream()
        return 504

    placement_proxy.on_claim = drop_one_response
    with run_steelyard_scheduler(stack, placement_proxy.config):
        request = conductor.build_request(2)
        assert_claimed_once(stack, request, conductor.select_destinations(request))
    assert placement_proxy.calls.count("POST /allocations") == (1 if is_committed else 2)


def test_forbidden_claim_is_rejected_and_logged(stack, conductor, placement_proxy, assert_rejected):
    placement_proxy.on_claim = lambda send_upstream: 403
    with run_steelyard_scheduler(stack, placement_proxy.config):
        assert assert_rejected(conductor.build_request()) == "The scheduler cannot decide at the moment."
    assert "POST /allocations" in get_log_path(stack, "steelyard").read_text()


def test_slow_call_sends_heartbeats_and_completes_during_shutdown(stack, conductor, placement_proxy):
    from nova.conf import CONF

    def terminate_and_delay_claim(send_upstream):
        peer.get_process_tree(stack.root, "steelyard")[0].terminate()
        time.sleep(7)
        return send_upstream()

    placement_proxy.on_claim = terminate_and_delay_claim
    CONF.set_override("rpc_response_timeout", 4)
    try:
        with run_steelyard_scheduler(stack, placement_proxy.config):
            request = conductor.build_request()
            assert_claimed_once(stack, request, conductor.select_destinations(request))
    finally:
        CONF.clear_override("rpc_response_timeout")


def test_keystone_token_is_renewed_and_no_secret_is_logged(
    stack, conductor, placement_proxy, assert_rejected
):
    context = conductor.client.create_context()
    context.auth_token = "tenant-secret"
    with run_steelyard_scheduler(stack, placement_proxy.config):
        placement_proxy.token = "token-secret-2"
        placement_proxy.calls.clear()
        spec, instances = conductor.build_request(
            requested_destination=conductor.build_destination("nova_cell1")
        )
        conductor.api.select_destinations(context, spec, instances, True, True)
        assert placement_proxy.list_calls_except_verification() == ["POST /allocations"]
        spec.flavor.extra_specs["capabilities:limits"] = "2"
        conductor.release_all_instances()
        assert "capabilities:limits" in assert_rejected((spec, instances))
        with peer.connect_broker(stack) as broker:
            from amqp import Message

            for body in (
                b"\xff secret",
                b'{"oslo.version": "2.0", "oslo.message": "{\\"method\\": [\\"secret\\"]}"}',
            ):
                broker.channel().basic_publish(Message(body), "nova", "scheduler")
                broker.channel().basic_publish(Message(body), "scheduler_fanout")
        assert conductor.select_hosts()
    log = get_log_path(stack, "steelyard").read_text()
    assert log.count("_dropped") == 4
    assert "secret" not in log
    assert f":{peer.ACCOUNT}@" not in log


def test_cell_is_excluded_until_its_database_recovers(stack, steelyard_conductor, assert_rejected):
    execute_sql(stack, "RENAME TABLE nova_cell2.services TO nova_cell2.renamed")
    try:
        assert assert_rejected(steelyard_conductor.build_request(availability_zone="north"))
        assert not set(steelyard_conductor.select_hosts(20, group=("anti-affinity", {}))) & set(
            fleet.CELL2_HOSTS
        )
    finally:
        execute_sql(stack, "RENAME TABLE nova_cell2.renamed TO nova_cell2.services")
    assert steelyard_conductor.select_hosts(availability_zone="north")[0] in fleet.ZONES["north"]


def test_redeclared_queue_has_nova_flags(stack, conductor):
    config = "[oslo_messaging_rabbit]\nrabbit_quorum_queue = true\nrabbit_quorum_delivery_limit = 5"
    arguments = {"x-queue-type": "quorum", "x-delivery-limit": 5}
    with peer.connect_broker(stack) as broker:
        channel = broker.channel()
        with run_steelyard_scheduler(stack, config):
            channel.queue_delete("scheduler")
            peer.wait_until(
                stack, "steelyard", lambda: get_log_path(stack, "steelyard").read_text().count('"ready"') == 2
            )
            channel.queue_declare("scheduler", durable=True, auto_delete=False, arguments=arguments)
            assert conductor.select_hosts()
        channel.queue_delete("scheduler")


def test_scheduler_reconnects_after_broker_restart(stack, steelyard_conductor):
    for name in ("rabbitmq", "epmd"):
        peer.stop_service(stack.root, name)
    shutil.rmtree(stack.root / "rabbitmq")
    peer.start_rabbitmq(stack)
    peer.wait_until(
        stack, "steelyard", lambda: get_log_path(stack, "steelyard").read_text().count('"ready"') == 2
    )
    assert steelyard_conductor.select_hosts()
