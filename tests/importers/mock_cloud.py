"""A mock of Keystone, Nova's API and Placement on loopback, which serves examples/openstack.

It also runs in Nova's environment, on Python 3.11.
"""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

EXAMPLE_DIRECTORY = Path(__file__).parents[2] / "examples/openstack"
PAGE_SIZE = 2
PASSWORD = "mock-password"
# Placement's noauth mode treats this token as an admin's.
TOKEN = "admin"
GROUP_ID = "1e6c4ad3-0451-4875-9cae-1685f035c430"
RETIRED_FLAVOR = {
    "Name": "m0.retired",
    "VCPUs": 2,
    "RAM": 6144,
    "Disk": 30,
    "Ephemeral": 0,
    "Swap": 0,
    "Properties": {},
}
# path: (collection, the query parameter without which Nova lists only the caller's or public items)
COMPUTE_PATHS = {
    "/os-hypervisors/detail": ("hypervisors", None),
    "/os-services": ("services", None),
    "/os-aggregates": ("aggregates", None),
    "/flavors/detail": ("flavors", "is_public"),
    "/servers/detail": ("servers", "all_tenants"),
    "/os-server-groups": ("server_groups", "all_projects"),
}


def load_example(name):
    return json.loads((EXAMPLE_DIRECTORY / f"{name}.json").read_text())


def build_server(row, flavor):
    return {
        "id": row["ID"],
        "name": row["Name"],
        "status": row["Status"],
        "tenant_id": row["Project ID"],
        "image": "" if "volume" in row["Image ID"] else {"id": row["Image ID"], "links": []},
        "flavor": {
            "original_name": flavor["Name"],
            "extra_specs": flavor["Properties"],
            **{key.lower(): flavor[key] for key in ("VCPUs", "RAM", "Disk", "Ephemeral", "Swap")},
        },
        "OS-EXT-SRV-ATTR:hypervisor_hostname": row["Host"],
        "OS-EXT-STS:task_state": row["Task State"],
        "pinned_availability_zone": row["Pinned Availability Zone"],
        "scheduler_hints": row["Scheduler Hints"],
    }


def build_compute_collections():
    """Return the items of each collection, as Nova's API formats them."""
    flavors = {flavor["Name"]: flavor for flavor in [*load_example("flavors"), RETIRED_FLAVOR]}
    servers = load_example("servers")
    members = [row["ID"] for row in servers if GROUP_ID in str(row["Scheduler Hints"])]
    return {
        "hypervisors": [
            {
                "id": row["ID"],
                "hypervisor_hostname": row["Hypervisor Hostname"],
                "hypervisor_version": 8002000,
                "state": row["State"],
                "status": "enabled",
                "cpu_info": {
                    "arch": "x86_64",
                    "vendor": "Intel",
                    "model": "Icelake-Server",
                    "features": ["avx2"],
                },
                "service": {
                    "id": 1,
                    "host": row["Hypervisor Hostname"].split(".")[0],
                    "disabled_reason": None,
                },
            }
            for row in load_example("hypervisors")
        ],
        "services": [
            {key.lower().replace(" ", "_"): value for key, value in row.items()}
            for row in load_example("compute-services")
        ],
        "aggregates": [
            {
                "id": row["ID"],
                "name": row["Name"],
                "availability_zone": row["Availability Zone"],
                "hosts": row["Hosts"],
                "metadata": row["Properties"],
            }
            for row in load_example("aggregates")
        ],
        "flavors": [
            {key.lower(): row[key] for key in ("ID", "Name", "RAM", "Disk", "VCPUs")}
            | {
                "swap": row["Swap"] or "",
                "OS-FLV-EXT-DATA:ephemeral": row["Ephemeral"],
                "extra_specs": row["Properties"],
            }
            for row in load_example("flavors")
        ],
        "servers": [build_server(row, flavors[row["Flavor"]]) for row in servers],
        "server_groups": [
            *(
                {"id": f"empty-{index}", "name": "x", "policy": "affinity", "rules": {}, "members": []}
                for index in range(3)
            ),
            {
                "id": GROUP_ID,
                "name": "web",
                "policy": "anti-affinity",
                "rules": {"max_server_per_host": 2},
                "members": members,
            },
        ],
    }


