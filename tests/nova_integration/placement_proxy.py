"""A mock of Keystone and Neutron, and a proxy for Placement, with fault injection."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from tests.benchmarks import nova_peer as peer
from tests.nova_integration.placement_api import send_request

PASSWORD = "keystone-secret"


class PlacementProxy(ThreadingHTTPServer):
    def __init__(self, stack):
        super().__init__((peer.LOOPBACK, 0), _RequestHandler)
        self.stack, self.url = stack, f"http://{peer.LOOPBACK}:{self.server_port}"
        self.token = "token-secret-1"
        self.calls = []
        # Neutron's resources, by id.
        self.ports, self.subnets = {}, {}
        # Receives a function that forwards the claim, and returns the response status.
        self.on_claim = lambda send_upstream: send_upstream()

    def list_calls_except_verification(self):
        return [call for call in self.calls if not call.endswith("/usages")]

    @property
    def config(self):
        return f"""
[placement]
auth_section = service_login
endpoint_override =
region_name = here
[service_login]
auth_type = v3password
auth_url = {self.url}/v3
username = nova
password = {PASSWORD}
user_domain_name = Default
project_id = service
"""


class _RequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path == "/v3/auth/tokens":
            return self._issue_token(json.loads(body)["auth"]["identity"]["password"]["user"])
        if self.path == "/v3":
            version = {
                "id": "v3.14",
                "status": "stable",
                "links": [{"rel": "self", "href": f"{server.url}/v3"}],
            }
            return self._send_json(200, json.dumps({"version": version}).encode())
        if self.headers["X-Auth-Token"] != server.token and self.path != "/":
            return self._send_json(401, b"{}")
        if self.path.startswith("/v2.0/"):
            return self._serve_neutron()
        server.calls.append(f"{self.command} {self.path}")
        response_body = b""

        def send_upstream():
            nonlocal response_body
            status, response_body = send_request(server.stack, self.command, self.path, body or None)
            return status

        status = server.on_claim(send_upstream) if self.command == "POST" else send_upstream()
        self._send_json(status, response_body)

    do_POST = do_PUT = do_DELETE = do_GET

    def _serve_neutron(self):
        url = urlsplit(self.path)
        collection, _, resource_id = url.path.removeprefix("/v2.0/").partition("/")
        if collection == "extensions":
            document = {"extensions": [{"alias": "segment", "name": "Segment"}]}
        elif not resource_id:
            network_ids = parse_qs(url.query).get("network_id", ())
            document = {
                "subnets": [
                    subnet for subnet in self.server.subnets.values() if subnet["network_id"] in network_ids
                ]
            }
        elif resource := getattr(self.server, collection).get(resource_id):
            document = {collection.removesuffix("s"): resource}
        else:
            return self._send_json(404, b"{}")
        return self._send_json(200, json.dumps(document).encode())

    def _issue_token(self, user):
        if user["password"] != PASSWORD:
            return self._send_json(401, b"{}")
        endpoints = [{"interface": "internal", "region": "here", "region_id": "here", "url": self.server.url}]
        token = {
            "expires_at": "2999-01-01T00:00:00Z",
            "catalog": [{"type": name, "endpoints": endpoints} for name in ("placement", "network")],
        }
        self._send_json(201, json.dumps({"token": token}).encode(), {"X-Subject-Token": self.server.token})

    def _send_json(self, status, body, headers=None):
        self.send_response(status)
        for key, value in {
            "Content-Type": "application/json",
            "Content-Length": len(body),
            **(headers or {}),
        }.items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def run_placement_proxy(stack):
    with PlacementProxy(stack) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        yield proxy
        proxy.shutdown()
