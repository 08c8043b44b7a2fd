import numpy as np
import pytest

from steelyard.engine.conditions import Field, parse_condition
from steelyard.messages.errors import InvalidRequest

PROJECT, ZONE = Field("request", "project"), Field("request", "zone")
VALUES = {
    Field("host", "name"): np.array(["cmp-a", "cmp-b", "strasse"], dtype=object),
    Field("host", "zone"): np.array(["az1", "AZ1", None], dtype=object),
    Field("host", "cpu_count"): np.array([4.0, 8.0, 12.0]),
    Field("host", "instance_count"): np.array([0.0, 1.0, 2.0]),
    Field("host", "metrics", "cpu.percent"): np.array([0.2, 0.9, np.nan]),
    Field("host", "labels", "twin"): np.array(["CMP-A", "it's", None], dtype=object),
    Field("host", "traits"): np.array([frozenset({"AVX"}), frozenset(), frozenset({"SSD"})], dtype=object),
    PROJECT: "a",
    Field("request", "cpu_count"): 2,
    Field("request", "labels", "near"): "CMP-B",
}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("host.cpu_count == 2 + 2 * 3", "010"),
        ("host.cpu_count == (2 + 2) * 3", "001"),
        ("host.cpu_count == 12 - 6 - 2", "100"),
        ("host.cpu_count == 48 / 6 / 2", "100"),
        ("host.cpu_count / 8 == .5", "100"),
        ("-host.cpu_count < -1e1", "001"),
        ("host.cpu_count + 4 in [8, 16]", "101"),
        ("host.cpu_count in [1, 2, 3, 4, 5, 6, 7, 9, 10, 11, request.cpu_count * 4]", "110"),
        ("host.cpu_count in []", "000"),
        ("host.cpu_count > 4 == host.instance_count < 2", "010"),
        ("host.name == 'cmp-a' || host.name == 'cmp-b' && false", "100"),
        ("!true || host.name == 'cmp-b'", "010"),
        ("host.name == 'Straße'", "001"),
        ("host.name in ['x', 'CMP-A', request.labels.near]", "110"),
        ("host.labels.twin == host.name", "100"),
        ("host.zone == 'AZ1'", "010"),
        ("host.zone == 'az1\0'", "000"),
        ("host.zone != 'az1'", "011"),
        ("host.zone >= 'A'", "110"),
        ("host.zone == request.zone", "000"),
        ("host.zone != request.zone", "111"),
        ("host.zone == host.labels.twin", "000"),
        ("request.zone == request.labels.absent", "000"),
        ("request.disk_gb + 1 >= 0", "000"),
        ("host.metrics['cpu.percent'] < 0.5", "100"),
        ("host.metrics.cpu.percent != 0.2", "011"),
        ("8 / host.instance_count > 1", "011"),
        ("8 / host.instance_count != 8", "101"),
        ("host.cpu_count / 0 <= 1 / 0", "000"),
        ("host.cpu_count * 1e308 > 1", "111"),
        ("'AVX' in host.traits", "100"),
        ("!(request.zone in host.traits)", "111"),
        (r"host.labels.twin == 'it\'s'", "010"),
        ('host.labels["twin"] == "it\'s"', "010"),
        (" || ".join(f"host.cpu_count=={n}" for n in range(10, 210)), "001"),
        ("host.cpu_count" + "+1" * 2000 + " == 2004", "100"),
        ("(" * 2000 + "true" + ")" * 2000, "111"),
    ],
    ids=lambda value: value[:50].replace("\0", ""),
)
@pytest.mark.filterwarnings("error")
def test_condition_matches_expected_hosts(text, expected):
    result = parse_condition(text, with_host=True).evaluate(VALUES.get)
    assert np.broadcast_to(result, 3).tolist() == [digit == "1" for digit in expected]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "column 1, after '': the condition ends too early"),
        ("host.cpu_count <", "column 17, after 'host.cpu_count <': the condition ends too early"),
        ("host.name = 'a'", "column 11, at \"= 'a'\": unexpected '=': write == to compare"),
        ("host.name == 'a", "the string is not closed"),
        ("true and true", "write &&"),
        ("len(host.name) > 1", "there are no functions"),
        ("false && host.free_cpus < 1", "unknown field host.free_cpus; did you mean host.free_cpu_count?"),
        ("host.zone == az1", "text needs quotes"),
        ("host.labels == 'a'", "host.labels needs one key"),
        ("host.zone.x == 'a'", "has no keys"),
        ("true && host.labels.gen > 1", "column 9, at 'host.labels.gen > 1': a string cannot be compared"),
        ("host.zone in ['a', 1]", "a string cannot be compared with a number"),
        ("'a' in host.zone", "in needs a list or host.traits"),
        ("1 in host.traits", "needs a string"),
        ("true in [true]", "in needs a number or a string"),
        ("host.traits == 'A'", "traits are tested with in"),
        ("[1] == [1]", "a list can only follow in"),
        ("1 < 2 < 3", "true or false cannot be compared with a number"),
        ("true < false", "needs numbers or strings"),
        ("host.zone + 'a' == 'b'", "+ needs a number"),
        ("!host.cpu_count == 1", "! needs true or false"),
        ("host.cpu_count", "a condition needs true or false"),
        ("1e999 > 1", "too large"),
        ("!" * 4000 + "true", "nested more than 50 levels deep"),
        ("true" + "==true" * 600, "nested more than 50 levels deep"),
        ("true" + " " * 20_000, "at most 16384 characters"),
    ],
    ids=lambda value: value[:40],
)
def test_invalid_condition_reports_error_message(text, message):
    with pytest.raises(InvalidRequest) as exc_info:
        parse_condition(text, with_host=True)
    assert message in str(exc_info.value)


def test_a_policy_cannot_read_the_host():
    with pytest.raises(InvalidRequest, match="a policy reads only request fields"):
        parse_condition("host.zone == 'a'", with_host=False)


def test_a_condition_lists_its_fields():
    condition = parse_condition("host.labels['a/b'] == request.project", with_host=True)
    assert condition.fields == {Field("host", "labels", "a/b"), PROJECT}


@pytest.mark.parametrize(
    ("text", "equalities"),
    [
        ("'a' == request.project && request.count > 1", {PROJECT: {"a"}}),
        ("request.project in ['a', 'b'] && (request.zone == 'z')", {PROJECT: {"a", "b"}, ZONE: {"z"}}),
        ("request.project in ['a', 'b'] && request.project in ['b', 'c']", {PROJECT: {"b"}}),
        ("request.project == 'a' || request.project == 'b'", {PROJECT: {"a", "b"}}),
        ("request.project == 'a' || request.zone == 'z'", {}),
        ("request.project in ['a', request.zone]", {}),
        ("request.project != 'a'", {}),
        ("!(request.project == 'a')", {}),
        ("(request.project == 'a') == false", {}),
        ("request.count in [1, 2]", {}),
    ],
)
def test_equalities_list_required_request_values(text, equalities):
    assert parse_condition(text, with_host=False).equalities == equalities
