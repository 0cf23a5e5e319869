"""Running out of file descriptors."""

import resource
import socket

import psutil
import pytest

from support.rig import eventually
from support.wire import ServerError, query

pytestmark = pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs prlimit")
LIMIT = 64


def test_connected_clients_go_on_and_newcomers_are_refused(rig):
    proxy = rig.serve(pool_size=4, pool_timeout=10, admin_users="postgres")
    parent = psutil.Process(proxy.process.pid)
    for process in (parent, *parent.children()):
        resource.prlimit(process.pid, resource.RLIMIT_NOFILE, (LIMIT, LIMIT))
    clients = []
    with pytest.raises(ServerError, match=r"53300 .*limit on open files"):
        for _ in range(2 * LIMIT):
            clients.append(proxy.connect())
    for _ in range(2 * LIMIT):  # peers that connect and say nothing
        proxy.enter(socket.create_connection(("127.0.0.1", proxy.port)))
    with pytest.raises(ServerError, match="53300"):
        for _ in range(LIMIT):  # another worker may have a little room left
            clients.append(proxy.connect())

    assert len({client.value("begin; select pg_backend_pid()") for client in clients[:4]}) == 4
    clients[0].send(query("select pg_sleep(60)"))
    rig.wait_for_sleeper()
    clients[0].cancel()
    clients[0].until("Z")
    assert clients[0].errors[-1].code == "57014"
    assert proxy.console().rows("show pools") and proxy.metric("pgweir_refused_logins_total", reason="limit") >= 2

    for client in clients:
        client.socket.close()
    eventually(lambda: proxy.metric("pgweir_clients") == 0)
    assert proxy.connect().value("select 1") == "1"
