#!/usr/bin/env python3
"""Run the real nova-scheduler on loopback and time it through Nova's own RPC client.

    nova_peer.py up    --dir D --hosts N [--workers W] [--no-scheduler] [--set SECTION.KEY=VALUE]
    nova_peer.py bench --dir D [--requests R] [--concurrency C] [--seconds S]
    nova_peer.py call  --dir D [--instances K] [--group POLICY] [--vcpus V] [--extra-spec KEY=VALUE]
    nova_peer.py down  --dir D

`up` needs a new or empty D. It starts MariaDB, RabbitMQ, Placement (noauth, token "admin") and
nova-scheduler on 127.0.0.1, ports --port-base to --port-base + 9, registers N identical empty
hosts and prints the endpoints as JSON. With --no-scheduler the `scheduler` queue is left for a
replacement, and `bench` and `call` talk to whatever consumes it. Both delete their Placement claims
afterwards, so runs can be repeated; `call --keep` leaves them. Logs are in D/log.

No nova-compute runs: compute_nodes usage never changes, and only Placement sees the claims.

Needs Linux, Python 3.11+ and
    pip: nova==34.0.0 openstack-placement==16.0.0 pymysql gunicorn==27.0.1
    apt: mariadb-server rabbitmq-server
"""

from __future__ import annotations

import argparse
import configparser
import contextlib
import functools
import getpass
import importlib.metadata
import json
import logging
import math
import os
import signal
import socket
import subprocess
import sys
import time
import uuid
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

LOOPBACK = "127.0.0.1"
ACCOUNT = "peer"  # User name and password of the throwaway database and broker.
RABBITMQ_SERVER = "/usr/lib/rabbitmq/bin/rabbitmq-server"
START_ORDER = ("mariadb", "epmd", "rabbitmq", "placement", "scheduler")
PROJECT_ID = "a" * 32
USER_ID = "b" * 32

# Resource class: (total, reserved, allocation ratio), the same on every host.
INVENTORY = {"VCPU": (64, 0, 4.0), "MEMORY_MB": (262144, 512, 1.0), "DISK_GB": (2000, 0, 1.0)}
TRAITS = ("COMPUTE_NODE", "OWNER_NOVA")  # The scheduler requires OWNER_NOVA of every candidate.

# Importing Nova computes the default of `my_ip` by a route lookup for an outside address.
# nova.conf overrides that option anyway, so the lookup is answered with loopback instead.
PIN_MY_IP = f"import oslo_utils.netutils as n; n.get_my_ipv4 = lambda: {LOOPBACK!r}"


@dataclass(frozen=True)
class Stack:
    """One running set of services: its directory, size and ports."""

    root: Path
    hosts: int
    workers: int
    port_base: int

    @classmethod
    def load_state(cls, root: Path) -> Stack:
        state_path = root / "stack.json"
        if not state_path.exists():
            sys.exit(f"{root} holds no stack; run `up` first")
        return cls(**{**json.loads(state_path.read_text()), "root": root})

    def save_state(self) -> None:
        fields = {key: value for key, value in asdict(self).items() if key != "root"}
        (self.root / "stack.json").write_text(json.dumps(fields))

    def get_port(self, name: str) -> int:
        return self.port_base + ("mariadb", "amqp", "placement", "epmd", "dist").index(name)

    def get_database_url(self, name: str) -> str:
        return f"mysql+pymysql://{ACCOUNT}:{ACCOUNT}@{LOOPBACK}:{self.get_port('mariadb')}/{name}"

    @property
    def transport_url(self) -> str:
        return f"rabbit://{ACCOUNT}:{ACCOUNT}@{LOOPBACK}:{self.get_port('amqp')}/"

    @property
    def placement_url(self) -> str:
        return f"http://{LOOPBACK}:{self.get_port('placement')}"

    @property
    def nova_conf(self) -> Path:
        return self.root / "nova.conf"

    @property
    def host_names(self) -> list[str]:
        return [f"host{index:05d}" for index in range(1, self.hosts + 1)]


# Processes


