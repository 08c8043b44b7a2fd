"""`make start` and `make stop`."""

import json
import subprocess
import sys
from pathlib import Path

import psutil

from tests.support.trial_stack import find_supervisor


def run_action(action, directory):
    command = [sys.executable, "-m", "tests.support.trial_stack", action, f"--directory={directory}"]
    return subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)


def test_stack_places_instances_and_leaves_no_process_after_stop(tmp_path):
    try:
        assert "2 workers and 50 synthetic hosts" in run_action("start", tmp_path)
        assert "already running" in run_action("start", tmp_path)
        children = find_supervisor(tmp_path).children(recursive=True)
        script = f'. {tmp_path}/env && "$0" -m steelyard place vm --vcpu 2 --json'
        result = json.loads(subprocess.check_output(["sh", "-c", script, sys.executable]))
        assert result["selections"][0]["host"].startswith("sim-")
    finally:
        assert "stopped" in run_action("stop", tmp_path)
    _, running = psutil.wait_procs(children, timeout=30)
    assert [process for process in running if process.status() != psutil.STATUS_ZOMBIE] == []
    assert "No stack" in run_action("stop", tmp_path)


def test_stale_pid_file_names_no_process(tmp_path):
    (tmp_path / "pid").write_text(str(psutil.Process().pid))
    assert find_supervisor(tmp_path) is None
