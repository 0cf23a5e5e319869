"""A primary and its streaming standbys, and pgweir in front of them."""

import contextlib
import signal

import psutil

from pgweir.demo.postgres import Postgres
from support import logins
from support.cable import Cable
from support.rig import Rig, eventually
from support.versions import since
from support.wire import Wire

SETTINGS = {"max_connections": 60, "autovacuum": "off", "wal_keep_size": "256MB", "shared_buffers": "16MB"}
SETTINGS |= {"wal_retrieve_retry_interval": "100ms", "listen_addresses": "127.0.0.1"}
# With the default of 30 s, a standby that a slow test has paused for longer cancels queries as soon as it resumes.
NO_CONFLICTS = "alter system set max_standby_streaming_delay = '1h'"
WHERE = "select inet_server_port()"
QUICK = {"probe_interval": "50ms", "max_overflow": 0, "pool_timeout": 15}


class Replicas(Rig):
    def __init__(self, stack, standbys=2, **settings):
        self.primary = stack.enter_context(Postgres(logins.SECRET, SETTINGS | settings))
        super().__init__(self.primary, "app")
        self.admin.rows(NO_CONFLICTS)
        self.standbys = [stack.enter_context(self.primary.standby()) for _ in range(standbys)]
        self.servers = [self.primary, *self.standbys]
        self.cables = {}
        stack.enter_context(self.stack)
        eventually(
            lambda: (
                self.admin.value("select count(*) from pg_stat_replication where state = 'streaming'") == str(standbys)
            )
        )

    def cable_to(self, server):
        """URLs that are made from now on reach `server` through a Cable."""
        self.cables[server] = self.stack.enter_context(Cable(server.port))
        return self.cables[server]

    def place(self, server):
        return f"127.0.0.1:{self.cables.get(server, server).port}"

    def url_of(self, *servers, user=f"postgres:{logins.SECRET}@"):
        """The primary comes last, so that the order cannot be what finds it."""
        return f"postgresql://{user}{','.join(map(self.place, servers or self.servers[::-1]))}/app"

    def follow(self, *flags, top=None, **entry):
        settings = {"admin_users": ["postgres"], "databases": {"app": {"url": self.url_of(), **QUICK, **entry}}}
        return self.start("--config", str(self.write_config(**settings | (top or {}))), *flags)

    def on(self, server, **parameters):
        return self.stack.enter_context(Wire(server.url("app"), application_name="admin", **parameters))

    def host(self, console, server):
        return next(row for row in console.table("show hosts") if row["port"] == self.place(server).split(":")[1])

    def wait_until(self, console, server, **wanted):
        eventually(lambda: wanted.items() <= self.host(console, server).items())

    def catch_up(self):
        position = self.admin.value("select pg_current_wal_flush_lsn()")
        for standby in self.standbys:
            with Wire(standby.url()) as direct:
                eventually(lambda: direct.value(f"select pg_last_wal_replay_lsn() >= '{position}'") == "t")

    @contextlib.contextmanager
    def paused(self, *standbys):
        since(self, 14)
        directs = [self.on(standby) for standby in standbys]
        for direct in directs:
            direct.rows("select pg_wal_replay_pause()")
            eventually(lambda: direct.value("select pg_get_wal_replay_pause_state()") == "paused")  # noqa: B023
        try:
            yield
        finally:
            for direct in directs:
                direct.rows("select pg_wal_replay_resume()")


def kill(server):
    """Like a loss of power, except that the kernel resets its connections."""
    server.process.send_signal(signal.SIGSTOP)
    children = psutil.Process(server.process.pid).children()
    for child in children:
        with contextlib.suppress(psutil.NoSuchProcess):
            child.kill()
    server.stop(signal.SIGKILL)


def port_of(client, sql=WHERE):
    return int(client.value(sql))
