"""Backends that a fault holds still: in a long transaction, or frozen by SIGSTOP."""

import contextlib
import socket
import struct

import psutil

from soak.fleet import url_of
from support.rig import eventually
from support.wire import Wire, query

LONG = 60  # seconds; longer than any wait of the soak's, so a query that outlives its client is noticed


class LongTransaction:
    """A client whose backend is in a long query, or else idle in transaction, and holds no lock that others want."""

    def __init__(self, instance, servers, read_only, active=True):
        self.instance = instance
        # No forwarder, which would turn a reset into an orderly close.
        self._wire = Wire(url_of(instance.pgweir.port), application_name="holder")
        self._wire.rows("begin read only" if read_only else "begin read write")
        self.pid, self.port, server_port = self._wire.rows(
            "select pg_backend_pid(), inet_client_port(), inet_server_port()"
        )[0]
        self.host = next(host for host in servers.hosts if host.server.port == int(server_port))
        if active:
            self._wire.send(query(f"select pg_sleep({LONG})"))
            eventually(lambda: self._activity("wait_event") == [["PgSleep"]])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._wire.socket.close()

    def abandon(self):
        """With a reset, since a client that only stops sending is still owed its replies."""
        self._wire.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self._wire.socket.close()

    def has_exited(self):
        return not self._activity("pid")

    def _activity(self, column):
        with self.host.connect() as direct:
            return direct.rows(f"select {column} from pg_stat_activity where pid = {self.pid}")


@contextlib.contextmanager
def frozen(backends):
    """Stops each (host, pid), and resumes it however the block ends. Yields how many had not already exited."""
    stopped = []
    try:
        for host, pid in backends:
            with contextlib.suppress(psutil.NoSuchProcess):
                process = psutil.Process(int(pid))
                if process.ppid() == host.server.process.pid:  # the pid may have been used again
                    stopped.append(process)
                    process.suspend()
        yield len(stopped)
    finally:
        for process in stopped:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()
