"""Freezing pgweir's peers, many at once, so that their deadlines pass together."""

import contextlib
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

from support.cable import Cable


class Trap(Cable):
    """A cable on which one connection falls silent, at a chosen request."""

    def __init__(self, port):
        self.sprung = False
        self._bait, self._late = None, False
        super().__init__(port)

    def freeze_at(self, text):
        """The first request that has `text` in it is lost, with all that follows on its connection."""
        self._bait, self._late = text.encode(), False

    def freeze_after(self, text):
        """The same, but that request is still answered."""
        self._bait, self._late = text.encode(), True

    def _carry(self, source, sink):
        due = False
        with contextlib.suppress(OSError):
            to_server = source.getsockname()[1] == self.port
            while data := source.recv(1 << 16):
                baited = to_server and self._bait is not None and self._bait in data
                if baited:
                    self._bait = None
                if due or (baited and not self._late):
                    self._silenced.update((source, sink))
                    self.sprung = True
                due = baited
                if source not in self._silenced:
                    sink.sendall(data)
            if source not in self._silenced:
                sink.shutdown(socket.SHUT_WR)


@contextlib.contextmanager
def stopped(*pids):
    try:
        for pid in pids:
            os.kill(int(pid), signal.SIGSTOP)
        yield
    finally:
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGCONT)


def side_by_side(jobs):
    """Run each job in a thread, and raise all their failures together."""
    with ThreadPoolExecutor(len(jobs)) as threads:
        running = [threads.submit(job) for job in jobs]
    if failures := [each.exception() for each in running if each.exception()]:
        raise BaseExceptionGroup("some have failed", failures)


def with_prelude(rig, source):
    """The environment in which each of pgweir's processes runs `source` first."""
    rig.write("sitecustomize.py", source)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(rig.directory), os.environ.get("PYTHONPATH")]))}
