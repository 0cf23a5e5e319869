"""Debian's PgBouncer and pgweir-bouncer on the same files. It is version 1.18, so newer keys are tested elsewhere."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.bouncers import Bouncer, waiting
from support.guarded import add_role, stored_secret
from support.logins import libpq, password_of
from support.rig import eventually
from support.wire import SYNC, TERMINATE, extended, query, summary

PID = "select pg_backend_pid()"
WRONG = "08P01 password authentication failed"
WRONG_PROOF = "08P01 SASL authentication failed"


@pytest.fixture
def rig(guarded_rig):
    return guarded_rig


def begin_all(bouncer, places, waiters):
    """Returns the clients, once all but `waiters` of them are in a transaction."""
    clients, console = [bouncer.connect(*place) for place in places], bouncer.console()
    for client in clients:
        client.send(query("begin"))
    eventually(lambda: sum(client.has_reply() for client in clients) >= len(clients) - waiters)
    eventually(lambda: waiting(console) == waiters)
    return clients


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("trust", ["alice", "alice", "by_md5", '08P01 "trust" authentication failed']),
        ("plain", ["alice", WRONG, "by_md5", WRONG]),
        ("md5", ["alice", WRONG, "by_md5", WRONG]),
        ("scram-sha-256", ["alice", WRONG_PROOF, WRONG_PROOF, WRONG_PROOF]),
    ],
)
def test_who_gets_in(rig, method, expected):
    bouncer = Bouncer(rig, f"auth_type = {method}", listed={"by_md5": stored_secret(rig.admin, "by_md5")})
    logins = [("alice", None), ("alice", "wrong"), ("by_md5", None), ("nobody", None)]
    assert bouncer.compare(lambda: [bouncer.who("db", *login) for login in logins]) == expected


def test_names_of_databases_and_forced_users(rig):
    databases = f"""
        db = {{here}}
        as-bob = {{here}} user=bob password='{password_of("bob")}'
        listed = {{here}} user=by_md5
        {rig.name} = {{server}}
    """
    bouncer = Bouncer(rig, "stats_users = bob", databases, listed={"by_md5": password_of("by_md5")})
    places = [(name, "alice") for name in ("db", "as-bob", "listed", rig.name, "missing", "DB", "pgbouncer")]

    def scenario():
        refusal = bouncer.connect("pgbouncer", "bob").failure("pause")
        return [*(bouncer.who(*place) for place in places), bouncer.who("pgbouncer", "bob"), refusal.text]

    assert bouncer.compare(scenario) == [
        *("alice", "bob", "by_md5", "alice", "08P01 no such database: missing", "08P01 no such database: DB"),
        *("08P01 not allowed", "PgBouncer", "admin access needed"),
    ]


def test_the_password_of_a_forced_user_admits_nobody(rig):
    bouncer = Bouncer(rig, "", f"db = {{here}} user=by_password password='{password_of('by_password')}'")
    assert bouncer.compare(lambda: bouncer.who("db", "by_password")) == WRONG_PROOF


def test_any_name_is_let_in_where_the_user_is_forced(rig):
    bouncer = Bouncer(rig, "auth_type = any", "db = {here} user=by_trust\nfree = {here}")

    def scenario():
        outcomes = [bouncer.who(name, "stranger") for name in ("db", "free", "pgbouncer")]
        return [*outcomes, bouncer.connect("pgbouncer", "stranger").failure("pause").text]

    assert bouncer.compare(scenario) == ["by_trust", "08P01 bouncer config error", "PgBouncer", "admin access needed"]


def test_auth_user_looks_up_whoever_is_not_listed(rig):
    user = add_role(rig.admin, f"{rig.name}_user")
    bouncer = Bouncer(rig, "auth_user = postgres", "db = {here}\n* = {server}")
    logins = [("db", user), (rig.name, user), ("db", user, "wrong"), ("db", "nobody"), ("db", "alice")]
    outcomes = bouncer.compare(lambda: [bouncer.who(*login) for login in logins])
    assert outcomes == [user, user, WRONG_PROOF, "08P01 no such user", "alice"]


def test_a_row_of_nulls_and_an_empty_password_admit_nobody(rig):
    user = add_role(rig.admin, f"{rig.name}_user")
    sql = "select max(rolname::text), max(rolpassword) from pg_authid where rolname = $1"
    main = f"auth_user = postgres\nauth_query = {sql}\nadmin_users = alice postgres\nlisten_addr = localhost,127.0.0.1"
    bouncer = Bouncer(rig, main, "db = {here} user=by_trust", listed={user: ""})

    def scenario():
        by_password = bouncer.who("db", user)
        bouncer.console().rows("set auth_type = trust")
        return [
            "by_trust" in outcome for outcome in (by_password, bouncer.who("db", "stranger"), bouncer.who("db", "bob"))
        ]

    assert bouncer.compare(scenario) == [False, False, True]


def test_the_last_line_for_a_user_holds_and_pgweir_is_an_ordinary_name(rig):
    bouncer = Bouncer(rig, "", "* = {here}", listed={'bob" "old"\n"bob': password_of("bob")})
    assert bouncer.compare(lambda: [bouncer.who("pgweir", "bob", word) for word in (None, "old")]) == [
        "bob",
        WRONG_PROOF,
    ]


def test_server_reset_query_always(rig):
    rig.admin.rows("create table resets (n int)")
    main = "pool_mode = transaction\nserver_reset_query_always = 1\nserver_reset_query = insert into resets values (1)"
    bouncer = Bouncer(rig, main + "\ndefault_pool_size = 1")

    def scenario():
        client = bouncer.connect()
        client.rows("truncate resets")
        return [client.value("select count(*) from resets") for _ in range(2)]

    assert bouncer.compare(scenario) == ["1", "2"]


def test_hba_rules(rig):
    rules = "host db alice 127.0.0.1/32 trust\nhost all bob 127.0.0.0/8 reject\nhost db all 127.0.0.1/32 md5\n"
    bouncer = Bouncer(rig, f"auth_type = hba\nauth_hba_file = {rig.write('hba.conf', rules)}")
    logins = [("db", "alice", "wrong"), ("db", "bob"), ("db", "postgres"), ("db", "postgres", "wrong")]
    outcomes = bouncer.compare(lambda: [bouncer.who(*login) for login in logins])
    assert outcomes == ["alice", "08P01 login rejected", "postgres", WRONG]


@pytest.mark.parametrize(
    ("mode", "expected"), [("disable", "+--"), ("allow", "+++"), ("require", "-++"), ("verify-full", "--+")]
)
def test_tls_to_clients(rig, mode, expected):
    authority, own = rig.postgres.authority, rig.postgres.identity
    files = {"cert": own.certificate, "key": own.key, "ca": authority.certificate}
    main = [f"client_tls_{kind}_file = {shutil.copyfile(path, rig.directory / kind)}" for kind, path in files.items()]
    bouncer, issued = Bouncer(rig, "\n".join([f"client_tls_sslmode = {mode}", *main])), authority.issue("anyone")
    ways = [{"sslmode": "disable"}, {"sslmode": "require"}]
    ways.append({"sslmode": "require", "sslcert": issued.certificate, "sslkey": issued.key})

    def scenario():
        return "".join("+" if libpq(bouncer.port, "db", "alice", **way) == "alice" else "-" for way in ways)

    assert bouncer.compare(scenario) == expected


def test_the_defaults_are_session_mode_and_a_pool_of_20(rig):
    bouncer = Bouncer(rig)

    def scenario():
        clients = [bouncer.connect() for _ in range(22)]
        pids = {client.value(PID) for client in clients[:20]}
        console = bouncer.console()
        for client in clients[20:]:
            client.send(query(PID))
        eventually(lambda: waiting(console) == 2)
        return len(pids), len(rig.backends())

    assert bouncer.compare(scenario) == (20, 20)


@pytest.mark.parametrize(
    ("main", "parameters", "users", "opened"),
    [
        ("default_pool_size = 2", "pool_size=1", "", 4),
        ("default_pool_size = 1\nreserve_pool_timeout = 0.2", "reserve_pool=1", "", 5),
        ("", "max_db_connections=3", "", 6),
        ("max_db_connections = 2", "max_db_connections=0", "", 4),
        ("", "", "alice = max_user_connections=2", 5),
    ],
)
def test_how_many_server_connections_open(rig, main, parameters, users, opened):
    bouncer = Bouncer(rig, f"pool_mode = transaction\n{main}", f"a = {{here}} {parameters}\nb = {{here}}", users)
    places = [("a", "alice")] * 3 + [("a", "bob")] * 3 + [("b", "alice")] * 3

    def scenario():
        begin_all(bouncer, places, len(places) - opened)
        return len(rig.backends())

    assert bouncer.compare(scenario) == opened


def test_min_pool_size_and_server_idle_timeout(rig):
    bouncer = Bouncer(rig, "pool_mode = transaction\nmin_pool_size = 3\nserver_idle_timeout = 1")

    def scenario():
        before = len(rig.backends())
        bouncer.connect()
        eventually(lambda: len(rig.backends()) == 3)
        clients = begin_all(bouncer, [()] * 5, 0)
        busy = len(rig.backends())
        for client in clients:
            client.until("Z"), client.rows("commit")
        eventually(lambda: len(rig.backends()) == 3)
        return before, busy

    assert bouncer.compare(scenario) == (0, 5)


def test_when_timeouts_fire(rig):
    main = "query_wait_timeout = 1\nidle_transaction_timeout = 2\nquery_timeout = 3\nclient_idle_timeout = 1"
    bouncer = Bouncer(rig, f"pool_mode = transaction\n{main}", "db = {here}\none = {here} pool_size=1")

    def ending(client, sql):
        began = time.monotonic()
        client.send(query(sql))
        error = client.last_words()
        return error.code, error.text, int(time.monotonic() - began + 0.05)

    def scenario():
        holder, waiter = bouncer.connect("one"), bouncer.connect("one")
        holder.rows("begin")
        cases = [(waiter, "select 1"), (holder, "select 1"), (bouncer.connect(), "select pg_sleep(9)")]
        with ThreadPoolExecutor() as threads:
            return list(threads.map(lambda case: ending(*case), [*cases, (bouncer.connect(), "select 1")]))

    assert bouncer.compare(scenario) == [
        ("08P01", "query_wait_timeout", 1),
        ("08P01", "idle transaction timeout", 2),
        ("08P01", "query timeout", 3),
        ("08P01", "client_idle_timeout", 1),
    ]


def test_what_ends_a_client(rig):
    bouncer = Bouncer(rig, "", "db = {here} pool_mode=statement")

    def scenario():
        console, first, second = bouncer.console(), bouncer.connect(), bouncer.connect()
        first.send(query("begin"))
        outcomes = [second.value("begin; select 1; commit"), first.last_words().text]
        console.rows("disable db")
        outcomes.append(bouncer.who("db"))
        console.rows("enable db"), console.rows("set max_client_conn = 1")
        return [*outcomes, bouncer.who("db")]

    assert bouncer.compare(scenario) == [
        *("1", "transaction blocks not allowed in statement pooling mode", '08P01 database "db" is disabled'),
        "08P01 no more connections allowed (max_client_conn)",
    ]


def test_disable_pqexec(rig):
    bouncer = Bouncer(rig, "disable_pqexec = 1")

    def scenario():
        client = bouncer.connect()
        replies = "".join(kind for kind, _ in client.talk(extended("select 1"), SYNC))
        client.send(query("select 1"))
        return replies, client.last_words().text

    assert bouncer.compare(scenario) == ("12DCZ", "PQexec disallowed")


@pytest.mark.parametrize(
    ("reset", "left"), [("", "0"), ("server_reset_query = DEALLOCATE ALL", "1"), ("server_reset_query =", "1")]
)
def test_what_a_reset_leaves(rig, reset, left):
    bouncer = Bouncer(rig, f"default_pool_size = 1\n{reset}")

    def scenario():
        with bouncer.connect() as first:
            first.rows("create temporary table kept ()")
            first.send(TERMINATE)
        return bouncer.connect().value("select count(*) from pg_class where relname = 'kept'")

    assert bouncer.compare(scenario) == left


@pytest.mark.parametrize(("round_robin", "distinct"), [(0, 1), (1, 3)])
def test_which_idle_connection_is_used(rig, round_robin, distinct):
    bouncer = Bouncer(rig, f"pool_mode = transaction\nserver_round_robin = {round_robin}")

    def scenario():
        for client in begin_all(bouncer, [()] * 3, 0):
            client.until("Z"), client.rows("commit")
        return len({client.value(PID) for _ in range(6)})

    assert bouncer.compare(scenario) == distinct


def test_what_a_connection_starts_with(rig):
    databases = "db = {here} timezone=Asia/Tokyo datestyle='German, DMY' connect_query='set work_mem = ''7MB'''"
    bouncer = Bouncer(rig, "pool_mode = transaction\napplication_name_add_host = 1", databases)

    def name_of(client):
        return client.value("show application_name").replace(f":{client.socket.getsockname()[1]}", ":N")

    def scenario():
        named, unnamed = bouncer.connect(application_name="web"), bouncer.connect()
        settings = [named.value(f"show {name}") for name in ("timezone", "datestyle", "work_mem")]
        return [name_of(named), name_of(unnamed), *settings]

    assert bouncer.compare(scenario) == ["web - 127.0.0.1:N", "app - 127.0.0.1:N", "Asia/Tokyo", "German, DMY", "7MB"]


def test_the_console(rig):
    tables = """pools clients servers sockets active_sockets databases users lists config stats stats_totals
        stats_averages totals version mem dns_hosts dns_zones""".split()
    bouncer, seen = Bouncer(rig, "default_pool_size = 7", "db = {here} user=alice pool_size=3"), []

    def columns(console, table):
        described = summary(*console.talk(query(f"show {table}"))[0])[1]
        return [(b"reserve_pool_size" if name == b"reserve_pool" else name, field[:4]) for name, field in described]

    def scenario():
        console = bouncer.console()
        bouncer.connect().rows("select 1")
        console.rows("set server_lifetime = 77"), console.rows("SET server_check_query='select ''a b'''")
        config = {key: rest for key, *rest in console.rows("show config")}
        seen.append(({table: columns(console, table) for table in tables}, config.keys()))
        failures = [console.failure(sql) for sql in ("set nothing = 1", "pause no", "resume")]
        [database] = [row for row in console.table("show databases") if row["name"] == "db"]
        return [
            [config[key] for key in ("default_pool_size", "server_lifetime", "listen_port", "pool_mode")],
            config["server_check_query"][0],
            [(error.code, error.text) for error in failures],
            [database[key] for key in ("host", "port", "database", "force_user", "pool_size", "max_connections")],
        ]

    bouncer.compare(scenario)
    (theirs, their_keys), (ours, our_keys) = seen
    assert their_keys <= our_keys
    assert theirs == {table: [column for column in ours[table] if column in theirs[table]] for table in tables}