def read_start_ticks(pid: int) -> str | None:
    """Return a live process's start time, which tells it from a later one with the same pid."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    return None if fields[0] == "Z" else fields[19]


def get_live_pid(root: Path, name: str) -> int | None:
    try:
        pid, ticks = (root / f"{name}.pid").read_text().split()
    except FileNotFoundError:
        return None
    return int(pid) if read_start_ticks(int(pid)) == ticks else None


def launch_process(
    stack: Stack, name: str, argv: Sequence[str], env: dict[str, str] | None = None
) -> subprocess.Popen[bytes]:
    """Start a command in its own process group with a minimal environment."""
    base_env = {
        "PATH": "/usr/sbin:/usr/bin:/sbin:/bin",
        "HOME": str(stack.root),
        "LANG": "C.UTF-8",
    }
    with (stack.root / "log" / f"{name}.log").open("ab") as log:
        return subprocess.Popen(
            argv,
            cwd=stack.root,
            env=base_env | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )


def spawn_service(stack: Stack, name: str, argv: Sequence[str], env: dict[str, str] | None = None) -> None:
    pid = launch_process(stack, name, argv, env).pid
    (stack.root / f"{name}.pid").write_text(f"{pid} {read_start_ticks(pid)}\n")


def run_setup_command(stack: Stack, argv: Sequence[str]) -> None:
    if launch_process(stack, "setup", argv).wait():
        sys.exit(f"a setup command failed; see {stack.root}/log/setup.log")


def build_entry_point_argv(module: str, program: str) -> list[str]:
    """Return the argv that runs a console script's `main` under this interpreter."""
    code = f"{PIN_MY_IP}; import sys; sys.argv[0] = {program!r}; from {module} import main"
    return [sys.executable, "-c", f"{code}; sys.exit(main())"]


def can_connect(connection: contextlib.AbstractContextManager[object]) -> bool:
    with connection:
        return True


def wait_until(stack: Stack, name: str, is_ready: Callable[[], bool], timeout: float = 120) -> None:
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline and get_live_pid(stack.root, name):
        with contextlib.suppress(Exception):
            if is_ready():
                return
        time.sleep(0.3)
    sys.exit(f"{name} did not become ready; see {stack.root}/log/{name}.log")


def stop_service(root: Path, name: str) -> None:
    if pid := get_live_pid(root, name):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGTERM)
            deadline = time.monotonic() + 15
            while get_live_pid(root, name) and time.monotonic() < deadline:
                time.sleep(0.1)
            os.killpg(pid, signal.SIGKILL)
    (root / f"{name}.pid").unlink(missing_ok=True)


def get_process_tree(root: Path, name: str) -> list[Any]:
    import psutil

    pid = get_live_pid(root, name)
    if pid is None:
        return []
    leader = psutil.Process(pid)
    return [leader, *leader.children(recursive=True)]


def get_cpu_seconds(root: Path, name: str) -> float:
    return float(sum(sum(process.cpu_times()[:2]) for process in get_process_tree(root, name)))


# Services


def write_configs(stack: Stack, overrides: Sequence[tuple[str, str]]) -> None:
    nova: dict[str, dict[str, object]] = {
        "DEFAULT": {
            "host": "controller",
            "my_ip": LOOPBACK,
            "state_path": stack.root,
            "transport_url": stack.transport_url,
            "service_down_time": 10**8,  # The fake hosts send no heartbeats.
        },
        "api_database": {"connection": stack.get_database_url("nova_api")},
        "database": {"connection": stack.get_database_url("nova_cell1")},
        "oslo_concurrency": {"lock_path": stack.root / "locks"},
        "placement": {
            "auth_type": "admin_token",
            "token": "admin",
            "endpoint": stack.placement_url,
            "endpoint_override": stack.placement_url,
        },
        "scheduler": {"workers": stack.workers},
    }
    for option, value in overrides:
        section, _, key = option.rpartition(".")
        nova.setdefault(section or "DEFAULT", {})[key] = value
    placement: dict[str, dict[str, object]] = {
        "api": {"auth_strategy": "noauth2"},
        "placement_database": {"connection": stack.get_database_url("placement")},
    }
    for path, sections in ((stack.nova_conf, nova), (stack.root / "placement.conf", placement)):
        parser = configparser.ConfigParser(interpolation=None)
        parser.read_dict(sections)
        with path.open("w") as file:
            parser.write(file)


def connect_database(stack: Stack) -> Any:
    import pymysql

    return pymysql.connect(host=LOOPBACK, port=stack.get_port("mariadb"), user=ACCOUNT, password=ACCOUNT)


def connect_broker(stack: Stack) -> Any:
    import amqp

    return amqp.Connection(f"{LOOPBACK}:{stack.get_port('amqp')}", ACCOUNT, ACCOUNT)


