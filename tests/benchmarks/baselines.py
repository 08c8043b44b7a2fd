"""Throughput of the other schedulers. Each function returns None, and prints why, if it cannot run."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

_KUBE_PREFIX = Path(os.environ.get("KUBE_PREFIX", ".venv/kube"))


def measure_kube_scheduler(host_count: int) -> float | None:
    if not (_KUBE_PREFIX / "bin/kube-scheduler").exists():
        if not shutil.which("micromamba"):
            print("kube-scheduler is skipped: install micromamba, or set KUBE_PREFIX", file=sys.stderr)
            return None
        install_command = ["micromamba", "create", "-qy", "-p", _KUBE_PREFIX.absolute(), "-c", "conda-forge"]
        subprocess.run([*install_command, "kubernetes-server=1.34.3", "etcd"], check=True)
    size_options = ["--nodes", str(host_count), "--pods", str(min(3_000, 3 * host_count))]
    command = [
        sys.executable,
        "-m",
        "tests.benchmarks.kube_peer",
        "--bin",
        (_KUBE_PREFIX / "bin").absolute(),
        *size_options,
    ]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["pods_per_s"]


def measure_nova_scheduler(host_count: int) -> float | None:
    with tempfile.NamedTemporaryFile() as results_file:
        command = [
            "python",
            "-m",
            "tests.benchmarks.nova_speed",
            "--hosts",
            str(host_count),
            "--json",
            results_file.name,
        ]
        for step in (["ops/install-packages", "nova"], ["tests/nova_integration/with-nova", *command]):
            if subprocess.run(step, stdout=sys.stderr).returncode:
                print(f"nova-scheduler is skipped: {step[0]} failed", file=sys.stderr)
                return None
        return json.load(results_file)[0]["nova"]["decisions_per_s"]
