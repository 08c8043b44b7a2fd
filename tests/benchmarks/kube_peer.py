"""Measure how many pods per second kube-scheduler binds, end to end.

Starts a private etcd, kube-apiserver and kube-scheduler on loopback, registers
fake Ready nodes, queues pending pods, and prints one JSON line.

Needs Linux, openssl, and the three servers on PATH or in --bin, for example:

    micromamba create -y -p ./kube -c conda-forge kubernetes-server=1.34.3 etcd
    python -m tests.benchmarks.kube_peer --bin ./kube/bin --nodes 1000 --pods 5000
    python -m tests.benchmarks.kube_peer --bin ./kube/bin --nodes 10000 --pods 3000 --score-all

The clock runs from the first binding seen on a watch to the last, so start-up
is not counted. In the peer's favour: etcd on tmpfs without fsync, protobuf, no
client or server rate limit, no audit, RBAC, leader election, controllers or
kubelets. Its plugins are the defaults, and it still writes one Event per pod.
All three servers share the machine's cores: compare runs on one machine only.
"""

from __future__ import annotations

import argparse
import http.client
import json
import os
import random
import re
import secrets
import shutil
import signal
import ssl
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

from tests.support import Process, allocate_port, wait_until

Json = dict[str, Any]

HOST = "127.0.0.1"
NODES_PATH = "/api/v1/nodes"
PODS_PATH = "/api/v1/namespaces/default/pods"
PROTOBUF = "application/vnd.kubernetes.protobuf"
NODE_SIZES = ((32, 128), (64, 256), (96, 384), (128, 512))  # cores, GiB
POD_SIZES = ((1, 2), (1, 4), (2, 4), (2, 8), (4, 16), (8, 32))  # cores, GiB
LOADER_THREAD_COUNT = 8
TIMEOUT_S = 60.0  # for a server to start, a reply, or the next binding


class BenchmarkError(Exception):
    """The run cannot give a valid figure."""


