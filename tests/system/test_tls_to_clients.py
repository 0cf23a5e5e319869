"""TLS between clients and pgweir."""

import asyncio
import contextlib
import shutil
import socket
import ssl
import struct
import threading

import asyncpg
import psycopg
import pytest

from support.logins import libpq, password_of, url_of
from support.pki import DAY
from support.wire import PATIENCE, Wire, frame, opening

SSL_REQUEST = opening(80877103)


@pytest.fixture(scope="module")
def rig(guarded_module_rig):
    return guarded_module_rig


def serve(rig, identity=None, **settings):
    identity = identity or rig.postgres.identity
    files = {"client_tls_cert_file": identity.certificate, "client_tls_key_file": identity.key}
    return rig.serve(url_of(rig.postgres.port, rig.name, "alice"), **files, **settings)


@pytest.fixture(scope="module")
def optional(rig):
    return serve(rig)


@pytest.fixture(scope="module")
def required(rig):
    return serve(rig, client_tls="required")


@pytest.fixture(scope="module")
def by_certificate(rig):
    return serve(rig, auth_type="cert", client_tls_ca_file=rig.postgres.authority.certificate)


def unverified(*protocols):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if protocols:
        context.set_alpn_protocols(protocols)
    return context


def encrypted(proxy, rig):
    client = Wire(url_of(proxy.port, rig.name, "alice"), login=False)
    client.send(SSL_REQUEST)
    assert client.socket.recv(1) == b"S"
    client.socket = unverified().wrap_socket(client.socket)
    return client


@pytest.mark.parametrize("mode", ["disable", "allow", "prefer", "require", "verify-ca", "verify-full"])
def test_each_sslmode(rig, optional, required, log_in, mode):
    def enters(port, host="localhost", authority=rig.postgres.authority):
        root = {"sslrootcert": authority.certificate} if mode.startswith("verify") else {}
        return log_in(port, rig.name, "alice", host=host, sslmode=mode, **root) == "alice"

    assert enters(optional.port)
    assert enters(required.port) == (mode != "disable")
    assert enters(optional.port, host="127.0.0.1") == (mode != "verify-full")
    assert enters(optional.port, authority=rig.postgres.stranger) == (not mode.startswith("verify"))


def test_required_says_why(rig, required):
    assert "TLS is required" in libpq(required.port, rig.name, "alice", sslmode="disable")


def test_client_certificates(rig, by_certificate, log_in):
    def outcome(issued):
        files = {"sslcert": issued.certificate, "sslkey": issued.key} if issued else {}
        return log_in(by_certificate.port, rig.name, "alice", "", sslmode="require", **files)

    authority = rig.postgres.authority
    assert outcome(authority.issue("alice")) == "alice"
    assert 'certificate authentication failed for user "alice"' in outcome(authority.issue("bob"))
    assert "requires a valid client certificate" in outcome(None)
    assert outcome(rig.postgres.stranger.issue("alice")).startswith("refused")
    assert outcome(authority.issue("alice", lifetime=-DAY / 2)).startswith("refused")


@pytest.mark.parametrize(
    ("url_mode", "settings", "offered"),
    [
        ("require", {}, True),
        ("prefer", {}, False),
        ("prefer", {"client_tls": "required"}, True),
        ("require", {"client_tls": "disable"}, False),
    ],
)
def test_a_self_signed_certificate_is_made_where_clients_will_want_one(rig, url_mode, settings, offered):
    proxy = rig.serve(url_of(rig.postgres.port, rig.name, "alice", sslmode=url_mode), **settings)
    assert (libpq(proxy.port, rig.name, "alice", sslmode="require", channel_binding="require") == "alice") == offered
    assert ("self-signed" in proxy.log) == offered