def fetch_placement_status(stack: Stack, method: str, path: str) -> int:
    with contextlib.closing(HTTPConnection(LOOPBACK, stack.get_port("placement"), timeout=60)) as http:
        http.request(method, path, headers={"X-Auth-Token": "admin"})
        return http.getresponse().status


def start_mariadb(stack: Stack) -> None:
    statements = [f"CREATE USER '{ACCOUNT}'@'{LOOPBACK}' IDENTIFIED BY '{ACCOUNT}';"]
    for name in ("nova_api", "nova_cell1", "placement"):
        statements.append(f"CREATE DATABASE {name} CHARACTER SET utf8;")
        statements.append(f"GRANT ALL ON {name}.* TO '{ACCOUNT}'@'{LOOPBACK}';")
    init_file = stack.root / "init.sql"
    init_file.write_text("\n".join(statements) + "\n")
    common_options = [
        "--no-defaults",
        f"--datadir={stack.root / 'mariadb'}",
        f"--user={getpass.getuser()}",
        "--skip-name-resolve",
    ]
    run_setup_command(stack, ["mariadb-install-db", *common_options, "--skip-test-db"])
    server_options = [
        f"--bind-address={LOOPBACK}",
        f"--port={stack.get_port('mariadb')}",
        "--socket=mariadb.sock",
        f"--init-file={init_file}",
        "--innodb-buffer-pool-size=512M",
        "--max-connections=500",
    ]
    spawn_service(stack, "mariadb", ["mariadbd", *common_options, *server_options])
    wait_until(stack, "mariadb", lambda: can_connect(connect_database(stack)))


def start_rabbitmq(stack: Stack) -> None:
    home = stack.root / "rabbitmq"
    home.mkdir()
    (home / "enabled_plugins").write_text("[].\n")
    (home / "rabbitmq.conf").write_text(
        f"listeners.tcp.1 = {LOOPBACK}:{stack.get_port('amqp')}\n"
        f"default_user = {ACCOUNT}\n"
        f"default_pass = {ACCOUNT}\n"
    )
    epmd_port, dist_port = stack.get_port("epmd"), stack.get_port("dist")
    spawn_service(stack, "epmd", ["epmd", "-address", LOOPBACK, "-port", str(epmd_port)])
    wait_until(stack, "epmd", lambda: can_connect(socket.create_connection((LOOPBACK, epmd_port))))
    env = {
        "ERL_EPMD_ADDRESS": LOOPBACK,
        "ERL_EPMD_PORT": str(epmd_port),
        # ERL_FLAGS also reaches the short-lived nodes that RabbitMQ starts for its own checks.
        "ERL_FLAGS": "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}"
        f" inet_dist_listen_min {dist_port} inet_dist_listen_max {dist_port + 5}",
        "RABBITMQ_DIST_PORT": str(dist_port),
        "RABBITMQ_NODENAME": f"novapeer{stack.port_base}@localhost",
        "RABBITMQ_CONF_ENV_FILE": str(home / "rabbitmq-env.conf"),
        "RABBITMQ_CONFIG_FILE": str(home / "rabbitmq.conf"),
        "RABBITMQ_ADVANCED_CONFIG_FILE": str(home / "advanced.config"),
        "RABBITMQ_ENABLED_PLUGINS_FILE": str(home / "enabled_plugins"),
        "RABBITMQ_MNESIA_BASE": str(home / "mnesia"),
        "RABBITMQ_LOG_BASE": str(stack.root / "log"),
    }
    spawn_service(stack, "rabbitmq", [RABBITMQ_SERVER], env)
    wait_until(stack, "rabbitmq", lambda: can_connect(connect_broker(stack)))


def build_placement_argv(gunicorn_options: Sequence[str]) -> list[str]:
    argv = [sys.executable, "-m", "gunicorn", *gunicorn_options]
    if get_nova_release() > 29:
        return [*argv, "--no-control-socket", "placement.wsgi.api:application"]
    return [*argv, "placement.wsgi:init_application()"]


