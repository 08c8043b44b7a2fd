"""The typed, live and blocking clients."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import aio_pika
import pytest

import steelyard
from steelyard.messages.placing import Group, SelectDestinations
from tests.engine.fleets import build_host

CPU = {"VCPU": 1}


@pytest.fixture(scope="module")
def amqp_url(module_stack):
    module_stack.start_workers(1)
    return module_stack.amqp_url


@pytest.fixture(params=["embedded", "live"])
async def client(request, amqp_url):
    async with steelyard.connect(amqp_url) if request.param == "live" else steelyard.embedded() as client:
        await client.report_host(**build_host("a", 100))
        yield client
        await client.remove_host(name="a", force=True)


@pytest.fixture
async def receive_published_message(amqp_url):
    """Returns the next message that callers send."""
    async with await aio_pika.connect(amqp_url) as connection:
        queue = await (await connection.channel()).declare_queue(exclusive=True)
        await queue.bind("steelyard", "rpc.schedule")
        messages = asyncio.Queue()
        await queue.consume(messages.put, no_ack=True)
        yield lambda: asyncio.wait_for(messages.get(), 60)


async def test_typed_struct_and_json_calls_return_the_same_result(client):
    fields = {"instances": ("vm",), "resources": CPU}
    typed_result = await client.select_destinations(**fields, group=Group("g", "affinity"))
    struct_result = await client.send("select_destinations", SelectDestinations(**fields))
    json_result = await client.call("select_destinations", fields)
    assert (
        typed_result.selections[0].host
        == struct_result.selections[0].host
        == json_result["selections"][0]["host"]
        == "a"
    )
    assert json.loads(json.dumps(json_result)) == json_result


@pytest.mark.parametrize(
    ("method", "params", "error_class", "expected_message"),
    [
        ("capacity", {"resources": {"VCPU": -1}}, steelyard.InvalidRequest, "resources.VCPU"),
        ("capacity", {"resources": CPU, "zone": object()}, steelyard.InvalidRequest, "JSON"),
        ("capacity", {"resources": CPU, "zone": "\ud800"}, steelyard.InvalidRequest, "JSON"),
        ("report_host", {"inventory": {}}, steelyard.InvalidRequest, "name"),
        ("place", {}, steelyard.InvalidRequest, "place"),
        ("get_host", {"name": "nowhere"}, steelyard.NotFound, "nowhere"),
        ("set_config", {"config": {}, "if_version": 99}, steelyard.Conflict, "if_version"),
        (
            "select_destinations",
            {"instances": ["vm"], "resources": {"PGPU": 1}},
            steelyard.NoValidHost,
            "PGPU",
        ),
    ],
)
async def test_failed_call_raises_specific_error_class(client, method, params, error_class, expected_message):
    with pytest.raises(error_class, match=expected_message) as exc_info:
        await client.call(method, params)
    assert exc_info.value.type == exc_info.value.data["type"] == error_class.__name__


async def test_mutating_a_result_does_not_modify_the_fleet(client):
    result = await client.select_destinations(instances=["vm"], resources=CPU)
    result.selections[0].resources["VCPU"] = 50
    (await client.get_host(name="a")).used.clear()
    assert (await client.select_destinations(instances=["other"], resources=CPU)).selections[
        0
    ].resources == CPU
    assert (await client.get_host(name="a")).used == {"VCPU": 2}


async def test_cancelling_one_concurrent_call_does_not_affect_other_results(client):
    calls = [asyncio.ensure_future(client.capacity(resources={"VCPU": vcpus})) for vcpus in (1, -1, 5, 20)]
    await asyncio.sleep(0)
    calls.pop(2).cancel()
    one_vcpu_result, error, twenty_vcpu_result = await asyncio.gather(*calls, return_exceptions=True)
    assert (one_vcpu_result.count, type(error), twenty_vcpu_result.count) == (
        100,
        steelyard.InvalidRequest,
        5,
    )


@pytest.mark.parametrize("is_batching_enabled", [True, False])
async def test_concurrent_calls_are_batched_unless_batching_is_disabled(
    amqp_url, receive_published_message, is_batching_enabled
):
    async with steelyard.connect(amqp_url, bundle=is_batching_enabled) as client:
        await asyncio.gather(*(client.release(instances=[str(index)]) for index in range(20)))
    message = await receive_published_message()
    body = json.loads(message.body)
    assert len(body) == 20 if is_batching_enabled else body["params"] == {"instances": ["0"]}
    assert message.message_id


def test_threads_share_a_blocking_client(amqp_url):
    with steelyard.blocking(amqp_url) as client, ThreadPoolExecutor(8) as executor:
        client.call("report_host", build_host("b", 40))
        results = executor.map(
            lambda name: client.select_destinations(instances=[name], resources=CPU), map(str, range(40))
        )
        assert [result.selections[0].instance for result in results] == list(map(str, range(40)))
        with pytest.raises(steelyard.NoValidHost):
            client.select_destinations(instances=["more"], resources=CPU)
        client.remove_host(name="b", force=True)


async def test_closed_client_raises_unavailable(amqp_url):
    async with steelyard.connect(amqp_url) as client:
        pass
    with pytest.raises(steelyard.Unavailable, match="closed"):
        await client.get_config()


async def test_connection_error_omits_the_password(broker, module_stack):
    with pytest.raises(steelyard.Unavailable, match="cannot connect") as exc_info:
        async with steelyard.connect(broker.build_url(module_stack.vhost, password="not-the-password")):
            pass
    assert "not-the-password" not in str(exc_info.value)
