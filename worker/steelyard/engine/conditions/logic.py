"""Compiles `!`, `&&` and `||` for bools and masks."""

import operator
from functools import partial
from typing import Any

from steelyard.engine.conditions.fields import Field, ValueType
from steelyard.engine.conditions.terms import FieldReader, Term, apply_unary, build_constant_term


def compile_negation(term: Term) -> Term:
    term.require_type(ValueType.BOOLEAN, "!")
    # Unlike `not` and `~`, xor is correct for both a bool and an array.
    return apply_unary(ValueType.BOOLEAN, partial(operator.xor, True), term)


def compile_logical_chain(symbol: str, terms: list[Term]) -> Term:
    """Join `terms` with `symbol`. Scalar terms run first: they are cheap and may short-circuit."""
    for term in terms:
        term.require_type(ValueType.BOOLEAN, symbol)
    offset, short_circuit_value = terms[0].offset, symbol == "||"
    if any(term.value is short_circuit_value for term in terms):
        return build_constant_term(ValueType.BOOLEAN, offset, short_circuit_value)
    terms = [term for term in terms if not term.is_constant]
    if len(terms) <= 1:
        return terms[0] if terms else build_constant_term(ValueType.BOOLEAN, offset, not short_circuit_value)
    scalar_evaluators = [term.evaluate for term in terms if not term.per_host]
    column_evaluators = [term.evaluate for term in terms if term.per_host]
    merge_results = operator.or_ if short_circuit_value else operator.and_

    def evaluate_chain(read_field: FieldReader) -> Any:
        for evaluate_scalar in scalar_evaluators:
            if evaluate_scalar(read_field) is short_circuit_value:
                return short_circuit_value
        result = None
        for evaluate_column in column_evaluators:
            result = (
                evaluate_column(read_field)
                if result is None
                else merge_results(result, evaluate_column(read_field))
            )
        return not short_circuit_value if result is None else result

    equalities = _merge_common_equalities(terms) if short_circuit_value else _merge_all_equalities(terms)
    return Term(ValueType.BOOLEAN, offset, evaluate_chain, bool(column_evaluators), equalities=equalities)


def _merge_all_equalities(terms: list[Term]) -> dict[Field, frozenset[str]]:
    equalities: dict[Field, frozenset[str]] = {}
    for term in terms:
        for field, values in term.equalities.items():
            equalities[field] = equalities.get(field, values) & values
    return equalities


def _merge_common_equalities(terms: list[Term]) -> dict[Field, frozenset[str]]:
    return {
        field: values.union(*(term.equalities[field] for term in terms))
        for field, values in terms[0].equalities.items()
        if all(field in term.equalities for term in terms)
    }
