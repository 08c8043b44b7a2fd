"""Compiles comparisons and `in`. With a missing operand, `!=` is true and the others are false."""

import operator
from collections.abc import Callable
from dataclasses import replace
from itertools import repeat
from typing import Any

import numpy as np

from steelyard.engine.conditions.fields import HOST_NAME, ValueType
from steelyard.engine.conditions.logic import compile_logical_chain, compile_negation
from steelyard.engine.conditions.syntax import ConditionSyntaxError
from steelyard.engine.conditions.terms import (
    BinaryOperator,
    Term,
    apply_binary,
    apply_unary,
    build_constant_term,
)
from steelyard.messages.base import normalize_host_name

_OPERATORS: dict[str, BinaryOperator] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
# Up to this list length, one vectorized comparison per item is faster than a set lookup per row.
_MAX_UNROLLED_COMPARISONS = 8


def compile_comparison(symbol: str, left: Term, right: Term) -> Term:
    _check_comparable(left, right)
    if left.value_type is ValueType.BOOLEAN and symbol not in ("==", "!="):
        raise ConditionSyntaxError(
            left.offset, f"{symbol} needs numbers or strings; join two comparisons with &&"
        )
    function = _OPERATORS[symbol]
    if left.value_type is not ValueType.STRING:
        return apply_binary(ValueType.BOOLEAN, function, left, right)
    if HOST_NAME in (left.source, right.source):
        left, right = _normalize_host_name(left), _normalize_host_name(right)
    if symbol == "==":
        return _compile_string_equality(left, right)
    if symbol == "!=":
        return compile_negation(_compile_string_equality(left, right))
    return _compile_elementwise(
        lambda left_value, right_value: (
            left_value is not None and right_value is not None and function(left_value, right_value)
        ),
        left,
        right,
    )


def compile_list_membership(item: Term, members: list[Term]) -> Term:
    if item.value_type not in (ValueType.NUMBER, ValueType.STRING):
        raise ConditionSyntaxError(
            item.offset, f"in needs a number or a string before it, but this is {item.value_type}"
        )
    for member in members:
        _check_comparable(item, member)
    constant_members = [member for member in members if member.is_constant]
    variable_members = [member for member in members if not member.is_constant]
    if (
        item.value_type is ValueType.NUMBER
        and item.per_host
        and len(constant_members) <= _MAX_UNROLLED_COMPARISONS
    ):
        constant_members, variable_members = [], members
    alternatives = [
        _compile_constant_membership(item, constant_members),
        *(compile_comparison("==", item, member) for member in variable_members),
    ]
    return replace(compile_logical_chain("||", alternatives), offset=item.offset)


def compile_trait_membership(item: Term, traits: Term) -> Term:
    if traits.value_type is not ValueType.TRAITS:
        raise ConditionSyntaxError(
            traits.offset, f"in needs a list or host.traits after it, but this is {traits.value_type}"
        )
    item.require_type(ValueType.STRING, "in host.traits")
    return replace(_compile_elementwise(operator.contains, traits, item), offset=item.offset)


def _check_comparable(left: Term, right: Term) -> None:
    if ValueType.TRAITS in (left.value_type, right.value_type):
        raise ConditionSyntaxError(
            left.offset, "traits are tested with in, as in 'HW_CPU_X86_AVX2' in host.traits"
        )
    if left.value_type is not right.value_type:
        has_label_operand = any(term.source and term.source.name == "labels" for term in (left, right))
        hint = "; labels are strings" if has_label_operand else ""
        raise ConditionSyntaxError(
            left.offset, f"{left.value_type} cannot be compared with {right.value_type}{hint}"
        )


def _compile_string_equality(left: Term, right: Term) -> Term:
    if left.is_constant or (right.per_host and not left.per_host):
        left, right = replace(right, offset=left.offset), left
    if right.per_host:
        return _compile_elementwise(_is_same_string, left, right)
    if left.per_host:
        return apply_binary(
            ValueType.BOOLEAN, operator.eq, left, apply_unary(ValueType.STRING, _wrap_in_object_array, right)
        )
    if right.is_constant:
        return _add_equality_constraint(
            apply_binary(ValueType.BOOLEAN, operator.eq, left, right), left, frozenset([right.value])
        )
    return apply_binary(ValueType.BOOLEAN, _is_same_string, left, right)


def _is_same_string(left: str | None, right: str | None) -> bool:
    return left is not None and left == right


def _wrap_in_object_array(text: str | None) -> Any:
    """Prevent numpy's string conversion, which drops trailing NULs. None becomes NaN, to equal nothing."""
    return np.array(np.nan if text is None else text, dtype=object)


def _compile_constant_membership(item: Term, members: list[Term]) -> Term:
    if item.source == HOST_NAME:
        members = [_normalize_host_name(member) for member in members]
    values = frozenset(member.value for member in members if member.value == member.value)  # not NaN
    if not values:
        return build_constant_term(ValueType.BOOLEAN, item.offset, False)
    if item.per_host:
        return apply_unary(ValueType.BOOLEAN, _build_column_function(values.__contains__, bool), item)
    return _add_equality_constraint(apply_unary(ValueType.BOOLEAN, values.__contains__, item), item, values)


def _add_equality_constraint(predicate: Term, item: Term, values: frozenset[str]) -> Term:
    return predicate if item.source is None else replace(predicate, equalities={item.source: values})


def _normalize_host_name(term: Term) -> Term:
    def normalize_name(name: str | None) -> str | None:
        return name and normalize_host_name(name)

    if term.source == HOST_NAME:
        return term
    return apply_unary(
        ValueType.STRING,
        _build_column_function(normalize_name, object) if term.per_host else normalize_name,
        term,
    )


def _build_column_function(function: Callable[[Any], Any], dtype: type) -> Callable[[Any], Any]:
    return lambda column: np.fromiter(map(function, column.tolist()), dtype, len(column))


def _compile_elementwise(predicate: BinaryOperator, left: Term, right: Term) -> Term:
    if not (left.per_host or right.per_host):
        return apply_binary(ValueType.BOOLEAN, predicate, left, right)
    iter_left, iter_right = (np.ndarray.tolist if term.per_host else repeat for term in (left, right))
    return apply_binary(
        ValueType.BOOLEAN,
        lambda left_value, right_value: np.fromiter(
            map(predicate, iter_left(left_value), iter_right(right_value), strict=False), bool
        ),
        left,
        right,
    )