def build_placement_bodies():
    """Return Placement's response body for each path."""
    providers = load_example("resource-providers")
    bodies = {"/resource_providers": {"resource_providers": providers}}
    for provider in providers:
        inventories = {
            row.pop("resource_class"): row for row in load_example(f"inventories/{provider['uuid']}")
        }
        usages = {name: row.pop("used") for name, row in inventories.items()}
        for name, value in {"inventories": inventories, "usages": usages, "traits": []}.items():
            bodies[f"/resource_providers/{provider['uuid']}/{name}"] = {
                name: value,
                "resource_provider_generation": 1,
            }
    return bodies


class MockCloud(ThreadingHTTPServer):
    """`requests` records each (method, path, microversion). `error_statuses` makes paths fail."""

    def __init__(self, placement_url=None, tls_context=None):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        if tls_context:
            self.socket = tls_context.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls_context else 'http'}://127.0.0.1:{self.server_port}"
        self.placement_url = placement_url or f"{self.url}/placement"
        self.collections, self.placement_bodies = build_compute_collections(), build_placement_bodies()
        self.max_compute_version = "2.104"
        self.requests, self.error_statuses = [], {}

    def write_clouds_file(self, path, password=PASSWORD, **options):
        auth = {
            "auth_url": f"{self.url}/v3",
            "username": "u",
            "password": password,
            "project_id": "p",
            "user_domain_id": "d",
        }
        path.write_text(
            json.dumps({"clouds": {"mock": {"auth_type": "v3password", "auth": auth, **options}}})
        )
        return path

    def build_token(self):
        urls = {"compute": f"{self.url}/compute/v2.1", "placement": self.placement_url}
        catalog = [
            {"type": name, "endpoints": [{"interface": "public", "url": url}]} for name, url in urls.items()
        ]
        return {"token": {"methods": ["password"], "expires_at": "2999-01-01T00:00:00Z", "catalog": catalog}}

    def find_body(self, path, query):
        if path.rstrip("/") in ("/compute", "/compute/v2.1"):
            return self.build_versions(
                "/compute/v2.1", id="v2.1", min_version="2.1", version=self.max_compute_version
            )
        if path.rstrip("/") == "/placement":
            return self.build_versions("/placement", id="v1.0", min_version="1.0", max_version="1.39")
        if path.startswith("/placement"):
            return self.placement_bodies.get(path.removeprefix("/placement"))
        name, scope_parameter = COMPUTE_PATHS[path.removeprefix("/compute/v2.1")]
        items = self.collections[name] if scope_parameter in (None, *query) else []
        if name in ("services", "aggregates"):
            return {name: items}
        start = int(query.get("offset", 0))
        if "marker" in query:
            start = [str(item["id"]) for item in items].index(query["marker"]) + 1
        body = {name: items[start : start + PAGE_SIZE]}
        if len(body[name]) == PAGE_SIZE and name != "server_groups":
            # As behind a proxy, the link has a path that the client cannot use.
            body[f"{name}_links"] = [
                {"rel": "next", "href": f"{self.url}/internal?marker={body[name][-1]['id']}"}
            ]
        return body

    def build_versions(self, path, **fields):
        return {
            "versions": [{"status": "CURRENT", "links": [{"rel": "self", "href": self.url + path}], **fields}]
        }


class RequestHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.requests.append(("POST", self.path, None))
        is_valid = f'"{PASSWORD}"' in self.rfile.read(int(self.headers["Content-Length"])).decode()
        self.send_json(*((201, self.server.build_token()) if is_valid else (401, {})))

    def do_GET(self):
        url = urlsplit(self.path)
        self.server.requests.append(("GET", url.path, self.headers["OpenStack-API-Version"]))
        if status := self.server.error_statuses.get(url.path):
            return self.send_json(status, {})
        body = self.server.find_body(url.path, dict(parse_qsl(url.query)))
        self.send_json(404 if body is None else 200, body or {})

    def send_json(self, status, body):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("X-Subject-Token", TOKEN)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *arguments):
        pass


@contextmanager
def run_mock_cloud(placement_url=None, tls_context=None):
    """Yield a running MockCloud. With `placement_url`, its catalog lists that Placement."""
    with MockCloud(placement_url, tls_context) as cloud:
        threading.Thread(target=cloud.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        try:
            yield cloud
        finally:
            cloud.shutdown()
