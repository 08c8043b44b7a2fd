"""TLS with a CA that lacks the keyUsage extension, as kolla-ansible generates."""

import socket
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from steelyard.importers.merge import import_fleet
from steelyard.messages.errors import Unavailable
from steelyard.nova.placement_client import PlacementClient
from steelyard.nova.transport import Transport
from tests.importers.mock_cloud import run_mock_cloud


class TraitsHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'{"traits": ["CUSTOM_A"]}')


@pytest.fixture(scope="module")
def certificate_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("certificates")
    (directory / "openssl.cnf").write_text("")
    ca_options = "-addext basicConstraints=critical,CA:TRUE"
    server_options = "-CA ca.pem -CAkey ca.key -addext subjectAltName=IP:127.0.0.1"
    for name, options in (("ca", ca_options), ("other-ca", ca_options), ("server", server_options)):
        command = "openssl req -x509 -config openssl.cnf -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
        command += f" -subj /CN={name} -keyout {name}.key -out {name}.pem {options}"
        subprocess.run(command.split(), cwd=directory, check=True, capture_output=True)
    return directory


@pytest.fixture(scope="module")
def server_context(certificate_directory):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate_directory / "server.pem", certificate_directory / "server.key")
    return context


@pytest.fixture(scope="module")
def server_port(server_context):
    with ThreadingHTTPServer(("127.0.0.1", 0), TraitsHandler) as server:
        server.socket = server_context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()


@pytest.fixture
def placement_factory(nova, certificate_directory, server_port):
    def create_client(host, ca_name, options=""):
        return PlacementClient.from_conf(
            nova.parse_conf(
                f"[placement]\nauth_type = admin_token\ntoken = t\nendpoint = https://{host}:{server_port}\n"
                f"cafile = {certificate_directory / ca_name}.pem\n{options}"
            )
        )

    return create_client


@pytest.mark.parametrize(("ca_name", "options"), [("ca", ""), ("other-ca", "insecure = true")])
@pytest.mark.filterwarnings("ignore:Unverified HTTPS")
async def test_http_client_connects(placement_factory, ca_name, options):
    assert await placement_factory("127.0.0.1", ca_name, options).fetch_traits() == {"CUSTOM_A"}


@pytest.mark.parametrize(
    ("host", "ca_name", "expected_cause"),
    [("127.0.0.1", "other-ca", "unable to get local issuer"), ("localhost", "ca", "Hostname mismatch")],
)
async def test_http_client_verifies_chain_and_name(placement_factory, host, ca_name, expected_cause):
    with pytest.raises(Unavailable, match=expected_cause):
        await placement_factory(host, ca_name).fetch_traits()


def test_broker_context_accepts_ca_and_verifies_name(nova, certificate_directory, server_port):
    def perform_handshake(context, host_name):
        with socket.create_connection(("127.0.0.1", server_port)) as connection:
            context.wrap_socket(connection, server_hostname=host_name).close()

    ca_path = certificate_directory / "ca.pem"
    conf = nova.parse_conf(f"[DEFAULT]\ntransport_url = rabbit://u:p@mq/?ssl=1&ssl_ca_file={ca_path}")
    perform_handshake(Transport.from_conf(conf).tls, "127.0.0.1")
    with pytest.raises(ssl.SSLCertVerificationError, match="mismatch"):
        perform_handshake(Transport.from_conf(conf).tls, "mq")
    with pytest.raises(ssl.SSLCertVerificationError):
        perform_handshake(ssl.create_default_context(cafile=ca_path), "127.0.0.1")


def test_cloud_import_accepts_ca_and_verifies_chain(
    certificate_directory, server_context, tmp_path, monkeypatch
):
    monkeypatch.setenv("OS_CLIENT_CONFIG_FILE", str(tmp_path / "clouds.yaml"))
    with run_mock_cloud(tls_context=server_context) as cloud:
        cloud.write_clouds_file(tmp_path / "clouds.yaml", cacert=str(certificate_directory / "ca.pem"))
        assert len(import_fleet([], cloud="mock")[0].hosts) == 7
        cloud.write_clouds_file(tmp_path / "clouds.yaml", cacert=str(certificate_directory / "other-ca.pem"))
        with pytest.raises(Unavailable, match="unable to get local issuer"):
            import_fleet([], cloud="mock")
