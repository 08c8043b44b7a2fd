import asyncio
from typing import Annotated

import typer

from steelyard.cli.commands.worker import RedisPrefixOption, RedisUrlOption
from steelyard.cli.options import AmqpUrlOption, JsonOption
from steelyard.cli.output import print_json, print_line
from steelyard.doctor.finding import Finding
from steelyard.messages.errors import InvalidRequest
lazy from steelyard.doctor.broker import check_broker
lazy from steelyard.doctor.store import check_store
lazy from steelyard.util import logs

app = typer.Typer()

_LEVEL_COLORS = {"ok": None, "warning": "yellow", "problem": "red"}


@app.command("doctor")
def run_diagnostics(
    repair: Annotated[bool, typer.Option("--mend", help="Rebuild wrong counters from the records.")] = False,
    reset_replicas: Annotated[
        bool, typer.Option("--reset-replicas", help="Stop waiting for Redis replicas that are offline.")
    ] = False,
    amqp_url: AmqpUrlOption = None,
    redis_url: RedisUrlOption = None,
    redis_prefix: RedisPrefixOption = "steelyard",
    as_json: JsonOption = False,
) -> None:
    """Check the servers and the fleet, and suggest repairs. Exits with 1 on a problem.

    It is safe on a fleet under load.

    Examples:
      steelyard doctor
      steelyard doctor --mend --redis-url redis://localhost/
    """

    if not (amqp_url or redis_url):
        raise InvalidRequest(
            "nothing to check: set STEELYARD_AMQP_URL and STEELYARD_REDIS_URL, or their flags"
        )
    logs.configure_logging()

    async def collect_findings() -> list[Finding]:
        checks = (
            check_broker(amqp_url),
            check_store(redis_url, redis_prefix, repair=repair, reset_replicas=reset_replicas),
        )
        return [finding for check in checks async for finding in check]

    findings = asyncio.run(collect_findings())
    if as_json:
        print_json({"findings": findings})
    else:
        _show_findings(findings)
    if any(finding.level == "problem" for finding in findings):
        raise typer.Exit(1)


def _show_findings(findings: list[Finding]) -> None:
    column_width = max(len(finding.check) for finding in findings)
    for finding in findings:
        print_line(
            f"{finding.level:7}  {finding.check:{column_width}}  {finding.detail}",
            color=_LEVEL_COLORS[finding.level],
        )
        if finding.remedy:
            print_line(f"{'':7}  {'':{column_width}}  {finding.remedy}")
