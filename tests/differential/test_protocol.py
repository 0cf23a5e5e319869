"""The protocol, reply for reply as on a direct connection."""

import struct

from support.twin import same_as_direct
from support.wire import (
    COPY_DONE,
    FLUSH,
    SYNC,
    bind,
    close,
    copy_data,
    describe,
    execute,
    extended,
    frame,
    parse,
    query,
    run,
)

COPY = "copy log from stdin"


@same_as_direct
def test_simple_queries(stage):
    stage.client().sql("", "select 1; select 1/0; select 3", "do $$ begin raise warning 'w'; end $$", "commit")
    stage.move()


@same_as_direct
def test_a_failed_transaction_keeps_its_connection(stage):
    a, b = stage.client(), stage.client()
    a.sql("begin", "insert into log values (1)", "select 1/0")
    b.sql("select count(*) from log")
    a.sql("select 1", "commit", "table log")


@same_as_direct
def test_a_batch_without_sync_is_not_committed(stage):
    a, b = stage.client(), stage.client()
    a.talk(extended("insert into log values (1)"), FLUSH)
    b.sql("table log")
    a.talk(SYNC)
    b.sql("table log")


@same_as_direct
def test_an_error_skips_even_simple_queries_until_sync(stage):
    a = stage.client()
    a.talk(extended("select 1/0"), FLUSH)
    a.send(query("insert into log values (1)"), parse("s", "select 1"), FLUSH)
    a.talk(SYNC, run("s"), SYNC, query("table log"))
    stage.move()


@same_as_direct
def test_sync_and_flush_need_no_server(stage):
    a = stage.client()
    a.talk(FLUSH, SYNC, SYNC, copy_data("late"), COPY_DONE, SYNC)


@same_as_direct
def test_an_error_at_commit(stage):
    a = stage.client()
    a.sql("create table once (n int unique deferrable initially deferred)")
    a.talk(extended("insert into once values (1), (1)"), SYNC, extended("table once"), SYNC)
    stage.move()


@same_as_direct
def test_portals(stage):
    a = stage.client()
    a.sql("begin")
    a.talk(parse("s", "select generate_series(1, 5)"), bind("s", portal="p"), execute("p", 2), close("s"), SYNC)
    a.talk(describe("p", b"P"), execute("p", 2), close("p", b"P"), execute("p"), SYNC)
    a.sql("rollback")


@same_as_direct
def test_function_call(stage):
    textlen = 1257
    a = stage.client()
    for oid in (textlen, 1):
        a.talk(frame(b"F", struct.pack("!IHHi", oid, 0, 1, 3), b"abc\0\0"))
    stage.move()


@same_as_direct
def test_messages_in_single_bytes(stage):
    a = stage.client()
    for byte in parse("s", "select $1::int") + run("s", 7) + SYNC + query("select 8"):
        a.send(bytes([byte]))
    a.until("Z")
    a.until("Z")


@same_as_direct
def test_large_messages(stage):
    a, text = stage.client(), "x" * 3_000_000
    a.sql(f"select '{text}'", f"select '{text}'::int", "do $$ begin raise notice '%', repeat('x', 3000000); end $$")
    a.talk(parse("s", f"select $1::text, '{text}'"), parse("", f"select length('{text}')"), SYNC)
    stage.move()
    a.talk(run("s", text), run(""), SYNC)
    a.talk(parse("", f"select length('{text * 6}')"), SYNC)
    a.talk(run(""), SYNC)
    stage.move()


@same_as_direct
def test_copy_both_ways(stage):
    a = stage.client()
    a.send(query(f"{COPY}; {COPY}"))
    for rows in ("1\n2\n", "3\n" * 100_000):
        a.until("G")
        a.send(copy_data(rows), FLUSH, SYNC, COPY_DONE)
    a.until("Z")
    stage.move()
    a.sql("copy (select * from log limit 5) to stdout", "select count(*) from log")


@same_as_direct
def test_copy_sent_all_at_once(stage):
    a = stage.client()
    a.send(extended(COPY), SYNC, copy_data("1\n"), COPY_DONE, SYNC, query("table log"))
    a.until("Z")
    a.until("Z")
    stage.move()


@same_as_direct
def test_copy_fails_after_it_ignored_a_sync(stage):
    a = stage.client()
    for ending in (copy_data("bad\n") + COPY_DONE, frame(b"f", "changed my mind")):
        a.send(extended(COPY), SYNC)
        a.until("G")
        a.send(ending)
        a.until("E")
        a.send(query("select 'skipped'"))
        a.talk(SYNC, query("table log"))
        stage.move()


@same_as_direct
def test_copy_fails_before_it_read_the_sync(stage):
    a = stage.client()
    a.sql(
        "create function refuse() returns trigger language plpgsql as $$ begin raise 'no'; end $$",
        "create trigger refuse before insert on log execute function refuse()",
    )
    for start in (extended(COPY), query(COPY)):
        a.send(start, SYNC)
        a.until("Z")
        if start == query(COPY):
            a.until("Z")
        a.talk(copy_data("1\n"), COPY_DONE, query("select 1"))
        stage.move()


@same_as_direct
def test_copy_fails_while_a_message_is_half_sent(stage):
    a, large = stage.client(), copy_data("1\n" * 50_000)
    a.send(extended(COPY), SYNC)
    a.until("G")
    a.send(copy_data("bad\n"), large[:50_000])
    a.until("E")
    a.send(large[50_000:], COPY_DONE)
    a.talk(SYNC, query("table log"))
    stage.move()


def test_a_simple_query_in_the_batch_of_an_execute_harms_nobody_else(rig):
    proxy = rig.serve(pool_size=1)
    proxy.connect().talk(extended("create table t ()"), query("select 1"), SYNC)
    assert proxy.connect().value("select 2") == "2"
