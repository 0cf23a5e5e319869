"""DROP, RENAME and copying of a database, while pgweir still has idle connections to it."""

import itertools

import pytest

from support.rig import eventually
from support.wire import SYNC, Wire, extended, query

serials = itertools.count()


@pytest.fixture(scope="module", params=["transaction", "session"])
def ports(request, module_rig):
    """PostgreSQL's, and that of a pgweir that serves every database."""
    proxy = module_rig.serve(module_rig.postgres.url("*"), pool_size=3, pool_mode=request.param)
    return module_rig.postgres.port, proxy.port


def fresh_database(rig):
    name = f"Guest{next(serials)}"
    rig.admin.rows(f'create database "{name}"')
    return name


def come_and_go(url):
    with Wire(url) as one, Wire(url) as other:
        one.rows("begin")
        other.rows("listen news")


@pytest.mark.parametrize(
    ("send", "statement"),
    [
        (query, 'drop database "{0}"'),
        (lambda text: extended(text) + SYNC, '/* tidy */ DROP DATABASE IF EXISTS "{0}"'),
        (query, 'select 1; alter database "{0}" rename to "{0} renamed"'),
        (query, "create database \"{0} copy\" with owner postgres template = '{0}'"),
    ],
)
def test_a_pool_without_clients_is_not_in_the_way(module_rig, ports, send, statement):
    url, transcripts = module_rig.postgres.url, ([], [])
    for port, transcript in zip(ports, transcripts, strict=True):
        name = fresh_database(module_rig)
        with Wire(url(port=port), transcript) as owner:
            come_and_go(url(name, port))
            owner.talk(send(statement.format(name)))
            assert not owner.errors
    assert transcripts[0] == transcripts[1]


def test_nor_is_one_on_the_default_template(rig):
    url = rig.postgres.url
    # A pgweir of its own: a connection that it opened late would keep every later test from creating a database.
    for port in (rig.postgres.port, rig.serve(url("*"), pool_size=3).port):
        come_and_go(url("template1", port))
        with Wire(url(port=port)) as owner:
            owner.rows(f"create database plain{next(serials)}")


def test_a_lone_client_may_copy_its_own_database(module_rig, ports):
    url = module_rig.postgres.url
    for port in ports:
        name = fresh_database(module_rig)
        come_and_go(url(name, port))
        with Wire(url(name, port)) as owner:
            owner.rows(f'create database "{name} copy" template "{name}"')


def test_a_client_is_in_the_way_until_it_leaves(module_rig, ports):
    url = module_rig.postgres.url
    for port in ports:
        name = fresh_database(module_rig)
        with Wire(url(port=port)) as owner:
            with Wire(url(name, port)) as guest:
                pid = guest.value("select pg_backend_pid()")
                owner.send(query(f'drop database "{name}"'))
                waiting = "select from pg_stat_activity where query ^@ 'drop' and state = 'active'"
                waiting += " and query_start < now() - interval '0.4 s'"
                eventually(lambda waiting=waiting: module_rig.admin.rows(waiting))
                assert guest.value("select pg_backend_pid()") == pid
            assert [kind for kind, _ in owner.until("Z")] == ["C", "Z"]
