"""Texts that are analysed in slices or as they stream through behave as short ones do, and hold up no other client."""

import pytest

from support.rig import eventually
from support.twin import compare, same_as_direct
from support.wire import SYNC, describe, extended, parse, query, run

# Read in one go, in slices, too long to edit, and streamed.
SIZES = [3000, 20_000, 500_000, 3_000_000]
TENANT = "select nullif(current_setting('app.tenant', true), '')"


def padded(sql, size):
    return f"/* {'x' * size} */ {sql}"


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(
    "send", [query, lambda sql: extended(sql) + SYNC, lambda sql: parse("s", sql) + run("s") + SYNC]
)
def test_a_setting_at_the_end_is_carried_and_not_left_behind(pair, size, send):
    def scenario(stage):
        a = stage.client()
        a.talk(send(padded("select set_config('app.tenant', '7', false)", size)))
        stage.move().sql(TENANT)
        a.sql(TENANT)

    compare(*pair, scenario)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", ["", "s"])
def test_a_statement_is_prepared_again_on_another_connection(pair, size, name):
    def scenario(stage):
        a = stage.client()
        a.talk(parse(name, padded("select $1::int + 1, $2", size), 0, 25), describe(name), SYNC)
        for value in range(3):
            stage.move()
            a.talk(run(name, value, "text"), SYNC)

    compare(*pair, scenario)


@same_as_direct
def test_a_long_statement_that_fails_leaves_its_name_free(stage):
    a = stage.client()
    a.talk(parse("s", padded("selec", SIZES[-1])), run("s"), SYNC)
    a.talk(parse("s", "select 1"), parse("s", padded("select 2", SIZES[-1])), SYNC)
    stage.move()
    a.talk(run("s"), SYNC)


@same_as_direct
def test_one_prepare_with_thousands_of_executes(stage):
    a = stage.client()
    a.sql("prepare p as select set_config($1, $2, false);" + "execute p ('app.tenant', '7');" * 500)
    stage.move().sql(TENANT)
    a.sql(TENANT)


def test_a_block_too_long_to_read_pins(rig):
    proxy = rig.serve(pool_size=1)
    a, b = proxy.connect(), proxy.connect()
    a.rows(f"do $$ begin /* {'x' * 100_000} */ set app.tenant = 7; end $$")
    eventually(lambda: proxy.metric("pgweir_pinned_connections") == 1)
    assert a.value(TENANT) == "7"
    a.socket.close()
    assert b.value(TENANT) is None


@pytest.mark.one_process
@pytest.mark.parametrize(
    "text",
    [
        "prepare p as select " + "set_config($1,'',false)," * 5000 + "1;" + "execute p;" * 5000,
        "do $a$ do $b$ execute 'set a.b = 1' $b$ $a$;" * 3000,
    ],
    ids=["executes", "blocks"],
)
def test_another_client_is_served_while_a_text_is_analysed(rig, text):
    proxy = rig.serve(pool_size=2)
    sender, other = proxy.connect(), proxy.connect()
    sender.rows("begin")
    other.rows("select 1")
    sender.send(query("selec;" + text))
    served = 0
    while not rig.backends("query like 'selec;%'") and served < 3:
        served += other.value("select 1") == "1"
    assert served == 3
    assert sender.until("Z") and sender.errors[-1].code == "42601"


@pytest.mark.parametrize("size", SIZES)
def test_currval_is_never_another_clients(rig, size):
    rig.admin.rows("create sequence s")
    proxy = rig.serve(pool_size=1)
    a, b = proxy.connect(), proxy.connect()
    a.rows("select nextval('s')")
    replies = dict(b.talk(query(padded("select currval('s')", size)))) if size < SIZES[-1] else None
    if replies is None:  # it has been forwarded before the call is found, so only disconnecting can hide the value
        b.send(query(padded("select currval('s')", size)))
        assert b.last_words().severity == "FATAL"
    else:
        assert "D" not in replies and b.errors[-1].code == "55000"
