"""IPv4 clients of an IPv6 socket, such as systemd makes of `ListenStream=6432`."""

import signal
import socket
import subprocess
import sys

import pytest

from support.command import environment
from support.logins import SECRET, url_of
from support.wire import ServerError, Wire


@pytest.fixture
def serve(rig):
    """Returns a function that logs in from an address, and gives the client or the SQLSTATE."""

    def start(**settings):
        listening = rig.stack.enter_context(socket.socket(socket.AF_INET6))
        listening.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        listening.bind(("::ffff:127.0.0.1", 0))
        listening.listen()
        command = ["sh", "-c", 'LISTEN_PID=$$ LISTEN_FDS=1 exec "$@" 3<&0', "-", sys.executable, "-m", "pgweir"]
        command += ["serve", "--config", rig.write_config(**settings)]
        process = rig.stack.enter_context(subprocess.Popen(command, stdin=listening, env=environment()))
        rig.stack.callback(process.send_signal, signal.SIGINT)

        def log_in(source, password=SECRET, database=rig.name):
            url = url_of(listening.getsockname()[1], database, "postgres", password)
            try:
                return rig.stack.enter_context(Wire(url, source=source))
            except ServerError as error:
                return error.code

        return log_in

    return start


@pytest.mark.parametrize("rejected", ["127.0.0.2/32", "::ffff:127.0.0.2/128"])
def test_ipv4_rules_hold(rig, serve, rejected):
    log_in = serve(auth_hba_file=rig.write("hba", f"host all all {rejected} reject\nhost all all all scram-sha-256"))
    assert log_in("127.0.0.2") == "28000"
    assert log_in("127.0.0.3").value("select 1") == "1"


@pytest.mark.parametrize("workers", [1, 2])
def test_each_address_has_its_own_failures(serve, workers):
    log_in = serve(max_failed_logins=3, workers=workers, admin_users="postgres")
    assert {log_in("127.0.0.3", "wrong") for _ in range(6)} > {"28P01"}
    assert log_in("127.0.0.4").value("select 1") == "1"
    clients = log_in("127.0.0.5", database="pgweir").table("SHOW CLIENTS")
    assert {(row["addr"], row["local_addr"]) for row in clients} == {(f"127.0.0.{n}", "127.0.0.1") for n in (4, 5)}


def test_loopback_may_pass_a_password_through(rig, serve):
    log_in = serve(databases={rig.name: {"url": url_of(rig.postgres.port, rig.name)}})
    assert log_in("127.0.0.1").value("select 1") == "1"
