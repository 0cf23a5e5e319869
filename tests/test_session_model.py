"""Several clients run seeded random session commands, and each must see what it sees on a direct connection."""

import os
import random

import pytest

from support.rig import eventually
from support.twin import compare
from support.wire import SYNC, close, extended, parse, query, run

CLIENTS, BYSTANDERS = 3, 2
SEEDS = range(int(os.environ.get("PGWEIR_TEST_SEEDS", "20")))
STARTUPS = [{}, {"options": "-cwork_mem=6MB -capp.tenant=first", "search_path": "east", "TimeZone": "Asia/Tokyo"}]
LOOK = (
    "select current_user, session_user, current_setting('work_mem'), current_setting('search_path'),"
    " current_setting('timezone'), current_setting('enable_sort'), nullif(current_setting('app.tenant', true), ''),"
    " to_regclass('scratch') is null, (select count(*) from pg_cursors where is_holdable),"
    " (select count(*) from pg_locks where locktype = 'advisory' and pid = pg_backend_pid())"
)
COMMANDS = [
    *["begin", "commit", "commit", "rollback", "savepoint s", "rollback to s", "select 1 / (random() * 0)::int"],
    *["set work_mem = '{n}MB'", "set local work_mem = '{n}MB'", "set search_path = west", "set app.tenant = 't{n}'"],
    *["set time zone {n}", "set enable_sort = off", "select set_config('app.tenant', 'c{n}', false)"],
    *["set role visitor", "reset role", "set session authorization visitor", "reset session authorization"],
    *["reset all", "reset work_mem", "set search_path to default", "reset app.tenant", "discard all"],
    *["do $$ begin set work_mem = '{n}MB'; reset timezone; end $$"],
    *["prepare {name} as select {n}", "execute {name}", "execute {name}", "deallocate {name}", "deallocate all"],
    *["select pg_advisory_lock({own})", "select pg_advisory_unlock({own})", "select pg_advisory_unlock_all()"],
    *["create temp table scratch ()", "discard temp", "declare c cursor with hold for select {n}", "close all"],
    *["listen {name}", "unlisten {name}", "unlisten *"],
]


@pytest.fixture(scope="module")
def proxy(module_rig):
    return module_rig.serve(pool_size=CLIENTS + BYSTANDERS, max_prepared_statements=3)


def requests(dice, commands, own):
    def command():
        return dice.choice(commands).format(n=dice.randint(5, 9), name=dice.choice("pq"), own=own)

    def request():
        name = dice.choice("pq")
        return dice.choice(
            [query(command())] * 3
            + [query(f"{command()}; {command()}"), extended(command()) + SYNC, query(LOOK)]
            + [dice.choice([parse(name, f"select {dice.randint(1, 4)}"), run(name), close(name)]) + SYNC]
        )

    return b"".join(request() for _ in range(dice.choice([1, 1, 1, 3])))


def hear_everything(stage, client):
    client.sql("rollback", "listen last")
    stage.admin.rows("notify p; notify q")
    stage.admin.rows("notify last")
    while (b"last", b"") not in client.notifications:
        client.read()
    stage.note(client.notifications)


def model(seed, commands):
    def scenario(stage):
        dice = random.Random(seed)
        clients = [(stage.client(**dice.choice(STARTUPS)), number) for number in range(CLIENTS)]
        bystanders = [stage.client() for _ in range(BYSTANDERS)]
        for step in range(CLIENTS, 200):
            dice.choice(bystanders).sql(dice.choice(["begin", "rollback", LOOK]))
            index = dice.randrange(CLIENTS)
            client, own = clients[index]
            if dice.random() < 0.03:
                client.socket.close()
                clients[index] = (stage.client(**dice.choice(STARTUPS)), step)
                continue
            sent = requests(dice, commands, own)
            stage.note((index, sent))
            client.talk(sent)
            stage.note(dict(client.reported))
        for client, _ in clients[1:]:
            client.socket.close()
        hear_everything(stage, clients[0][0])

    return scenario


@pytest.mark.parametrize("seed", SEEDS)
def test_random_sessions(module_rig, proxy, seed):
    compare(module_rig, proxy, model(seed, COMMANDS))
    eventually(lambda: proxy.metric("pgweir_pinned_connections") == 0)


def test_the_model_notices_a_planted_leak(rig):
    """A function that pgweir has not been told of changes a setting behind its back."""
    rig.admin.rows("create function pg_catalog.leak() returns text return set_config('enable_sort', 'off', false)")
    proxy = rig.serve(pool_size=CLIENTS + BYSTANDERS)
    with pytest.raises(AssertionError, match="reply"):
        compare(rig, proxy, model(0, [*COMMANDS, *["select leak()"] * 5]))