def start_placement(stack: Stack) -> None:
    manage = build_entry_point_argv("placement.cmd.manage", "placement-manage")
    run_setup_command(stack, [*manage, "--config-file", "placement.conf", "db", "sync"])
    options = [
        f"--bind={LOOPBACK}:{stack.get_port('placement')}",
        f"--workers={max(2, stack.workers)}",
        "--timeout=300",
    ]
    argv = build_placement_argv(options)
    spawn_service(stack, "placement", argv, {"OS_PLACEMENT_CONFIG_DIR": str(stack.root)})
    wait_until(stack, "placement", lambda: fetch_placement_status(stack, "GET", "/") == 200)


def create_nova_schemas(stack: Stack) -> None:
    manage = [*build_entry_point_argv("nova.cmd.manage", "nova-manage"), "--config-file", "nova.conf"]
    run_setup_command(stack, [*manage, "api_db", "sync"])
    run_setup_command(stack, [*manage, "db", "sync", "--local_cell"])


def register_hosts(stack: Stack, service_version: int) -> None:
    """Write the cell, and the rows that each nova-compute would create at its first start."""
    now = datetime.now(UTC).replace(tzinfo=None)
    hosts = [
        (row_id, name, str(uuid.uuid5(uuid.NAMESPACE_OID, name)))
        for row_id, name in enumerate(stack.host_names, start=1)
    ]
    vcpus, _, cpu_ratio = INVENTORY["VCPU"]
    memory, reserved_memory, ram_ratio = INVENTORY["MEMORY_MB"]
    disk, _, disk_ratio = INVENTORY["DISK_GB"]
    service = {
        "binary": "nova-compute",
        "topic": "compute",
        "report_count": 1,
        "disabled": False,
        "forced_down": False,
        "deleted": 0,
        "last_seen_up": now,
        "version": service_version,
    }
    node = {
        "vcpus": vcpus,
        "vcpus_used": 0,
        "memory_mb": memory,
        "memory_mb_used": reserved_memory,
        "free_ram_mb": memory - reserved_memory,
        "local_gb": disk,
        "local_gb_used": 0,
        "free_disk_gb": disk,
        "disk_available_least": disk,
        "cpu_allocation_ratio": cpu_ratio,
        "ram_allocation_ratio": ram_ratio,
        "disk_allocation_ratio": disk_ratio,
        "hypervisor_type": "QEMU",
        "hypervisor_version": 8002000,
        "cpu_info": '{"arch": "x86_64"}',
        "supported_instances": '[["x86_64", "kvm", "hvm"]]',
        "host_ip": LOOPBACK,
        "current_workload": 0,
        "running_vms": 0,
        "metrics": "[]",
        "stats": "{}",
        "mapped": 1,
        "deleted": 0,
        "updated_at": now,
    }
    with connect_database(stack) as database, database.cursor() as cursor:
        cursor.execute("SELECT name, id FROM placement.resource_classes")
        class_ids = dict(cursor.fetchall())
        cursor.execute("SELECT name, id FROM placement.traits")
        trait_ids = dict(cursor.fetchall())
        tables: dict[str, list[dict[str, object]]] = {
            "nova_api.cell_mappings": [
                {
                    "id": 1,
                    "uuid": str(uuid.uuid5(uuid.NAMESPACE_OID, "cell1")),
                    "name": "cell1",
                    "transport_url": stack.transport_url,
                    "database_connection": stack.get_database_url("nova_cell1"),
                    "disabled": False,
                }
            ],
            "nova_api.host_mappings": [{"cell_id": 1, "host": name} for _, name, _ in hosts],
            "nova_cell1.services": [
                {**service, "id": row_id, "host": name, "uuid": str(uuid.uuid4())}
                for row_id, name, _ in hosts
            ],
            "nova_cell1.compute_nodes": [
                {
                    **node,
                    "service_id": row_id,
                    "host": name,
                    "hypervisor_hostname": name,
                    "uuid": node_uuid,
                }
                for row_id, name, node_uuid in hosts
            ],
            "placement.resource_providers": [
                {
                    "id": row_id,
                    "root_provider_id": row_id,
                    "uuid": node_uuid,
                    "name": name,
                    "generation": 1,
                }
                for row_id, name, node_uuid in hosts
            ],
            "placement.resource_provider_traits": [
                {"resource_provider_id": row_id, "trait_id": trait_ids[trait]}
                for row_id, _, _ in hosts
                for trait in TRAITS
            ],
            "placement.inventories": [
                {
                    "resource_provider_id": row_id,
                    "resource_class_id": class_ids[resource_class],
                    "total": total,
                    "reserved": reserved,
                    "min_unit": 1,
                    "max_unit": total,
                    "step_size": 1,
                    "allocation_ratio": ratio,
                }
                for row_id, _, _ in hosts
                for resource_class, (total, reserved, ratio) in INVENTORY.items()
            ],
        }
        for table, rows in tables.items():
            columns = ", ".join(f"`{column}`" for column in ("created_at", *rows[0]))
            placeholders = ", ".join(["%s"] * (len(rows[0]) + 1))
            cursor.executemany(
                f"INSERT INTO {table} ({columns}) VALUES ({placeholders})",
                [(now, *row.values()) for row in rows],
            )
        database.commit()
        cursor.execute(f"ANALYZE TABLE {', '.join(tables)}")


