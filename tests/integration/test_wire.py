"""The protocol as seen by a plain AMQP client. Nothing here is imported from Steelyard."""

import uuid

import pytest

from tests.support import wait_until_async
from tests.support.raw_amqp import build_call, build_notification, open_raw_client

HOST_REPORT = {"name": "Cmp-1.example", "inventory": {"VCPU": {"total": 8}}}
VM_REQUEST = {"instances": ["vm"], "resources": {"VCPU": 2}}
PARSE_ERROR, INVALID_REQUEST, METHOD_NOT_FOUND, INVALID_PARAMS = -32700, -32600, -32601, -32602


async def get_used_vcpus(raw_client):
    return (await raw_client.call_method("get_host", name=HOST_REPORT["name"]))["used"]["VCPU"]


@pytest.fixture(scope="module")
def amqp_url(module_stack):
    module_stack.start_workers(2)
    return module_stack.amqp_url


@pytest.fixture
async def raw_client(amqp_url):
    async with open_raw_client(amqp_url) as raw_client:
        await raw_client.send_and_wait(build_call("report_host", HOST_REPORT), "host.cmp-1.example")
        yield raw_client
        await raw_client.call_method("remove_host", name=HOST_REPORT["name"], force=True)


@pytest.mark.parametrize("call_id", [7, "seven", 'a "quoted" ü', None])
async def test_an_instance_is_placed(raw_client, call_id):
    reply = await raw_client.send_and_wait(
        build_call("select_destinations", VM_REQUEST, call_id), "rpc.schedule", message_id=None
    )
    assert (reply["jsonrpc"], reply["id"]) == ("2.0", call_id)
    assert reply["result"]["selections"][0]["host"] == "Cmp-1.example"
    assert await get_used_vcpus(raw_client) == 2


async def test_reply_goes_to_caller_declared_queue(raw_client):
    queue = (await raw_client.channel.queue_declare(exclusive=True)).queue
    await raw_client.consume_replies(queue)
    reply = await raw_client.send_and_wait(build_call("capacity", {"resources": {"VCPU": 3}}), reply_to=queue)
    assert reply["result"]["count"] == 2


def build_placement_call(**overrides):
    return build_call("select_destinations", VM_REQUEST | overrides)


@pytest.mark.parametrize(
    ("body", "code", "cause"),
    [
        (b'{"jsonrpc": "2.0", ', PARSE_ERROR, "JSON"),
        (b"", PARSE_ERROR, "JSON"),
        (b"\xff\xfe{}", PARSE_ERROR, "JSON"),
        (b"[" * 100_000, PARSE_ERROR, "nested"),
        (b"42", INVALID_REQUEST, "JSON-RPC"),
        ([], INVALID_REQUEST, "batch"),
        ({"method": "release", "id": 1}, INVALID_REQUEST, "jsonrpc"),
        (build_call("select_destination", VM_REQUEST), METHOD_NOT_FOUND, "select_destination'"),
        (build_call("select_destinations", [["vm"]]), INVALID_PARAMS, "object"),
        (build_placement_call(zoen="az1"), INVALID_PARAMS, "zoen"),
        (build_placement_call(group={"name": "g", "policy": "apart"}), INVALID_PARAMS, "group.policy"),
        (build_placement_call(instances="vm"), INVALID_PARAMS, "instances"),
        (build_placement_call(instances=["vm", "vm"]), INVALID_PARAMS, "instances"),
        *(
            (
                build_placement_call(resources={"MEMORY_MB": 1, "VCPU": amount}),
                INVALID_PARAMS,
                "resources.VCPU",
            )
            for amount in ("2", 1.5, True, None, -1, 10**12, 10**30)
        ),
    ],
    ids=lambda value: str(value)[-40:],
)
async def test_bad_input_gets_an_error_that_names_the_cause_and_changes_nothing(
    raw_client, body, code, cause
):
    error = (await raw_client.send_and_wait(body, "rpc.schedule"))["error"]
    assert (error["code"], error["data"]["type"]) == (code, "InvalidRequest")
    assert cause in error["message"]
    assert await get_used_vcpus(raw_client) == 0


