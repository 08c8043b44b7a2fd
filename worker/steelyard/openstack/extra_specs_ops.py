"""Nova's comparison operators for extra specs and hypervisor versions."""

import operator
import re
from collections.abc import Callable
from typing import Any

from steelyard.openstack.request_spec import UnsupportedFeatureError

_COMPARISON_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
# A lone `=` means "at least", and there is no `<` or `>` for numbers.
_NUMERIC_OPERATORS = {
    "=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
    "<=": operator.le,
}
_VERSION_TERM_PATTERN = re.compile(r"\s*(<=|>=|!=|==|<|>)\s*(\d{1,9}(?:\.\d{1,9})*)\s*", re.ASCII)

VersionTerms = tuple[tuple[str, tuple[int, ...]], ...]


def matches_extra_spec(value: str, requirement: str) -> bool:
    """Return whether `value` satisfies a `requirement` such as `>= 4`, `s!= x` or `<or> a <or> b`."""
    operator_symbol, *operands = requirement.split() or [""]
    if operator_symbol == "<or>":
        return value in operands[::2]
    if operator_symbol == "<in>":
        return bool(operands) and operands[0] in value
    if operator_symbol == "<all-in>":
        return bool(operands) and all(operand in value for operand in operands)
    if operator_symbol.startswith("s") and operator_symbol[1:] in _COMPARISON_OPERATORS:
        return bool(operands) and _COMPARISON_OPERATORS[operator_symbol[1:]](value, operands[0])
    if operator_symbol not in _NUMERIC_OPERATORS:
        return value == requirement
    try:
        return bool(operands and _NUMERIC_OPERATORS[operator_symbol](float(value), float(operands[0])))
    except ValueError:
        return False


def parse_version_terms(predicate: str) -> VersionTerms:
    """Parse a predicate such as `>=6.0, !=7.1`."""
    terms = [_VERSION_TERM_PATTERN.fullmatch(term) for term in predicate.split(",")]
    if not all(terms):
        raise UnsupportedFeatureError("this form of img_hv_requested_version")
    return tuple(
        (term[1], _strip_trailing_zeros(list(map(int, term[2].split("."))))) for term in terms if term
    )


def matches_version(version: int, terms: VersionTerms) -> bool:
    """Return whether `version`, encoded as 8002000 for 8.2.0, satisfies all `terms`."""
    parts = _strip_trailing_zeros(list(map(int, f"{version:,}".split(","))))
    return all(
        _COMPARISON_OPERATORS[operator_symbol](parts, required_version)
        for operator_symbol, required_version in terms
    )


def _strip_trailing_zeros(parts: list[int]) -> tuple[int, ...]:
    while parts and not parts[-1]:
        parts.pop()
    return tuple(parts)
