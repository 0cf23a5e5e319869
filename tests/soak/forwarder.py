"""A TCP forwarder that stalls or cuts a connection in the middle of a message."""

import collections
import contextlib
import socket
import threading
import time
from dataclasses import dataclass, field

HEADER = 5  # no message is shorter


@dataclass
class Mishap:
    """A stall or a cut, for the next connection that carries data in that direction."""

    on_request: bool
    offset: int  # under HEADER bytes from either end of a read, which is never between two messages
    stall: float | None  # None is a cut
    over: threading.Event = field(default_factory=threading.Event)


class Link:
    def __init__(self, near, far):
        self.near, self.far = near, far
        self.near_port, self.far_port = near.getpeername()[1], far.getsockname()[1]

    def cut(self):
        for end in (self.near, self.far):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


class Meddler:
    """Sees each read before it is passed on. This one changes nothing."""

    def request(self, link, data):
        return data

    def reply(self, link, data):
        return data


class Forwarder:
    def __init__(self, target, meddler=None):
        self.target = target
        self.links = set()
        self._meddler = meddler or Meddler()
        self._mishaps = {True: collections.deque(), False: collections.deque()}
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        for link in self.links.copy():
            link.cut()

    def arrange(self, mishap):
        self._mishaps[mishap.on_request].append(mishap)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=self._listener.accept()[:1], daemon=True).start()

    def _serve(self, near):
        with near, contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.target)) as far:
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.links.add(link := Link(near, far))
            replies = threading.Thread(target=self._carry, args=(link, False), daemon=True)
            replies.start()
            self._carry(link, True)
            replies.join()
            self.links.remove(link)

    def _carry(self, link, requests):
        source, sink = (link.near, link.far) if requests else (link.far, link.near)
        meddle = self._meddler.request if requests else self._meddler.reply
        try:
            while data := source.recv(1 << 16):
                self._deliver(link, sink, meddle(link, data), self._mishaps[requests])
            sink.shutdown(socket.SHUT_WR)  # the other way stays open: pgweir waits for a backend to hang up
        except OSError:
            link.cut()

    def _deliver(self, link, sink, data, mishaps):
        mishap = None
        if mishaps and len(data) >= HEADER:
            with contextlib.suppress(IndexError):  # another connection took it
                mishap = mishaps.popleft()
        if mishap is None:
            sink.sendall(data)
            return
        try:
            sink.sendall(data[: mishap.offset])
            if mishap.stall is None:
                link.cut()
            else:
                time.sleep(mishap.stall)
                sink.sendall(data[mishap.offset :])
        finally:
            mishap.over.set()
