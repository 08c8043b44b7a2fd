"""Collects the names that users depend on, by surface.

It uses public interfaces and scans of the package tree, so modules may move. To record a release, run this
file with that release's interpreter and checkout:

    python tests/released_names.py CHECKOUT > tests/released_names.json
"""

import ast
import asyncio
import inspect
import json
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import typer
import yaml

import steelyard
from steelyard.cli import app
from steelyard.engine.rules.plugins import Candidates
from steelyard.messages.placing import Ask

PACKAGE_DIRECTORY = Path(steelyard.__file__).parent
LOG_METHODS = {"debug", "info", "warning", "error", "exception", "critical"}
REDIS_KEY = re.compile(r"meta|records|counters|feed|history|set_aside|answers:|staged:")


@cache
def parse_modules(subpackage: str = "") -> list[ast.Module]:
    return [ast.parse(path.read_text()) for path in (PACKAGE_DIRECTORY / subpackage).rglob("*.py")]


def find_nodes(modules: list[ast.Module], node_type: type) -> Iterator[Any]:
    return (node for module in modules for node in ast.walk(module) if isinstance(node, node_type))


def get_literal(node: ast.AST) -> str:
    """Return a string literal's text, with `{}` for each f-string field, or "" for any other node."""
    if isinstance(node, ast.JoinedStr):
        return "".join(get_literal(part) or "{}" for part in node.values)
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def find_literals(pattern: str | re.Pattern[str], subpackage: str = "") -> set[str]:
    literals = map(get_literal, find_nodes(parse_modules(subpackage), ast.Constant))
    return {literal for literal in literals if re.fullmatch(pattern, literal)}


def run_command(checkout: Path, *arguments: str) -> str:
    """Return the command's stdout. The environment's STEELYARD_* variables are not passed on."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("STEELYARD_")}
    command = [sys.executable, "-m", "steelyard", *arguments]
    result = subprocess.run(command, cwd=checkout, env=environment, capture_output=True, text=True)
    assert result.stdout, result.stderr
    return result.stdout


def walk_commands(command: Any, path: str = "steelyard") -> Iterator[tuple[str, Any]]:
    yield path, command
    for name in list(getattr(command, "commands", ())):
        _, subcommand, _ = command.resolve_command(typer.Context(command), [name])
        yield from walk_commands(subcommand, f"{path} {name}")


def collect_commands(checkout: Path) -> Iterator[str]:
    for path, command in walk_commands(typer.main.get_command(app)):
        yield path
        for parameter in command.params:
            for flag in (*parameter.opts, *parameter.secondary_opts):
                if flag.startswith("-"):
                    yield f"{path} {flag}"


def collect_environment_variables(checkout: Path) -> Iterator[str]:
    yield from find_literals(r"STEELYARD_[A-Z_]+")
    for path, command in walk_commands(typer.main.get_command(app)):
        yield from (f"{path}: {parameter.envvar}" for parameter in command.params if parameter.envvar)


def collect_wire_methods(checkout: Path) -> Iterator[str]:
    yield from re.findall(r"\w+", run_command(checkout, "call", "--help").partition("Methods:")[2])


def collect_schema_definitions(checkout: Path) -> Iterator[str]:
    for path in (checkout / "schemas").glob("*.schema.json"):
        for name, definition in json.loads(path.read_text())["$defs"].items():
            yield f"{path.name}: {name}"
            yield from (f"{path.name}: {name}.{field}" for field in definition.get("properties", ()))


def collect_metrics(checkout: Path) -> Iterator[str]:
    """Scan the modules that import prometheus_client. Names are given without the `steelyard_` prefix."""
    modules = [
        module
        for module in parse_modules()
        if any("prometheus_client" in (node.module or "") for node in find_nodes([module], ast.ImportFrom))
    ]
    for call in find_nodes(modules, ast.Call):
        name = get_literal(call.args[0]).removeprefix("steelyard_") if len(call.args) > 1 else ""
        if re.fullmatch(r"[a-z_{}]+", name) and name != "{}":
            yield name
            for argument in (*call.args, *(keyword.value for keyword in call.keywords)):
                labels = map(get_literal, getattr(argument, "elts", ()))
                yield from (f"{name}: label {label}" for label in labels if label)


def collect_log_events(checkout: Path) -> Iterator[str]:
    """An event is the first argument of a logging call, or a keyword argument named `*event`."""
    for call in find_nodes(parse_modules(), ast.Call):
        events = [keyword.value for keyword in call.keywords if (keyword.arg or "").endswith("event")]
        if getattr(call.func, "attr", "") in LOG_METHODS and "redis" not in ast.unparse(call.func):
            events += call.args[:1]
        yield from (event for event in map(get_literal, events) if event and "{}" not in event)


def collect_nova_filter_names(checkout: Path) -> Iterator[str]:
    """Names in the `refused` event: the literal before a predicate, or in 0.1.0 the predicate's own name."""
    for call in find_nodes(parse_modules("nova"), ast.Call):
        match call:
            case ast.Call(func=ast.Name(id=callee), args=[ast.Constant(value=str(name)), ast.Name(), *_]):
                if "predicate" in callee.lower():
                    yield name
            case ast.Call(func=ast.Name(id="create_predicate"), args=[ast.Name(id=name), *_]):
                yield name


