"""Plays a case, as README.md describes it, through any client."""

import json
from collections import Counter
from pathlib import Path

import pytest

import steelyard


def load_cases(excluded_stem=None):
    files = [file for file in sorted(Path(__file__).parent.glob("*.jsonl")) if file.stem != excluded_stem]
    cases = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    return [pytest.param(case, id=case["id"]) for case in cases]


async def run_case(client, case, sleep):
    await client.call("set_config", {"config": case.get("config", {})})
    for host in case.get("hosts", ()):
        await client.call("report_host", host)
    for step_number, step in enumerate(case["steps"], 1):
        try:
            await (sleep(step["sleep"]) if "sleep" in step else _run_step(client, **step))
        except (AssertionError, steelyard.Error, pytest.fail.Exception) as error:
            error.add_note(f"{case['about']}\nstep {step_number}: {step}")
            raise


async def _run_step(client, call, params=None, repeat=1, expect=None):
    expect = dict(expect or {})
    if "error" not in expect:
        results = [await client.call(call, params) for _ in range(repeat)]
        for key, expected in expect.items():
            assert _matches_expectation(key, expected, results), f"{key} does not hold: {results[:3]}"
        return
    for _ in range(repeat):
        with pytest.raises(steelyard.Error) as exc_info:
            await client.call(call, params)
        assert exc_info.value.type == expect["error"], exc_info.value
        for word in expect.get("mentions", ()):
            assert word.lower() in str(exc_info.value).lower(), exc_info.value


def _matches_expectation(key, expected, results):
    if key in ("counts", "seen"):
        host_counts = Counter(selection["host"] for result in results for selection in result["selections"])
        return host_counts == expected if key == "counts" else set(host_counts) == set(expected)
    return all(_MATCHERS[key](result, expected) for result in results)


def _matches_subset(actual, expected):
    """An empty expected object matches only an empty one; any other allows more keys."""
    if isinstance(expected, dict) and expected:
        return isinstance(actual, dict) and all(
            key in actual and _matches_subset(actual[key], expected[key]) for key in expected
        )
    if isinstance(expected, list):
        return (
            isinstance(actual, list)
            and len(actual) == len(expected)
            and all(map(_matches_subset, actual, expected, strict=False))
        )
    if {type(actual), type(expected)} <= {int, float}:
        return actual == pytest.approx(expected, rel=1e-13, abs=1e-6)
    return type(actual) is type(expected) and actual == expected


def _matches_hosts(result, expected):
    return all(
        selection["host"] in names for selection, names in zip(result["selections"], expected, strict=True)
    )


def _matches_weights(result, expected):
    actual = {ranked_host["host"]: ranked_host["weight"] for ranked_host in result["ranked"]}
    is_sorted = _matches_subset(list(actual.values()), sorted(actual.values(), reverse=True))
    return is_sorted and actual.keys() == expected.keys() and _matches_subset(actual, expected)


def _build_usage_matcher(field, key):
    return lambda result, expected: (
        {usage[key] for usage in result["selections"][0][field]} in map(set, expected)
    )


_MATCHERS = {
    "result": _matches_subset,
    "hosts": _matches_hosts,
    "weights": _matches_weights,
    "valid": lambda result, expected: sorted(one["host"] for one in result["ranked"]) == sorted(expected),
    "devices": _build_usage_matcher("devices", "id"),
    "pools": _build_usage_matcher("pools", "name"),
}
