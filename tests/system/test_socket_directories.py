"""Servers that share a port number and differ in their socket directory, as Cloud SQL's do."""

import pytest

from pgweir.config.url import read_url
from pgweir.demo.postgres import Postgres
from support.rig import eventually
from support.sampler import Sampler
from support.socket_directories import directory_of, entry

FLEET = {"name": "sockets", "max_server_connections": 12}


@pytest.fixture(scope="module")
def other(postgres):
    with Postgres(postgres.password) as server:
        yield server


def hold(proxy, *databases):
    clients = [proxy.connect(database) for database in databases]
    for client in clients:
        client.rows("begin; select 1")
    return clients


@pytest.mark.parametrize("hosts", ["/a,/a/", "/a,localhost", "/var/run/a,/run/a", "/tmp,/var/run/postgresql"])
def test_spellings_of_one_server(hosts):
    with pytest.raises(ValueError, match="one server twice"):
        read_url(f"postgresql:///d?host={hosts}")


@pytest.mark.parametrize("settings", [{}, {"workers": 2}, {"fleet": FLEET}], ids=["alone", "workers", "fleet"])
def test_a_primary_and_its_standby(own_rig, settings):
    rig = own_rig
    with rig.postgres.standby() as standby:
        hosts = f"{directory_of(rig, standby, 'standby')},{directory_of(rig, rig.postgres, 'primary')}"
        url = f"postgresql://postgres:{rig.postgres.password}@/own?host={hosts}&port={rig.postgres.port}"
        proxy = rig.configure(databases={"own": {"url": url}}, **settings)
        assert proxy.connect().value("select inet_server_port() is null and not pg_is_in_recovery()") == "t"
        rig.postgres.stop()
        standby.promote()
        assert proxy.connect().value("show port") == str(standby.port)
        proxy.stop()


def test_a_lone_directory_shares_the_limit_of_loopback(rig):
    databases = {"socket": entry(rig, rig.postgres.directory), "tcp": entry(rig, "127.0.0.1")}
    proxy = rig.configure(databases=databases, max_server_connections=2)
    waiter = proxy.connect("tcp")
    hold(proxy, "socket", "tcp")
    assert "max_server_connections (2) is reached" in waiter.failure("select 1").text


@pytest.mark.parametrize("workers", [1, 2])
def test_each_directory_has_its_own_limit(rig, other, workers):
    databases = {"a": entry(rig, rig.postgres.directory), "b": entry(rig, directory_of(rig, other, "b"), "postgres")}
    proxy = rig.configure(databases=databases, max_server_connections=2, workers=workers)
    waiters = [proxy.connect(name) for name in "ab"]
    ports = [int(client.value("show port")) for client in hold(proxy, *"aabb")]
    assert ports == [rig.postgres.port] * 2 + [other.port] * 2
    assert all("max_server_connections (2)" in waiter.failure("select 1").text for waiter in waiters)


@pytest.mark.parametrize("first", ["a", "tcp"])
def test_loopback_counts_against_each_directory(rig, other, first):
    databases = {"a": entry(rig, rig.postgres.directory), "b": entry(rig, directory_of(rig, other, "b"), "postgres")}
    proxy = rig.configure(databases=databases | {"tcp": entry(rig, "127.0.0.1")}, max_server_connections=3)
    with Sampler(rig) as sampler:
        waiters = [proxy.connect(name) for name in ("a", "tcp")]
        holders = hold(proxy, first, "a", "tcp")
        assert all("max_server_connections (3)" in waiter.failure("select 1").text for waiter in waiters)
        holders += hold(proxy, "b")
        for holder in holders:
            holder.rows("commit")
        hold(proxy, first, first, first)
        eventually(lambda: sampler.latest == 3)
    assert sampler.peak == 3


def test_a_reload_that_adds_a_directory_keeps_the_limit(rig, other):
    databases = {name: entry(rig, rig.postgres.directory) for name in ("a", "also_a")}
    settings = {"max_server_connections": 2, "admin_users": ["postgres"]}
    proxy = rig.configure(databases=databases, **settings)
    waiter, holders = proxy.connect("also_a"), hold(proxy, "a", "a")
    rig.write_config(databases=databases | {"b": entry(rig, directory_of(rig, other, "b"), "postgres")}, **settings)
    proxy.console().rows("reload")
    assert "max_server_connections (2)" in waiter.failure("select 1").text
    holders[0].rows("commit")
    assert waiter.value("select 1") == "1"
