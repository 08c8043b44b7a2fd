import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from steelyard.cli import app

EXAMPLES = Path(__file__).parents[2] / "examples"


class CommandRunner:
    """Runs `steelyard` in this process against one fleet."""

    def __init__(self, *target):
        self.target = target

    def __call__(self, *arguments, status=0):
        result = CliRunner().invoke(
            app, [str(argument) for argument in (*arguments, *self.target)], catch_exceptions=False
        )
        assert result.exit_code == status, result.output
        return result

    def run_json(self, *arguments, status=0):
        return json.loads(self(*arguments, "--json", status=status).stdout)

    def run_expecting_error(self, *arguments):
        return self(*arguments, status=2).stderr


@pytest.fixture(scope="session")
def cli_factory():
    return CommandRunner


@pytest.fixture
def file_writer(tmp_path):
    def write_file(name, content):
        path = tmp_path / name
        path.write_text(content if isinstance(content, str) else json.dumps(content), newline="")
        return path

    return write_file


@pytest.fixture
def fleet_cli_factory(file_writer):
    """Returns a CommandRunner for a fleet file of these hosts and config sections."""
    return lambda *hosts, **config: CommandRunner(
        "--fleet", file_writer("fleet.json", {"hosts": hosts, "config": config})
    )


@pytest.fixture(scope="session")
def example_cli():
    return CommandRunner("--fleet", EXAMPLES / "fleet.yaml")


@pytest.fixture(scope="session")
def imported_cli(tmp_path_factory):
    path = tmp_path_factory.mktemp("imported") / "fleet.yaml"
    path.write_text(CommandRunner()("import", EXAMPLES / "openstack").stdout)
    return CommandRunner("--fleet", path)
