"""`steelyard apply` on real servers, with a script in place of the migration command."""

import json
import shlex
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest

import steelyard
from tests.planning.fleets import make_host, make_instance
from tests.support import wait_until

# It logs its start and end. It blocks while `hold` exists, and fails for the instance named in `fail`.
MIGRATION_SCRIPT = """
import json, pathlib, sys, time
directory = pathlib.Path(__file__).parent
def write_event(event):
    with open(directory / "log", "a") as log:
        log.write(json.dumps([event, *sys.argv[1:]]) + "\\n")
write_event("start")
while (directory / "hold").exists():
    time.sleep(0.02)
write_event("end")
if (directory / "fail").exists() and (directory / "fail").read_text() == sys.argv[1]:
    sys.exit("no route to host")
"""
INSTANCE_IDS = ["w; touch $HOME {source}", "x", "y"]
GROUP_MEMBER_IDS = ["m1", "m2", "m3"]


class Migration:
    def __init__(self, directory, client, runner):
        self.directory, self.client, self.runner = directory, client, runner
        (directory / "migrate.py").write_text(MIGRATION_SCRIPT)
        (directory / "log").touch()
        (directory / "plan.json").write_text(runner("drain", "a", "--json").stdout)
        command = (
            shlex.join([sys.executable, str(directory / "migrate.py")]) + " {instance} --to={destination}"
        )
        self.arguments = ["apply", str(directory / "plan.json"), "--command", command]

    def apply_plan(self, *arguments, status=0):
        return [
            move["status"]
            for move in self.runner.run_json(*self.arguments, *arguments, status=status)["moves"]
        ]

    @contextmanager
    def hold_first_command(self, status=0):
        """Apply the plan, and block its first command within the block. Yield a future of the statuses."""
        (self.directory / "hold").touch()
        with ThreadPoolExecutor() as executor:
            statuses = executor.submit(self.apply_plan, status=status)
            try:
                wait_until(self.read_events)
                yield statuses
            finally:
                (self.directory / "hold").unlink()

    def get_locations(self):
        return sorted((claim.instance, claim.host) for claim in self.client.list_claims().claims)

    def read_events(self):
        return [json.loads(line) for line in (self.directory / "log").read_text().splitlines()]


@pytest.fixture(scope="module")
def amqp_url(module_stack):
    module_stack.start_workers()
    return module_stack.amqp_url


@pytest.fixture
def migration(amqp_url, cli_factory, tmp_path):
    with steelyard.blocking(amqp_url) as client:
        client.set_config(config={"scheduler": {"host_down_after_s": 3600}})
        client.release(instances=INSTANCE_IDS + GROUP_MEMBER_IDS)
        client.call("report_host", make_host("b", 8))
        client.call("report_host", make_host("a", 8, *(make_instance(name, 1) for name in INSTANCE_IDS)))
        yield Migration(tmp_path, client, cli_factory("--amqp-url", amqp_url))


def test_moves_are_finished_and_a_second_run_does_nothing(migration):
    assert migration.apply_plan("--dry-run") == ["planned"] * 3
    assert (migration.read_events(), migration.get_locations()) == (
        [],
        [(name, "a") for name in INSTANCE_IDS],
    )
    assert migration.apply_plan() == ["moved"] * 3
    assert migration.apply_plan() == ["done"] * 3
    assert migration.read_events() == [
        [event, name, "--to=b"] for name in INSTANCE_IDS for event in ("start", "end")
    ]
    assert migration.get_locations() == [(name, "b") for name in INSTANCE_IDS]


def test_failed_move_is_abandoned_and_stops_the_plan(migration):
    (migration.directory / "fail").write_text("x")
    assert migration.apply_plan(status=1) == ["moved", "failed", "skipped"]
    assert (
        "exited with 1: no route to host"
        in migration.runner(*migration.arguments, "--keep-going", status=1).stdout
    )
    assert [host for _, host in migration.get_locations()] == ["b", "a", "b"]


def test_stale_plan_runs_no_command(migration):
    migration.client.release(instances=["x"])
    migration.client.call("report_host", make_host("b", 0))
    assert migration.apply_plan("--keep-going", status=1) == ["failed"] * 3
    assert migration.read_events() == []


