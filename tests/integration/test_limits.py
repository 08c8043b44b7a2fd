"""A request at a limit is served, and one over it is refused with the field's name."""

import contextlib
import json

import pytest

import steelyard
from steelyard.messages import limits
from tests.engine.fleets import build_host
from tests.support.raw_amqp import build_call, open_raw_client


def generate_names(count, prefix="N"):
    return [f"{prefix}{index}" for index in range(count)]


def build_placement_call(**fields):
    return "select_destinations", {"instances": ["vm"], "resources": {}, "dry_run": True} | fields


def build_report_call(**fields):
    return "report_host", build_host("a") | fields


def build_config_call(**config):
    return "set_config", {"config": config}


VOLUME = {"kind": "storage", "resources": {"DISK_GB": 1}}
# The limit, the field that the error names, and a builder of a call of a given size.
LIMIT_CASES = [
    (limits.INSTANCES_PER_REQUEST, "instances", lambda n: ("release", {"instances": generate_names(n)})),
    (
        limits.INSTANCES_PER_REQUEST,
        "instances",
        lambda n: build_placement_call(instances=generate_names(n), zone="none"),
    ),
    (
        limits.INSTANCES_PER_HOST,
        "instances",
        lambda n: build_report_call(instances=[{"id": i} for i in generate_names(n)]),
    ),
    (limits.HOSTS, "ignore_hosts", lambda n: build_placement_call(ignore_hosts=generate_names(n))),
    (limits.HOST_NAME_LENGTH, "name", lambda n: build_report_call(name="h" * n)),
    (limits.NAME_LENGTH, "project", lambda n: build_placement_call(project="p" * n)),
    (limits.TEXT_LENGTH, "labels.note", lambda n: build_placement_call(labels={"note": "x" * n})),
    (limits.AMOUNT, "inventory.VCPU.total", lambda n: build_report_call(inventory={"VCPU": {"total": n}})),
    (
        limits.CLASSES_PER_ITEM,
        "resources",
        lambda n: build_placement_call(resources=dict.fromkeys(generate_names(n), 1)),
    ),
    (limits.TRAITS, "traits", lambda n: build_report_call(traits=generate_names(n))),
    (limits.LABELS, "labels", lambda n: build_report_call(labels=dict.fromkeys(generate_names(n), ""))),
    (limits.METRICS, "metrics", lambda n: build_report_call(metrics=dict.fromkeys(generate_names(n), 1))),
    (
        limits.DEVICES_PER_HOST,
        "devices",
        lambda n: build_report_call(devices=[{"id": i, "memory_mb": 1} for i in generate_names(n)]),
    ),
    (limits.DEVICE_ENTRIES, "devices", lambda n: build_placement_call(devices=[{"memory_mb": 1}] * n)),
    (limits.POOL_ENTRIES, "pools", lambda n: build_placement_call(pools=[VOLUME] * n)),
    (
        limits.CONFIG_ITEMS,
        "tags",
        lambda n: build_config_call(tags=[{"name": name} for name in generate_names(n)]),
    ),
    (limits.PAGE_SIZE, "limit", lambda n: ("list_hosts", {"limit": n})),
]


@pytest.fixture(scope="module")
def amqp_url(module_stack):
    (worker,) = module_stack.start_workers(1)
    yield module_stack.amqp_url
    assert worker.is_running
    assert not worker.get_log_events("call_crashed")


@pytest.fixture
async def client(amqp_url):
    async with steelyard.connect(amqp_url) as client:
        await client.call(*build_report_call())
        yield client
        await client.set_config(config={})
        for host_view in (await client.list_hosts()).hosts:
            await client.remove_host(name=host_view.name, force=True)


@pytest.fixture
async def raw_client(amqp_url):
    async with open_raw_client(amqp_url) as raw_client:
        yield raw_client


@pytest.mark.parametrize(
    ("limit", "field", "build_sized_call"), LIMIT_CASES, ids=[field for _, field, _ in LIMIT_CASES]
)
async def test_a_limit_is_exact(client, limit, field, build_sized_call):
    with pytest.raises(steelyard.InvalidRequest, match=f"^{field}: .*{limit}"):
        await client.call(*build_sized_call(limit + 1))
    with contextlib.suppress(steelyard.NoValidHost):
        await client.call(*build_sized_call(limit))


