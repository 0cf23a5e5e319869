"""Real drivers' reads are pipelined, with no change to how they are used."""

import asyncio
import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import asyncpg
import psycopg
import psycopg2
import pytest
from test_real_applications import NODE_MODULES, report_of, start

from support import logins
from support.cable import Cable
from support.logins import CLIENTS, needs
from support.rig import eventually

READS = 300


@pytest.fixture
def proxy(rig):
    cable = rig.stack.enter_context(Cable(rig.postgres.port, delay=0.002))
    return rig.serve(rig.postgres.url(rig.name, cable.port), pool_size=2, pipeline_reads="on")


def wait_for_pipelines(proxy, has_failed):
    eventually(lambda: proxy.metric("pgweir_pipelined_reads_total") >= READS or has_failed(), 60, 0.1)


def by_dbapi(driver):
    def work(url, values):
        with contextlib.closing(driver.connect(url)) as connection:
            connection.autocommit, cursor = True, connection.cursor()
            for value in values:
                cursor.execute("select %s::text", [value])
                assert cursor.fetchall() == [(value,)]

    return work


def by_asyncpg(url, values):
    async def work():
        connection = await asyncpg.connect(url)
        for value in values:
            assert await connection.fetchval("select $1::text", value) == value
        await connection.close()

    asyncio.run(work())


@pytest.mark.parametrize("work", [by_dbapi(psycopg2), by_dbapi(psycopg), by_asyncpg], ids=["2", "3", "asyncpg"])
def test_python_drivers(proxy, work):
    done = threading.Event()

    def values(number):
        return itertools.takewhile(lambda _: not done.is_set(), (f"{number}/{turn}" for turn in itertools.count()))

    with ThreadPoolExecutor(8) as threads:
        jobs = [threads.submit(work, proxy.url, values(number)) for number in range(8)]
        try:
            wait_for_pipelines(proxy, lambda: any(each.done() for each in jobs))
        finally:
            done.set()
    assert [each.result() for each in jobs] == [None] * 8


@pytest.mark.parametrize("driver", ["node-postgres", "pgjdbc"])
def test_other_drivers(rig, proxy, driver):
    if driver == "pgjdbc":
        logins.needs_pgjdbc()
        url = f"jdbc:postgresql://127.0.0.1:{proxy.port}/{rig.name}?user=postgres&password={rig.postgres.password}"
        process = start(rig, "java", "-cp", logins.PGJDBC, CLIENTS / "Reads.java", url)
    else:
        needs((NODE_MODULES / "pg").exists(), "node-postgres")
        process = start(rig, "node", CLIENTS / "reads.js", proxy.url)
    wait_for_pipelines(proxy, lambda: process.poll() is not None)
    process.stdin.close()
    assert report_of(process) == 0
