"""ALTER ROLE and ALTER DATABASE ... SET through pgweir hold for the next login."""

import pytest

from support.wire import SYNC, Wire, extended, query

ALTERING = {
    "database": "alter database {} set timezone = 'Asia/Tokyo'",
    "role": "alter role postgres in database {} set timezone = 'Asia/Tokyo'",
    "current user": "begin; alter user current_user in database {} set time zone 'Asia/Tokyo'; commit",
    "computed": "do $$ begin execute format('alter database %I set timezone = %L', '{}', 'Asia/Tokyo'); end $$",
}


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("form", ALTERING)
def test_a_new_login_gets_the_new_default(rig, form, workers):
    proxy = rig.serve(pool_size=2, workers=workers)

    def zones():
        seen = set()
        for parameters in ({}, {}, {"work_mem": "5MB"}, {"work_mem": "5MB"}):
            client = proxy.connect(**parameters)
            seen |= {client.reported["TimeZone"], client.value("show timezone")}
        return seen

    before, client = zones(), proxy.connect()
    sql = ALTERING[form].format(rig.name)
    client.talk(extended(sql) + SYNC if form == "role" else query(sql))
    assert not client.errors and zones() == {"Asia/Tokyo"} != before
    client.rows(f"alter database {rig.name} reset all; alter role postgres in database {rig.name} reset all")
    assert zones() == before


def test_other_pools_keep_their_connections(rig):
    entries = {"own": {"url": rig.url}, "other": {"url": rig.postgres.url()}}
    proxy = rig.configure(databases=entries)
    pid = proxy.connect("other").value("select pg_backend_pid()")
    proxy.connect("own").rows(f"alter database {rig.name} set work_mem = '5MB'")
    with Wire(rig.postgres.url("other", proxy.port)) as later:
        assert later.value("select pg_backend_pid()") == pid
