"""A login that repeats a recent one skips the look-ups, and must still get the answer that a first one would."""

import signal
import struct

import pytest
from scramp import ScramClient

from pgweir.net.certificates import self_signed
from support.freezing import with_prelude
from support.rig import eventually
from support.wire import ServerError, Wire, frame, opening

pytestmark = pytest.mark.one_process  # workers run every login in full

SSL_REQUEST = opening(80877103)
COUNTING = """
import sys
from pgweir.login.handler import LoginHandler

def counted(self, pending, run=LoginHandler._run):
    print("a login in full", file=sys.stderr, flush=True)
    return run(self, pending)

LoginHandler._run = counted
"""


class Site:
    """A user whose password is in a file, and who has just logged in."""

    def __init__(self, rig, **settings):
        self.rig, self.password_file = rig, rig.write("password", "first")
        self.settings = {
            "databases": {rig.name: {"url": rig.url, "server_user": "url"}},
            "users": {"app": {"password_file": self.password_file}},
            "admin_users": ["postgres"],
            **settings,
        }
        self.proxy = rig.configure(with_prelude(rig, COUNTING), **self.settings)
        eventually(self.repeats)

    def client(self, password="first", **options):
        return self.proxy.enter(
            Wire(f"postgresql://app:{password}@127.0.0.1:{self.proxy.port}/{self.rig.name}", **options)
        )

    def repeats(self):
        before = self.proxy.log.count("a login in full")
        self.client().socket.close()
        return self.proxy.log.count("a login in full") == before

    def refusal(self, password="first", **options):
        with pytest.raises(ServerError) as refused:
            self.client(password, **options)
        return refused.value

    def reload(self, **settings):
        self.rig.write_config(**self.settings | settings)
        self.proxy.console().rows("reload")

    def halfway(self):
        """A client that has had its challenge, and its last message."""
        client, scram = self.client(login=False), ScramClient(["SCRAM-SHA-256"], "ignored", "first")
        client.send(client.startup)
        client.read()
        first = scram.get_client_first().encode()
        client.send(frame(b"p", "SCRAM-SHA-256", struct.pack("!i", len(first)), first))
        scram.set_server_first(client.read()[1][4:].decode())
        return client, frame(b"p", scram.get_client_final().encode())


@pytest.mark.parametrize("settings", [{}, {"auth_type": "trust"}, {"client_tls_cert_file": True}], ids=str)
def test_it_gets_the_same_session_and_a_key_of_its_own(rig, settings):
    if "client_tls_cert_file" in settings:  # the first bytes are then only peeked at
        settings = {"client_tls_cert_file": rig.write("identity.pem", b"".join(self_signed()).decode())}
    site = Site(rig, **settings)
    first, second = (site.client(application_name="app", work_mem="3MB") for _ in range(2))
    assert first.greeting == second.greeting and first.key != second.key
    assert second.value("show work_mem") == "3MB"
    first.socket.close(), second.socket.close()
    eventually(lambda: site.proxy.metric("pgweir_clients") == 0)


def test_a_wrong_password_is_refused_logged_and_throttled(rig):
    site = Site(rig, max_failed_logins=2)
    assert [site.refusal("wrong").code for _ in range(2)] == ["28P01"] * 2
    assert site.proxy.metric("pgweir_refused_logins_total", reason="password") == 2
    assert not site.repeats()


def test_a_changed_password_file_counts_at_once_even_halfway(rig):
    site = Site(rig)
    client, last = site.halfway()
    site.password_file.write_text("second")
    assert site.refusal().code == "28P01" and site.client("second").value("select 1") == "1"
    client.send(last)
    assert client.last_words().code == "28P01"


def test_new_rules_count_at_once_even_halfway(rig):
    site = Site(rig)
    client, last = site.halfway()
    site.reload(auth_hba_file=rig.write("hba", "host all postgres all scram-sha-256\nhost all app all reject\n"))
    client.send(last)
    assert client.last_words().code in ("28000", "57P03") and site.refusal().code == "28000"


def test_a_rule_for_another_address_is_not_skipped(rig):
    site = Site(rig, auth_hba_file=rig.write("hba", "host all all 127.0.0.1/32 scram-sha-256\n"))
    assert site.refusal(source="127.0.0.2").code == "28000"


def test_a_disabled_database_and_a_limit_refuse_it(rig):
    site = Site(rig, max_user_clients=2)
    console = site.proxy.console()
    console.rows(f"disable {rig.name}")
    assert "disabled" in site.refusal().text
    console.rows(f"enable {rig.name}")
    eventually(lambda: site.proxy.metric("pgweir_clients") == 0)
    site.client(), site.client()
    assert "max_user_clients" in site.refusal().text


def test_a_shutdown_refuses_it(rig):
    site = Site(rig)
    site.client().sql("begin")
    client, last = site.halfway()
    site.proxy.process.send_signal(signal.SIGTERM)
    eventually(lambda: site.proxy.get("/readyz")[0] != 200)
    client.send(last)
    assert client.last_words().code == "57P03"


def test_it_sees_altered_defaults(rig):
    site = Site(rig)
    site.client().rows(f"alter database {rig.name} set timezone = 'Asia/Tokyo'")
    assert site.client().reported["TimeZone"] == "Asia/Tokyo"


@pytest.mark.parametrize(("asks_for_tls", "split"), [(False, 0), (True, 0), (False, 1), (True, 2)])
def test_it_goes_on_in_full_from_any_message(rig, asks_for_tls, split):
    site = Site(rig)
    client, sent = site.client(login=False), []
    if asks_for_tls:
        client.send(SSL_REQUEST)
        assert client.socket.recv(1) == b"N"

    def send(message):
        if len(sent) == split:
            client.socket.sendall(message[:3])
            eventually(lambda: site.proxy.log.count("a login in full") > at_first)
        client.socket.sendall(message[3:] if len(sent) == split else message)
        sent.append(message)

    at_first, client.send = site.proxy.log.count("a login in full"), send
    client.log_in()
    del client.send
    assert client.value("select 1") == "1"


def test_login_timeout_ends_one_that_stalls(rig):
    site = Site(rig, login_timeout=1)
    client, _ = site.halfway()
    assert "login_timeout" in client.last_words().text
