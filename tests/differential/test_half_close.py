"""Clients that close only their sending side."""

import contextlib
import socket

from support.rig import eventually
from support.twin import same_as_direct
from support.wire import COPY_DONE, FLUSH, SYNC, TERMINATE, Wire, copy_data, extended, query

REQUESTS = [
    b"",
    query("select 1"),
    query("select pg_sleep(0.5)"),
    query("insert into log values (1)") + query("select 1/0") + query("select count(*) from log"),
    query("begin; insert into log values (2)"),
    query("set work_mem = '3MB'") + query("show work_mem"),
    query("listen news") + query("select 1"),
    query("select repeat('x', 3000000)"),
    query("copy log from stdin") + copy_data("3\n") + COPY_DONE,
    query("select 1") + TERMINATE,
    query("select pg_sleep(0.2)") + query("select 2")[:-3],
    extended("insert into log values ($1)", 4) + SYNC,
    extended("insert into log values ($1)", 5) + FLUSH,
]


def say_only(client, requests):
    client.send(requests)
    client.socket.shutdown(socket.SHUT_WR)


def read_to_the_end(client):
    with contextlib.suppress(ConnectionResetError):
        while True:
            client.until("Z")


@same_as_direct
def test_it_gets_every_reply(stage):
    for number, requests in enumerate(REQUESTS):
        stage.note(number)
        client = stage.client(application_name=f"client {number}")
        say_only(client, requests)
        read_to_the_end(client)
    stage.note(stage.admin.rows("select n from log order by n"))


def test_a_queued_request_runs_only_if_its_client_is_still_there(pair):
    rig, proxy = pair
    rig.admin.rows("create table queued (name text)")
    with Wire(proxy.url) as one, Wire(proxy.url) as two, Wire(proxy.url) as staying, Wire(proxy.url) as leaving:
        one.sql("begin")
        two.sql("begin")
        say_only(staying, query("insert into queued values ('staying')"))
        say_only(leaving, query("insert into queued values ('leaving')"))
        proxy.wait_for_waiters(2)
        leaving.socket.close()
        proxy.wait_for_waiters(1)
        one.sql("commit")
        assert [kind for kind, _ in staying.until("Z")] == ["C", "Z"]
    assert rig.admin.rows("select name from queued") == [["staying"]]


def test_the_query_of_one_that_then_leaves_is_cancelled(pair):
    rig, proxy = pair
    with Wire(proxy.url) as client:
        say_only(client, query("select pg_sleep(60)"))
        rig.wait_for_sleeper()
    eventually(lambda: not rig.backends("wait_event = 'PgSleep'"))