def start_scheduler(stack: Stack, client: NovaClient) -> None:
    argv = [*build_entry_point_argv("nova.cmd.scheduler", "nova-scheduler"), "--config-file", "nova.conf"]
    spawn_service(stack, "scheduler", argv)

    def is_consuming() -> bool:
        with connect_broker(stack) as broker:
            queue = broker.channel().queue_declare("scheduler", passive=True)
            return bool(queue.consumer_count >= stack.workers)

    def is_idle() -> bool:
        initial_cpu_s = get_cpu_seconds(stack.root, "scheduler")
        time.sleep(2)
        return get_cpu_seconds(stack.root, "scheduler") - initial_cpu_s < 0.1

    wait_until(stack, "scheduler", is_consuming)
    # Live hosts report their instances periodically. Until a host has reported twice, the
    # scheduler queries the database for it on every request, which would be an unfair test.
    for host in stack.host_names * 2:
        client.api.sync_instance_info(client.create_context(), host, [])
    wait_until(stack, "scheduler", is_idle, timeout=900)


# Client


@functools.cache
def import_nova_objects() -> Any:
    """Import Nova without eventlet, and return the module `nova.objects` with its classes registered."""
    warnings.simplefilter("ignore")
    logging.getLogger().setLevel(logging.ERROR)
    exec(PIN_MY_IP, {})
    os.environ["OS_NOVA_DISABLE_EVENTLET_PATCHING"] = "true"
    from nova import monkey_patch

    if get_nova_release() > 29:
        monkey_patch.patch(backend="threading")
    from nova import objects

    objects.register_all()
    return objects


def build_numa_cell(cell_id: int, shared_count: int, dedicated_count: int) -> Any:
    """Return an empty NUMACell without SMT, with half of a host's memory in small pages."""
    objects, memory_mb = import_nova_objects(), INVENTORY["MEMORY_MB"][0] // 2
    cpu_count = shared_count + dedicated_count
    cpus = range(cell_id * cpu_count, (cell_id + 1) * cpu_count)
    return objects.NUMACell(
        id=cell_id,
        socket=cell_id,
        cpuset=set(cpus[:shared_count]),
        pcpuset=set(cpus[shared_count:]),
        siblings=[{cpu} for cpu in cpus],
        pinned_cpus=set(),
        cpu_usage=0,
        memory=memory_mb,
        memory_usage=0,
        mempages=[objects.NUMAPagesTopology(size_kb=4, total=memory_mb * 256, used=0, reserved=0)],
    )


def get_nova_release() -> int:
    return int(importlib.metadata.version("nova").partition(".")[0])


