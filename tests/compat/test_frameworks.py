"""The session traffic of real frameworks and tools, on a pool of two under contention. None of it leaves a pin."""

import asyncio
import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import asyncpg
import psycopg
import pytest

from support.logins import CLIENTS, PGJDBC, needs, needs_pgjdbc
from support.rig import eventually

DRIVERS = Path(sys.prefix) / "clients"
TENANTS = 8


@pytest.fixture
def proxy(rig):
    for n in range(TENANTS):
        rig.admin.rows(
            f"create schema t{n}; create table t{n}.item as select id, {n} as tenant from generate_series(1, 5) id"
        )
    return rig.serve(pool_size=2)


def assert_no_pins(proxy):
    eventually(lambda: proxy.metric("pgweir_pinned_connections") == 0)
    eventually(lambda: proxy.metric("pgweir_server_connections", state="active") == 0)


def report_of(proxy, *command):
    """Each client prints one line, and then stays connected until its input ends."""
    environment = {**os.environ, "NODE_PATH": str(DRIVERS / "node_modules")}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment) as client:
        line = client.stdout.readline()
        assert_no_pins(proxy)
        client.communicate("\n")
    return line.strip()


def test_django_with_a_schema_per_tenant(rig, proxy):
    rig.admin.rows("create role tenant_reader in role pg_read_all_data")
    assert report_of(proxy, sys.executable, CLIENTS / "tenants.py", proxy.url) == "(150, 0)"


def test_pgjdbc(rig, proxy):
    needs_pgjdbc()
    url = f"jdbc:postgresql://127.0.0.1:{proxy.port}/{rig.name}"
    assert report_of(proxy, "java", "-cp", PGJDBC, CLIENTS / "Tenants.java", url, rig.postgres.password) == "800 0 8"


def test_node_postgres(proxy):
    needs((DRIVERS / "node_modules/pg").exists(), "node-postgres")
    assert report_of(proxy, "node", CLIENTS / "tenants.js", proxy.url) == "800 0 8"


async def test_asyncpgs_own_pool_and_listeners(proxy):
    heard = asyncio.Queue()
    listeners = [await asyncpg.connect(proxy.url) for _ in range(3)]
    for listener in listeners:
        await listener.add_listener("jobs", lambda *notification: heard.put_nowait(notification[-1]))
    locker = await asyncpg.connect(proxy.url)
    await locker.execute("select pg_advisory_lock(1)")
    settings = {"timezone": "Asia/Tokyo", "search_path": "t1,public"}
    shown = "select current_setting('timezone'), current_setting('search_path'), pg_try_advisory_xact_lock(1)"
    async with asyncpg.create_pool(proxy.url, min_size=6, max_size=6, server_settings=settings) as pool:

        async def work(n):
            async with pool.acquire() as connection:
                assert tuple(await connection.fetchrow(shown)) == ("Asia/Tokyo", "t1,public", False)
                await connection.execute("select set_config('search_path', $1, false)", f"t{n % TENANTS}")
                assert await connection.fetchval("select max(tenant) from item") == n % TENANTS
                await connection.execute("select pg_notify('jobs', $1)", str(n))

        await asyncio.gather(*map(work, range(30)))
        await locker.execute("select pg_advisory_unlock(1)")
        assert sorted([int(await heard.get()) for _ in range(90)]) == sorted([*range(30)] * 3)
        await asyncio.to_thread(assert_no_pins, proxy)
    for connection in (locker, *listeners):
        await connection.close()


def test_psycopgs_server_side_cursors(proxy):
    def work(n):
        connection = psycopg.connect(proxy.url, options=f"-csearch_path=t{n}")
        rows = []
        for held in (True, False) * 3:
            with connection.cursor("same_name", withhold=held) as cursor:
                rows += cursor.execute("select tenant from item").fetchmany(2)
                if held:
                    connection.commit()
                rows += cursor.fetchall()
            connection.commit()
        return connection, rows

    with ThreadPoolExecutor(TENANTS) as threads:
        results = list(threads.map(work, range(TENANTS)))
    assert_no_pins(proxy)
    for n, (connection, rows) in enumerate(results):
        assert rows == [(n,)] * 30
        connection.close()


def test_pg_dump_and_pg_restore(rig, proxy, tmp_path):
    rig.admin.rows(
        "create table secrets as select n from generate_series(1, 50) n; alter table secrets enable row level security;"
        "create policy nobody on secrets using (false); create type mood as enum ('calm'); select lo_create(77);"
        "create function twice(int) returns int return 2 * $1; create view few as select twice(n) from secrets"
    )
    done, seen = threading.Event(), set()

    def contend():
        client = proxy.connect(search_path="t3")
        while not done.is_set():
            seen.add(client.value("select current_setting('search_path') || current_setting('row_security')"))

    def tool(name, *arguments):
        said = subprocess.run([rig.postgres.programs / name, *arguments], stdout=subprocess.PIPE, text=True, check=True)
        return re.sub(r"\\(un)?restrict .*", "", said.stdout)  # a random key

    expected = tool("pg_dump", rig.url)
    with ThreadPoolExecutor(3) as threads:
        contenders = [threads.submit(contend) for _ in range(3)]
        try:
            assert [tool("pg_dump", proxy.url) for _ in range(3)] == [expected] * 3
            tool("pg_dump", "-Fc", "-f", tmp_path / "dump", proxy.url)
            tool("pg_restore", "--clean", "--exit-on-error", "-d", proxy.url, tmp_path / "dump")
        finally:
            done.set()
    assert [contender.exception() for contender in contenders] == [None] * 3
    assert "\n50\n" in expected and tool("pg_dump", rig.url) == expected
    assert seen == {"t3on"}
    assert_no_pins(proxy)
