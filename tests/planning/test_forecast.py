import math

import pytest

from tests.planning.fleets import make_host, make_instance

FLAVORS = [{"name": "small", "resources": {"VCPU": 1}}, {"name": "large", "resources": {"VCPU": 30}}]


@pytest.fixture
def runner(fleet_cli_factory):
    return fleet_cli_factory(
        make_host("a", 100, *(make_instance(f"a{n}", 1) for n in range(50)), zone="east"),
        make_host("b", 100, *(make_instance(f"b{n}", 1) for n in range(80)), zone="west"),
        flavors=FLAVORS,
    )


def get_days(results):
    return {(item["flavor"], item["zone"]): item["days"] for item in results}


def compute_days(final_count, initial_count):
    return pytest.approx(math.log(final_count / initial_count) / math.log(1.01), rel=0.03, abs=1)


def test_dates_follow_compound_growth(runner):
    assert get_days(runner.run_json("forecast", "--growth", "1%/day")["flavors"]) == {
        ("small", "east"): compute_days(100, 50),
        ("small", "west"): compute_days(100, 80),
        ("large", "east"): compute_days(71, 50),
        ("large", "west"): 0,
    }


def test_added_hosts_delay_exhaustion_in_their_zone_only(runner):
    forecast = runner.run_json(
        "forecast", "--growth", "1%/day", "--flavor", "small", "--add-hosts", 2, "--like", "b"
    )
    assert get_days(forecast["with_added_hosts"]) == {
        ("small", "east"): compute_days(100, 50),
        ("small", "west"): compute_days(300, 80),
    }


def test_horizon_limits_the_forecast(runner):
    output = runner("forecast", "--growth", "1%/year", "--vcpu", 1, "--zone", "east").stdout
    assert "beyond the horizon" in output
    assert output.endswith("At 1% a year, nothing that fits now runs out within 1,096 days.\n")


def test_unlisted_usage_grows_too(fleet_cli_factory):
    runner = fleet_cli_factory({"name": "a", "inventory": {"VCPU": {"total": 800, "used": 400}}})
    (result,) = runner.run_json("forecast", "--growth", "1%/day", "--vcpu", 4)["flavors"]
    assert (result["zone"], result["days"], result["limited_by"]) == (None, compute_days(800, 400), "VCPU")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "either --growth RATE or --history"),
        (["--history"], "needs a live fleet"),
        (["--growth", "0.05"], "such as 3%/month"),
        (["--growth", "5%", "--like", "a"], "must be given together"),
        (["--growth", "5%", "--zone", "north"], "no host is in zone 'north'"),
    ],
)
def test_invalid_options_are_rejected(runner, arguments, message):
    assert message in runner.run_expecting_error("forecast", *arguments)
