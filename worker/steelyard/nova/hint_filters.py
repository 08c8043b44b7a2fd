"""JsonFilter and SimpleCIDRAffinityFilter, which take their constraint from scheduler hints."""

import ipaddress
import operator
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import msgspec

from steelyard.messages.errors import InvalidRequest
from steelyard.messages.json_depth import decode_json
from steelyard.nova.capabilities import UNSUPPORTED_ATTRIBUTES, get_host_attribute
from steelyard.nova.host_state import HostState
from steelyard.nova.predicate import HostPredicate, create_predicate
from steelyard.nova.settings import Settings
from steelyard.openstack.request_spec import RequestSpec, UnsupportedFeatureError

_MAX_QUERY_LENGTH = 4_096


def _build_comparison(compare: Callable[[Any, Any], bool]) -> Callable[[list[Any]], bool]:
    return lambda operands: len(operands) > 1 and all(compare(operands[0], other) for other in operands[1:])


_QUERY_OPERATORS: dict[str, Callable[[list[Any]], Any]] = {
    "=": _build_comparison(operator.eq),
    "<": _build_comparison(operator.lt),
    ">": _build_comparison(operator.gt),
    "<=": _build_comparison(operator.le),
    ">=": _build_comparison(operator.ge),
    "in": lambda operands: len(operands) > 1 and operands[0] in operands[1:],
    # As in Nova, the result is a list, which an enclosing `and` or `or` treats as true.
    "not": lambda operands: [not operand for operand in operands],
    "or": any,
    "and": all,
}


def iter_query_predicates(spec: RequestSpec, settings: Settings) -> Iterator[HostPredicate]:
    for text in filter(None, spec.get_hint("query")):
        _parse_query(text)
        yield create_predicate("matches_query", matches_query, text)


def matches_query(host: HostState, text: str) -> bool:
    """Return whether `host` satisfies the JSON query `text`. A comparison of unlike types is false."""
    try:
        result = _evaluate_query(_parse_query(text), host)
    except TypeError:
        return False
    return any(result) if isinstance(result, list) else bool(result)


def iter_cidr_predicates(spec: RequestSpec, settings: Settings) -> Iterator[HostPredicate]:
    for address in filter(None, spec.get_hint("build_near_host_ip")):
        try:
            network = ipaddress.ip_network(address + (spec.get_hint("cidr") or ["/24"])[0], strict=False)
        except ValueError:
            raise InvalidRequest("the hints build_near_host_ip and cidr do not form a network") from None
        yield create_predicate("is_in_network", is_in_network, network)


def is_in_network(host: HostState, network: ipaddress.IPv4Network | ipaddress.IPv6Network) -> bool:
    try:
        return ipaddress.ip_address(host.node.host_ip or "") in network
    except ValueError:
        return False


@lru_cache(maxsize=64)
def _parse_query(text: str) -> list[Any]:
    if len(text) > _MAX_QUERY_LENGTH:
        raise InvalidRequest(f"the hint query exceeds {_MAX_QUERY_LENGTH:,} characters")
    try:
        query: list[Any] = decode_json(text, list)
    except msgspec.DecodeError:
        raise InvalidRequest("the hint query is not a JSON array") from None
    _validate_query(query)
    return query


def _validate_query(query: list[Any]) -> None:
    if query and not (isinstance(query[0], str) and query[0] in _QUERY_OPERATORS):
        raise InvalidRequest(f"each array in the hint query must start with {', '.join(_QUERY_OPERATORS)}")
    for operand in query[1:]:
        if isinstance(operand, list):
            _validate_query(operand)
        elif (variable := str(operand).partition(".")[0])[1:] in UNSUPPORTED_ATTRIBUTES and variable[
            0
        ] == "$":
            raise UnsupportedFeatureError(f"the variable {variable} in the hint query")


def _evaluate_query(expression: Any, host: HostState) -> Any:
    """Return the value of `expression`. Empty strings and unknown variables are None, and are skipped."""
    if isinstance(expression, list):
        if not expression:
            return True
        operands = [_evaluate_query(operand, host) for operand in expression[1:]]
        return _QUERY_OPERATORS[expression[0]]([operand for operand in operands if operand is not None])
    if not isinstance(expression, str):
        return expression
    if not expression.startswith("$"):
        return expression or None
    name, *keys = expression[1:].split(".")
    value = get_host_attribute(host, name)
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
