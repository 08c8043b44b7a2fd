import re
from typing import Annotated

import typer
from typer import Option

from steelyard.cli.options import AmqpUrlOption, FleetOption, JsonOption, run_with_client
from steelyard.cli.output import format_count, print_json, print_line, print_table
from steelyard.cli.planning_options import (
    AddHostsOption,
    LikeOption,
    build_searches,
    load_snapshot,
    parse_purchase,
    show_progress,
)
from steelyard.cli.request_options import RequestFlags, with_request_flags
from steelyard.cli.views.plans import show_assumptions
from steelyard.messages.base import Result
from steelyard.messages.errors import InvalidRequest
from steelyard.planning.forecast import (
    Exhaustion,
    GrowthModel,
    build_compound_growth,
    build_history_growth,
    estimate_exhaustion,
)
from steelyard.planning.workloads.history import fetch_history

app = typer.Typer()

_PERIOD_DAYS = {"day": 1, "week": 7, "month": 365.25 / 12, "quarter": 365.25 / 4, "year": 365.25}


class Forecast(Result):
    """`with_added_hosts` is in the order of `flavors`, or None without --add-hosts."""

    growth: str
    horizon_days: int
    flavors: list[Exhaustion]
    with_added_hosts: list[Exhaustion] | None
    assumptions: dict[str, list[str]]


@app.command("forecast")
@with_request_flags
def show_forecast(
    request: RequestFlags,
    growth: Annotated[
        str | None, Option(metavar="RATE", help="Growth in usage, such as 3%/month or 40%/year.")
    ] = None,
    history: Annotated[
        bool, Option("--history", help="Take the growth from the live fleet's history.")
    ] = False,
    months: Annotated[int, Option(metavar="N", min=1, max=120, help="The horizon.")] = 36,
    add_hosts: AddHostsOption = None,
    like: LikeOption = None,
    fleet: FleetOption = None,
    amqp_url: AmqpUrlOption = None,
    as_json: JsonOption = False,
) -> None:
    """Forecast when each flavor, or one size, stops fitting in each zone. It changes nothing.

    Examples:
      steelyard forecast --growth 3%/month --fleet fleet.yaml
      steelyard forecast --history --add-hosts 10 --like cmp-a01
    """
    if history == (growth is not None):
        raise InvalidRequest("give either --growth RATE or --history")
    if history and fleet:
        raise InvalidRequest("--history needs a live fleet: a fleet file has no history")
    purchase, model = parse_purchase(add_hosts, like), None if growth is None else _parse_growth(growth)
    horizon_days = round(months * _PERIOD_DAYS["month"])
    with show_progress("Forecasting") as on_progress:
        decisions = run_with_client(fetch_history, None, amqp_url) if history else []
        snapshot = load_snapshot(fleet, amqp_url)
        searches = build_searches(request, {flavor.name: flavor for flavor in snapshot.view.config.flavors})
        model, snapshots = model or build_history_growth(decisions, snapshot), [snapshot]
        if purchase:
            snapshots.append(snapshot.copy_fleet(seed=0))
            snapshots[1].add_hosts(*purchase)
        results = [
            estimate_exhaustion(item, searches, request.zone, model, horizon_days, on_progress)
            for item in snapshots
        ]
    assumptions = {
        name: snapshot.list_assumptions(search["resources"], [name]) for name, search in searches.items()
    }
    forecast = Forecast(
        model.description, horizon_days, results[0], results[1] if purchase else None, assumptions
    )
    if as_json:
        print_json(forecast)
    else:
        _print_forecast(forecast, purchase)


def _parse_growth(text: str) -> GrowthModel:
    match = re.fullmatch(rf"\+?(\d{{1,4}}(?:[.,]\d+)?) ?(%?)(?:/({'|'.join(_PERIOD_DAYS)}))?", text.lower())
    percent = float(match[1].replace(",", ".")) if match else 0
    # Without a percent sign, 0.05 could mean 5% or 0.05%.
    if match is None or not percent or (percent < 1 and not match[2]):
        raise InvalidRequest(f"--growth: expected a positive rate such as 3%/month or 40%/year, got {text!r}")
    period = match[3] or "month"
    return build_compound_growth(percent / 100, _PERIOD_DAYS[period], f"{percent:g}% a {period}")


def _print_forecast(forecast: Forecast, purchase: tuple[int, str] | None) -> None:
    rows = [
        (
            result.flavor + "*" * bool(forecast.assumptions[result.flavor]),
            result.zone,
            result.count,
            _format_date(result),
            result.limited_by,
            _format_date(forecast.with_added_hosts[index]) if forecast.with_added_hosts else None,
        )
        for index, result in enumerate(forecast.flavors)
    ]
    purchase_header = f"WITH {format_count(purchase[0], 'MORE HOST').upper()}" if purchase else ""
    print_table(
        ["FLAVOR", "ZONE", "FIT NOW", "RUNS OUT", "LIMITED BY", purchase_header], rows, hide_empty=True
    )
    print_line()
    show_assumptions(list(dict.fromkeys(text for texts in forecast.assumptions.values() for text in texts)))
    if first := min(
        (item for item in forecast.flavors if item.days), key=lambda item: item.days or 0, default=None
    ):
        location = f" in {first.zone}" if first.zone else ""
        verdict = f"{first.flavor} runs out first{location}, in {format_count(first.days or 0, 'day')}"
    else:
        verdict = f"nothing that fits now runs out within {forecast.horizon_days:,} days"
    print_line(f"At {forecast.growth}, {verdict}.", bold=True)


def _format_date(result: Exhaustion) -> str:
    return "already" if result.days == 0 else result.date or "beyond the horizon"