class Cluster:
    """The three servers; everything started is stopped when `exit_stack` unwinds."""

    def __init__(self, exit_stack: ExitStack, bin_dir: str | None) -> None:
        self.programs = {
            name: find_program(name, bin_dir) for name in ("etcd", "kube-apiserver", "kube-scheduler")
        }
        self.etcd_port, self.etcd_peer_port, self.api_port, self.scheduler_port = (
            allocate_port() for _ in range(4)
        )
        self.exit_stack = exit_stack
        self.processes: dict[str, Process] = {}
        self.is_on_tmpfs = os.access("/dev/shm", os.W_OK)
        self.directory = Path(
            exit_stack.enter_context(
                tempfile.TemporaryDirectory(prefix="kube-peer-", dir="/dev/shm" if self.is_on_tmpfs else None)
            )
        )
        self.token = secrets.token_hex(16)
        self.key, self.cert = self.directory / "tls.key", self.directory / "tls.crt"
        subprocess.run(
            [
                find_program("openssl", None),
                "req",
                "-x509",
                "-nodes",
                "-days",
                "1",
                "-newkey",
                "ec",
                "-pkeyopt",
                "ec_paramgen_curve:prime256v1",
                "-subj",
                "/CN=kube-peer",
                "-addext",
                f"subjectAltName=IP:{HOST}",
                "-keyout",
                str(self.key),
                "-out",
                str(self.cert),
            ],
            check=True,
            capture_output=True,
        )
        self.tls_context = ssl.create_default_context(cafile=self.cert)

    def start_storage_and_api(self) -> None:
        client_url = f"http://{HOST}:{self.etcd_port}"
        peer_url = f"http://{HOST}:{self.etcd_peer_port}"
        self._spawn_process(
            "etcd",
            f"--data-dir={self.directory / 'etcd'}",
            f"--listen-client-urls={client_url}",
            f"--advertise-client-urls={client_url}",
            f"--listen-peer-urls={peer_url}",
            f"--initial-advertise-peer-urls={peer_url}",
            f"--initial-cluster=default={peer_url}",
            "--unsafe-no-fsync",
        )
        tokens = self._write_file("tokens.csv", f"{self.token},peer,peer,system:masters\n")
        self._spawn_process(
            "kube-apiserver",
            *self._build_serving_flags(self.api_port),
            f"--etcd-servers={client_url}",
            f"--advertise-address={HOST}",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.0.0.0/24",
            f"--service-account-issuer=https://{HOST}:{self.api_port}",
            f"--service-account-key-file={self.cert}",
            f"--service-account-signing-key-file={self.key}",
            f"--token-auth-file={tokens}",
            "--anonymous-auth=false",
            "--authorization-mode=AlwaysAllow",
            # No controller runs to create service accounts or lift the not-ready taint.
            "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
            "--enable-priority-and-fairness=false",
            "--max-requests-inflight=0",
            "--max-mutating-requests-inflight=0",
            f"--storage-media-type={PROTOBUF}",
            "--profiling=false",
        )
        self._wait_for_api("/readyz")
        self._wait_for_api("/api/v1/namespaces/default")

    def start_scheduler(self, score_all: bool) -> None:
        server = {
            "server": f"https://{HOST}:{self.api_port}",
            "certificate-authority": str(self.cert),
        }
        kubeconfig = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "peer", "cluster": server}],
            "users": [{"name": "peer", "user": {"token": self.token}}],
            "contexts": [{"name": "peer", "context": {"cluster": "peer", "user": "peer"}}],
            "current-context": "peer",
        }
        config = {
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "clientConnection": {
                "kubeconfig": str(self._write_file("kubeconfig", json.dumps(kubeconfig))),
                "contentType": PROTOBUF,
                "qps": 100_000,
                "burst": 100_000,
            },
            "leaderElection": {"leaderElect": False},
            "enableProfiling": False,
            "enableContentionProfiling": False,
            "percentageOfNodesToScore": 100 if score_all else 0,  # 0: adaptive default
        }
        self._spawn_process(
            "kube-scheduler",
            *self._build_serving_flags(self.scheduler_port),
            f"--config={self._write_file('scheduler.json', json.dumps(config))}",
            "--authorization-always-allow-paths=/metrics",
        )

    def open_connection(self, port: int) -> closing[http.client.HTTPSConnection]:
        return closing(http.client.HTTPSConnection(HOST, port, timeout=TIMEOUT_S, context=self.tls_context))

    def send_request(
        self,
        connection: http.client.HTTPSConnection,
        path: str,
        body: Json | None = None,
        accept: str = "*/*",
    ) -> http.client.HTTPResponse:
        """GET `path`, or POST `body` to it; any status but success is an error."""
        headers = {"Accept": accept, "Content-Type": "application/json"}
        if connection.port == self.api_port:
            headers["Authorization"] = f"Bearer {self.token}"
        if body is None:
            connection.request("GET", path, headers=headers)
        else:
            connection.request("POST", path, json.dumps(body).encode(), headers)
        response = connection.getresponse()
        if response.status >= 300:
            raise BenchmarkError(f"{path}: HTTP {response.status}: {response.read(300)!r}")
        return response

    def fetch_text(self, port: int, path: str) -> str:
        with self.open_connection(port) as connection:
            return self.send_request(connection, path).read().decode()

    def create_objects(self, path: str, objects: Sequence[Json]) -> None:
        def create_shard(offset: int) -> None:
            with self.open_connection(self.api_port) as connection:
                for body in objects[offset::LOADER_THREAD_COUNT]:
                    self.send_request(connection, path, body, PROTOBUF).read()

        # Joined only on success, so that an interrupt need not wait for the whole load.
        pool = ThreadPoolExecutor(LOADER_THREAD_COUNT)
        list(pool.map(create_shard, range(LOADER_THREAD_COUNT)))
        pool.shutdown()

    def check_alive(self) -> None:
        for name, process in self.processes.items():
            if not process.is_running:
                raise BenchmarkError(f"{name} exited with {process.wait()}:\n{process.log[-2000:]}")

    def get_version(self, name: str) -> str:
        output = subprocess.check_output([self.programs[name], "--version"], text=True)
        return output.splitlines()[0].split()[-1]

    def get_cpu_seconds(self) -> dict[str, float]:
        return {name: read_cpu_seconds(process.pid) for name, process in self.processes.items()}

    def get_rss_mib(self) -> dict[str, int]:
        return {name: read_rss_mib(process.pid) for name, process in self.processes.items()}

    def _build_serving_flags(self, port: int) -> list[str]:
        return [
            f"--bind-address={HOST}",
            f"--secure-port={port}",
            f"--tls-cert-file={self.cert}",
            f"--tls-private-key-file={self.key}",
        ]

    def _write_file(self, name: str, text: str) -> Path:
        path = self.directory / name
        path.write_text(text)
        return path

    def _spawn_process(self, name: str, *flags: str) -> None:
        # Only Go's tuning variables pass: no proxy or real cluster's settings leak in.
        env = {
            variable: os.environ[variable]
            for variable in ("GOGC", "GOMAXPROCS", "GOMEMLIMIT")
            if variable in os.environ
        }
        process = Process(["env", "-i", *map("=".join, env.items()), self.programs[name], *flags])
        self.processes[name] = self.exit_stack.enter_context(process)

    def _wait_for_api(self, path: str) -> None:
        def is_ready() -> bool:
            self.check_alive()
            with suppress(OSError, http.client.HTTPException, BenchmarkError):
                return self.fetch_text(self.api_port, path) is not None
            return False

        wait_until(is_ready, "kube-apiserver", TIMEOUT_S)


