"""A logical replication stream through pgweir, which must bring every row that is committed, in order."""

import collections
import contextlib
import itertools
import math
import random
import struct
import time

from support.wire import ServerError, Wire, frame, query

SCHEMA = "create table streamed (n int); create publication streamed for table streamed"
START = "START_REPLICATION SLOT soak LOGICAL 0/0 (proto_version '1', publication_names 'streamed')"
CREATE_SLOT = """select pg_create_logical_replication_slot('soak', 'pgoutput')
    where not exists (select from pg_replication_slots where slot_name = 'soak')"""
BATCH = 20
PAUSE = 0.1


class Subscriber:
    """It writes its rows on a direct connection. A slot does not survive a failover, so it then starts afresh."""

    name = "subscriber"

    def __init__(self, servers, fleet, seed, record):
        self.served_since = -math.inf
        self._servers, self._fleet, self._record = servers, fleet, record
        self._dice, self._numbers = random.Random(seed), itertools.count()
        self._due = collections.deque()  # committed on `_server`, and not yet received
        self._server = None

    def work_until(self, done):
        with self._record.catching():
            while not done.wait(PAUSE):
                with contextlib.suppress(OSError, ServerError):
                    self._session(done)

    def _session(self, done):
        server = self._servers.primary.server
        with self._servers.primary.connect() as direct:
            if server is not self._server:
                direct.rows(CREATE_SLOT)
                self._server = server
                self._due.clear()
            with Wire(self._dice.choice(self._fleet).url, replication="database", application_name=self.name) as stream:
                stream.send(query(START))
                if stream.until("WE")[-1][0] == "E":
                    return
                self._record.count("replication", "connections")
                while not done.wait(PAUSE) and server is self._servers.primary.server:
                    began, numbers = time.monotonic(), list(itertools.islice(self._numbers, BATCH))
                    direct.rows(f"insert into streamed select generate_series({numbers[0]}, {numbers[-1]})")
                    direct.transcript.clear()
                    self._due.extend(numbers)
                    self._receive(stream)
                    self.served_since = began

    def _receive(self, stream):
        """A row may come twice after a reconnect, and so may one whose commit was never acknowledged."""
        while True:
            kind, body = stream.read()
            if kind in "EcC":
                raise ConnectionResetError("the stream has ended")
            if kind == "d" and body[:1] == b"k":
                _confirm(stream, body[1:9])
            elif kind == "d" and body[25:26] == b"I":
                number = int(body[38:])
                if self._due and number >= self._due[0]:
                    due = self._due.popleft()
                    self._record.check("commits", number == due, f"the stream brought row {number} before row {due}")
                    self._record.count("replication", "rows")
            elif kind == "d" and body[25:26] == b"C":
                _confirm(stream, body[35:43])
                if not self._due:
                    return


def _confirm(stream, position):
    stream.send(frame(b"d", b"r" + position * 3 + struct.pack("!q?", 0, False)))
