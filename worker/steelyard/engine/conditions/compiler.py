"""Type-checks a condition's syntax tree and compiles it to a closure."""

import math
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steelyard.engine.conditions.arithmetic import compile_arithmetic
from steelyard.engine.conditions.comparisons import (
    compile_comparison,
    compile_list_membership,
    compile_trait_membership,
)
from steelyard.engine.conditions.fields import Field, ValueType, find_field
from steelyard.engine.conditions.logic import compile_logical_chain, compile_negation
from steelyard.engine.conditions.syntax import ConditionSyntaxError, parse_tree
from steelyard.engine.conditions.terms import (
    FieldReader,
    Term,
    apply_unary,
    build_constant_term,
    build_field_term,
)
from steelyard.messages.errors import InvalidRequest

MAX_LENGTH = 16_384
MAX_DEPTH = 50


@dataclass(frozen=True, slots=True)
class Condition:
    """`evaluate(read_field)` returns a mask, or a bool if the result is the same for all hosts.

    `read_field` returns a request field as a number, a string or None, and a host field as a column: numbers
    as float64 with NaN for missing, strings as objects with None for missing (names casefolded), traits as
    frozensets. The condition is false unless each request field in `equalities` has one of those values.

    `evaluate_scalar(read_field)` reads the fields of one host as scalars, which avoids numpy's overhead.
    """

    evaluate: Callable[[FieldReader], bool | NDArray[np.bool_]]
    evaluate_scalar: Callable[[FieldReader], bool]
    fields: frozenset[Field]
    equalities: dict[Field, frozenset[str]]


def parse_condition(text: str, *, with_host: bool) -> Condition:
    """Compile `text`, or raise InvalidRequest. Without `with_host` it may read only the request."""
    if len(text) > MAX_LENGTH:
        raise InvalidRequest(f"a condition may have at most {MAX_LENGTH} characters")
    compiler = _Compiler(with_host, is_vectorized=True)
    try:
        term = compiler.compile_node(tree := parse_tree(text), 0)
        term.require_type(ValueType.BOOLEAN, "a condition")
    except ConditionSyntaxError as error:
        location = (
            f"at {text[error.offset :][:40]!r}" if error.offset < len(text) else f"after {text[-40:]!r}"
        )
        raise InvalidRequest(f"column {error.offset + 1}, {location}: {error}") from None
    evaluate = np.errstate(all="ignore")(term.evaluate) if compiler.has_column_arithmetic else term.evaluate
    scalar_term = _Compiler(with_host, is_vectorized=False).compile_node(tree, 0) if term.per_host else term
    return Condition(evaluate, scalar_term.evaluate, frozenset(compiler.fields), dict(term.equalities))


class _Compiler:
    def __init__(self, with_host: bool, *, is_vectorized: bool) -> None:
        self.with_host, self.is_vectorized = with_host, is_vectorized
        self.fields: set[Field] = set()
        self.has_column_arithmetic = False

    def compile_node(self, node: Any, depth: int) -> Term:
        children, depth = node.children, depth + 1
        if depth > MAX_DEPTH:
            raise ConditionSyntaxError(_get_start_offset(node), f"nested more than {MAX_DEPTH} levels deep")
        match node.data:
            case "either" | "both":
                return compile_logical_chain(
                    str(children[1]), [self.compile_node(child, depth) for child in children[::2]]
                )
            case "sum" | "product":
                first_term, *remaining_terms = (self.compile_node(child, depth) for child in children[::2])
                term = compile_arithmetic(
                    first_term, list(zip(map(str, children[1::2]), remaining_terms, strict=True))
                )
                self.has_column_arithmetic |= term.per_host
                return term
            case "comparison":
                return self._compile_comparison_node(
                    self.compile_node(children[0], depth), str(children[1]), children[2], depth
                )
            case "unary":
                return replace(
                    _compile_unary(children[0], self.compile_node(children[1], depth)),
                    offset=children[0].start_pos,
                )
            case "field":
                return self._compile_field(
                    children[0], _unquote_string(children[2]) if children[1:] else None
                )
            case _:
                return _compile_literal(node.data, children[0])

    def _compile_comparison_node(self, left: Term, symbol: str, right: Any, depth: int) -> Term:
        if symbol != "in":
            return compile_comparison(symbol, left, self.compile_node(right, depth))
        if right.data == "list":
            return compile_list_membership(
                left, [self.compile_node(member, depth) for member in right.children[1:]]
            )
        return compile_trait_membership(left, self.compile_node(right, depth))

    def _compile_field(self, path: Any, subscript: str | None) -> Term:
        field, value_type = find_field(str(path), subscript, path.start_pos, with_host=self.with_host)
        self.fields.add(field)
        return build_field_term(
            field, value_type, path.start_pos, per_host=self.is_vectorized and field.owner == "host"
        )


def _compile_unary(symbol: str, term: Term) -> Term:
    if symbol == "!":
        return compile_negation(term)
    term.require_type(ValueType.NUMBER, "-")
    return apply_unary(ValueType.NUMBER, operator.neg, term)


def _compile_literal(rule: str, token: Any) -> Term:
    if rule == "list":
        raise ConditionSyntaxError(token.start_pos, "a list can only follow in")
    if rule == "string":
        return build_constant_term(ValueType.STRING, token.start_pos, _unquote_string(token))
    if rule == "truth":
        return build_constant_term(ValueType.BOOLEAN, token.start_pos, token == "true")
    if math.isinf(number := float(token)):
        raise ConditionSyntaxError(token.start_pos, "the number is too large")
    return build_constant_term(ValueType.NUMBER, token.start_pos, number)


def _unquote_string(token: str) -> str:
    return re.sub(r"\\(.)", r"\1", token[1:-1])


def _get_start_offset(node: Any) -> int:
    while not isinstance(node, str):
        node = node.children[0]
    return int(node.start_pos)  # type: ignore[attr-defined]
