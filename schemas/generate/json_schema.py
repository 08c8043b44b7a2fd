"""JSON Schema for the documents that users write and for the JSON-RPC messages."""

from typing import Any, get_args

import msgspec

from steelyard.messages import jsonrpc, limits
from steelyard.messages.admin import ConfigDocument
from steelyard.messages.config import Config
from steelyard.messages.errors import ERROR_CLASSES
from steelyard.messages.events import Preemption
from steelyard.messages.methods import METHODS, Method

Schema = dict[str, Any]

MESSAGES_FILE = "messages.schema.json"
_DIALECT = "https://json-schema.org/draft/2020-12/schema"
_VERSION_SCHEMA = {"const": "2.0"}
_ID_REF = {"$ref": "#/$defs/id"}


def build_ref(name: str, file: str = "") -> Schema:
    return {"$ref": f"{file}#/$defs/{name}"}


def build_document_schema(struct_type: type) -> Schema:
    return {
        "$schema": _DIALECT,
        **build_ref(struct_type.__name__),
        "$defs": _build_struct_schemas([struct_type]),
    }


def build_messages_schema() -> Schema:
    methods = METHODS.values()
    definitions = {
        "request_body": _build_single_or_batch_schema("call"),
        "reply_body": _build_single_or_batch_schema("answer"),
        "call": {"anyOf": [build_ref(f"{name}.call") for name in METHODS]},
        "answer": {"anyOf": [build_ref("failure"), *(build_ref(f"{name}.success") for name in METHODS)]},
        "failure": _build_failure_schema(),
        "id": msgspec.json.schema(jsonrpc.CallId),
    }
    structs = _build_struct_schemas(
        [struct_type for method in methods for struct_type in (method.params, method.result)]
    )
    for method in methods:
        definitions |= _build_method_schemas(
            method, requires_params=bool(structs[method.params.__name__]["required"])
        )
    return {
        "$schema": _DIALECT,
        "title": "Steelyard's messages",
        "description": "Each method has METHOD.params and METHOD.result under $defs, and the same in "
        "their JSON-RPC 2.0 envelopes as METHOD.call and METHOD.success.",
        "anyOf": [build_ref("request_body"), build_ref("reply_body")],
        "$defs": definitions | structs,
    }


def _build_struct_schemas(struct_types: list[type]) -> dict[str, Schema]:
    """The structs keep a config as it was written, untyped; the schema can say what it must be."""
    _, structs = msgspec.json.schema_components([*struct_types, Config, Preemption])
    untyped_config = get_args(ConfigDocument)[1].description
    for struct in structs.values():
        for name, field in struct["properties"].items():
            if field.get("description") == untyped_config:
                struct["properties"][name] = build_ref(Config.__name__)
    return dict(sorted(structs.items()))


def _build_object_schema(required: list[str], **properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": required}


def _build_method_schemas(method: Method, requires_params: bool) -> dict[str, Schema]:
    params, result = f"{method.name}.params", f"{method.name}.result"
    required = ["jsonrpc", "method", "params"] if requires_params else ["jsonrpc", "method"]
    call = _build_object_schema(
        required, jsonrpc=_VERSION_SCHEMA, id=_ID_REF, method={"const": method.name}, params=build_ref(params)
    )
    success = _build_object_schema(
        ["jsonrpc", "id", "result"], jsonrpc=_VERSION_SCHEMA, id=_ID_REF, result=build_ref(result)
    )
    return {
        params: build_ref(method.params.__name__),
        result: build_ref(method.result.__name__),
        f"{method.name}.call": call | {"additionalProperties": False},
        f"{method.name}.success": success,
    }


def _build_failure_schema() -> Schema:
    data = _build_object_schema(["type"], type={"enum": list(ERROR_CLASSES)})
    error = _build_object_schema(
        ["code", "message", "data"], code={"type": "integer"}, message={"type": "string"}, data=data
    )
    return _build_object_schema(["jsonrpc", "id", "error"], jsonrpc=_VERSION_SCHEMA, id=_ID_REF, error=error)


def _build_single_or_batch_schema(name: str) -> Schema:
    batch = {"type": "array", "items": build_ref(name), "minItems": 1, "maxItems": limits.CALLS_PER_MESSAGE}
    return {"anyOf": [build_ref(name), batch]}
