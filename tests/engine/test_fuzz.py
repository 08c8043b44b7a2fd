"""Seeded malformed input gets a response or one of Steelyard's errors, and never a crash."""

import copy
import json
from contextlib import suppress
from random import Random
from types import SimpleNamespace

import pytest

from steelyard import Error, InvalidRequest
from steelyard.amqp.urls import parse_broker_urls
from steelyard.messages import jsonrpc
from steelyard.service.rpc import RpcMessage
from steelyard.store.connection import connect_redis
from steelyard.util.logs import redact_passwords
from tests.cases.runner import load_cases
from tests.engine.fleets import InMemoryFleet

CASES = [case.values[0] for case in load_cases(excluded_stem="nova")]
EDGE_CASE_VALUES = [
    *(None, True, [], {}, [[]], [{}], {"": {}}),
    *(0, 1, -1, 0.5, 1e-320, 100, 10**11, 1e18, -1e18, 1e308, 2**64),
    *("", " ", "#", "a#b", "#instances", "POOL:a", "ß", "\0", "`$.x[...]`", " - at `$`", "x" * 250),
    *("VCPU", "DISK_GB", "nan", "inf", "1e999", "a=1e18,a=1e18", "=1", "slot=1,core=0,memory=0", "true"),
]
PUNCTUATION = [*'{}[]":,\\/@?#%=&-.e0 ', "\0", "é", "null", "\\ud800", "1e999", "9" * 30]


def corrupt_text(text, rng):
    for _ in range(rng.randint(1, 3)):
        offset = rng.randrange(len(text) + 1)
        text = text[:offset] + rng.choice(["", *PUNCTUATION]) + text[offset + rng.choice([0, 1, 1, 5]) :]
    return text


def iter_nested_keys(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from iter_nested_keys(node[key])


def corrupt_value(value, rng):
    """One value is replaced, mostly by one of its type so that it gets past parsing; or a key is."""
    value = copy.deepcopy(value)
    if locations := list(iter_nested_keys(value)):
        node, key = rng.choice(locations)
        roll, same_type_values = (
            rng.random(),
            [edge_value for edge_value in EDGE_CASE_VALUES if type(edge_value) is type(node[key])],
        )
        if roll < 0.1:
            del node[key]
        elif roll < 0.2 and isinstance(node, dict):
            node[str(rng.choice(EDGE_CASE_VALUES))] = node.pop(key)
        else:
            node[key] = rng.choice(same_type_values if roll < 0.85 else EDGE_CASE_VALUES)
    return value


def iter_case_calls(case):
    yield "set_config", {"config": case.get("config", {})}
    yield from (("report_host", report) for report in case.get("hosts", ()))
    yield from ((step["call"], step.get("params", {})) for step in case["steps"] if "call" in step)
    yield from ((method, {}) for method in ("list_hosts", "list_claims", "get_status"))


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("seed", range(4))
def test_mutated_cases_do_not_crash_or_leak_counters(seed):
    rng, accepted_count = Random(seed), 0
    for case in CASES:
        fleet = InMemoryFleet()
        for method, params in iter_case_calls(case):
            sent_params = corrupt_value(params, rng) if rng.random() < 0.4 else params
            print(method, sent_params)
            with suppress(Error):
                fleet.call_method(method, **sent_params)
                accepted_count += sent_params != params
        for view in fleet.call_method("list_hosts")["hosts"]:
            fleet.call_method("remove_host", name=view["name"], force=True)
        assert fleet.service.fleet.counters == {}
    assert accepted_count > 100


def test_malformed_message_gets_well_formed_reply():
    rng = Random(0)
    calls = [
        {"jsonrpc": "2.0", "id": request_id, "method": method, "params": params}
        for case in CASES
        for request_id, (method, params) in enumerate(iter_case_calls(case))
    ]
    for _ in range(10_000):
        text = json.dumps(rng.choice([rng.choice(calls), rng.sample(calls, 2)]))
        body = corrupt_text(text, rng).encode(rng.choice(["utf-8", "latin-1"]))
        properties = SimpleNamespace(message_id=None)
        message = RpcMessage(
            SimpleNamespace(
                body=body,
                routing_key="rpc.admin",
                rejection_reason=None,
                received_at=0.0,
                expires_at=60.0,
                properties=properties,
            )
        )
        message.parse_calls()
        for call in message.calls:
            call.set_response(call.response or jsonrpc.encode_result({}))
        reply = json.loads(message.encode_reply() or b"[]")
        for response in reply if isinstance(reply, list) else [reply]:
            assert "result" in response or response["error"]["data"]["type"] == "InvalidRequest", body


@pytest.mark.parametrize(
    ("parse", "url"),
    [
        (parse_broker_urls, "amqps://user:{}@broker:5671/fleet?cafile=ca.pem&heartbeat=5"),
        (connect_redis, "rediss://user:{}@store:6379/1?socket_timeout=2&ssl_ca_certs=ca.pem"),
        (connect_redis, "redis+sentinel://user:{}@one:26379,two:26379/fleet/1?socket_timeout=2"),
    ],
)
def test_malformed_url_is_accepted_or_rejected_without_leaking_password(parse, url):
    rng, rejected_count = Random(0), 0
    assert "hunter2" not in redact_passwords(url.format("hunter2"))
    for _ in range(1_000):
        text = corrupt_text(url, rng).replace("{}", "hunter2")
        try:
            parse(text)
        except InvalidRequest as error:
            rejected_count += 1
            assert "hunter2" not in str(error)
        except Exception as unexpected_error:
            unexpected_error.add_note(repr(text))
            raise
    assert rejected_count
