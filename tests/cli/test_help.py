import re
import shlex
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path

import pytest
import typer

from steelyard.cli import COMMANDS, app

ROOT = Path(__file__).parents[2]


def get_subcommands(name):
    group = typer.main.get_command(app)
    _, command, _ = group.resolve_command(typer.Context(group), [name])
    return getattr(command, "commands", {})


def assert_flags_exist(line):
    """Parse a `steelyard ...` line, and run nothing."""
    arguments = list(
        takewhile(lambda argument: not re.match("[<>|&]|2>", argument), shlex.split(line, comments=True)[1:])
    )
    command = typer.main.get_command(app)
    while arguments and arguments[0] in getattr(command, "commands", {}):
        _, command, arguments = command.resolve_command(typer.Context(command), arguments)
    if hasattr(command, "commands") and arguments:
        assert arguments[0].startswith("-"), f"no such command: {line}"
        command = command.commands.get("list", command)
    command.make_parser(typer.Context(command)).parse_args(arguments)


def extract_command_lines(text):
    return re.findall(r"^\s*(?:Example: |\$ |[A-Z_]+=\S+ )*(steelyard .*)", text.replace("\\\n", ""), re.M)


def test_help_lists_every_command_without_slow_imports():
    script = (
        "import sys, steelyard.cli; steelyard.cli.app(['--help'], standalone_mode=False);"
        "print(*sys.modules, file=sys.stderr)"
    )
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert all(f"\n  {name} " in process.stdout for name in COMMANDS)
    assert not {"numpy", "aio_pika", "redis", "lark", "structlog", "yaml"} & set(process.stderr.split())


def test_version():
    process = subprocess.run([sys.executable, "-m", "steelyard", "--version"], capture_output=True, text=True)
    build_type = "interpreted" if find_spec("steelyard.engine.api").origin.endswith(".py") else "compiled"
    assert (process.returncode, process.stdout) == (0, f"steelyard {version('steelyard')} ({build_type})\n")


@pytest.mark.parametrize("name", COMMANDS)
def test_help_examples_use_existing_flags(cli, name):
    for path in ([name], *([name, subcommand] for subcommand in get_subcommands(name))):
        text = cli(*path, "--help").stdout
        examples = extract_command_lines(text.partition("Example")[2].replace(":", ":\n", 1))
        assert examples, text
        for example in examples:
            assert_flags_exist(example)


@pytest.mark.parametrize("page", [*ROOT.glob("README.md"), *ROOT.glob("docs/*.md")], ids=lambda p: p.name)
def test_documented_live_commands_use_existing_flags(page):
    for block in re.findall(r"^```sh\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL):
        for line in extract_command_lines(block):
            assert_flags_exist(line)


def test_unknown_flag_is_detected():
    with pytest.raises(Exception, match="--nonsense"):
        assert_flags_exist("steelyard hosts disable a --nonsense")


@pytest.mark.parametrize(
    ("command_line", "expected_completions"),
    [
        ("steelyard pl", ["place"]),
        ("steelyard place --gpu-mo", ["--gpu-model"]),
        ("steelyard hosts di", ["disable"]),
        ("steelyard hosts list --zo", ["--zone"]),
        ("steelyard call get_h", ["get_host"]),
    ],
)
def test_completion(cli, command_line, expected_completions):
    env = {
        "_STEELYARD_COMPLETE": "complete_bash",
        "COMP_WORDS": command_line,
        "COMP_CWORD": str(command_line.count(" ")),
    }
    assert cli(env=env).stdout.split() == expected_completions


def test_help_does_not_show_the_brokers_password(cli):
    assert "hunter2" not in cli("place", "--help", env={"STEELYARD_AMQP_URL": "amqp://a:hunter2@b"}).output