async def test_malformed_call_response_has_its_id(raw_client):
    replies = await raw_client.send_and_wait(
        [build_placement_call() | {"id": 5, "parms": {}}, build_placement_call() | {"id": 6, "jsonrpc": "1"}],
        "rpc.schedule",
    )
    assert [(reply["id"], reply["error"]["code"]) for reply in replies] == [
        (5, INVALID_REQUEST),
        (6, INVALID_REQUEST),
    ]


@pytest.mark.parametrize(
    ("routing_key", "body"),
    [
        ("rpc.schedule", build_call("set_config", {"config": {}})),
        ("rpc.schedule", build_call("report_host", HOST_REPORT)),
        ("rpc.schedule", build_call("why", {"instance": "vm"})),
        ("host.cmp-1.example", build_placement_call()),
        ("host.cmp-1.example", build_call("remove_host", {"name": HOST_REPORT["name"]})),
        (
            "host.cmp-1",
            build_call("report_host", HOST_REPORT | {"instances": [{"id": "x", "resources": {"VCPU": 1}}]}),
        ),
        ("host.other", build_call("heartbeat", {"name": HOST_REPORT["name"]})),
        ("host.other", build_call("report_build_failure", {"host": HOST_REPORT["name"], "instance": "vm"})),
    ],
    ids=lambda value: value["method"] if isinstance(value, dict) else value,
)
async def test_routing_key_allows_only_its_methods_and_host(raw_client, routing_key, body):
    assert (await raw_client.send_and_wait(body, routing_key))["error"]["data"]["type"] == "Forbidden"
    assert await get_used_vcpus(raw_client) == 0


async def test_batch_runs_in_order_and_invalid_call_fails_alone(raw_client):
    batch = [
        build_placement_call(),
        "nonsense",
        build_call("select_destinations", {"instances": ["huge"], "resources": {"VCPU": 7}}, 2),
        build_notification("select_destinations", VM_REQUEST | {"instances": ["quiet"]}),
        build_call("capacity", {"resources": {"VCPU": 1}}, 3),
    ]
    placed, malformed, rejected, capacity_reply = await raw_client.send_and_wait(batch, "rpc.schedule")
    assert placed["result"]["selections"][0]["instance"] == "vm"
    assert (malformed["id"], malformed["error"]["code"]) == (None, INVALID_REQUEST)
    assert (rejected["id"], rejected["error"]["data"]["type"]) == (2, "NoValidHost")
    assert (capacity_reply["id"], capacity_reply["result"]["count"]) == (3, 4)


async def test_a_notification_takes_effect_and_gets_no_reply(raw_client):
    correlation_id = await raw_client.send_message(build_notification("select_destinations", VM_REQUEST))
    assert await wait_until_async(lambda: get_used_vcpus(raw_client)) == 2
    assert not raw_client.replies[correlation_id]


async def test_heartbeat_notification_without_matching_report_gets_reply(raw_client):
    reply = await raw_client.send_and_wait(
        build_notification("heartbeat", {"name": HOST_REPORT["name"], "boot": "new", "seq": 1}),
        "host.cmp-1.example",
    )
    assert reply["result"]["outcome"] == "unknown_report"


async def test_duplicate_message_gets_cached_response(raw_client):
    first_response = await raw_client.send_and_wait(
        build_placement_call(), "rpc.schedule", message_id=(message_id := uuid.uuid4().hex)
    )
    await raw_client.call_method("release", instances=["vm"])
    for _ in range(4):
        assert (
            await raw_client.send_and_wait(build_placement_call(), "rpc.schedule", message_id=message_id)
            == first_response
        )
    assert await get_used_vcpus(raw_client) == 0


async def test_large_request_retried_in_flight_is_idempotent(raw_client):
    body = build_placement_call(instances=[f"vm{index}" for index in range(2_000)], resources={})
    for _ in range(3):
        await raw_client.send_message(body, message_id="large")
    last_reply = await raw_client.wait_for_reply("large", 3)
    assert raw_client.replies["large"] == [last_reply] * 3
    assert (await raw_client.call_method("get_host", name=HOST_REPORT["name"]))["instance_count"] == 2_000
