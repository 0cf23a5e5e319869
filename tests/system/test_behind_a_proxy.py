"""A server that is another proxy."""

import os

import pytest

from support.bouncers import PGBOUNCER, Bouncer
from support.cable import Cable
from support.command import pgweir
from support.gateway import Gateway
from support.guarded import add_role
from support.logins import needs, url_of
from support.replicas import port_of
from support.rig import eventually
from support.versions import since
from support.wire import Wire, query

LOOK_UP = "select usename, passwd from pg_shadow where usename = $1"
FLEET = {"fleet_name": "shop", "fleet_max_server_connections": 9}


def through_a_gateway(rig):
    return rig.postgres.url(rig.name, rig.stack.enter_context(Gateway(rig.postgres.port)).port)


def test_notifications_name_their_sender_and_cancels_arrive(rig):
    proxy = rig.serve(through_a_gateway(rig), pool_size=1, max_server_connections=5)
    client = proxy.connect()
    client.send(query("listen news; notify news"))
    replies = [client.read() for _ in range(4)]
    assert [body[:4] for kind, body in replies if kind == "A"] == [client.key[:4]]
    client.send(query("select pg_sleep(60)"))
    rig.wait_for_sleeper()
    client.cancel()
    client.until("Z")
    assert client.errors[-1].code == "57014"


def test_a_fleet_meets_and_does_without_a_refused_parameter(rig):
    since(rig, 14)
    gateway = rig.stack.enter_context(Gateway(rig.postgres.port))
    proxies = [rig.serve(rig.postgres.url(rig.name, gateway.port), **FLEET) for _ in range(2)]
    eventually(lambda: proxies[0].metric("pgweir_fleet_members") == 2)
    assert [proxy.connect().value("select 1") for proxy in proxies] == ["1", "1"]
    assert gateway.refused == {b"client_connection_check_interval"}


def test_a_backend_that_will_not_close_is_terminated(rig):
    gateway = rig.stack.enter_context(Gateway(rig.postgres.port))
    cable = rig.stack.enter_context(Cable(gateway.port))
    proxy = rig.serve(rig.postgres.url(rig.name, cable.port), pool_size=1, max_server_connections=1, query_timeout=1)
    client = proxy.connect()
    pid = client.value("begin; select pg_backend_pid()")
    cable.silence()
    client.send(query("select 1"))
    assert "query_timeout" in client.last_words().text
    eventually(lambda: pid not in rig.backends(), pause=0.2)


def test_probes_need_no_start_up_parameters(replicas):
    rig = replicas(1)
    gateways = [rig.stack.enter_context(Gateway(server.port)) for server in rig.servers]
    rig.cables = dict(zip(rig.servers, gateways, strict=True))
    proxy = rig.follow(read_routing="selects")
    client, listener = proxy.connect(), proxy.connect()
    eventually(lambda: port_of(client, "/* pgweir: standby */ select inet_server_port()") == rig.standbys[0].port)
    listener.rows("listen news")
    eventually(lambda: rig.backends("application_name like 'pgweir listen%'"))
    client.rows("notify news, 'hello'")
    assert listener.wait_for_notifications(1) == [(b"news", b"hello")]
    assert not any(gateway.refused for gateway in gateways)


def test_the_doctor_examines_the_server(rig):
    since(rig, 14)
    done = pgweir("doctor", through_a_gateway(rig), "--fleet-name", "a", "--fleet-max-server-connections", "9")
    assert done.returncode == 0 and "pooler" not in done.stdout
    assert "Connections open now" in done.stdout and "It can meet on" in done.stdout


@pytest.mark.parametrize("order", ["server_round_robin = 0", "server_round_robin = 1"])
def test_a_transaction_pooler_cannot_carry_a_fleet(rig, order):
    since(rig, 14)
    needs(PGBOUNCER, "PgBouncer")
    bouncer = Bouncer(rig, f"pool_mode = transaction\n{order}")
    bouncer.start(program=[PGBOUNCER, *(["-u", "nobody"] if os.geteuid() == 0 else [])])
    url = rig.postgres.url("db", bouncer.port)
    for _ in range(2):  # with a backend that is started for it, and with one that was there before
        refused = pgweir("serve", url, "--listen", "0", "--fleet-name", "a", "--fleet-max-server-connections", "9")
        assert refused.returncode == 1 and "is a pooler" in refused.stderr
    assert "pooler" in pgweir("doctor", url).stdout


@pytest.mark.parametrize("passed_through", [False, True])
def test_logins_are_checked_with_no_start_up_parameters(rig, passed_through):
    role, url = add_role(rig.admin, f"{rig.name}_user"), through_a_gateway(rig)
    proxy = rig.serve(f"postgresql://{url.partition('@')[2]}") if passed_through else rig.serve(url, auth_query=LOOK_UP)
    assert proxy.enter(Wire(url_of(proxy.port, rig.name, role))).value("select 1") == "1"


def test_a_fleet_counts_the_backends_of_a_killed_member(rig):
    since(rig, 14)
    url = through_a_gateway(rig)
    victim, survivor = (rig.serve(url, **FLEET, admin_users="postgres") for _ in range(2))
    victim.connect().send(query("select pg_sleep(60)"))
    [pid] = sleepers = rig.wait_for_sleeper()
    assert pid in [row["remote_pid"] for row in victim.console().table("show servers")]
    victim.process.kill()
    console = survivor.console()

    def left_behind():
        return [row[4] for row in console.rows("show fleet") if row[2] == "gone"]

    eventually(lambda: survivor.metric("pgweir_fleet_members") == 1 and left_behind() == ["1"])
    rig.terminate(sleepers)
    eventually(lambda: not left_behind())
