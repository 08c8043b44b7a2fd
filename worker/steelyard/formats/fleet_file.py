"""Fleet and config files, in YAML or JSON. Every error is an InvalidRequest that names the file."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from steelyard.formats.json import has_json_prefix, load_json
from steelyard.formats.text import prefix_errors, read_text
from steelyard.formats.yaml import encode_yaml, load_yaml
from steelyard.messages import limits
from steelyard.messages.base import normalize_host_name
from steelyard.messages.codec import convert_value
from steelyard.messages.config import Config
from steelyard.messages.errors import InvalidRequest
from steelyard.messages.fleet_file import FleetFile, FleetHost
from steelyard.messages.reports import Device, DeviceUse, Inventory, ListedInstance, PoolUse
from steelyard.util.gc import pause_gc

_TYPE_ERROR_HINTS = {
    ("`str", ("`int`", "`float`", "`bool`")): "put it in quotes",
    ("`bool", ("`str`", "`int`")): "write true or false",
    ("`int", ("`str`", "`float`")): "write an integer without separators or leading zeros",
    ("`float", ("`str`",)): "write a number such as 1.5",
}


def read_document(path: Path | str) -> Any:
    """Parse the YAML or JSON file at `path` into builtin types."""
    path = Path(path)
    with prefix_errors(path):
        document = _parse_document(read_text(path), json_only=path.suffix.lower() == ".json")
        if document is None:
            raise InvalidRequest("the file is empty")
        return document


@pause_gc()
def read_fleet(path: Path | str) -> FleetFile:
    """Parse and validate the fleet file at `path`."""
    document = read_document(path)
    with prefix_errors(path):
        if not isinstance(document, dict) or (document and not document.keys() & {"config", "hosts"}):
            raise InvalidRequest("a fleet file has `hosts` and `config`; `steelyard import` generates one")
        return _validate_fleet({key: value for key, value in document.items() if value is not None})


def _validate_fleet(document: dict[str, Any]) -> FleetFile:
    fleet = convert_with_hints(document, FleetFile)
    with prefix_errors("config"):
        convert_with_hints(fleet.config, Config)
    if len(fleet.hosts) > limits.HOSTS:
        raise InvalidRequest(f"a fleet may have at most {limits.HOSTS:,} hosts")
    seen_host_keys: set[str] = set()
    for index, host in enumerate(document.get("hosts", ())):
        if host["name"] != host["name"].strip():
            raise InvalidRequest(
                f"hosts[{index}]: the name {host['name']!r} has leading or trailing whitespace"
            )
        if normalize_host_name(host["name"]) in seen_host_keys:
            raise InvalidRequest(f"hosts[{index}]: {host['name']} is listed twice")
        seen_host_keys.add(normalize_host_name(host["name"]))
        _validate_host_fields(host, f"hosts[{index}]")
    return fleet


def dump_yaml(value: Any) -> str:
    """Serialize `value`, structs or builtin types, as YAML that round-trips."""
    return encode_yaml(msgspec.to_builtins(value))


@pause_gc()
def dump_fleet_json(fleet: FleetFile) -> str:
    """Serialize `fleet` with one host per line, in ASCII."""
    hosts = ",\n".join(map(_dump_host_json, fleet.hosts))
    sections = {"config": fleet.config} | msgspec.to_builtins(msgspec.structs.replace(fleet, hosts=()))
    header = "".join(
        f'"{name}": {json.dumps(value, indent=2)},\n' for name, value in sections.items() if name != "hosts"
    )
    return f'{{{header}"hosts": [\n{hosts}\n]}}\n'


def _dump_host_json(host: FleetHost) -> str:
    """msgspec is faster than `json`, but does not escape DEL or the 8-bit control characters."""
    text = msgspec.json.encode(host).decode()
    if text.isascii() and "\x7f" not in text:
        return text
    return json.dumps(msgspec.to_builtins(host), separators=(",", ":"))


def _parse_document(text: str, *, json_only: bool) -> Any:
    if not (json_only or has_json_prefix(text)):
        return load_yaml(text)
    try:
        return load_json(text)
    except InvalidRequest:
        if json_only:
            raise
        return load_yaml(text)  # YAML's flow style has the same prefix as JSON.


def convert_with_hints[T](value: Any, target_type: type[T]) -> T:
    """Convert `value` to `target_type`. A type error includes a hint on how to fix the file."""
    try:
        return convert_value(value, target_type)
    except InvalidRequest as error:
        for (expected_type, actual_types), hint in _TYPE_ERROR_HINTS.items():
            if f"Expected {expected_type}" in str(error) and str(error).endswith(actual_types):
                raise InvalidRequest(f"{error}; {hint}") from None
        raise


def _validate_host_fields(host: dict[str, Any], location: str) -> None:
    """Reject unknown fields in `host`. Reports ignore them, but in an edited file they are typos."""
    instances = host.get("instances") or ()
    _validate_field_names(host["inventory"].values(), Inventory, f"{location}.inventory")
    _validate_field_names(host.get("devices", ()), Device, f"{location}.devices")
    instance_fields = _validate_field_names(instances, ListedInstance, f"{location}.instances")
    for field_name, struct_type in (("pools", PoolUse), ("devices", DeviceUse)):
        if field_name in instance_fields:
            usages = (usage for instance in instances for usage in instance.get(field_name) or ())
            _validate_field_names(usages, struct_type, f"{location}.instances.{field_name}")


def _validate_field_names(
    items: Iterable[dict[str, Any]], struct_type: type[msgspec.Struct], location: str
) -> set[str]:
    present_fields: set[str] = set().union(*items)
    if unknown_fields := present_fields.difference(struct_type.__struct_fields__):
        valid_fields = ", ".join(struct_type.__struct_fields__)
        raise InvalidRequest(
            f"{location}: unknown field `{min(unknown_fields)[:80]}`; the fields are {valid_fields}"
        )
    return present_fields