class NovaClient:
    """Calls the scheduler the way nova-conductor does for a new server."""

    def __init__(self, stack: Stack) -> None:
        objects = import_nova_objects()
        from nova import config, context
        from nova.scheduler import rpcapi

        config.parse_args(["nova_peer", "--config-file", str(stack.nova_conf)], configure_db=False)
        self.objects = objects
        self.api = rpcapi.SchedulerAPI()
        self.auth_token: str | None = None
        self._context_class = context.RequestContext

    def create_context(self) -> Any:
        return self._context_class(
            USER_ID, PROJECT_ID, roles=["member", "reader"], is_admin=False, auth_token=self.auth_token
        )

    def build_request(
        self,
        instances: int = 1,
        vcpus: int = 2,
        extra_specs: dict[str, str] | None = None,
        group_policy: str | None = None,
    ) -> tuple[Any, list[str]]:
        """Build a RequestSpec and the UUIDs of the instances that it asks for."""
        from nova.virt import hardware

        objects = self.objects
        instance_uuids = [str(uuid.uuid4()) for _ in range(instances)]
        flavor = objects.Flavor(
            id=1,
            flavorid="1",
            name="peer.medium",
            vcpus=vcpus,
            memory_mb=4096,
            root_gb=20,
            ephemeral_gb=0,
            swap=0,
            rxtx_factor=1.0,
            vcpu_weight=0,
            disabled=False,
            is_public=True,
            description=None,
            extra_specs=extra_specs or {},
        )
        image = {
            "id": str(uuid.uuid5(uuid.NAMESPACE_OID, "image")),
            "status": "active",
            "disk_format": "qcow2",
            "container_format": "bare",
            "min_ram": 0,
            "min_disk": 0,
            "properties": {"hw_architecture": "x86_64"},
        }
        group, hints = None, {}
        if group_policy:
            group = objects.InstanceGroup(
                uuid=str(uuid.uuid4()),
                name="peer-group",
                project_id=PROJECT_ID,
                user_id=USER_ID,
                policy=group_policy,
                policies=[group_policy],
                _rules={},
                members=instance_uuids,
                hosts=[],
            )
            hints = {"group": group.uuid}
        spec = objects.RequestSpec.from_components(
            self.create_context(),
            instance_uuids[0],
            image,
            flavor,
            numa_topology=hardware.numa_get_constraints(flavor, objects.ImageMeta.from_dict(image)),
            pci_requests=objects.InstancePCIRequests(requests=[]),
            filter_properties={"scheduler_hints": hints},
            instance_group=group,
            availability_zone=None,
        )
        spec.num_instances = instances
        spec.is_bfv = False
        return spec, instance_uuids

    def select_destinations(self, spec: Any, instance_uuids: list[str]) -> Any:
        return self.api.select_destinations(
            self.create_context(), spec, instance_uuids, return_objects=True, return_alternates=True
        )


def release_claims(stack: Stack, instance_uuids: Sequence[str]) -> int:
    """Delete these instances' claims and return how many of them had one."""
    statuses = [
        fetch_placement_status(stack, "DELETE", f"/allocations/{instance_uuid}")
        for instance_uuid in instance_uuids
    ]
    return statuses.count(204)


def compute_percentile_ms(sorted_latencies: Sequence[float], fraction: float) -> float | None:
    if not sorted_latencies:
        return None
    return round(1000 * sorted_latencies[math.ceil(fraction * len(sorted_latencies)) - 1], 1)


# Commands


def start_stack(args: argparse.Namespace) -> None:
    stack = Stack(args.dir, args.hosts, args.workers, args.port_base)
    if stack.root.exists() and any(stack.root.iterdir()):
        sys.exit(f"{stack.root} is not empty")
    for port in range(stack.port_base, stack.port_base + 10):
        try:
            socket.create_server((LOOPBACK, port)).close()
        except OSError:
            sys.exit(f"port {port} is taken; choose another --port-base")
    (stack.root / "log").mkdir(parents=True)
    stack.save_state()
    write_configs(stack, args.set)
    try:
        start_mariadb(stack)
        start_rabbitmq(stack)
        start_placement(stack)
        create_nova_schemas(stack)
        client = NovaClient(stack)
        register_hosts(stack, client.objects.service.SERVICE_VERSION)
        if not args.no_scheduler:
            start_scheduler(stack, client)
    except BaseException:
        stop_stack(args)
        raise
    endpoints = {
        "transport_url": stack.transport_url,
        "placement_url": stack.placement_url,
        "placement_token": "admin",
        "nova_conf": str(stack.nova_conf),
    }
    print(json.dumps(endpoints))