async def test_resource_classes_per_fleet_are_limited(client):
    def build_full_inventory_report(name):
        return build_report_call(
            name=name, inventory={key: {"total": 1} for key in generate_names(limits.CLASSES_PER_ITEM, name)}
        )

    *accepted_names, last_name = generate_names(limits.CLASSES_PER_FLEET // limits.CLASSES_PER_ITEM, "H_")
    for name in accepted_names:
        await client.call(*build_full_inventory_report(f"{name}_"))
    with pytest.raises(steelyard.InvalidRequest, match="resource classes"):
        await client.call(*build_full_inventory_report(f"{last_name}_"))
    await client.remove_host(name="a")
    await client.call(*build_full_inventory_report(f"{last_name}_"))


async def test_instances_per_host_are_limited_for_empty_requests(client):
    await client.select_destinations(instances=generate_names(limits.INSTANCES_PER_HOST), resources={})
    with pytest.raises(steelyard.NoValidHost, match="max_instances_per_host"):
        await client.call(*build_placement_call())


async def test_ask_bytes_per_claim_are_limited(client):
    labels = dict.fromkeys(generate_names(limits.ASK_BYTES // 1_000 + 1), "x" * 1_000)
    with pytest.raises(steelyard.InvalidRequest, match="labels"):
        await client.call(*build_placement_call(labels=labels))


async def test_ask_bytes_per_request_are_limited(client):
    labels = dict.fromkeys(generate_names(15), "x" * 1_000)
    with pytest.raises(steelyard.InvalidRequest, match="instances"):
        await client.call(
            *build_placement_call(labels=labels, instances=generate_names(limits.INSTANCES_PER_REQUEST))
        )


async def test_total_condition_length_is_limited(client):
    condition = " || ".join(f"host.cpu_count == {index}" for index in range(30))
    with pytest.raises(steelyard.InvalidRequest, match="conditions"):
        await client.call(
            *build_config_call(
                tags=[{"name": name, "when": condition} for name in generate_names(limits.CONFIG_ITEMS)]
            )
        )


async def test_moves_per_request_are_limited(client):
    with pytest.raises(steelyard.InvalidRequest, match="instances"):
        await client.select_destinations(instances=generate_names(limits.MOVES_PER_REQUEST + 1), move=True)


async def test_oversized_message_is_rejected_by_client_and_worker(client, raw_client):
    oversized_params = {"name": "x" * limits.MESSAGE_BYTES}
    with pytest.raises(steelyard.InvalidRequest, match="bytes"):
        await client.call("get_host", oversized_params)
    assert (
        "bytes"
        in (await raw_client.send_and_wait(build_call("get_host", oversized_params)))["error"]["message"]
    )


async def test_a_batch_has_a_limit(raw_client):
    batch = [build_call("get_config", {})] * limits.CALLS_PER_MESSAGE
    assert len(await raw_client.send_and_wait(batch)) == limits.CALLS_PER_MESSAGE
    assert "1,000 calls" in (await raw_client.send_and_wait([*batch, batch[0]]))["error"]["message"]


@pytest.mark.parametrize("depth", [200, 900, 100_000])
@pytest.mark.parametrize("method", ["set_config", "capacity"])
async def test_deep_nesting_is_rejected(raw_client, method, depth):
    body = json.dumps(build_call(method, {"config": {"tags": "deep"}})).replace(
        '"deep"', "[" * depth + "]" * depth
    )
    assert (await raw_client.send_and_wait(body.encode()))["error"]["data"]["type"] == "InvalidRequest"


async def test_only_calls_beyond_reply_size_limit_are_rejected(client, raw_client):
    await client.call(
        *build_config_call(aggregates=[{"name": "large", "hosts": generate_names(5_000, "h" * 200)}])
    )
    replies = await raw_client.send_and_wait([build_call("get_config", {})] * 20)
    assert len(json.dumps(replies, separators=(",", ":"))) < 16 * 2**20
    assert "result" in replies[0]
    assert "request less" in replies[-1]["error"]["message"]
