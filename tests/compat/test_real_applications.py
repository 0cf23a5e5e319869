"""What applications do that depends on their session: PDO's ids, knex's timeouts, and row-level security."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import asyncpg
import psycopg
import pytest

from support.logins import CLIENTS, needs, password_of, url_of
from support.rig import eventually
from support.wire import PATIENCE, query, values_of

NODE_MODULES = Path(sys.prefix) / "clients/node_modules"
TENANTS, TURNS = 50, 8

each_worker_count = pytest.mark.parametrize("workers", [1, 2])


def start(rig, *command):
    environment = {**os.environ, "NODE_PATH": str(NODE_MODULES)}
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment)
    rig.stack.enter_context(process)
    rig.stack.callback(process.kill)
    return process


def report_of(process):
    assert process.wait(PATIENCE) == 0, process.stdout.read()
    return json.loads(process.stdout.read())


@pytest.fixture(scope="module")
def pdo():
    found = shutil.which("php") and b"pdo_pgsql" in subprocess.check_output(["php", "-m"])
    needs(found, "php-cli or php-pgsql")


@pytest.fixture
def php(pdo, rig, workers):
    """Runs a request for each name at once, on a pool of two. Returns the id that PDO gave for each row's label."""
    rig.admin.rows("create table item (id serial primary key, label text unique)")
    proxy = rig.serve(pool_size=2, workers=workers)
    dsn = f"pgsql:host=127.0.0.1;port={proxy.port};dbname={rig.name};user=postgres;password={rig.postgres.password}"

    def requests(*names, call, rows=1):
        processes = [start(rig, "php", CLIENTS / "last_insert_id.php", dsn, name, str(rows), call) for name in names]
        for process in processes:
            assert process.stdout.readline() == "connected\n"
        for process in processes:
            process.stdin.close()
        return {label: id_ for process in processes for label, id_ in report_of(process).items()}

    return requests


def stored_ids(rig, prefix):
    return dict(rig.admin.rows(f"select label, id from item where label like '{prefix}%'"))


@pytest.mark.parametrize(
    ("workers", "call", "earlier"), [(1, "unnamed", 0), (1, "named", 3), (2, "unnamed", 3), (2, "named", 0)]
)
def test_pdos_first_last_insert_id(rig, php, call, earlier):
    for n in range(earlier):
        php(f"earlier{n}", call="never")
    assert php("first", call=call) == stored_ids(rig, "first") == {"first/0": str(earlier + 1)}


@each_worker_count
def test_pdos_last_insert_id_under_contention(rig, php):
    assert php("first", call="unnamed") == {"first/0": "1"}
    for call in ("unnamed", "named"):
        names = [f"{call}{n}" for n in range(6)]
        ids = php(*names, call=call, rows=20)
        assert len(ids) == 120
        assert ids == stored_ids(rig, call)
        assert any(int(ids[f"{name}/19"]) - int(ids[f"{name}/0"]) > 19 for name in names), "none overlapped"


@each_worker_count
@pytest.mark.parametrize("pool_size", [1, 2])
def test_knex_cancels_on_a_timeout(rig, workers, pool_size):
    needs((NODE_MODULES / "knex").exists(), "knex")
    proxy = rig.serve(pool_size=pool_size, workers=workers)
    bystander = proxy.connect()
    rig.admin.rows("select pg_advisory_lock(1)")
    knex = start(rig, "node", CLIENTS / "knex_timeout.js", proxy.url)
    rig.wait_for_sleeper()
    # It waits for the lock beside the victim or, on a pool of one, on the backend that the victim leaves.
    bystander.send(query("select 'unharmed' from pg_advisory_xact_lock(1)"))
    eventually(lambda: not rig.backends("wait_event = 'PgSleep'"))
    eventually(lambda: rig.backends("wait_event = 'advisory'"))
    rig.admin.rows("select pg_advisory_unlock(1)")
    assert [values_of(body) for kind, body in bystander.until("Z") if kind == "D"] == [["unharmed"]]
    assert not bystander.errors
    assert report_of(knex) == ["Defined query timeout of 500ms exceeded when running query.", "kept"]


@pytest.fixture
def tenants_url(rig, workers):
    role = f"app_{rig.name}"
    rig.admin.rows(f"""
        create role {role} login password '{password_of(role)}';
        create table document as select tenant, n from generate_series(1, {TENANTS}) tenant, generate_series(1, 3) n;
        alter table document owner to {role}, enable row level security, force row level security;
        create policy own on document using (tenant = nullif(current_setting('app.tenant', true), '')::int);
        create function set_tenant(id int) returns void language plpgsql
            as $$ begin perform set_config('app.tenant', id::text, false); end $$""")
    proxy = rig.serve(url_of(rig.postgres.port, rig.name, role), pool_size=2, workers=workers)
    return url_of(proxy.port, rig.name, role)


async def reads_by_psycopg(url, tenant, together):
    async with await psycopg.AsyncConnection.connect(url, autocommit=True) as connection:

        async def read(prepare):
            cursor = await connection.execute("select tenant from document where n > %s", [0], prepare=prepare)
            return [found for (found,) in await cursor.fetchall()]

        if tenant:
            await connection.execute("select set_tenant(%s)", [tenant], prepare=tenant % 4 == 0)
        await together.wait()
        reads = []
        for _ in range(TURNS):
            reads += [await read(prepare=False), await read(prepare=True)]
            async with connection.transaction():
                reads.append(await read(prepare=True))
        return reads


async def reads_by_asyncpg(url, tenant, together):
    connection = await asyncpg.connect(url)
    try:
        prepared = await connection.prepare("select tenant from document")
        if tenant:
            await connection.execute("select set_tenant($1)", tenant)
        await together.wait()
        reads = []
        for _ in range(TURNS):
            reads += [await connection.fetch("select tenant from document where n > $1", 0), await prepared.fetch()]
            async with connection.transaction():
                reads.append(await prepared.fetch())
        return [[found for (found,) in rows] for rows in reads]
    finally:
        await connection.close()


@each_worker_count
async def test_row_level_security_with_a_tenant_set_by_a_function(tenants_url):
    drivers = [reads_by_psycopg, reads_by_asyncpg]
    clients = [(drivers[tenant % 2], tenant) for tenant in range(1, TENANTS + 1)] + [(each, None) for each in drivers]
    together = asyncio.Barrier(len(clients))
    reads = await asyncio.gather(*(read(tenants_url, tenant, together) for read, tenant in clients))
    assert reads == [[[tenant] * 3 if tenant else []] * 3 * TURNS for _, tenant in clients]