def describe_callable(name: str, function: Callable[..., Any]) -> Iterator[str]:
    yield name
    parameters = [parameter for parameter in inspect.signature(function).parameters if parameter != "self"]
    yield from (f"{name}({index}: {parameter})" for index, parameter in enumerate(parameters))


def collect_python_api(checkout: Path) -> Iterator[str]:
    """The parameters of a wire method are its params struct's fields, which the schemas record."""
    for name in steelyard.__all__:
        member = getattr(steelyard, name)
        if isinstance(member, type):
            yield f"{name}.type={member('message').data['type']}"
        else:
            yield from describe_callable(name, member)
    yield from asyncio.run(collect_client_methods(checkout))


async def collect_client_methods(checkout: Path) -> list[str]:
    async with steelyard.embedded() as client:
        names = [f"client.{name}" for name in collect_wire_methods(checkout) if hasattr(client, name)]
        return [*names, *describe_callable("client.call", client.call)]


def collect_plugin_api(checkout: Path) -> Iterator[str]:
    yield from find_literals(r"steelyard\.(filters|weighers)")
    yield from (f"Ask.{field}" for field in Ask.__struct_fields__)
    for name, method in inspect.getmembers(Candidates, inspect.isfunction):
        if not name.startswith("_") or name == "__len__":
            yield from describe_callable(f"Candidates.{name}", method)


def walk_keys(value: Any, path: str) -> Iterator[str]:
    """Yield the path of each key in `value`. Keys that are data, such as host names, become `*`."""
    if isinstance(value, list):
        for item in value:
            yield from walk_keys(item, path)
    elif isinstance(value, dict):
        for key, item in value.items():
            key_path = f"{path}.{key if re.fullmatch(r'[a-z][a-z0-9_]*', key) else '*'}"
            yield key_path
            yield from walk_keys(item, key_path)


def collect_json_keys(checkout: Path) -> Iterator[str]:
    fleet = ["--fleet", "examples/fleet.yaml"]
    hosts = [host["name"] for host in yaml.safe_load((checkout / fleet[1]).read_text())["hosts"]]
    with TemporaryDirectory() as directory:
        oversized_workload = Path(directory, "workload.csv")
        oversized_workload.write_text("at,vcpus,memory_gb\n0h,100000,1\n")
        for arguments in (
            ["capacity", *fleet],
            ["drain", hosts[0], *fleet],
            ["drain", *hosts, *fleet],
            ["rebalance", *fleet],
            ["simulate", "--arrivals", "200", *fleet],
            ["simulate", str(oversized_workload), *fleet],
            ["config", "diff", "examples/pack.yaml", *fleet],
            ["doctor", "--redis-url", f"unix://{directory}/missing.sock"],
        ):
            yield from walk_keys(json.loads(run_command(checkout, *arguments, "--json")), arguments[0])
    # `nova-scheduler --check` needs a cloud, so its report's fields are read from the source.
    for definition in find_nodes(parse_modules("nova"), ast.ClassDef):
        fields = [ast.unparse(node.target) for node in definition.body if isinstance(node, ast.AnnAssign)]
        if "refused_settings" in fields:
            yield from (f"nova-scheduler.{field}" for field in fields)


def collect_redis_names(checkout: Path) -> Iterator[str]:
    yield from find_literals(REDIS_KEY, "store")
    for path in PACKAGE_DIRECTORY.rglob("*.lua"):
        yield from re.findall(r"\bmeta\.[a-z_]+", path.read_text())


COLLECTORS = {
    "commands": collect_commands,
    "environment_variables": collect_environment_variables,
    "wire_methods": collect_wire_methods,
    "schema_definitions": collect_schema_definitions,
    "metrics": collect_metrics,
    "log_events": collect_log_events,
    "nova_filter_names": collect_nova_filter_names,
    "python_api": collect_python_api,
    "plugin_api": collect_plugin_api,
    "json_keys": collect_json_keys,
    "redis_names": collect_redis_names,
}

if __name__ == "__main__":
    names = {surface: sorted(set(collect(Path(sys.argv[1])))) for surface, collect in COLLECTORS.items()}
    print(json.dumps(names, indent=1))
