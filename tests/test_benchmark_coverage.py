"""The benchmark of every method and command stays complete, and its calls stay valid."""

import asyncio

from steelyard.cli import COMMANDS
from steelyard.client.embedded import EmbeddedClient
from steelyard.messages.admin import SetConfig
from steelyard.messages.methods import METHODS
from tests.benchmarks import api_calls, api_commands, api_fleet, workload


def test_every_method_has_a_scenario():
    scenarios = api_calls.build_scenarios(api_fleet.generate_reports(100))
    # It is valid only after a total data loss.
    assert METHODS.keys() - {scenario.method for scenario in scenarios.values()} == {"start_afresh"}


def test_every_command_that_exits_on_a_healthy_fleet_is_timed():
    untimed_commands = COMMANDS.keys() - {command.split()[0] for command in api_commands.COMMANDS}
    assert untimed_commands == {"demo", "import", "start-afresh", "worker", "agent", "nova-scheduler"}


def test_scenarios_succeed_with_the_minimum_of_calls(monkeypatch):
    monkeypatch.setattr(api_calls, "_DURATION_PER_SCENARIO_S", 0)
    reports = api_fleet.generate_reports(100)
    service = workload.build_in_memory_service(reports)
    service.call_method("set_config", SetConfig(api_fleet.CONFIG))
    timings = asyncio.run(api_calls.time_calls(EmbeddedClient(service), reports))
    assert timings.keys() > api_calls.build_scenarios(reports).keys()
