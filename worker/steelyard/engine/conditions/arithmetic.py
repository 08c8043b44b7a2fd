"""Compiles sums and products. Division by zero yields NaN, which represents a missing number."""

import operator
from math import nan
from typing import Any

from steelyard.engine.conditions.fields import ValueType
from steelyard.engine.conditions.terms import BinaryOperator, FieldReader, Term, apply_binary

_OPERATORS: dict[str, BinaryOperator] = {"+": operator.add, "-": operator.sub, "*": operator.mul}


def compile_arithmetic(first_term: Term, steps: list[tuple[str, Term]]) -> Term:
    """Apply each (operator, operand) of `steps` to `first_term` iteratively, which bounds the stack depth."""
    first_term.require_type(ValueType.NUMBER, steps[0][0])
    remaining_steps: list[tuple[BinaryOperator, Term]] = []
    for symbol, term in steps:
        term.require_type(ValueType.NUMBER, symbol)
        function = _OPERATORS.get(symbol, _divide_by_column if term.per_host else _divide_by_scalar)
        if first_term.is_constant and not remaining_steps:
            first_term = apply_binary(ValueType.NUMBER, function, first_term, term)
        else:
            remaining_steps.append((function, term))
    if not remaining_steps:
        return first_term
    evaluate_first, chain = (
        first_term.evaluate,
        [(function, term.evaluate) for function, term in remaining_steps],
    )

    def evaluate_chain(read_field: FieldReader) -> Any:
        total = evaluate_first(read_field)
        for function, evaluate_operand in chain:
            total = function(total, evaluate_operand(read_field))
        return total

    return Term(
        ValueType.NUMBER,
        first_term.offset,
        evaluate_chain,
        first_term.per_host or any(term.per_host for _, term in remaining_steps),
    )


def _divide_by_scalar(dividend: Any, divisor: float) -> Any:
    return dividend / (divisor or nan)


def _divide_by_column(dividend: Any, divisor: Any) -> Any:
    quotient = dividend / divisor
    quotient[divisor == 0] = nan
    return quotient
