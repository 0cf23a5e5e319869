"""Real drivers and tools, with more clients than connections."""

import asyncio
import io
import re
import resource
import subprocess
from concurrent.futures import ThreadPoolExecutor

import asyncpg
import psycopg
import psycopg2
import pytest
import sqlalchemy
from sqlalchemy.ext.asyncio import create_async_engine


@pytest.fixture
def proxy(rig):
    rig.admin.rows("create table log (n int)")
    return rig.serve(pool_size=2)


def in_threads(work, count=8):
    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(work, range(count)))


@pytest.mark.parametrize("cache_size", [100, 0])
async def test_asyncpg(rig, proxy, cache_size):
    async def work(n):
        connection = await asyncpg.connect(proxy.url, statement_cache_size=cache_size)
        for turn in range(20):
            assert await connection.fetchval("select $1::int + $2", n, turn) == n + turn
        await connection.executemany("insert into log values ($1)", [(n,)] * 10)
        await connection.copy_records_to_table("log", records=[(n,)] * 10)
        async with connection.transaction():
            rows = [row["n"] async for row in connection.cursor("select n from log where n = $1", n, prefetch=3)]
        with pytest.raises(TimeoutError):
            await connection.execute("select pg_sleep(60)", timeout=0.1)
        assert await connection.fetchval("select 1") == 1
        await connection.close()
        return rows

    assert await asyncio.gather(*map(work, range(8))) == [[n] * 20 for n in range(8)]


async def test_asyncpg_prepares_again_after_a_migration(rig, proxy):
    connection = await asyncpg.connect(proxy.url)
    assert list((await connection.fetchrow("insert into log values (1) returning *")).keys()) == ["n"]
    rig.admin.rows("alter table log add note text")
    proxy.connect().rows("begin")
    assert list((await connection.fetchrow("insert into log values (1) returning *")).keys()) == ["n", "note"]
    assert await connection.fetchval("select count(*) from log") == 2
    await connection.close()


def test_psycopg(proxy):
    def work(n):
        with psycopg.connect(proxy.url, prepare_threshold=0, autocommit=True) as connection:
            with connection.pipeline():
                cursors = [connection.execute("select %s + %s", (n, turn)) for turn in range(20)]
            assert [cursor.fetchone()[0] for cursor in cursors] == list(range(n, n + 20))
            with pytest.raises(psycopg.DataError), connection.transaction():
                connection.execute("insert into log values (%s)", (n,))
                connection.execute("select 1/0")
            with pytest.raises(psycopg.DataError), connection.cursor().copy("copy log from stdin") as copy:
                copy.write("not a number\n")
            with connection.cursor().copy("copy log from stdin") as copy:
                copy.write_row([n])
            return connection.execute("select count(*) from log where n = %s", (n,)).fetchone()[0]

    assert in_threads(work) == [1] * 8


def test_psycopg2_copy_and_large_objects(proxy):
    connection = psycopg2.connect(proxy.url)
    with connection, connection.cursor() as cursor:
        cursor.copy_from(io.StringIO("1\n2\n"), "log")
        blob = connection.lobject(mode="wb")
        blob.write(b"\0\1" * 50_000)
    with connection:
        assert connection.lobject(blob.oid, "rb").read() == b"\0\1" * 50_000
    connection.close()


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_sqlalchemy_with_a_search_path_each(rig, proxy, driver):
    for n in range(8):
        rig.admin.rows(f"create schema s{n}; create table s{n}.owner as select {n} as n")

    def work(n):
        url = proxy.url.replace("postgresql", f"postgresql+{driver}", 1)
        engine = sqlalchemy.create_engine(
            url, pool_pre_ping=True, connect_args={"options": f"-csearch_path=s{n},public"}
        )
        seen = set()
        for _ in range(15):
            with engine.begin() as connection:
                seen.add(connection.scalar(sqlalchemy.text("select n from owner")))
        engine.dispose()
        return seen

    assert in_threads(work) == [{n} for n in range(8)]


async def test_sqlalchemy_over_asyncpg(proxy):
    engine = create_async_engine(proxy.url.replace("postgresql", "postgresql+asyncpg", 1), pool_pre_ping=True)

    async def work(n):
        async with engine.begin() as connection:
            return await connection.scalar(sqlalchemy.text("insert into log values (:n) returning n"), {"n": n})

    assert await asyncio.gather(*map(work, range(40))) == list(range(40))
    await engine.dispose()


def test_psql(rig, proxy):
    script = "begin;\ncopy log from stdin;\n1\n2\n\\.\n\\d log\ntable log;\nselect 1/0;\nrollback;\n\\echo :ENCODING\n"
    direct, pooled = (
        subprocess.run(
            [rig.postgres.programs / "psql", "-X", url], input=script, capture_output=True, text=True, check=True
        )
        for url in (rig.url, proxy.url)
    )
    assert "(2 rows)" in direct.stdout
    assert (pooled.stdout, pooled.stderr) == (direct.stdout, direct.stderr)


def pgbench(rig, url, *arguments):
    command = [rig.postgres.programs / "pgbench", *arguments, url]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def assert_processed(run, count):
    said = run.communicate()[0]
    assert run.returncode == 0 and re.search(f"processed: {count}/{count}", said), said


@pytest.mark.parametrize("protocol", ["simple", "extended", "prepared"])
def test_pgbench_keeps_the_books(rig, proxy, protocol):
    assert "done in" in pgbench(rig, proxy.url, "--initialize").communicate()[0]
    assert_processed(pgbench(rig, proxy.url, "-M", protocol, "-c", "16", "-j", "2", "-t", "25"), 400)
    assert rig.admin.rows(
        "select count(*), sum(delta) = (select sum(abalance) from pgbench_accounts) from pgbench_history"
    ) == [["400", "t"]]


def test_a_thousand_clients_on_ten_connections(rig):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 4096), hard))
    pgbench(rig, rig.url, "--initialize").communicate()
    proxy = rig.serve(pool_size=10)
    run = pgbench(rig, proxy.url, "-n", "-S", "-M", "extended", "-c", "1000", "-j", "2", "-t", "10")
    counts = []
    while run.poll() is None:
        counts.append(len(rig.backends()))
    assert_processed(run, 10_000)
    assert max(counts) == 10
