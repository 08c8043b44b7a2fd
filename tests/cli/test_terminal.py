"""Names are users' text, and stay text in every table, message and export."""

import json

import pytest

from steelyard.cli.output import print_json, print_table

UNSAFE_NAME = "=1+1<script>[bold]x[/]\x1b[2J\x1b]0;t\x07\x9b2J\u202e\r\nz"
ESCAPED_NAME = r"=1+1<script>[bold]x[/]\x1b[2J\x1b]0;t\x07\x9b2J\u202e\r\nz"


@pytest.fixture
def unsafe_names_cli(cli, tmp_path):
    host = {
        "name": UNSAFE_NAME,
        "zone": UNSAFE_NAME,
        "reason": UNSAFE_NAME,
        "traits": [UNSAFE_NAME],
        "inventory": {"VCPU": {"total": 8}},
        "devices": [{"id": UNSAFE_NAME, "model": UNSAFE_NAME, "memory_mb": 100}],
        "instances": [
            {"id": UNSAFE_NAME + suffix, "project": UNSAFE_NAME, "resources": {"VCPU": 3}} for suffix in "12"
        ],
    }
    config = {
        "tags": [{"name": UNSAFE_NAME, "members": [UNSAFE_NAME]}],
        "flavors": [{"name": UNSAFE_NAME, "resources": {"VCPU": 1}}],
    }
    fleet = {
        "config": config,
        "hosts": [host, {"name": "plain", "zone": UNSAFE_NAME, "inventory": {"VCPU": {"total": 64}}}],
    }
    (tmp_path / "fleet.json").write_text(json.dumps(fleet))
    return cli.with_target("--fleet", tmp_path / "fleet.json")


def capture_printable_output(runner, *arguments, status=0):
    """With colour on, as on a terminal, nothing is stripped on the way out."""
    output = runner(*arguments, status=status, color=True).output
    for style in ("\x1b[0m", "\x1b[1m", "\x1b[31m", "\x1b[32m", "\x1b[33m"):
        output = output.replace(style, "")
    assert output.replace("\n", "").isprintable(), ascii(output)
    return output


@pytest.mark.parametrize(
    "arguments",
    [
        ("hosts",),
        ("hosts", "show", UNSAFE_NAME),
        ("hosts", "disable", UNSAFE_NAME),
        ("place", "a", "--gpus", 1),
        ("explain", "--gpus", 1),
        ("claims",),
        ("tag",),
        ("tag", "change", UNSAFE_NAME, "--remove-member", UNSAFE_NAME),
        ("capacity",),
        ("drain", UNSAFE_NAME),
        ("rebalance",),
    ],
    ids=lambda arguments: arguments[0],
)
def test_tables_escape_control_characters(unsafe_names_cli, arguments):
    assert ESCAPED_NAME in capture_printable_output(unsafe_names_cli, *arguments)


def test_errors_escape_control_characters(unsafe_names_cli):
    assert ESCAPED_NAME in capture_printable_output(
        unsafe_names_cli, "hosts", "remove", UNSAFE_NAME, status=5
    )


def test_usage_error_escapes_control_characters(unsafe_names_cli):
    assert "script" in capture_printable_output(unsafe_names_cli, "hosts", "list", UNSAFE_NAME, status=2)


def test_exports_preserve_names(unsafe_names_cli, tmp_path):
    assert (
        json.loads(capture_printable_output(unsafe_names_cli, "hosts", "show", UNSAFE_NAME, "--json"))["name"]
        == UNSAFE_NAME
    )
    (tmp_path / "config.yaml").write_text(capture_printable_output(unsafe_names_cli, "config", "show"))
    assert unsafe_names_cli("config", "diff", tmp_path / "config.yaml").stdout == "No difference.\n"


def test_columns_are_aligned(capsys):
    print_table(
        ("NAME", "N", "NONE", "W"), [("東京", 1000, None, -0.001), ("abcde", None, "", 2.5)], hide_empty=True
    )
    assert capsys.readouterr().out.splitlines() == [
        "NAME       N     W",
        "東京   1,000  0.00",
        "abcde      -  2.50",
    ]


@pytest.mark.parametrize("text", [UNSAFE_NAME, "\x7f", "caf\xe9 \U0001f5a5"])
def test_json_is_printable_ascii_and_round_trips(text, capsys):
    print_json({text: [text]})
    output = capsys.readouterr().out
    assert output.isascii()
    assert output.replace("\n", "").isprintable()
    assert json.loads(output) == {text: [text]}
