"""The process id that a client is given at login."""

import struct

import pytest
from test_workers import one_on_each

from support.guarded import add_role
from support.logins import password_of, url_of
from support.rig import eventually
from support.twin import compare, same_as_direct
from support.versions import since
from support.wire import SYNC, Wire, extended, frame, parse, query, run

SLEEP = query("select pg_sleep(30)")


def id_of(client):
    return int.from_bytes(client.key[:4])


def binary(function, number):
    values = struct.pack("!HHHii", 1, 1, 1, 4, number) + b"\0\0"
    return parse("", f"select {function}($1)") + frame(b"B", "", "", values) + frame(b"E", "", bytes(4)) + SYNC


FORMS = {
    "literal": lambda function, number: query(f"SELECT {function}({number})"),
    "quoted": lambda function, number: extended(f"select pg_catalog.{function}('{number}'::int) as done") + SYNC,
    "bound": lambda function, number: extended(f"select {function}($1);", number) + SYNC,
    "binary": binary,
    "from a list": lambda function, number: (
        extended(f"select {function}(pid) from unnest($1::int[]) as pid", f"{{{number}}}") + SYNC
    ),
}


def test_no_backend_can_have_one(rig):
    proxy = rig.serve(workers=2)
    ids = {id_of(proxy.connect()) for _ in range(20)}
    assert len(ids) == 20 and all(1 << 22 < each < 1 << 31 and each % 4 for each in ids)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("function", ["pg_cancel_backend", "pg_terminate_backend"])
def test_a_running_query(pair, form, function):
    def scenario(stage):
        victim, caller = stage.client(), stage.client(client_min_messages="error")
        victim.send(SLEEP)
        pair[0].wait_for_sleeper()
        caller.talk(FORMS[form](function, id_of(victim)))
        victim.transcript = []
        victim.until("E")
        stage.note(str(victim.errors[-1]))
        caller.sql("show client_min_messages")
        eventually(lambda: not pair[0].backends("wait_event = 'PgSleep'"))

    compare(*pair, scenario)


@same_as_direct
def test_clients_that_run_nothing_or_have_gone(stage):
    since(stage.rig, 14)
    idle, caller = stage.client(), stage.client()
    caller.sql(f"select pg_cancel_backend({id_of(idle)})", f"select pg_terminate_backend({id_of(idle)}) where false")
    idle.sql("select 1")
    caller.talk(parse("s", "select pg_terminate_backend($1, 1000)"), run("s", id_of(idle)), SYNC)
    stage.note(str(idle.last_words()))
    caller.talk(run("s", id_of(idle)), SYNC)
    caller.sql(f"select pg_cancel_backend({id_of(caller)}), pg_sleep(5)", "select 1")


def test_a_real_process_id_still_means_the_backend(rig):
    proxy = rig.serve(pool_size=2)
    victim, caller = proxy.connect(), proxy.connect()
    pid = victim.value("begin; select pg_backend_pid()")
    victim.send(SLEEP)
    assert rig.wait_for_sleeper() == {pid}
    caller.talk(extended("select pg_cancel_backend($1)", pid), SYNC)
    assert victim.until("Z") and victim.errors[-1].code == "57014"


def test_across_workers(rig):
    proxy = rig.serve(pool_size=2, workers=2, admin_users="postgres")
    victim, caller = one_on_each(proxy)
    victim.send(SLEEP)
    rig.wait_for_sleeper()
    assert caller.warnings(f"select pg_cancel_backend({id_of(victim)})") == []
    assert victim.until("Z") and victim.errors[-1].code == "57014"
    assert caller.value(f"select pg_terminate_backend({id_of(victim)})") == "t"
    assert victim.last_words().code == "57P01"


@pytest.mark.parametrize("form", ["literal", "bound"])
@pytest.mark.parametrize("workers", [1, 2])
def test_a_cancel_does_not_wait_for_the_connection_that_its_victim_holds(rig, form, workers):
    proxy = rig.serve(pool_size=1, workers=workers)
    victim, caller = proxy.connect(), proxy.connect()
    victim.send(SLEEP)
    rig.wait_for_sleeper()
    caller.send(FORMS[form]("pg_cancel_backend", id_of(victim)))
    assert victim.until("Z") and victim.errors[-1].code == "57014"
    victim.rows("select pg_sleep(0.2)")  # which the request, once it runs, must not cancel too
    assert ("D", b"\0\1\0\0\0\1t") in caller.until("Z")


