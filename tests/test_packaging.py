"""Steelyard as it is shipped: a wheel, a git URL and the compose stack."""

import json
import shlex
import shutil
import site
import subprocess
import sys
import sysconfig
import tomllib
import venv
from contextlib import ExitStack
from pathlib import Path
from zipfile import ZipFile

import pytest
import yaml

from ops.logins.compose import write_credentials
from tests.support import Process, RabbitMQ, Redis, allocate_port, build_clean_env, wait_until

ROOT = Path(__file__).parents[1]
SERVICES = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]
# With the build backend and dependencies of this environment, so that no index is needed.
OFFLINE_PIP_FLAGS = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation"]


def run_command(*command, **options):
    return subprocess.check_output([str(argument) for argument in command], text=True, **options)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from a git URL, as `pip install git+...` builds it, of a repository with this tree's files."""
    repository = tmp_path_factory.mktemp("repository")
    for name in ("pyproject.toml", ".gitignore"):
        shutil.copy(ROOT / name, repository)
    shutil.copytree(ROOT / "worker", repository / "worker")
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for step in ("init --quiet", "add .", "commit --quiet --no-gpg-sign --message=test"):
        run_command(*git, *step.split())
    output_directory = tmp_path_factory.mktemp("wheel")
    run_command(
        sys.executable,
        "-m",
        "pip",
        "wheel",
        *OFFLINE_PIP_FLAGS,
        "--wheel-dir",
        output_directory,
        f"git+{repository.as_uri()}",
    )
    (wheel,) = output_directory.iterdir()
    return wheel


def test_wheel_contains_every_package_file(wheel):
    source = ROOT / "worker"
    files = (path for path in source.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    packaged_files = {name for name in ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert packaged_files == {str(path.relative_to(source)) for path in files}
    assert "steelyard/store/lua/commit.lua" in packaged_files
    assert wheel.name.endswith("-none-any.whl")


def test_every_module_listed_for_mypyc_exists():
    build = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]
    paths = build["targets"]["wheel"]["hooks"]["mypyc"]["include"]
    assert [path for path in paths if not (ROOT / path.lstrip("/")).is_file()] == []


def test_installed_wheel_places_instance_outside_checkout(wheel, stack, tmp_path):
    venv.create(tmp_path, symlinks=True)
    python, steelyard = tmp_path / "bin" / "python", tmp_path / "bin" / "steelyard"
    run_command(
        sys.executable, "-m", "pip", "--python", python, "install", *OFFLINE_PIP_FLAGS, "--no-compile", wheel
    )
    # A path in a .pth file lends its packages, but not its own .pth files: not the editable checkout.
    packages = Path(sysconfig.get_path("purelib", vars={"base": tmp_path}))
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    subprocess_options = {"cwd": tmp_path, "env": build_clean_env({**stack.env, "PYTHONPATH": ""})}
    assert run_command(
        python, "-c", "import steelyard; print(steelyard.__file__)", **subprocess_options
    ).startswith(str(packages))

    worker = stack.create_worker(env={"PYTHONPATH": ""})
    worker.command = [str(steelyard), "worker"]
    worker.start()
    report = {"name": "h1", "inventory": {"VCPU": {"total": 4}}}
    run_command(steelyard, "call", "report_host", json.dumps(report), **subprocess_options)
    request = {"instances": ["a"], "resources": {"VCPU": 1}}
    response = json.loads(
        run_command(steelyard, "call", "select_destinations", json.dumps(request), **subprocess_options)
    )
    assert response["selections"][0]["host"] == "h1"


@pytest.mark.parametrize("name", SERVICES)
def test_compose_service_has_healthcheck_and_binds_to_loopback(name):
    assert SERVICES[name]["healthcheck"]["test"]
    assert all(port.startswith("127.0.0.1:") for port in SERVICES[name].get("ports", []))


def test_compose_services_interoperate_as_local_processes(tmp_path):
    """Their own commands, logins, server settings and health checks, with only the addresses changed."""
    variables = write_credentials(tmp_path)
    credentials_directory = Path(variables["LOGINS"])
    with ExitStack() as exit_stack:
        broker = exit_stack.enter_context(
            RabbitMQ({"load_definitions": credentials_directory / "definitions.json"})
        )
        redis = exit_stack.enter_context(
            Redis(f"include {ROOT}/ops/redis/redis.conf", f"aclfile {credentials_directory}/users.acl")
        )
        addresses = {
            "@rabbitmq": f"@127.0.0.1:{broker.port}",
            "@redis": f"@127.0.0.1:{redis.port}",
            "9464": str(allocate_port()),
        }

        def replace_addresses(text):
            for old, new in addresses.items():
                text = text.replace(old, new)
            return text

        def expand_variables(text):
            return run_command("sh", "-c", f'printf %s "{replace_addresses(text)}"', env=variables)

        def start_service(name):
            service = SERVICES[name]
            env = {key: expand_variables(value) for key, value in service["environment"].items()}
            env["PATH"] = f"{Path(sys.executable).parent}:{build_clean_env()['PATH']}"
            healthcheck_type, *healthcheck = service["healthcheck"]["test"]
            healthcheck = replace_addresses(
                shlex.join(healthcheck) if healthcheck_type == "CMD" else healthcheck[0]
            )
            process = exit_stack.enter_context(
                Process(["steelyard", *map(expand_variables, service["command"])], env)
            )
            wait_until(
                lambda: (
                    not process.is_running
                    or not subprocess.run(
                        healthcheck, shell=True, env=build_clean_env(env), capture_output=True
                    ).returncode
                ),
                f"{name} to be healthy",
            )
            assert process.is_running, process.log

        start_service("worker")
        start_service("agents")
        documented_command = f". ./.env && export STEELYARD_AMQP_URL && {sys.executable} -m steelyard hosts"
        assert "sim-" in run_command(
            "sh", "-c", documented_command, cwd=tmp_path, env={"AMQP_PORT": str(broker.port)}
        )
        broker.password = variables["ADMIN_PASSWORD"]
        assert "guest" not in [user["name"] for user in broker.call_management_api("GET", "users")]
