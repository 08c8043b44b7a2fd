import json
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from steelyard.cli import app

SMALL_FLEET = Path(__file__).parents[2] / "examples/rules/small-fleet.yaml"


class CommandRunner:
    """Runs `steelyard` in this process, with `target` (such as --fleet FILE) after the arguments."""

    def __init__(self, *target):
        self.target = target

    def __call__(self, *arguments, status=0, **invoke_options):
        argv = [str(argument) for argument in (*arguments, *self.target)]
        result = CliRunner().invoke(
            app, argv, prog_name="steelyard", catch_exceptions=False, **invoke_options
        )
        assert result.exit_code == status, result.output
        return result

    def run_json(self, *arguments, **invoke_options):
        return json.loads(self(*arguments, "--json", **invoke_options).stdout)

    def run_table(self, *arguments):
        return [line.split() for line in self(*arguments).stdout.splitlines()]

    def with_target(self, *target):
        return CommandRunner(*target)


@pytest.fixture(scope="session")
def cli():
    return CommandRunner()


@pytest.fixture
def fleet_file(tmp_path):
    return Path(shutil.copy(SMALL_FLEET, tmp_path / "fleet.yaml"))


@pytest.fixture
def offline_cli(cli, fleet_file):
    return cli.with_target("--fleet", fleet_file)
