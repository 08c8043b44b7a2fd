import json

import pytest
from jsonschema import Draft202012Validator, ValidationError

from schemas.generate import OUTPUT_DIRECTORY, generate_schemas
from steelyard.messages.methods import METHODS
from tests.integration.sample_calls import SAMPLE_PARAMS, build_envelope, send_and_wait


def load_schema(name):
    return json.loads((OUTPUT_DIRECTORY / name).read_text())


def validate_message(value, definition):
    Draft202012Validator(
        {"$defs": load_schema("messages.schema.json")["$defs"], "$ref": f"#/$defs/{definition}"}
    ).validate(value)


@pytest.fixture(scope="module")
def amqp_url(module_stack):
    module_stack.start_workers(1)
    return module_stack.amqp_url


def test_committed_schemas_match_generated_schemas():
    committed = {path.name: path.read_text() for path in OUTPUT_DIRECTORY.glob("*.json")}
    generated = generate_schemas()
    stale = [name for name in committed | generated if committed.get(name) != generated.get(name)]
    assert not stale, "run `make schemas`"


@pytest.mark.parametrize("name", ["config.schema.json", "fleet.schema.json", "messages.schema.json"])
def test_each_schema_is_valid_json_schema(name):
    Draft202012Validator.check_schema(load_schema(name))


@pytest.mark.parametrize("name", generate_schemas())
def test_every_reference_resolves(name):
    references = set()
    json.loads(
        (OUTPUT_DIRECTORY / name).read_text(), object_hook=lambda node: references.add(node.get("$ref"))
    )
    documents = {file_name: load_schema(file_name) for file_name in generate_schemas()}
    assert len(references) > 1
    for reference in references - {None}:
        file, _, pointer = reference.partition("#/")
        node = documents[file or name]
        for segment in pointer.split("/"):
            assert segment in node, reference
            node = node[segment]


async def test_calls_and_responses_match_schema(amqp_url):
    assert SAMPLE_PARAMS.keys() == METHODS.keys()
    for method in SAMPLE_PARAMS:
        validate_message(build_envelope(method), f"{method}.call")
        validate_message(
            await send_and_wait(amqp_url, "rpc.admin", build_envelope(method)), f"{method}.success"
        )


async def test_batch_and_responses_match_schema(amqp_url):
    batch = [build_envelope("get_status"), build_envelope("get_host", {"name": "nowhere"}) | {"id": "two"}]
    validate_message(batch, "request_body")
    responses = await send_and_wait(amqp_url, "rpc.admin", batch)
    validate_message(responses, "reply_body")
    assert ["error" in response for response in responses] == [False, True]


@pytest.mark.parametrize(
    "call",
    [
        build_envelope("capacity", {"resources": {"VCPU": -1}}),
        build_envelope("capacity", {"resources": {"vcpu": 1}}),
        build_envelope("capacity", {"resources": {}, "colour": "red"}),
        build_envelope("select_destinations", {"instances": [], "resources": {}}),
        build_envelope("set_config", {"config": {"scheduler": {"max_atempts": 2}}}),
        build_envelope("get_status") | {"method": "get_weather"},
        build_envelope("get_status") | {"jsonrpc": "1.0"},
        build_envelope("get_status") | {"priority": 1},
        {"jsonrpc": "2.0", "id": 1, "method": "get_host"},
        [],
    ],
)
async def test_schema_and_worker_reject_same_calls(amqp_url, call):
    with pytest.raises(ValidationError):
        validate_message(call, "request_body")
    response = await send_and_wait(amqp_url, "rpc.admin", call)
    validate_message(response, "failure")
    assert response["error"]["data"]["type"] == "InvalidRequest"


def test_fleet_schema_validates_nested_config():
    fleet = {"config": SAMPLE_PARAMS["set_config"]["config"], "hosts": [SAMPLE_PARAMS["report_host"]]}
    Draft202012Validator(load_schema("config.schema.json")).validate(fleet["config"])
    validator = Draft202012Validator(load_schema("fleet.schema.json"))
    validator.validate(fleet)
    assert not validator.is_valid(fleet | {"config": {"tag": []}})
