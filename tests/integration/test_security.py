"""The permissions of each role of ops.logins, on a real broker and a real Redis."""

import asyncio
import json
import stat
import subprocess
import sys
from pathlib import Path

import aio_pika
import aiormq
import pytest
import redis

import steelyard
from ops.logins import redis as acl
from steelyard.messages.methods import METHODS
from tests.integration.sample_calls import HOST, SAMPLE_PARAMS, build_envelope, send_and_wait
from tests.support import Redis, Stack, build_clean_env
from tests.support.polling import TIMEOUT_S
from tests.support.redis import SHIPPED_CONFIG

USERS = {"agent": HOST, "caller": "nova", "operator": "ops", "worker": "main"}
CLIENT_ROLES = ["agent", "caller", "operator"]


def run_logins(*arguments, passwords_path):
    command = [sys.executable, "-m", "ops.logins", *arguments, "--passwords", passwords_path]
    return subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)


@pytest.fixture(scope="module")
def secured_stack(broker, tmp_path_factory):
    """A worker with only its own permissions on both servers. `fleet.urls` has each role's URL."""
    directory = tmp_path_factory.mktemp("logins")
    passwords_path = directory / "passwords.json"
    (directory / "users.acl").write_text(run_logins("redis", passwords_path=passwords_path))
    with (
        Redis(SHIPPED_CONFIG, f"aclfile {directory / 'users.acl'}") as server,
        Stack(broker, server.url) as stack,
    ):
        for role, name in USERS.items():
            definitions = run_logins(
                "rabbitmq", role, name, "--vhost", stack.vhost, passwords_path=passwords_path
            )
            broker.call_management_api("POST", "definitions", json.loads(definitions))
        passwords = json.loads(passwords_path.read_text())
        names = {role: f"steelyard-{role}-{name}" for role, name in USERS.items()}
        stack.urls = {
            role: broker.build_url(stack.vhost, name, passwords[name]) for role, name in names.items()
        }
        stack.amqp_url, stack.prefix, stack.redis = stack.urls["worker"], acl.PREFIX, server
        stack.redis_url = f"redis://{acl.USER}:{passwords[acl.USER]}@127.0.0.1:{server.port}/1"
        server.url = f"redis://{acl.ADMIN}:{passwords[acl.ADMIN]}@127.0.0.1:{server.port}"
        stack.start_workers(2)
        yield stack
    broker.delete_vhost(stack.vhost)


async def test_each_method_works_with_its_role_permissions(secured_stack):
    for method, params in SAMPLE_PARAMS.items():
        async with steelyard.connect(secured_stack.urls[METHODS[method].role]) as client:
            result = await client.call(method, params)
        if method == "select_destinations":
            assert [selection["host"] for selection in result["selections"]] == [HOST] * 3


@pytest.mark.parametrize("role", ["agent", "caller"])
async def test_client_raises_forbidden_for_other_roles_methods_and_stays_usable(secured_stack, role):
    forbidden_methods = {"agent": ["capacity", "set_config"], "caller": ["report_host", "get_config"]}[role]
    allowed_method = {"agent": "report_host", "caller": "release"}[role]
    async with steelyard.connect(secured_stack.urls[role]) as client:
        for method in forbidden_methods:
            with pytest.raises(steelyard.Forbidden, match=f"refused for user 'steelyard-{role}"):
                await client.call(method, SAMPLE_PARAMS[method])
        await client.call(allowed_method, SAMPLE_PARAMS[allowed_method])


async def test_caller_names_flavor_lists_claims_and_reports_build_failure(secured_stack):
    async with steelyard.connect(secured_stack.urls["operator"]) as operator:
        await operator.set_config(config={"flavors": [{"name": "small", "resources": {"VCPU": 2}}]})
        await operator.report_host(name="caller-host", inventory={"VCPU": {"total": 8}})
    async with steelyard.connect(secured_stack.urls["caller"]) as caller:
        await caller.select_destinations(
            instances=("own",), flavor="small", project="own", force_hosts=("caller-host",)
        )
        assert [claim.resources for claim in (await caller.list_claims(project="own")).claims] == [
            {"VCPU": 2}
        ]
        with pytest.raises(steelyard.Forbidden, match="project: required"):
            await caller.list_claims()
        await caller.report_build_failure(host="caller-host", instance="own")
        assert (await caller.list_claims(project="own")).claims == []


@pytest.mark.parametrize("role", ["caller", "operator"])
async def test_role_receives_preemption_events(secured_stack, role):
    host = f"events-{role}"
    request = {"resources": {"VCPU": 1}, "force_hosts": (host,)}
    async with (
        steelyard.connect(secured_stack.urls["operator"]) as client,
        steelyard.subscribe_preemptions(secured_stack.urls[role]) as events,
    ):
        await client.report_host(name=host, inventory={"VCPU": {"total": 1}})
        await client.select_destinations(instances=(f"{host}-spot",), preemptible=True, **request)
        await client.select_destinations(instances=(f"{host}-vm",), preempt=True, **request)
        assert (await asyncio.wait_for(anext(events), TIMEOUT_S)).instance == f"{host}-spot"