def run_benchmark(args: argparse.Namespace) -> None:
    stack = Stack.load_state(args.dir)
    client = NovaClient(stack)
    deadline = math.inf

    def send_request(request: tuple[Any, list[str]]) -> float | str | None:
        """Return the latency, the name of the error, or None if time ran out before sending."""
        started = time.perf_counter()
        if started > deadline:
            return None
        try:
            client.select_destinations(*request)
        except Exception as error:
            return type(error).__name__
        return time.perf_counter() - started

    warmup = [client.build_request() for _ in range(2 * stack.workers)]
    for request in warmup:
        send_request(request)
    release_claims(stack, [uuids[0] for _, uuids in warmup])

    requests = [client.build_request() for _ in range(args.requests)]
    services = ("scheduler", "placement", "mariadb", "rabbitmq")
    load_before = os.getloadavg()[0]
    cpu_before = {name: get_cpu_seconds(stack.root, name) for name in services}
    started = time.perf_counter()
    deadline = started + args.seconds
    with ThreadPoolExecutor(args.concurrency) as pool:
        outcomes = list(pool.map(send_request, requests))
    elapsed = time.perf_counter() - started
    cpu = {name: get_cpu_seconds(stack.root, name) - cpu_before[name] for name in services}

    sent_uuids = [
        uuids[0] for (_, uuids), outcome in zip(requests, outcomes, strict=True) if outcome is not None
    ]
    latencies = sorted(outcome for outcome in outcomes if isinstance(outcome, float))
    errors = Counter(outcome for outcome in outcomes if isinstance(outcome, str))
    memory = [process.memory_full_info() for process in get_process_tree(stack.root, "scheduler")]
    result = {
        "hosts": stack.hosts,
        "workers": stack.workers,
        "concurrency": args.concurrency,
        "requests": len(sent_uuids),
        "decisions_per_s": round(len(latencies) / elapsed, 2),
        "p50_ms": compute_percentile_ms(latencies, 0.50),
        "p99_ms": compute_percentile_ms(latencies, 0.99),
        "errors": errors.total(),
        "error_types": errors,
        # Summed over the parent and its workers; PSS counts shared pages once.
        "scheduler_rss_mib": round(sum(info.rss for info in memory) / 2**20) if memory else None,
        "scheduler_pss_mib": round(sum(info.pss for info in memory) / 2**20) if memory else None,
        "cpu_ms_per_request": {name: round(1000 * cpu[name] / len(sent_uuids), 1) for name in services},
        "load_1m": [round(load_before, 2), round(os.getloadavg()[0], 2)],
        "claims_found": release_claims(stack, sent_uuids),
    }
    print(json.dumps(result))


def send_call(args: argparse.Namespace) -> None:
    stack = Stack.load_state(args.dir)
    client = NovaClient(stack)
    spec, uuids = client.build_request(args.instances, args.vcpus, dict(args.extra_spec), args.group)
    try:
        reply = client.select_destinations(spec, uuids)
    except Exception as error:
        print(json.dumps({"error": type(error).__name__, "message": str(error).split("\n")[0]}))
        sys.exit(1)
    print(json.dumps([[selection.obj_to_primitive() for selection in row] for row in reply], indent=2))
    if not args.keep:
        release_claims(stack, uuids)


def stop_stack(args: argparse.Namespace) -> None:
    for name in reversed(START_ORDER):
        stop_service(args.dir, name)


def parse_positive_int(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_assignment(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise argparse.ArgumentTypeError("expected KEY=VALUE")
    return key, value


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)

    def add_command(name: str, handler: Callable[[argparse.Namespace], None]) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name)
        subparser.add_argument("--dir", type=lambda text: Path(text).resolve(), required=True)
        subparser.set_defaults(handler=handler)
        return subparser

    subparser = add_command("up", start_stack)
    subparser.add_argument("--hosts", type=parse_positive_int, required=True)
    subparser.add_argument("--workers", type=parse_positive_int, default=2, help="nova-scheduler processes")
    subparser.add_argument("--port-base", type=parse_positive_int, default=21000)
    subparser.add_argument("--no-scheduler", action="store_true")
    subparser.add_argument(
        "--set", type=parse_assignment, action="append", default=[], help="nova.conf option"
    )

    subparser = add_command("bench", run_benchmark)
    subparser.add_argument("--requests", type=parse_positive_int, default=100)
    subparser.add_argument("--concurrency", type=parse_positive_int, default=1)
    subparser.add_argument(
        "--seconds", type=parse_positive_int, default=60, help="stop sending after this long"
    )

    subparser = add_command("call", send_call)
    subparser.add_argument("--instances", type=parse_positive_int, default=1)
    subparser.add_argument(
        "--group", choices=("affinity", "anti-affinity", "soft-affinity", "soft-anti-affinity")
    )
    subparser.add_argument("--vcpus", type=parse_positive_int, default=2)
    subparser.add_argument("--extra-spec", type=parse_assignment, action="append", default=[])
    subparser.add_argument("--keep", action="store_true", help="leave the claims in Placement")

    add_command("down", stop_stack)
    args = parser.parse_args()
    args.handler(args)


if __name__ == "__main__":
    main()