def find_program(name: str, bin_dir: str | None) -> str:
    program_path = shutil.which(name, path=bin_dir)
    if program_path is None:
        raise BenchmarkError(f"{name} not found in {bin_dir or 'PATH'}; see --help")
    return os.path.abspath(program_path)


def read_cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def read_rss_mib(pid: int) -> int:
    page_count = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return page_count * os.sysconf("SC_PAGE_SIZE") // 2**20


def make_node(index: int, cores: int, gib: int) -> Json:
    name = f"node-{index:06d}"
    size = {"cpu": str(cores), "memory": f"{gib}Gi", "pods": "250"}
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": {"kubernetes.io/hostname": name}},
        "status": {
            "capacity": size,
            "allocatable": size,
            "conditions": [{"type": "Ready", "status": "True"}],
        },
    }


def make_pod(index: int, cores: int, gib: int) -> Json:
    requests = {"cpu": str(cores), "memory": f"{gib}Gi"}
    container = {"name": "main", "image": "none", "resources": {"requests": requests}}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": f"pod-{index:06d}"},
        "spec": {"containers": [container]},
    }


def wait_for_binding(stream: http.client.HTTPResponse) -> None:
    """Skip one length-prefixed protobuf watch event; decoding it would only cost CPU."""
    prefix = stream.read(4)
    if len(prefix) < 4:
        raise BenchmarkError("the watch ended early")
    stream.read(int.from_bytes(prefix, "big"))


def compute_mean_ms(metrics: str, histogram: str) -> float:
    def sum_samples(suffix: str) -> float:
        pattern = rf"^{histogram}_{suffix}(?:{{.*}})? (\S+)$"
        return sum(map(float, re.findall(pattern, metrics, re.MULTILINE)))

    if not sum_samples("count"):
        raise BenchmarkError(f"the scheduler reports no {histogram}")
    return 1000 * sum_samples("sum") / sum_samples("count")