async def test_agent_may_not_subscribe_to_preemption_events(secured_stack):
    with pytest.raises(steelyard.Forbidden):
        async with steelyard.subscribe_preemptions(secured_stack.urls["agent"]):
            pass


async def test_audit_log_has_validated_user_and_survives_restore(secured_stack, tmp_path):
    def run_cli(*arguments):
        env = build_clean_env({**secured_stack.env, "STEELYARD_AMQP_URL": secured_stack.urls["operator"]})
        return subprocess.check_output(
            [sys.executable, "-m", "steelyard", *arguments], env=env, cwd=tmp_path, text=True
        )

    url = secured_stack.urls["operator"]
    create_host = build_envelope("set_host", {"name": "audited", "create": True})
    with pytest.raises(aiormq.ChannelPreconditionFailed, match="user_id"):
        await send_and_wait(url, "rpc.admin", create_host, user_id="admin")
    await send_and_wait(url, "rpc.admin", create_host)
    run_cli("quota", "set", "audited", "VCPU=1")
    assert "Nothing changed" in run_cli("quota", "set", "audited", "VCPU=1")
    assert "- quotas.audited" in run_cli("config", "rollback", "--yes")
    assert "+ quotas.audited" in run_cli("config", "history")
    run_cli("backup", "fleet.backup")
    run_cli("restore", "fleet.backup", "--force")
    entries = json.loads(run_cli("audit", "--limit", "4", "--json"))["entries"]
    assert [(entry["method"], entry["user"]) for entry in entries] == [
        ("restore", None),
        ("set_config", "steelyard-operator-ops"),
        ("set_config", "steelyard-operator-ops"),
        ("set_host", None),
    ]
    logged_changes = [
        event["changes"] for worker in secured_stack.workers for event in worker.get_log_events("audit")
    ]
    assert logged_changes.count(entries[2]["changes"]) == 1


def test_commands_need_only_their_role_permissions(secured_stack, tmp_path):
    secured_stack.redis.execute_command("ACL", "LOG", "RESET")

    def run_cli(role, *arguments):
        env = build_clean_env({**secured_stack.env, "STEELYARD_AMQP_URL": secured_stack.urls[role]})
        command = [sys.executable, "-m", "steelyard", *arguments]
        return subprocess.check_output(command, env=env, cwd=tmp_path, text=True)

    run_cli("agent", "agent", "--once", "--name", HOST, "--state-dir", ".")
    run_cli("operator", "backup", "fleet.backup")
    run_cli("operator", "restore", "fleet.backup", "--force")
    findings = json.loads(run_cli("operator", "doctor", "--json"))["findings"]
    assert "problem" not in {finding["level"] for finding in findings}
    # `doctor` tries CONFIG GET, which the ACL withholds because it can reveal passwords.
    assert {entry["object"] for entry in secured_stack.redis.execute_command("ACL", "LOG")} <= {"config|get"}


async def test_operator_may_report_any_host(secured_stack):
    async with steelyard.connect(secured_stack.urls["operator"]) as client:
        assert (await client.report_host(name="other", inventory={})).outcome == "accepted"


async def test_agent_host_name_is_case_insensitive(secured_stack):
    async with steelyard.connect(secured_stack.urls["agent"]) as client:
        assert (await client.heartbeat(name=HOST.upper(), boot="none")).outcome == "unknown_report"


@pytest.mark.parametrize(
    ("role", "routing_key"),
    [
        ("agent", "host.h2.example.org"),
        ("agent", "host.h1xexample.org"),
        ("agent", f"host.{HOST}.net"),
        ("agent", f"host.{HOST}\n"),
        ("agent", f"host.x.host.{HOST}"),
        ("agent", "rpc.schedule"),
        ("agent", "rpc.admin"),
        ("caller", "rpc.admin"),
        ("caller", f"host.{HOST}"),
        ("worker", "rpc.admin"),
    ],
)
async def test_broker_rejects_routing_key_of_another_role(secured_stack, role, routing_key):
    with pytest.raises(aiormq.ChannelAccessRefused):
        await send_and_wait(secured_stack.urls[role], routing_key, build_envelope("heartbeat"))