def test_interrupted_run_keeps_its_claims_and_resumes(migration):
    (migration.directory / "hold").touch()
    command = [
        sys.executable,
        "-m",
        "steelyard",
        *migration.arguments,
        "--concurrency",
        "2",
        *migration.runner.target,
    ]
    # A test run in the background inherits an ignored SIGINT.
    with subprocess.Popen(
        command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        try:
            wait_until(lambda: len(migration.read_events()) >= 2)
        finally:
            process.send_signal(signal.SIGINT)
            process.wait()
            (migration.directory / "hold").unlink()
    assert [host for _, host in migration.get_locations()] == ["a", "b", "a", "b", "a"]
    # A hypervisor lists an incoming instance before its migration has succeeded.
    migration.client.call("report_host", make_host("b", 8, make_instance(INSTANCE_IDS[0], 1)))
    assert migration.apply_plan(status=1) == ["unknown", "skipped", "skipped"]
    assert [host for _, host in migration.get_locations()] == ["a", "b", "a", "b", "a"]
    migration.client.call("report_host", make_host("a", 8, make_instance("x", 1), make_instance("y", 1)))
    assert migration.apply_plan() == ["done", "moved", "moved"]
    assert migration.get_locations() == [(name, "b") for name in INSTANCE_IDS]


def test_command_that_times_out_is_killed_and_both_claims_are_kept(migration):
    (migration.directory / "hold").touch()
    assert migration.apply_plan("--timeout", 0.2, status=1) == ["unknown", "skipped", "skipped"]
    assert [host for _, host in migration.get_locations()] == ["a", "b", "a", "a"]
    script = str(migration.directory / "migrate.py")
    assert not any(script in (process.info["cmdline"] or ()) for process in psutil.process_iter(["cmdline"]))


def test_command_ended_by_a_signal_keeps_both_claims(migration):
    migration.arguments[-1] = "sh -c 'kill -KILL $$' {instance} {destination}"
    assert migration.apply_plan(status=1) == ["unknown", "skipped", "skipped"]
    assert [host for _, host in migration.get_locations()] == ["a", "b", "a", "a"]


def test_failed_command_keeps_both_claims_if_the_destination_reports_the_instance(migration):
    (migration.directory / "fail").write_text(INSTANCE_IDS[0])
    with migration.hold_first_command(status=1) as statuses:
        migration.client.call("report_host", make_host("b", 8, make_instance(INSTANCE_IDS[0], 1)))
    assert statuses.result() == ["unknown", "skipped", "skipped"]
    assert [host for _, host in migration.get_locations()] == ["a", "b", "a", "a"]


def test_claim_that_expires_during_a_migration_is_made_again(migration):
    client = migration.client
    with migration.hold_first_command() as statuses:
        client.set_config(config={"scheduler": {"host_down_after_s": 3600, "claim_ttl_s": 0.001}})

        previous_events = client.history(outcome="move_abandoned", limit=1).decisions

        def has_claim_expired():
            client.call("report_host", make_host("b", 8))
            return client.history(outcome="move_abandoned", limit=1).decisions != previous_events

        wait_until(has_claim_expired)
        wait_until(lambda: (INSTANCE_IDS[0], "b") in migration.get_locations())
    assert statuses.result() == ["moved"] * 3
    assert migration.get_locations() == [(name, "b") for name in INSTANCE_IDS]


@pytest.mark.parametrize(
    ("failing_id", "statuses", "hosts"),
    [
        ("m1", ["failed", "skipped", "skipped"], ["a", "a", "a"]),
        ("m2", ["moved", "failed", "moved"], ["b", "a", "b"]),
    ],
)
def test_affinity_group_stays_unless_a_member_has_moved(migration, file_writer, failing_id, statuses, hosts):
    members = [make_instance(name, 1) | {"group": "g"} for name in GROUP_MEMBER_IDS]
    migration.client.call("report_host", make_host("a", 8, *members))
    file_writer("plan.json", migration.runner.run_json("drain", "a", "--group-policy", "affinity"))
    (migration.directory / "fail").write_text(failing_id)
    assert migration.apply_plan("--keep-going", status=1) == statuses
    assert [host for _, host in migration.get_locations()] == hosts


def test_move_waits_for_the_move_that_frees_its_destination(migration, file_writer):
    migration.client.call("report_host", make_host("b", 1))
    migration.client.call("report_host", make_host("a", 8, make_instance("x", 1)))
    migration.client.call("report_host", make_host("c", 1, make_instance("y", 1)))
    common_fields = {"zone": None, "resources": {}, "group": None, "policy": None, "together": 1}
    moves = [
        {"instance": name, "source": source, "destination": destination, **common_fields}
        for name, source, destination in ("ycb", "xac")
    ]
    file_writer("plan.json", {"moves": moves})
    assert migration.apply_plan("--concurrency", 2) == ["moved", "moved"]
    migration.client.remove_host(name="c", force=True)


@pytest.mark.parametrize(
    ("move_fields", "command", "message"),
    [
        ({}, "echo {instance}", "must contain {destination}"),
        ({}, "no-such-program {instance} {destination}", "no executable is named"),
        ({"live": False}, "echo {instance} {destination}", "give --cold-command"),
        ({"instance": "--all"}, "echo {instance} {destination}", "cannot be passed as an argument"),
    ],
)
def test_invalid_plan_or_command_is_rejected_before_any_move(
    migration, file_writer, move_fields, command, message
):
    plan = migration.runner.run_json("drain", "a")
    plan["moves"][-1] |= move_fields
    assert message in migration.runner.run_expecting_error(
        "apply", file_writer("p.json", plan), "--command", command
    )
    assert {host for _, host in migration.get_locations()} == {"a"}
