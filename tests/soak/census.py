"""Counting pgweir's connections as each PostgreSQL server sees them.

docs/scaling.md lists the cases in which the cap may be passed. Two can arise here, and `_excused` allows for just
those. Beyond them it allows only for a backend that the soak has frozen for longer than the grace period, since pgweir
writes it off. The death of an instance, or of the whole fleet, excuses nothing.
"""

import collections
import math
import threading
import time

from soak.fleet import CAP, WORKERS
from soak.servers import OBSERVER
from support.wire import ServerError

INTERVAL = 0.025
GRACE = 10  # seconds for which a server connection that will not close keeps its slot
SPARE = 2  # kept for a newcomer's control connection and probe, so a full fleet has this many less than its cap
JOIN_TIME = 2  # seconds for the leader to learn of a new member, and for one of the soak's transactions to end
BACKENDS = f"""
    select pid, client_port, application_name, state, backend_start > now() - interval '{JOIN_TIME} s'
    from pg_stat_activity where backend_type in ('client backend', 'walsender')
        and application_name not in ('{OBSERVER}', 'psql') and datname is not null"""

Backend = collections.namedtuple("Backend", "pid port application state new")


class ConnectionCounter:
    def __init__(self, servers, record):
        self.peak = 0
        self._servers, self._record = servers, record
        self._orphans = {}  # for each host, the ports from which the last worker to be killed was connected
        self._written_off_at = {}  # the earliest time, for each frozen backend's host, pid and port
        self._done = threading.Event()
        self._threads = [threading.Thread(target=self._watch, args=[host], daemon=True) for host in servers.hosts]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        for thread in self._threads:
            thread.join()
        self._record.remarks.append(f"connections to one server: at most {self.peak}, under a cap of {CAP}")

    def note_killed(self, worker):
        ports = {each.laddr.port for each in worker.net_connections("tcp")}
        self._orphans = {
            host: {str(link.far_port) for link in host.forwarder.links.copy() if link.near_port in ports}
            for host in self._servers.hosts
        }

    def note_frozen(self, transactions, closed_after):
        """pgweir closes their connections in `closed_after` seconds at the earliest, and the grace period follows."""
        due = time.monotonic() + closed_after + GRACE
        self._written_off_at = {(each.host, each.pid, each.port): due for each in transactions}

    def _watch(self, host):
        with self._record.catching():
            while not self._done.wait(INTERVAL):
                try:
                    with host.connect() as direct:
                        while not self._done.wait(INTERVAL):
                            self._count(host, direct)
                            direct.transcript.clear()
                except ConnectionError:
                    pass  # it is being restarted or replaced
                except ServerError as error:
                    if not error.code.startswith("57P"):
                        raise

    def _count(self, host, direct):
        backends = [Backend(*row) for row in direct.rows(BACKENDS)]
        if len(backends) > min(self.peak, CAP):
            # The view is not read in one instant. Those that are in two readings were all there at once.
            pids = {row[0] for row in direct.rows(BACKENDS)}
            backends = [each for each in backends if each.pid in pids]
        self.peak = max(self.peak, len(backends))
        excused = self._excused(host, backends) + self._written_off(host, backends)
        if CAP < len(backends) <= CAP + excused:
            self._record.count("cap passed as documented", "readings")
        who = collections.Counter(f"{each.application.partition('-')[0]} {each.state}" for each in backends)
        complaint = f"a server has {len(backends)} connections, under a cap of {CAP}: {dict(who)}"
        self._record.check("cap", len(backends) <= CAP + excused, complaint)

    def _written_off(self, host, backends):
        now = time.monotonic()
        return sum(self._written_off_at.get((host, each.pid, each.port), math.inf) <= now for each in backends)

    def _excused(self, host, backends):
        if host is self._servers.primary:
            # Several instances start at once while the fleet is at its cap. Each but the first is one too many.
            arriving = sum(each.application.startswith("pgweir fleet") and each.new == "t" for each in backends)
            return max(min(arriving, len(WORKERS)) - 1, 0)
        # A dead worker's query survives its cancel, on a server other than the coordination server.
        return sum(each.port in self._orphans.get(host, ()) and each.state == "active" for each in backends)
