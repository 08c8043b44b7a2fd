"""Runs every ```console block of the README and the manual, and compares what it prints.

A page's commands share a temporary directory that holds a copy of examples/. They may be `steelyard ...`
(with globs and `> FILE`), `cat FILE` and `echo $?`. A command must succeed unless `echo $?` follows it.
In the output, `...` stands for any text, or alone on a line for any lines.
"""

import glob
import re
import shlex
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from steelyard.cli import app

ROOT = Path(__file__).parent.parent
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if page.exists()]


def parse_steps(text):
    """Each command, with the output shown under it."""
    blocks = re.findall(r"^```console\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)
    steps = []
    for block in blocks:
        leading_text, *parts = re.split(r"^\$ ", block.replace("\\\n", ""), flags=re.MULTILINE)
        assert not leading_text, f"a console block starts with a command, not {leading_text!r}"
        steps += [part.partition("\n")[::2] for part in parts]
    return steps


def execute_command(command):
    tokens = shlex.split(command, comments=True)
    if tokens[0] == "cat":
        return 0, Path(tokens[1]).read_text()
    assert tokens[0] == "steelyard", f"put this in a sh block: {command}"
    redirect_path = None
    if tokens[-2:-1] == [">"]:
        *tokens, _, redirect_path = tokens
    arguments = [match for token in tokens[1:] for match in sorted(glob.glob(token)) or [token]]
    result = CliRunner().invoke(app, arguments, prog_name="steelyard", catch_exceptions=False)
    if redirect_path is None:
        return result.exit_code, result.output
    Path(redirect_path).write_text(result.stdout)
    return result.exit_code, result.stderr


def matches_output(expected_output, actual_output):
    pattern = "".join(
        r"(?:.*\n)*" if line.strip() == "..." else ".*".join(map(re.escape, line.split("..."))) + r"\n"
        for line in map(str.rstrip, expected_output.rstrip().splitlines())
    )
    return re.fullmatch(
        pattern, "".join(f"{line.rstrip()}\n" for line in actual_output.rstrip().splitlines())
    )


def run_page(text):
    steps = parse_steps(text)
    for (command, expected_output), (next_command, next_output) in zip(
        steps, [*steps[1:], ("", "")], strict=True
    ):
        if command == "echo $?":
            continue
        exit_code, actual_output = execute_command(command)
        assert exit_code == (int(next_output) if next_command == "echo $?" else 0), (
            f"$ {command}\n{actual_output}"
        )
        assert not expected_output.strip() or matches_output(expected_output, actual_output), (
            f"$ {command}\n{actual_output}\nis shown as:\n{expected_output}"
        )


@pytest.mark.parametrize("page", [p for p in PAGES if "```console" in p.read_text()], ids=lambda p: p.name)
def test_documented_commands_print_documented_output(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    run_page(page.read_text())


@pytest.mark.parametrize(
    "block",
    [
        "$ steelyard --version\nsteelyard 0.0.0\n",
        "$ steelyard --help\nUsage: ...\n",
        "$ steelyard no-such-command\n",
        "$ steelyard --version\n$ echo $?\n2\n",
    ],
    ids=["other output", "missing lines", "failure", "other status"],
)
def test_incorrect_page_fails(block):
    with pytest.raises(AssertionError):
        run_page(f"```console\n{block}```\n")
