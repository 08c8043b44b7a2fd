"""Random conditions, compared with a plain evaluator that looks at one host at a time."""

import math
import operator

import numpy as np
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from steelyard.engine.conditions import Field, parse_condition
from steelyard.messages.errors import InvalidRequest

STRINGS = ["a", "A", "b", ""]
NUMBERS = [0.0, 1.0, 2.0, 0.5, 1e308]
STRING_FIELDS = ["host.name", "host.zone", "host.rack", "request.project", "request.zone"]
NUMBER_FIELDS = ["host.cpu_count", "host.io_ops", "request.count", "request.disk_gb"]
COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "==": operator.eq}
ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
PRECEDENCE = {"||": 1, "&&": 2, "==": 3, "!=": 3, "+": 5, "-": 5, "*": 6, "/": 6}


def generate_string_node(rng, depth):
    return rng.choice([("field", rng.choice(STRING_FIELDS)), ("literal", rng.choice(STRINGS))])


def generate_number_node(rng, depth):
    if depth > 0 and rng.random() < 0.5:
        return (
            rng.choice(list(ARITHMETIC)),
            generate_number_node(rng, depth - 1),
            generate_number_node(rng, depth - 1),
        )
    return rng.choice([("field", rng.choice(NUMBER_FIELDS)), ("literal", rng.choice(NUMBERS))])


def generate_boolean_node(rng, depth):
    generate_operand = rng.choice([generate_string_node, generate_number_node])
    match rng.randrange(10 if depth else 5):
        case 0:
            return rng.choice(
                [("literal", True), ("literal", False), ("traits", generate_string_node(rng, 0))]
            )
        case 1:
            return (
                "in",
                generate_operand(rng, 1),
                [generate_operand(rng, 0) for _ in range(rng.choice([0, 1, 2, 20]))],
            )
        case 2 | 3 | 4:
            return (
                rng.choice([*COMPARISONS, "==", "==", "!="]),
                generate_operand(rng, 2),
                generate_operand(rng, 2),
            )
        case 5:
            return ("!", generate_boolean_node(rng, depth - 1))
    return (
        rng.choice(["&&", "||"] * 3 + ["==", "!="]),
        generate_boolean_node(rng, depth - 1),
        generate_boolean_node(rng, depth - 1),
    )


def format_node(node, parent_precedence=0):
    """The text, with only the parentheses that C's precedence needs."""
    precedence = PRECEDENCE.get(node[0], 4)
    match node:
        case ("field", name):
            return name
        case ("literal", value):
            return str(value).lower() if isinstance(value, bool) else repr(value)
        case ("!", inner):
            return "!" + format_node(inner, 7)
        case ("traits", item):
            text = f"{format_node(item)} in host.traits"
        case ("in", item, members):
            text = f"{format_node(item, precedence)} in [{', '.join(map(format_node, members))}]"
        case (symbol, left, right):
            text = f"{format_node(left, precedence)} {symbol} {format_node(right, precedence + 1)}"
    return f"({text})" if precedence < parent_precedence else text


def evaluate_reference(node, values):
    match node:
        case ("field", name):
            return values[name]
        case ("literal", value):
            return value
        case ("!", inner):
            return not evaluate_reference(inner, values)
        case ("traits", item):
            return evaluate_reference(item, values) in values["host.traits"]
        case ("in", item, members):
            return any(evaluate_reference(("==", item, member), values) for member in members)
        case ("!=", left, right):
            return not evaluate_reference(("==", left, right), values)
    symbol, left, right = node[0], evaluate_reference(node[1], values), evaluate_reference(node[2], values)
    if symbol in ("&&", "||"):
        return (left and right) if symbol == "&&" else (left or right)
    if symbol in ARITHMETIC:
        is_missing = left is None or right is None or (symbol == "/" and right == 0)
        return None if is_missing else ARITHMETIC[symbol](left, right)
    if left is None or right is None:
        return False
    if ("field", "host.name") in node:
        left, right = left.casefold(), right.casefold()
    return COMPARISONS[symbol](left, right)


def generate_field_values(rng, owner):
    values = {name: rng.choice([None, *STRINGS]) for name in STRING_FIELDS}
    values |= {name: rng.choice([None, *NUMBERS]) for name in NUMBER_FIELDS}
    values |= {"host.name": rng.choice("ab"), "host.traits": frozenset(rng.sample(STRINGS, 2))}
    return {name: value for name, value in values.items() if name.startswith(owner)}


@seed(1)
@settings(max_examples=100, deadline=None, database=None)
@given(st.randoms(use_true_random=True))
@pytest.mark.filterwarnings("error")
def test_vectorized_and_scalar_evaluation_match_reference(rng):
    hosts, request = (
        [generate_field_values(rng, "host") for _ in range(6)],
        generate_field_values(rng, "request"),
    )

    def read_field(field):
        name = f"{field.owner}.{field.name}"
        if field.owner == "request":
            return request[name]
        if name in NUMBER_FIELDS:
            return np.array([math.nan if host[name] is None else host[name] for host in hosts])
        return np.array([host[name] for host in hosts], dtype=object)

    for node in [generate_boolean_node(rng, 3) for _ in range(15)]:
        condition = parse_condition(format_node(node), with_host=True)
        result = condition.evaluate(read_field)
        expected = [evaluate_reference(node, host | request) for host in hosts]
        assert type(result) is bool or result.dtype == bool
        assert np.broadcast_to(result, len(hosts)).tolist() == expected, format_node(node)
        for row, expected_value in enumerate(expected):
            values = {
                condition_field: read_field(condition_field).item(row)
                if condition_field.owner == "host"
                else read_field(condition_field)
                for condition_field in condition.fields
            }
            assert condition.evaluate_scalar(values.__getitem__) is expected_value, format_node(node)
        if any(expected):
            assert all(read_field(field) in values for field, values in condition.equalities.items())


TOKENS = [*"()[],.!'\"\\-+*/<=", "||", "&&", "==", " in ", "true", "1", "'a'", "request.count", "é", " "]


@seed(1)
@settings(max_examples=400, deadline=None, database=None)
@given(st.text(max_size=20) | st.lists(st.sampled_from(TOKENS), max_size=10).map("".join))
def test_arbitrary_text_parses_or_is_rejected_with_column_number(text):
    try:
        condition = parse_condition(text, with_host=False)
    except InvalidRequest as error:
        assert str(error).startswith("column ")
    else:
        assert type(condition.evaluate({Field("request", "count"): 1}.get)) is bool
