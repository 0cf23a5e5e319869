"""Replication clients, physical and logical, beside a direct connection."""

import signal
import subprocess

import psutil
import pytest
from conftest import PASSWORD

from pgweir.demo.postgres import Postgres
from support.rig import Rig, eventually
from support.wire import ServerError, Wire, query

MODES = pytest.mark.parametrize("mode", ["database", "true"])
WALSENDERS = "select count(*) from pg_stat_activity where backend_type = 'walsender'"


@pytest.fixture(scope="module")
def postgres():
    with Postgres(PASSWORD, {"wal_level": "logical", "max_wal_senders": 4, "max_connections": 30}) as server:
        yield server


@pytest.fixture(autouse=True)
def no_walsender_is_left(rig):
    eventually(lambda: rig.admin.value(WALSENDERS) == "0")


def start(rig, program, *arguments, **options):
    process = rig.stack.enter_context(subprocess.Popen([rig.postgres.programs / program, *arguments], **options))
    rig.stack.callback(process.kill)
    return process


def refusal(connect, **parameters):
    with pytest.raises(ServerError) as caught:
        connect(**parameters)
    return caught.value


@MODES
@pytest.mark.parametrize("workers", [1, 2])
def test_the_replies_are_those_of_a_direct_connection(rig, mode, workers):
    proxy = rig.serve(workers=workers, pool_size=2, pool_pre_ping=True)
    parameters = {"replication": mode, "application_name": "copy", "options": "-c work_mem=7MB"}
    direct, pooled = (each.connect(**parameters) for each in (rig, proxy))
    for client in (direct, pooled):
        client.sql("SHOW work_mem", "SHOW application_name", "select 1", "nonsense")
    assert pooled.transcript == direct.transcript and pooled.reported == direct.reported
    assert pooled.value("IDENTIFY_SYSTEM") == direct.value("IDENTIFY_SYSTEM")
    assert proxy.connect().value("select 1") == "1"


def test_pg_basebackup(rig):
    proxy, copy = rig.serve(pool_size=2), rig.directory / "copy"
    assert start(rig, "pg_basebackup", "-d", proxy.url, "-D", copy, "-c", "fast", "--no-sync").wait(60) == 0
    assert start(rig, "pg_verifybackup", "-n", copy).wait(60) == 0


def test_pg_receivewal_in_a_fleet(rig):
    proxy = rig.serve(fleet_name="shop", fleet_max_server_connections=6)
    receiver = start(rig, "pg_receivewal", "-d", proxy.url, "-D", rig.directory, "--synchronous", "--no-loop")
    rig.admin.rows("create table t as select generate_series(1, 10000)")
    written = rig.admin.value("select pg_current_wal_lsn()")
    eventually(lambda: rig.admin.rows(f"select from pg_stat_replication where flush_lsn >= '{written}'"))
    assert proxy.metric("pgweir_fleet_slots_held", by="instance") >= 1
    receiver.send_signal(signal.SIGINT)
    assert receiver.wait(10) == 0


def test_a_slow_reader_holds_the_walsender_back(rig):
    proxy, rows = rig.serve(), 60_000
    rig.admin.rows("create table t (n int, filler text)")
    rig.admin.rows(f"select pg_create_logical_replication_slot('{rig.name}', 'test_decoding')")
    rig.admin.rows(f"insert into t select n, repeat('x', 1000) from generate_series(1, {rows}) n")
    before = psutil.Process(proxy.process.pid).memory_info().rss
    end = rig.admin.value("select pg_current_wal_lsn()")
    arguments = "-d", proxy.url, "--slot", rig.name, "--start", "--endpos", end, "-f", "-", "--no-loop"
    reader = start(rig, "pg_recvlogical", *arguments, stdout=subprocess.PIPE)
    eventually(lambda: rig.admin.rows("select from pg_stat_activity where wait_event ilike 'WalSenderWriteData'"))
    assert psutil.Process(proxy.process.pid).memory_info().rss - before < 20 << 20
    numbers = [int(line.split(b":")[3].split()[0]) for line in reader.stdout if b"INSERT" in line]
    assert numbers == list(range(1, rows + 1))


def test_a_subscription(rig):
    proxy, subscriber = rig.serve(), Rig(rig.postgres, f"{rig.name}_copy")
    rig.stack.enter_context(subscriber.stack)
    rig.admin.sql("create table t (n int primary key)", "insert into t values (1)", "create publication p for table t")
    rig.admin.rows(f"select pg_create_logical_replication_slot('{rig.name}', 'pgoutput')")
    subscriber.admin.rows("create table t (n int primary key)")
    options = f"create_slot = false, slot_name = {rig.name}"
    subscriber.admin.rows(f"create subscription s connection '{proxy.url}' publication p with ({options})")
    eventually(lambda: subscriber.admin.rows("select n from t") == [["1"]])
    proxy.connect().rows("insert into t values (2)")
    eventually(lambda: subscriber.admin.value("select sum(n) from t") == "3")
    subscriber.admin.rows("drop subscription s")


