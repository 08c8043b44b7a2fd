import json
import uuid

import pytest
from structlog.testing import capture_logs

from steelyard.messages import limits
from steelyard.messages.errors import InvalidRequest
from steelyard.nova import oslo_messaging
from steelyard.nova.databases import ApiDatabase
from steelyard.nova.host_sync import HostSynchronizer
from steelyard.nova.manager import SchedulerManager, build_selection_object


def decode_envelope(body):
    envelope = json.loads(body)
    assert envelope["oslo.version"] == "2.0"
    return json.loads(envelope["oslo.message"])


def normalize_reply(value):
    """Omit the fields that may differ between equivalent replies."""
    if isinstance(value, list):
        return [normalize_reply(item) for item in value]
    if isinstance(value, str) and value.startswith("{"):
        return normalize_reply(json.loads(value))
    if isinstance(value, dict):
        ignored_keys = ("nova_object.changes", "_unique_id", "_msg_id", "tb")
        return {key: normalize_reply(item) for key, item in value.items() if key not in ignored_keys}
    return value


@pytest.fixture
def call(nova):
    return oslo_messaging.parse_message(nova.encode_body(nova.load_capture("request-1-instance")))


@pytest.fixture
def manager(nova, fleet_factory):
    """A manager that opens no connection until a request needs a host."""
    settings = fleet_factory().settings
    api_database = ApiDatabase(nova.parse_conf("[api_database]\nconnection = mysql://unused/"), settings)
    return SchedulerManager(HostSynchronizer(settings, api_database, None))


async def test_selections_match_captured_reply(nova, fleet_factory, call):
    fleet = fleet_factory()
    for index, name in enumerate(("host00006", "host00005", "host00008", "host00001")):
        fleet.add_host(name, free_ram_mb=65536 - index)
    selector = fleet.create_selector(nova.build_spec())
    (host_selection,) = host_selections = await selector.select_hosts(call.args["instance_uuids"], {})
    (alternates,) = (await selector.select_alternates(host_selections, 2)).values()
    result = [
        [
            build_selection_object(host, candidate, "nova")
            for host, candidate in [host_selection[1:], *alternates]
        ]
    ]
    reply = decode_envelope(oslo_messaging.encode_reply(call, result))
    assert normalize_reply(reply) == normalize_reply(nova.load_capture("reply-1-instance")["oslo.message"])
    assert reply["_msg_id"] == call.call_id


def test_failure_and_heartbeat_match_captured_replies(nova, call):
    failure_reply = oslo_messaging.encode_reply(
        call, oslo_messaging.build_no_valid_host_error("There are not enough hosts available.")
    )
    for body, name in (
        (failure_reply, "reply-no-valid-host"),
        (oslo_messaging.encode_heartbeat(call), "reply-heartbeat"),
    ):
        assert normalize_reply(decode_envelope(body)) == normalize_reply(
            nova.load_capture(name)["oslo.message"]
        )
    assert (
        decode_envelope(oslo_messaging.encode_heartbeat(call))["_unique_id"]
        != decode_envelope(oslo_messaging.encode_heartbeat(call))["_unique_id"]
    )
    assert call.heartbeat_interval_s == 30


def test_captured_casts_are_applied(nova, manager):
    update, delete, *instance_casts = (
        oslo_messaging.parse_message(nova.encode_body(cast)) for cast in nova.load_capture("fanout-casts")
    )
    manager.handle_cast(update)
    assert manager.synchronizer.host_manager.aggregates[1].metadata == {"availability_zone": "az1"}
    manager.handle_cast(delete)
    assert not manager.synchronizer.host_manager.aggregates
    indexed_hosts = []
    for cast in instance_casts:
        manager.handle_cast(cast)
        indexed_hosts.append(list(manager.locator.instance_index.host_by_instance.values()))
    assert indexed_hosts == [["host00001"], ["host00001"], []]


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"\xffsecret",
        b'{"oslo.version": "secret", "oslo.message": "{}"}',
        b'{"oslo.version": "2.0", "oslo.message": "{\\"method\\": [\\"secret\\"]}"}',
        pytest.param(b" " * (limits.MESSAGE_BYTES + 1), id="too large"),
    ],
)
def test_invalid_message_error_omits_message_content(body):
    with pytest.raises(InvalidRequest) as raised:
        oslo_messaging.parse_message(body)
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("path", "value", "expected_class", "expected_text"),
    [
        ("version", "4.6", "UnsupportedVersion", "4.6"),
        ("version", "5.0", "UnsupportedVersion", "5.0"),
        ("method", "other", "NoSuchMethod", "other"),
        ("args/return_objects", False, "NoValidHost", "Selection objects"),
        ("args/instance_uuids", ["../x"], "NoValidHost", "instance_uuids"),
        ("args/instance_uuids", [str(uuid.UUID(int=1))] * 2, "NoValidHost", "listed twice"),
        ("args/spec_obj/nova_object.version", "2.0", "NoValidHost", "version 2.0 of RequestSpec"),
        ("args/spec_obj/nova_object.data/reservation", "r1", "NoValidHost", "the field reservation"),
        ("args/spec_obj/nova_object.data/numa_topology", {"cells": [{}]}, "NoValidHost", "memory"),
    ],
)
async def test_failure_names_cause_and_omits_secrets(
    nova, manager, path, value, expected_class, expected_text
):
    capture = nova.load_capture("request-1-instance")
    message = parent = capture["oslo.message"]
    message["_context_auth_token"] = "secret"
    cell = {"uuid": "c", "database_connection": "mysql://nova:secret@db/"}
    message["args"]["spec_obj"]["nova_object.data"]["requested_destination"] = {"cell": cell}
    *parent_keys, last_key = path.split("/")
    for key in parent_keys:
        parent = parent[key]
    parent[last_key] = value
    call = oslo_messaging.parse_message(nova.encode_body(capture))
    with capture_logs() as log_events:
        failure = await manager.handle_call(call, redelivered=False)
    assert failure.payload["class"] == expected_class
    assert expected_text in failure.payload["message"]
    assert log_events
    assert "secret" not in f"{failure.payload} {call!r} {log_events}"
