"""Protocol 3.2 and its long cancel keys, towards clients and towards servers."""

import contextlib
import socket
import socketserver
import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from support.wire import frame, query

V3_0, V3_2 = 3 << 16, (3 << 16) + 2
CANCEL = 80877102


class AsVersion18(socketserver.BaseRequestHandler):
    """A proxy that reports PostgreSQL 18, and either refuses 3.2 or pads the cancel keys of those who ask for it."""

    def handle(self):
        size = int.from_bytes(self.request.recv(4, socket.MSG_WAITALL))
        packet = self.request.recv(size - 4, socket.MSG_WAITALL)
        code, body = int.from_bytes(packet[:4]), packet[4:]
        self.server.seen.append((code, len(body)))
        if code == V3_2 and self.server.refuses:
            self.request.sendall(frame(b"E", "SFATAL", "C0A000", "Munsupported frontend protocol", b"\0"))
            return
        packet = packet[:12] if code == CANCEL else V3_0.to_bytes(4) + body
        with socket.create_connection(("127.0.0.1", self.server.target)) as server, contextlib.suppress(OSError):
            server.sendall((len(packet) + 4).to_bytes(4) + packet)
            threading.Thread(target=self.pass_requests, args=[server], daemon=True).start()
            while header := server.recv(5, socket.MSG_WAITALL):
                kind, reply = header[:1], server.recv(int.from_bytes(header[1:]) - 4, socket.MSG_WAITALL)
                reply = b"server_version\x0018.1\0" if reply.startswith(b"server_version\0") else reply
                self.request.sendall(frame(kind, reply + bytes(252) * (kind == b"K" and code == V3_2)))

    def pass_requests(self, server):
        with contextlib.suppress(OSError):
            while data := self.request.recv(1 << 16):
                server.sendall(data)


@pytest.mark.parametrize("workers", [1, 2])
def test_libpq_in_3_2(rig, workers):
    proxy = rig.serve(workers=workers)
    for _ in range(3):  # later logins repeat the first
        with (
            psycopg.connect(proxy.url, min_protocol_version="3.2", autocommit=True) as client,
            ThreadPoolExecutor() as threads,
        ):
            running = threads.submit(client.execute, "select pg_sleep(60)")
            rig.wait_for_sleeper()
            client.cancel_safe()
            assert isinstance(running.exception(), psycopg.errors.QueryCanceled)


def test_the_whole_of_a_long_key_counts(rig):
    proxy = rig.serve()
    assert [len(proxy.connect(version=V3_0 + minor).key) for minor in (0, 1, 2, 3, 0)] == [8, 8, 36, 36, 8]
    client = proxy.connect(version=V3_2)
    client.send(query("select pg_sleep(60)"))
    rig.wait_for_sleeper()
    for wrong in (client.key[:8], client.key[:-1], client.key + b"\0"):
        client.cancel(wrong)
    assert not client.has_reply() and rig.wait_for_sleeper()


@pytest.mark.parametrize(("refuses", "asked", "key_size"), [(False, [V3_2, V3_2], 260), (True, [V3_2, V3_0, V3_0], 8)])
def test_a_server_is_asked_for_3_2_once_it_has_reported_18(rig, refuses, asked, key_size):
    server = rig.stack.enter_context(socketserver.ThreadingTCPServer(("127.0.0.1", 0), AsVersion18, False))
    server.seen, server.refuses, server.target, server.block_on_close = [], refuses, rig.postgres.port, False
    server.daemon_threads = True
    server.server_bind()
    server.server_activate()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    rig.stack.callback(server.shutdown)
    proxy = rig.serve(rig.postgres.url(rig.name, server.server_address[1]) + "?sslmode=disable", pool_size=3)
    for _ in range(3):
        (client := proxy.connect()).rows("begin")
    assert [code for code, _ in server.seen] == [V3_0, *asked]
    client.send(query("select pg_sleep(60)"))
    rig.wait_for_sleeper()
    client.cancel()
    client.until("Z")
    assert client.errors[-1].code == "57014" and server.seen[-1] == (CANCEL, key_size)
