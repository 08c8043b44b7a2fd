"""Compiled subexpressions. A missing number is NaN and a missing string is None."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from steelyard.engine.conditions.fields import Field, ValueType
from steelyard.engine.conditions.syntax import ConditionSyntaxError

FieldReader = Callable[[Field], Any]
BinaryOperator = Callable[[Any, Any], Any]


@dataclass(frozen=True, slots=True)
class Term:
    """`evaluate` returns a column only if `per_host`. A constant has `value`; a bare field has `source`."""

    value_type: ValueType
    offset: int
    evaluate: Callable[[FieldReader], Any]
    per_host: bool = False
    value: Any = None
    source: Field | None = None
    equalities: Mapping[Field, frozenset[str]] = field(default_factory=dict)

    @property
    def is_constant(self) -> bool:
        return self.value is not None

    def require_type(self, expected_type: ValueType, operation: str) -> None:
        if self.value_type is not expected_type:
            raise ConditionSyntaxError(
                self.offset, f"{operation} needs {expected_type}, but this is {self.value_type}"
            )


def build_constant_term(value_type: ValueType, offset: int, value: Any) -> Term:
    return Term(value_type, offset, lambda _: value, value=value)


def build_field_term(source: Field, value_type: ValueType, offset: int, *, per_host: bool) -> Term:
    if value_type is ValueType.NUMBER and source.owner == "request":
        nan = float("nan")
        return Term(
            value_type,
            offset,
            lambda read_field: nan if (value := read_field(source)) is None else float(value),
        )
    return Term(value_type, offset, lambda read_field: read_field(source), per_host, source=source)


def apply_unary(value_type: ValueType, function: Callable[[Any], Any], term: Term) -> Term:
    if term.is_constant:
        return build_constant_term(value_type, term.offset, function(term.value))
    evaluate_operand = term.evaluate
    return Term(
        value_type, term.offset, lambda read_field: function(evaluate_operand(read_field)), term.per_host
    )


def apply_binary(value_type: ValueType, function: BinaryOperator, left: Term, right: Term) -> Term:
    """Return the term `function(left, right)`. Each special case saves a call per evaluation."""
    evaluate_left, evaluate_right, value, source = left.evaluate, right.evaluate, right.value, left.source
    per_host = left.per_host or right.per_host
    if left.is_constant and right.is_constant:
        return build_constant_term(value_type, left.offset, function(left.value, value))
    if right.is_constant and source is not None:
        return Term(value_type, left.offset, lambda read_field: function(read_field(source), value), per_host)
    if right.is_constant:
        return Term(
            value_type, left.offset, lambda read_field: function(evaluate_left(read_field), value), per_host
        )
    return Term(
        value_type,
        left.offset,
        lambda read_field: function(evaluate_left(read_field), evaluate_right(read_field)),
        per_host,
    )
