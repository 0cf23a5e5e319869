"""A proxy that gives each client a backend of its own, as a hosted service's does."""

import contextlib
import os
import socket
import struct
import threading

from support.wire import frame, opening

CANCEL, ENCRYPTION = 80877102, (80877103, 80877104)
KNOWN_PARAMETERS = {b"user", b"database", b"application_name", b"client_encoding"}


class Gateway:
    """It issues its own cancel keys, and refuses any unusual start-up parameter without saying which."""

    def __init__(self, port, version=None):
        """`version` is reported in place of the server's."""
        self.refused = set()  # the parameters that it did not know
        self._target, self._version = ("127.0.0.1", port), version
        self._keys = {}
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=self._listener.accept()[:1], daemon=True).start()

    def _serve(self, client):
        with client, contextlib.suppress(OSError, struct.error):
            while True:
                size, code = struct.unpack("!ii", _read(client, 8))
                if code not in ENCRYPTION:
                    break
                client.sendall(b"N")
            body = _read(client, size - 8)
            if code == CANCEL:
                body = self._keys.get(body, body)
            elif unknown := set(body.split(b"\0")[:-2:2]) - KNOWN_PARAMETERS:
                self.refused |= unknown
                client.sendall(frame(b"E", "SFATAL", "VFATAL", "C08P01", "Munsupported start-up parameter", ""))
                return
            with socket.create_connection(self._target) as server:
                for each in (client, server):
                    each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                server.sendall(opening(code, body))
                threading.Thread(target=_carry, args=(client, server), daemon=True).start()
                try:
                    self._greet(server, client)
                    _carry(server, client)
                finally:
                    client.shutdown(socket.SHUT_RDWR)

    def _greet(self, server, client):
        kind = b""
        while kind != b"Z":
            kind, size = struct.unpack("!ci", _read(server, 5))
            body = _read(server, size - 4)
            if kind == b"K":
                own = b"\x01" + os.urandom(7)  # no process has so high an id
                self._keys[own], body = body, own
            elif kind == b"S" and self._version and body.startswith(b"server_version\0"):
                body = f"server_version\0{self._version}\0".encode()
            client.sendall(frame(kind, body))


def _read(sock, size):
    return sock.recv(size, socket.MSG_WAITALL) if size else b""


def _carry(source, sink):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(data)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_WR)
