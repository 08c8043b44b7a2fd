"""A TCP proxy on loopback that injects network faults."""

import select
import socket
import threading
from contextlib import suppress

from tests.support.process import allocate_port


class FaultProxy:
    """Refuses connections until `start_listening` is called."""

    def __init__(self, server_port):
        self.port, self._server_port = allocate_port(), server_port
        self.connection_count = 0
        self._sockets, self._blackholed_sockets = [], set()
        self._listener, self._is_partitioned = None, False
        self._disconnect_trigger = None
        self._withheld_write = None

    def rewrite_url(self, direct_url):
        return direct_url.replace(f":{self._server_port}", f":{self.port}")

    def start_listening(self):
        self._listener = listener = socket.create_server(("127.0.0.1", self.port))
        threading.Thread(target=self._accept_connections, args=[listener], daemon=True).start()
        return self

    def blackhole_connections(self):
        """Existing connections stay open and carry no data. New ones work."""
        self._blackholed_sockets.update(self._sockets)

    def start_partition(self):
        """Existing and new connections stay open and carry no data, until `end_partition`."""
        self._is_partitioned = True

    def end_partition(self):
        if self._is_partitioned:
            self.close_connections()
            self._is_partitioned = False

    def close_connections(self):
        open_sockets, self._sockets = self._sockets, []
        _close_sockets(*open_sockets)

    def disconnect_on_marker(self, marker, forwarded_fraction):
        """Disconnect the first client that sends `marker`, forwarding `forwarded_fraction` of that write."""
        self._disconnect_trigger = marker, forwarded_fraction

    @property
    def has_pending_trigger(self):
        return self._disconnect_trigger is not None

    def send_withheld_data(self):
        """Deliver the rest of that write, and wait for the server's response."""
        server, withheld_data = self._withheld_write
        server.sendall(withheld_data)
        assert server.recv(1)

    def _accept_connections(self, listener):
        with suppress(OSError):
            while True:
                client, _ = listener.accept()
                server = socket.create_connection(("127.0.0.1", self._server_port))
                self._sockets += [client, server]
                self.connection_count += 1
                threading.Thread(target=self._relay_data, args=[client, server], daemon=True).start()

    def _relay_data(self, client, server):
        with suppress(OSError, ValueError):
            while True:
                for source in select.select([client, server], [], [])[0]:
                    data = source.recv(1 << 20)
                    if self._is_partitioned or source in self._blackholed_sockets:
                        return
                    if not data:
                        return _close_sockets(client, server)
                    if source is client and self._disconnect_trigger and self._disconnect_trigger[0] in data:
                        forwarded_bytes, self._disconnect_trigger = (
                            int(len(data) * self._disconnect_trigger[1]),
                            None,
                        )
                        server.sendall(data[:forwarded_bytes])
                        self._withheld_write = server, data[forwarded_bytes:]
                        return _close_sockets(client)
                    (server if source is client else client).sendall(data)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _close_sockets(*filter(None, [self._listener]), *self._sockets)


def _close_sockets(*sockets):
    for open_socket in sockets:
        with suppress(OSError):
            open_socket.shutdown(socket.SHUT_RDWR)
        open_socket.close()