def test_a_renewed_certificate_is_used(rig):
    identity, renewed = (each.issue("pgweir", "localhost") for each in (rig.postgres.stranger, rig.postgres.authority))
    proxy = serve(rig, identity)
    trust = {"sslmode": "verify-ca", "sslrootcert": rig.postgres.authority.certificate, "channel_binding": "require"}
    assert "certificate verify failed" in libpq(proxy.port, rig.name, "alice", **trust)
    shutil.copy(renewed.certificate, identity.certificate)
    assert libpq(proxy.port, rig.name, "alice", sslmode="require") == "alice"  # while the key is still the old one
    shutil.copy(renewed.key, identity.key)
    assert libpq(proxy.port, rig.name, "alice", **trust) == "alice"


def test_direct_tls_needs_alpn(rig, optional):
    direct = {"sslmode": "require", "sslnegotiation": "direct", "channel_binding": "require"}
    assert libpq(optional.port, rig.name, "alice", **direct) == "alice"
    for protocols in ((), ("h2",)):
        with Wire(url_of(optional.port, rig.name, "alice"), login=False) as client:
            client.socket = unverified(*protocols).wrap_socket(client.socket)
            assert "ALPN" in client.last_words().text


def test_plain_bytes_behind_the_request_for_tls_are_refused(rig, optional):
    with Wire(url_of(optional.port, rig.name, "alice"), login=False) as client:
        client.send(SSL_REQUEST, client.startup)
        assert "unencrypted data" in client.last_words().text


def test_plain_bytes_behind_the_answer_are_refused(rig, optional):
    with Wire(url_of(optional.port, rig.name, "alice"), login=False) as client:
        client.send(SSL_REQUEST)
        assert client.socket.recv(1) == b"S"
        client.send(client.startup)
        with contextlib.suppress(ConnectionResetError):
            assert not client.socket.recv(1).startswith(b"R")


def test_tls_inside_tls_is_refused(rig, optional):
    with encrypted(optional, rig) as client:
        client.send(SSL_REQUEST)
        assert client.last_words().code == "0A000"


def test_an_offer_of_channel_binding_cannot_be_stripped(rig, optional):
    with encrypted(optional, rig) as client:
        client.send(client.startup)
        assert client.read()[1][4:] == b"SCRAM-SHA-256-PLUS\0SCRAM-SHA-256\0\0"
        client.send(frame(b"p", "SCRAM-SHA-256", struct.pack("!i", 11), b"y,,n=,r=abc"))
        assert "channel binding" in client.last_words().text


def test_channel_binding_exposes_a_relay_in_the_middle(rig, optional):
    other = rig.postgres.authority.issue("relay", "localhost")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(other.certificate, other.key)

    def relay_login(listener):
        with listener.accept()[0] as plain, encrypted(optional, rig) as far:
            plain.recv(8)
            plain.sendall(b"S")
            with context.wrap_socket(plain, server_side=True) as near:
                for _ in range(3):
                    far.send(near.recv(4096))
                    near.sendall(far.socket.recv(4096))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        relay = threading.Thread(target=relay_login, args=[listener])
        relay.start()
        assert "channel binding check failed" in libpq(listener.getsockname()[1], rig.name, "alice", sslmode="require")
        relay.join(PATIENCE)


async def test_cancel_over_tls(rig, required):
    url = url_of(required.port, rig.name, "alice", sslmode="require")
    async with await psycopg.AsyncConnection.connect(url) as connection:
        sleeping = asyncio.create_task(connection.execute("select pg_sleep(60)"))
        await asyncio.to_thread(rig.wait_for_sleeper)
        await connection.cancel_safe()
        with pytest.raises(psycopg.errors.QueryCanceled):
            await sleeping


async def test_large_values_both_ways(rig, required):
    connection = await asyncpg.connect(url_of(required.port, rig.name, "alice", sslmode="require"))
    for size in (16_383, 16_384, 16_385, 70_000, 20_000_000):
        value = (password_of("filler").encode() * size)[:size]
        assert await connection.fetchval("select $1::bytea", value) == value
    await connection.close()
