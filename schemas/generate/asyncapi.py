"""The AsyncAPI 3 document: which messages travel on which routing key."""

from importlib.metadata import version
from typing import get_args

from schemas.generate.json_schema import MESSAGES_FILE, Schema, build_ref
from steelyard.messages import limits
from steelyard.messages.events import EVENTS_EXCHANGE, PREEMPTED_KEY
from steelyard.messages.methods import (
    ADMIN_KEY,
    EXCHANGE,
    HOST_KEY_PREFIX,
    METHODS,
    SCHEDULE_KEY,
    Method,
    Role,
)

_ROUTING_KEYS: dict[Role, str] = {
    "agent": HOST_KEY_PREFIX + "{name}",
    "caller": SCHEDULE_KEY,
    "operator": ADMIN_KEY,
}


def build_asyncapi_document() -> Schema:
    messages = {"failure": {"payload": build_ref("failure", MESSAGES_FILE)}}
    response_names = list(messages)
    for name in METHODS:
        messages[f"{name}.call"] = {"payload": build_ref(f"{name}.call", MESSAGES_FILE)}
        messages[f"{name}.success"] = {"payload": build_ref(f"{name}.success", MESSAGES_FILE)}
        response_names.append(f"{name}.success")
    messages["preemption"] = {"payload": build_ref("Preemption", MESSAGES_FILE)}
    events_channel = {
        "address": PREEMPTED_KEY + ".{project}",
        "parameters": {
            "project": {"description": f"The victim's project. With none, the key is {PREEMPTED_KEY}."}
        },
        "messages": _build_message_refs(["preemption"]),
        "bindings": _build_bindings(EVENTS_EXCHANGE),
    }
    publish_operation = {"action": "send", "channel": {"$ref": "#/channels/events"}}
    reply_channel = {
        "address": None,
        "description": "The queue named by the call's reply_to property; amq.rabbitmq.reply-to works. "
        "The reply has the call's correlation_id.",
        "messages": _build_message_refs(response_names),
    }
    return {
        "asyncapi": "3.0.0",
        "info": {
            "title": "Steelyard",
            "version": version("steelyard"),
            "description": "JSON-RPC 2.0 over AMQP 0-9-1, as a worker sees it. A body is one call or "
            f"an array of up to {limits.CALLS_PER_MESSAGE}. A message with a message_id takes effect once, "
            f"however often it comes within {limits.DEDUP_WINDOW_S} s.",
        },
        "defaultContentType": "application/json",
        "channels": {
            **{role: _build_channel(role) for role in get_args(Role)},
            "reply": reply_channel,
            "events": events_channel,
        },
        "operations": {name: _build_operation(method) for name, method in METHODS.items()}
        | {"publish_preemption": publish_operation},
        "components": {"messages": messages},
    }


def _build_message_refs(message_names: list[str]) -> Schema:
    return {name: {"$ref": f"#/components/messages/{name}"} for name in message_names}


def _build_bindings(exchange_name: str) -> Schema:
    exchange = {"name": exchange_name, "type": "topic", "durable": True, "autoDelete": False}
    return {"amqp": {"is": "routingKey", "exchange": exchange}}


def _build_channel(role: Role) -> Schema:
    call_names = [
        f"{name}.call"
        for name, method in METHODS.items()
        if role in (method.role, "operator") or (role == "caller" and method.allows_callers)
    ]
    channel = {
        "address": _ROUTING_KEYS[role],
        "messages": _build_message_refs(call_names),
        "bindings": _build_bindings(EXCHANGE),
    }
    if role == "agent":
        channel["parameters"] = {"name": {"description": "The host that the call is about."}}
    return channel


def _build_operation(method: Method) -> Schema:
    channel = f"#/channels/{method.role}"
    response_names = (f"{method.name}.success", "failure")
    return {
        "action": "receive",
        "channel": {"$ref": channel},
        "messages": [{"$ref": f"{channel}/messages/{method.name}.call"}],
        "reply": {
            "channel": {"$ref": "#/channels/reply"},
            "messages": [{"$ref": f"#/channels/reply/messages/{name}"} for name in response_names],
        },
    }
