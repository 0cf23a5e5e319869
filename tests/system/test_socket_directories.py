"""Servers that share a port number and differ in their socket directory, as Cloud SQL's do."""

import pytest

from pgweir.config.url import read_url
from support.socket_directories import directory_of, entry

FLEET = {"name": "sockets", "max_server_connections": 12}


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