@pytest.mark.parametrize(
    ("role", "routing_key", "call"),
    [
        ("agent", f"host.{HOST}", build_envelope("set_config")),
        ("agent", f"host.{HOST}", build_envelope("release")),
        ("agent", f"host.{HOST}", build_envelope("report_host", {"name": "h2", "inventory": {}})),
        ("agent", f"host.{HOST}", build_envelope("report_build_failure", {"host": "h2", "instance": "a"})),
        ("caller", "rpc.schedule", build_envelope("set_config")),
        ("caller", "rpc.schedule", build_envelope("report_host")),
    ],
)
async def test_worker_rejects_call_not_allowed_on_routing_key(secured_stack, role, routing_key, call):
    response = await send_and_wait(secured_stack.urls[role], routing_key, call)
    assert response["error"]["data"]["type"] == "Forbidden"


async def test_cc_header_does_not_bypass_authorization(secured_stack):
    """RabbitMQ 4 refuses it. 3.10 routes by it unchecked, and the worker uses the message's own key."""
    cc = {"CC": ["rpc.admin"]}
    try:
        response = await send_and_wait(
            secured_stack.urls["caller"], "rpc.schedule", build_envelope("set_config"), headers=cc
        )
    except aiormq.ChannelAccessRefused as error:
        assert "rpc.admin" in str(error)
    else:
        assert response["error"]["data"]["type"] == "Forbidden"


async def publish_to_default_exchange(channel):
    await channel.basic_publish(b"{}", exchange="", routing_key="steelyard.calls")


async def bind_wildcard_queue(channel):
    queue = await channel.queue_declare("", exclusive=True)
    await channel.queue_bind(queue.queue, "steelyard", "#")


FORBIDDEN_ACTIONS = {
    "publish straight to a queue": publish_to_default_exchange,
    "listen in": bind_wildcard_queue,
    "take calls": lambda channel: channel.basic_get("steelyard.calls"),
    "read dead letters": lambda channel: channel.basic_get("steelyard.dead"),
    "bind a work queue": lambda channel: channel.queue_bind("steelyard.calls", "amq.fanout"),
    "purge": lambda channel: channel.queue_purge("steelyard.reports"),
    "delete a queue": lambda channel: channel.queue_delete("steelyard.calls"),
    "delete the exchange": lambda channel: channel.exchange_delete("steelyard"),
    "declare a named queue": lambda channel: channel.queue_declare("mine", durable=True),
}


@pytest.mark.parametrize(
    ("role", "action"),
    [
        *((role, action) for role in CLIENT_ROLES for action in FORBIDDEN_ACTIONS),
        ("worker", "declare a named queue"),
    ],
)
async def test_queue_and_exchange_operations_are_denied(secured_stack, role, action):
    async with await aio_pika.connect(secured_stack.urls[role]) as connection:
        channel = await (await connection.channel()).get_underlay_channel()
        with pytest.raises(aiormq.ChannelAccessRefused):
            await FORBIDDEN_ACTIONS[action](channel)


async def test_a_caller_may_use_an_ordinary_reply_queue(secured_stack):
    response = await send_and_wait(
        secured_stack.urls["caller"], "rpc.schedule", build_envelope("release"), reply_queue=None
    )
    assert response["result"] == {}


async def test_authentication_error_omits_password(secured_stack):
    url = secured_stack.broker.build_url(secured_stack.vhost, "steelyard-caller-nova", "not-the-password")
    with pytest.raises(steelyard.Unavailable, match="ACCESS_REFUSED") as exc_info:
        async with steelyard.connect(url, timeout=1):
            pass
    assert "not-the-password" not in str(exc_info.value)


@pytest.mark.parametrize(
    "command",
    [
        "SET other:key 1",
        "MGET other:key",
        "FLUSHALL",
        "KEYS *",
        "CONFIG SET appendonly no",
        "ACL LIST",
        "SCRIPT FLUSH",
    ],
)
def test_redis_acl_denies_commands_that_workers_do_not_use(secured_stack, command):
    with (
        redis.Redis.from_url(secured_stack.redis_url) as client,
        pytest.raises(redis.exceptions.NoPermissionError),
    ):
        client.execute_command(*command.split())


def test_redis_requires_password(secured_stack):
    with (
        redis.Redis(port=secured_stack.redis.port, host="127.0.0.1", retry=None) as client,
        pytest.raises(redis.AuthenticationError),
    ):
        client.ping()


def test_passwords_are_private_and_survive_a_second_run(tmp_path):
    passwords_path = tmp_path / "passwords.json"
    output = run_logins("rabbitmq", "agent", "h1", passwords_path=passwords_path)
    first_passwords = json.loads(passwords_path.read_text())
    run_logins("rabbitmq", "agent", "h1", "h2", passwords_path=passwords_path)
    second_passwords = json.loads(passwords_path.read_text())
    assert second_passwords.items() > first_passwords.items()
    assert len(set(second_passwords.values())) == 2
    assert first_passwords["steelyard-agent-h1"] not in output
    assert stat.S_IMODE(passwords_path.stat().st_mode) == 0o600
