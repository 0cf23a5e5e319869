"""A login that waits for a server connection is subject to any change of the settings meanwhile."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from test_reload import serve, sized
from test_server_judges import by_passthrough, by_query

from support.guarded import add_role
from support.logins import password_of, url_of
from support.wire import ServerError, Wire

NEW_PARAMETERS = {"options": "-c work_mem=7MB"}  # start-up parameters that the login must check on a server


@pytest.fixture
def threads():
    with ThreadPoolExecutor(1) as executor:
        yield executor


def waiting_login(threads, proxy, url):
    """Returns a client that holds the pool's one connection, and the login that waits behind it."""
    holder = proxy.enter(Wire(url))
    holder.rows("begin")
    login = threads.submit(lambda: proxy.enter(Wire(url, **NEW_PARAMETERS)))
    proxy.wait_for_waiters(1)
    return holder, login


def test_it_goes_where_a_reload_has_moved_its_database(rig, threads):
    anywhere = {"*": {"url": rig.url}}
    proxy, reload = serve(rig, databases=anywhere, defaults=sized(1))
    holder, login = waiting_login(threads, proxy, rig.postgres.url("moved", proxy.port))
    reload(databases=anywhere | {"moved": {"url": rig.postgres.url()}}, defaults=sized(1))
    holder.rows("commit")
    assert login.result().rows("select current_database(), current_setting('work_mem')") == [["postgres", "7MB"]]


def test_it_gets_the_limits_of_a_reload(rig, threads):
    proxy, reload = serve(rig, defaults=sized(1))
    holder, login = waiting_login(threads, proxy, proxy.url)
    reload(defaults=sized(1, max_database_clients=1))
    holder.rows("commit")
    with pytest.raises(ServerError, match="max_database_clients"):
        login.result()


@pytest.mark.one_process
@pytest.mark.parametrize(("change", "code"), [("password", "57P03"), ("rule", "28000"), ("entry", "3D000")])
def test_it_is_refused_if_a_reload_takes_its_right_away(rig, threads, change, code):
    user = add_role(rig.admin, f"{rig.name}_user")
    rules = rig.write("hba", "host all all all scram-sha-256")
    settings = {"defaults": sized(1), "auth_hba_file": rules, "users": {user: {"password": password_of(user)}}}
    proxy, reload = serve(rig, **settings)
    holder, login = waiting_login(threads, proxy, url_of(proxy.port, rig.name, user))
    if change == "rule":
        rig.write("hba", f"host all {user} all reject\nhost all all all scram-sha-256")
    changes = {"password": {"users": {user: {"password": "other"}}}, "entry": {"databases": {"x": {"url": rig.url}}}}
    reload(**settings | changes.get(change, {}))
    holder.rows("commit")
    with pytest.raises(ServerError, match=code):
        login.result()


def test_it_is_refused_if_its_database_is_disabled(rig, threads):
    proxy, _ = serve(rig, defaults=sized(1))
    holder, login = waiting_login(threads, proxy, proxy.url)
    proxy.console().rows(f"DISABLE {rig.name}")
    holder.rows("commit")
    with pytest.raises(ServerError, match="disabled"):
        login.result()


@pytest.mark.parametrize("serve_with", [by_query, by_passthrough])
def test_it_never_runs_as_a_role_that_has_taken_its_name(guarded_rig, threads, serve_with):
    rig = guarded_rig
    user = add_role(rig.admin, f"{rig.name}_user")
    proxy = serve_with(rig, auth_cache_ttl=0, pool_size=1)
    _, login = waiting_login(threads, proxy, url_of(proxy.port, rig.name, user))
    rig.admin.rows(f"alter role {user} rename to {user}_old; create role {user} login password 'other'")
    newer = proxy.enter(Wire(url_of(proxy.port, rig.name, user, "other")))
    with pytest.raises(ServerError, match="another role"):
        login.result()
    assert newer.value("select session_user") == user