def test_who_may(guarded_rig):
    rig = guarded_rig
    names = [add_role(rig.admin, f"{rig.name}_{name}") for name in ("one", "two", "member", "signaller", "super")]
    one, _, member, signaller, superuser = names
    rig.admin.rows(f"grant {one} to {member}; grant pg_signal_backend to {signaller}; alter role {superuser} superuser")
    proxy, seen = rig.configure(users={name: {"password": password_of(name)} for name in names}), []
    for port in (rig.postgres.port, proxy.port):
        transcript = []
        victims, callers = (
            [proxy.enter(Wire(url_of(port, rig.name, each), transcript)) for each in names] for _ in "ab"
        )
        for caller in callers:
            caller.sql(*(f"select pg_cancel_backend({id_of(victim)})" for victim in victims))
        sql = f"select pg_terminate_backend({id_of(victims[1])})"
        callers[-1].sql(f"set role {one}; {sql}", f"set role {one}", sql, "reset role")
        rig.admin.rows("revoke execute on function pg_terminate_backend from public")
        callers[1].sql(sql)
        rig.admin.rows("grant execute on function pg_terminate_backend to public")
        for victim in victims:
            victim.sql("select 1")
        seen.append(transcript)
    assert seen[0] == seen[1]


def test_the_warning_alone_signals_nobody(rig):
    rig.admin.rows("create role visiting")
    proxy = rig.serve()
    victim, caller = proxy.connect(), proxy.connect()
    caller.rows("set role visiting")
    assert caller.value(f"select pg_cancel_backend({id_of(victim)} + 1)") == "f"
    assert victim.value("select 1") == "1"


def senders(client, count):
    """For each of its next notifications, whether the client would take it for its own."""
    own = []
    while len(own) < count:
        kind, body = client.read()
        own += [body[:4] == client.key[:4]] if kind == "A" else []
    return own


@pytest.mark.parametrize("pool_mode", ["transaction", "session"])
def test_the_sender_of_a_notification(rig, pool_mode):
    rig.admin.rows(
        "create function tell() returns trigger language plpgsql as $$ begin notify news, 't'; return null; end $$;"
        "create table item (n int); create trigger t after insert on item execute function tell()"
    )
    proxy = rig.serve(pool_size=1 if pool_mode == "transaction" else 2, pool_mode=pool_mode)
    a, b = proxy.connect(), proxy.connect()
    for client in (a, b):
        client.rows("listen news")
    eventually(lambda: proxy.metric("pgweir_pinned_connections") == 0)
    for requests in (
        query("notify news"),
        extended("select pg_notify($1, '')", "news") + SYNC,
        query("insert into item values (1)"),
        query("begin") + query("savepoint s; notify news, 'x'") + query("rollback to s") + query("notify news; commit"),
    ):
        for sender, other in ((a, b), (b, a)):
            sender.send(requests)
            assert senders(sender, 1) + senders(other, 1) == [True, False]


def test_senders_that_take_turns_on_one_backend(rig):
    proxy = rig.serve(pool_size=1)
    listeners, silent = [proxy.connect() for _ in range(2)], proxy.connect()
    for client in listeners:
        client.rows("listen news")
    eventually(lambda: proxy.metric("pgweir_pinned_connections") == 0)
    for number, client in enumerate([*listeners, silent]):
        client.send(*(query(f"notify news, '{number} {turn}'") for turn in range(50)))
    for number, client in enumerate(listeners):
        heard = []
        while len(heard) < 150:
            kind, body = client.read()
            heard += [(body[:4] == client.key[:4], body[9:10] == b"%d" % number)] if kind == "A" else []
        assert all(taken_for_own == is_own for taken_for_own, is_own in heard)


@same_as_direct
def test_arguments_that_cannot_be_repeated(stage):
    client = stage.client()
    client.talk(extended("select pg_terminate_backend(unnest($1::int[]))", "{4194303}"), SYNC)
    client.talk(extended("select pg_terminate_backend(pid => $1)", 4194303), SYNC)
    client.talk(extended("select pg_cancel_backend($1 + nextval('tickets')::int), nextval('tickets')", 4194303), SYNC)
