"""LISTEN and UNLISTEN, through the shared listener."""

import threading

import pytest

from support.listeners import LISTENER, settled_listener
from support.rig import eventually
from support.twin import same_as_direct
from support.wire import SYNC, extended, query


def heard(stage, client):
    """Every notification so far. A last one, on a channel that the client still listens to, marks the end."""
    stage.admin.rows("notify last")
    while (b"last", b"") not in client.notifications:
        client.read()
    stage.note(client.wait_for_notifications(0))


@same_as_direct
def test_listeners_hold_no_pooled_connection(stage):
    clients = [stage.client() for _ in range(4)]
    for number, client in enumerate(clients):
        client.sql("listen last")
        client.talk(extended(f'listen "Odd ""{number % 2}"'), SYNC)
    onlooker = stage.move()
    stage.admin.rows("""select pg_notify('Odd "' || n % 2, n::text) from generate_series(1, 5) n""")
    for client in clients:
        heard(stage, client)
    onlooker.sql("select pg_listening_channels()")
    stage.note(onlooker.notifications)


@same_as_direct
def test_they_take_effect_at_commit(stage):
    a = stage.client()
    a.sql("listen last; listen a; listen b; listen c")
    stage.move()
    a.sql("begin", "listen d", "unlisten a", "savepoint s", "unlisten *", "listen e", "rollback to s")
    a.sql("unlisten b; listen b")
    stage.admin.rows("notify c, 'held'; notify a, 'dropped'")
    a.sql("select 1")
    stage.note(list(a.notifications))
    a.sql("commit", "unlisten c; select 1/0", "do $$ begin execute 'listen ' || 'f'; end $$")
    stage.move()
    stage.admin.rows("notify a; notify b; notify c; notify d; notify e; notify f")
    heard(stage, a)


@pytest.mark.parametrize("ending", ["unlisten *", "discard all", "do 'begin unlisten news; end'"])
def test_ways_to_stop(pair, ending):
    rig, proxy = pair
    client = proxy.connect()
    client.rows("listen news")
    eventually(lambda: rig.backends(LISTENER) and proxy.metric("pgweir_pinned_connections") == 0)
    client.sql(ending, "listen last")
    rig.admin.rows("notify news; notify last")
    assert client.wait_for_notifications(1) == [(b"last", b"")]
    client.socket.close()


@same_as_direct
def test_a_client_hears_its_own_first_notification(stage):
    a = stage.client()
    a.sql("listen last; listen own; notify own, 'at once'")
    stage.note(list(a.notifications))
    heard(stage, a)


@same_as_direct
def test_notifications_are_in_the_clients_encoding(stage):
    a = stage.client(client_encoding="latin1")
    a.sql("listen last; listen café; listen thé".encode("latin-1"))
    stage.move()
    a.sql("unlisten thé".encode("latin-1"))
    stage.admin.rows("notify café, 'crème'; notify thé")
    heard(stage, a)


def test_none_is_lost_or_repeated_across_the_handover(rig):
    proxy, sender, done = rig.serve(pool_size=2), rig.connect(), threading.Event()

    def count_aloud():
        for number in range(1, 1_000_000):
            if not done.is_set():
                sender.rows(f"notify count, '{number}'")
                counted[0] = number

    counted = [0]
    thread = threading.Thread(target=count_aloud)
    thread.start()
    try:
        for _ in range(15):
            with proxy.connect() as client:
                client.rows("listen count")
                told_at = counted[0]
                numbers = [int(payload) for _, payload in client.wait_for_notifications(150)]
            assert numbers[0] <= told_at + 2
            assert numbers == list(range(numbers[0], numbers[0] + len(numbers)))
    finally:
        done.set()
        thread.join()


def test_the_listener_is_outside_pool_size(rig):
    proxy = rig.serve(pool_size=1)
    client = settled_listener(rig, proxy)
    proxy.connect().rows("begin")
    rig.admin.rows("notify news")
    assert client.wait_for_notifications(1) == [(b"news", b"")]
    assert len(rig.backends()) == 2
    assert proxy.metric("pgweir_server_connections", state="listener") == 1


@pytest.mark.one_process
@pytest.mark.parametrize("cap", [1, 2, 3])
def test_the_listener_is_inside_the_cap(rig, cap):
    proxy = rig.serve(max_server_connections=cap)
    clients = [proxy.connect() for _ in range(cap)]
    for client in clients:
        client.rows("begin; listen news")
    for client in clients:
        client.send(query("commit"))
    for client in clients:
        client.until("Z")
    eventually(lambda: proxy.metric("pgweir_pinned_connections") == (cap == 1))
    rig.admin.rows("notify news")
    assert [client.wait_for_notifications(1) for client in clients] == [[(b"news", b"")]] * cap
    assert len(rig.backends()) <= cap
    assert clients[0].value("select 1") == "1"


def test_losing_the_listener_ends_only_listening_clients(rig):
    proxy = rig.serve()
    client, other = settled_listener(rig, proxy), proxy.connect()
    rig.terminate(rig.backends(LISTENER))
    assert "some may have been missed" in client.last_words().text
    assert other.value("select 1") == "1"
    again = settled_listener(rig, proxy)
    rig.admin.rows("notify news")
    assert again.wait_for_notifications(1)


def test_a_slow_listeners_queue_is_bounded(rig):
    proxy = rig.serve()
    slow, quick = settled_listener(rig, proxy), settled_listener(rig, proxy)
    slow.rows("begin")
    for _ in range(12):
        rig.admin.rows("select pg_notify('news', n || repeat('x', 7900)) from generate_series(1, 100) n")
        assert len(quick.wait_for_notifications(100)) == 100
    assert slow.last_words().code == "54000"


def test_nothing_from_before_the_commit_is_heard(pair):
    rig, proxy = pair
    client = proxy.connect()
    client.rows("begin; listen soon")
    rig.admin.rows("notify soon, 'early'")
    client.rows("commit")
    rig.admin.rows("notify soon, 'late'")
    assert client.wait_for_notifications(1) == [(b"soon", b"late")]


def test_order_holds_across_channels_from_the_moment_of_listen(pair):
    rig, proxy = pair
    client, names = settled_listener(rig, proxy), ["news"]
    for number in range(20):
        names.append(f"c{number}")
        client.rows(f"listen {names[-1]}")
        rig.admin.rows(";".join(f"notify {name}" for name in names))
        assert [channel.decode() for channel, _ in client.wait_for_notifications(len(names))] == names
    client.socket.close()


@same_as_direct
def test_a_long_name_is_cut_between_characters(stage):
    a, name = stage.client(), "é" * 40
    a.sql(f"listen last; listen {name}")
    stage.move()
    a.sql(f"unlisten {name}")
    stage.admin.rows(f"notify {name}")
    heard(stage, a)


def test_the_limit_on_channels(pair):
    client = pair[1].connect()
    client.sql(";".join(f"listen c{number}" for number in range(10_001)))
    assert client.errors[-1].code == "54000"
