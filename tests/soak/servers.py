"""A primary and two synchronous standbys, run as a cluster manager would run them."""

import signal

from pgweir.demo.postgres import Postgres
from soak.forwarder import Forwarder
from support import logins, replicas
from support.rig import eventually
from support.wire import Wire

DATABASE = "postgres"
OBSERVER = "soak observer"  # the application_name of connections that do not go through pgweir
SETTINGS = replicas.SETTINGS | {
    "synchronous_standby_names": "any 1 (standby)",  # not the logical stream, which no failover can use
    "wal_level": "logical",
    "hot_standby_feedback": "on",
    "autovacuum": "on",
    "wal_keep_size": "128MB",
    "dynamic_shared_memory_type": "mmap",  # so that a killed server leaves no file outside its directory
}
RECEIVED = "select greatest(pg_last_wal_receive_lsn(), pg_last_wal_replay_lsn()) - '0/0'"


def _standby_of(primary):
    standby = primary.standby()
    standby.name = "standby"
    return standby


class Host:
    """One address of pgweir's URL. The server behind it is replaced when it has been failed over from."""

    def __init__(self, server, forwarder):
        self.server, self.forwarder = server, forwarder

    def connect(self):
        return Wire(self.server.url(DATABASE), application_name=OBSERVER)

    def value(self, sql):
        with self.connect() as direct:
            return direct.value(sql)


class Servers:
    def __init__(self, stack, meddler):
        self._stack, self._meddler = stack, meddler
        self.primary = self._host(Postgres(logins.SECRET, SETTINGS))
        self.hosts = [*(self._host(_standby_of(self.primary.server)) for _ in range(2)), self.primary]
        self._wait_for_standbys()

    @property
    def standbys(self):
        return [host for host in self.hosts if host is not self.primary]

    @property
    def url(self):
        places = ",".join(f"127.0.0.1:{host.forwarder.port}" for host in self.hosts)
        return f"postgresql://postgres:{logins.SECRET}@{places}/{DATABASE}"

    def restart(self, host, crash):
        host.server.stop(signal.SIGQUIT if crash else signal.SIGINT)
        host.server.start()
        self._wait_for_standbys()

    def fail_over(self):
        old = self.primary
        replicas.kill(old.server)
        # Only once neither can receive more is it known which has every acknowledged commit.
        streaming = "select count(*) from pg_stat_wal_receiver where status = 'streaming'"
        eventually(lambda: all(host.value(streaming) == "0" for host in self.standbys))
        behind, ahead = sorted(self.standbys, key=lambda host: int(host.value(RECEIVED)))
        behind.server.follow(ahead.server)
        self.primary = ahead
        ahead.server.promote()
        # The dead one may have written what no standby has, so it is made anew.
        old.server.__exit__()
        old.server = self._stack.enter_context(_standby_of(ahead.server))
        old.forwarder.target = old.server.port
        self._wait_for_standbys()

    def _host(self, server):
        self._stack.enter_context(server)
        return Host(server, self._stack.enter_context(Forwarder(server.port, self._meddler)))

    def _wait_for_standbys(self):
        with self.primary.connect() as direct:
            quorum = "select count(*) from pg_stat_replication where state = 'streaming' and sync_state = 'quorum'"
            eventually(lambda: direct.value(quorum) == str(len(self.standbys)))