@MODES
def test_it_counts_against_the_caps_and_is_never_reused(rig, mode):
    proxy = rig.serve(max_server_connections=2, pool_timeout=0.5)
    ordinary = proxy.connect()
    first, second = proxy.connect(replication=mode), proxy.connect(replication=mode)
    assert not rig.backends() and ordinary.failure("select 1").code == "53300"
    refused = refusal(proxy.connect, replication=mode)
    assert refused.code == "53300" and " replication (" in refused.text
    first.sql("set work_mem = '9MB'")
    for client in (first, second):
        client.socket.close()
    eventually(lambda: rig.admin.value(WALSENDERS) == "0")
    assert proxy.connect(replication=mode).value("SHOW work_mem") == ordinary.value("SHOW work_mem") == "4MB"


def test_a_full_max_wal_senders_harms_no_other_client(rig):
    proxy = rig.serve(pool_size=10)
    for _ in range(4):
        proxy.connect(replication="true")
    assert refusal(proxy.connect, replication="true").text == refusal(rig.connect, replication="true").text
    assert proxy.connect().value("select 1") == "1"


def test_the_hba_keyword_admits_physical_clients_only(rig):
    def admitted(rule):
        proxy = rig.serve(auth_hba_file=rig.write("hba.conf", f"host {rule} all 127.0.0.1/32 scram-sha-256"))
        modes = []
        for mode in ("true", "database", "false"):
            try:
                proxy.connect(replication=mode)
                modes.append(mode)
            except ServerError as error:
                assert error.code == "28000"
        return modes

    assert (admitted("replication"), admitted("all")) == (["true"], ["database", "false"])


def test_the_console_shows_it_and_ends_it(rig):
    proxy = rig.serve(admin_users="postgres")
    console, client = proxy.console(), proxy.connect(replication="database", application_name="copy")
    (row,) = (each for each in console.table("show clients") if each["replication"] == "logical")
    (server,) = (each for each in console.table("show servers") if each["replication"] == "logical")
    assert (row["application_name"], row["link"], row["ptr"]) == ("copy", server["ptr"], server["link"])
    assert "logical replication" in [each["state"] for each in console.table("show holders")]
    client.send(query("select pg_sleep(60)"))
    eventually(lambda: rig.admin.rows("select from pg_stat_activity where wait_event = 'PgSleep'"))
    client.cancel()
    client.until("Z")
    assert client.errors[-1].code == "57014"
    console.rows(f"kill_client {row['id']}")
    assert client.last_words().code == "57P01"
    eventually(lambda: rig.admin.value(WALSENDERS) == "0")


def test_the_end_of_its_walsender_and_of_pgweir(rig):
    proxy = rig.serve(shutdown_timeout=0)
    ended = proxy.connect(replication="true")
    rig.admin.rows("select pg_terminate_backend(pid) from pg_stat_replication")
    assert "administrator command" in ended.last_words().text
    left = proxy.connect(replication="true")
    proxy.process.terminate()
    assert "shutting down" in left.last_words().text and proxy.process.wait(10) == 0


def test_one_that_leaves_while_it_waits_gets_no_walsender(rig):
    proxy = rig.serve(pool_size=1, auth_type="trust")
    holder, leaver = proxy.connect(), proxy.connect(replication="true", login=False)
    holder.rows("begin")
    leaver.send(leaver.startup)
    proxy.wait_for_waiters(1)
    leaver.socket.close()
    proxy.wait_for_waiters(0)
    holder.rows("commit")
    assert holder.value("select 1") == "1" and rig.admin.value(WALSENDERS) == "0"


def test_pause_reconnect_and_a_reload_that_leads_elsewhere(rig):
    proxy = rig.configure(admin_users=["postgres"])
    console, logical, physical = proxy.console(), *(proxy.connect(replication=each) for each in ("database", "true"))
    console.sql("pause", "resume", "wait_close")
    assert logical.last_words().code == "57P01" and physical.value("IDENTIFY_SYSTEM")
    console.sql("reconnect", "wait_close")
    assert physical.last_words().code == "57P01"
    logical = proxy.connect(replication="database")
    rig.write_config(admin_users=["postgres"], databases={rig.name: {"url": rig.url.replace("127.0.0.1", "[::1]")}})
    console.rows("reload")
    assert logical.last_words().code == "57P01"


def test_the_restrictions_of_a_database_hold(rig):
    databases = {
        "guest": {"url": rig.url, "connect_query": "set role pg_monitor"},
        "extended": {"url": rig.url, "allow_simple_queries": False},
    }
    proxy = rig.configure(databases=databases)
    assert proxy.connect("guest", replication="database").value("select current_user") == "pg_monitor"
    assert refusal(proxy.connect, database="extended", replication="database").code == "0A000"


def test_a_password_is_passed_through_for_a_role_that_may_only_replicate(rig):
    rig.admin.sql(
        f"create role {rig.name} login replication password 'copy'", f"revoke all on database {rig.name} from public"
    )
    proxy = rig.serve(f"postgresql://127.0.0.1:{rig.postgres.port}")
    url = f"postgresql://{rig.name}:copy@127.0.0.1:{proxy.port}/"
    assert proxy.enter(Wire(url + "replication", replication="true")).value("IDENTIFY_SYSTEM")
    assert refusal(Wire, url=url.replace("copy", "guess") + "replication", replication="true").code == "28P01"
    assert refusal(Wire, url=url + rig.name).code == "42501"