def measure_throughput(cluster: Cluster, node_count: int, pod_count: int, score_all: bool, seed: int) -> Json:
    rng = random.Random(seed)
    node_sizes = rng.choices(NODE_SIZES, k=node_count)
    pod_sizes = rng.choices(POD_SIZES, k=pod_count)
    cpu_utilization = sum(cores for cores, _ in pod_sizes) / sum(cores for cores, _ in node_sizes)
    if cpu_utilization > 0.8:
        raise BenchmarkError(f"the pods request {cpu_utilization:.0%} of all cores; keep that within 80%")
    load_before = os.getloadavg()[0]

    cluster.start_storage_and_api()
    cluster.create_objects(NODES_PATH, [make_node(i, *size) for i, size in enumerate(node_sizes)])
    cluster.create_objects(PODS_PATH, [make_pod(i, *size) for i, size in enumerate(pod_sizes)])

    # A pod enters this selection exactly once, when its binding is stored.
    watch_path = f"{PODS_PATH}?watch=true&resourceVersion=0&fieldSelector=spec.nodeName!%3D"
    with cluster.open_connection(cluster.api_port) as connection:
        stream = cluster.send_request(connection, watch_path, accept=f"{PROTOBUF};stream=watch")
        launched_at = time.monotonic()
        cluster.start_scheduler(score_all)
        try:
            wait_for_binding(stream)
            first_bound_at, cpu_first = time.monotonic(), cluster.get_cpu_seconds()
            for _ in range(pod_count - 1):
                wait_for_binding(stream)
            last_bound_at, cpu_last = time.monotonic(), cluster.get_cpu_seconds()
        except TimeoutError as error:
            raise BenchmarkError(f"no pod was bound for {TIMEOUT_S:.0f} s") from error
        finally:
            cluster.check_alive()

    rss = cluster.get_rss_mib()
    metrics = cluster.fetch_text(cluster.scheduler_port, "/metrics")
    pending = cluster.fetch_text(cluster.api_port, f"{PODS_PATH}?limit=1&fieldSelector=spec.nodeName%3D")
    if json.loads(pending)["items"]:
        raise BenchmarkError("the watch counted every pod, yet some are still pending")
    return {
        "peer": "kube-scheduler",
        "version": cluster.get_version("kube-scheduler"),
        "etcd_version": cluster.get_version("etcd"),
        "nodes": node_count,
        "pods": pod_count,
        "score_all": score_all,
        "seed": seed,
        "pods_per_s": round((pod_count - 1) / (last_bound_at - first_bound_at), 1),
        "seconds": round(last_bound_at - first_bound_at, 2),
        "startup_s": round(first_bound_at - launched_at, 2),
        "algorithm_mean_ms": round(
            compute_mean_ms(metrics, "scheduler_scheduling_algorithm_duration_seconds"), 3
        ),
        "rss_mib": rss,
        "cpu_ms_per_pod": {
            name: round(1000 * (cpu_last[name] - cpu_first[name]) / (pod_count - 1), 3) for name in cpu_last
        },
        "tmpfs": cluster.is_on_tmpfs,
        "cores": len(os.sched_getaffinity(0)),
        "load_before": round(load_before, 2),
        "load_after": round(os.getloadavg()[0], 2),
    }


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--nodes", type=int, default=1000, help="fake nodes (default 1000)")
    parser.add_argument("--pods", type=int, default=5000, help="pending pods (default 5000)")
    parser.add_argument("--score-all", action="store_true", help="percentageOfNodesToScore=100")
    parser.add_argument("--bin", metavar="DIR", help="where the servers are (default: PATH)")
    parser.add_argument("--seed", type=int, default=1, help="for node and pod sizes (default 1)")
    args = parser.parse_args()
    if args.nodes < 1 or args.pods < 2:
        parser.error("at least 1 node and 2 pods are needed")
    return args


def main() -> int:
    args = parse_args()
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, exit_on_signal)
    try:
        with ExitStack() as exit_stack:
            cluster = Cluster(exit_stack, args.bin)
            result = measure_throughput(cluster, args.nodes, args.pods, args.score_all, args.seed)
    except (BenchmarkError, OSError, http.client.HTTPException, subprocess.SubprocessError) as error:
        print(f"kube_peer: {error}", file=sys.stderr)
        return 1
    print(json.dumps(result))
    return 0


def exit_on_signal(signal_number: int, _frame: object) -> None:
    """Unwind through the clean-up, which a second signal must not cut short."""
    for ignored_signal in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(ignored_signal, signal.SIG_IGN)
    sys.exit(128 + signal_number)


if __name__ == "__main__":
    sys.exit(main())
