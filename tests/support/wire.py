"""A client that speaks the protocol message by message. Its SCRAM is a library's, not pgweir's."""

import select
import socket
import struct
from hashlib import md5, sha1
from urllib.parse import unquote, urlsplit

from scramp import ScramClient

PATIENCE = 20


def frame(kind, *parts):
    body = b"".join(part.encode() + b"\0" if isinstance(part, str) else part for part in parts)
    return kind + struct.pack("!i", len(body) + 4) + body


def query(sql):
    return frame(b"Q", sql if isinstance(sql, str) else sql + b"\0")


def parse(name, sql, *types):
    return frame(b"P", name, sql, struct.pack(f"!H{len(types)}I", len(types), *types))


def bind(name, *values, portal=""):
    values = [value if isinstance(value, bytes) else str(value).encode() for value in values]
    sized = [struct.pack("!i", len(value)) + value for value in values]
    return frame(b"B", portal, name, struct.pack("!HH", 0, len(values)), *sized, b"\0\0")


def describe(name, what=b"S"):
    return frame(b"D", what, name)


def execute(portal="", limit=0):
    return frame(b"E", portal, struct.pack("!i", limit))


def close(name, what=b"S"):
    return frame(b"C", what, name)


def run(name, *values):
    return bind(name, *values) + execute()


def extended(sql, *values):
    return parse("", sql) + run("", *values)


def copy_data(text):
    return frame(b"d", text.encode())


def opening(code, body=b""):
    return struct.pack("!ii", len(body) + 8, code) + body


SYNC, FLUSH, COPY_DONE, TERMINATE = (frame(kind) for kind in (b"S", b"H", b"c", b"X"))
LAST_REPLIES = {"P": "1", "B": "2", "C": "3", "D": "Tn", "E": "CIs", "S": "Z", "Q": "Z", "F": "Z"}


class ServerError(Exception):
    def __init__(self, body):
        self.fields = {chr(part[0]): part[1:].decode(errors="replace") for part in body.split(b"\0") if part}
        self.severity, self.code, self.text = self.fields.get("V", self.fields["S"]), self.fields["C"], self.fields["M"]
        super().__init__(f"{self.severity} {self.code} {self.text}")


def values_of(row):
    values, at = [], 2
    while at < len(row):
        (size,) = struct.unpack_from("!i", row, at)
        values.append(None if size < 0 else row[at + 4 : at + 4 + size].decode(errors="backslashreplace"))
        at += 4 + max(size, 0)
    return values


def summary(kind, body):
    """A reply, without what differs between any two runs."""
    if kind in "EN":
        error = ServerError(body)
        return kind, error.severity, error.code
    if kind == "T":
        columns, rest = [], body[2:]
        while rest:
            name, _, rest = rest.partition(b"\0")
            columns.append((name, rest[6:18]))
            rest = rest[18:]
        return kind, columns
    return kind, body if len(body) < 300 else sha1(body).hexdigest()


class Wire:
    def __init__(self, url, transcript=None, *, login=True, source=None, version=3 << 16, **parameters):
        parts = urlsplit(url)
        self.address = (parts.hostname, parts.port)
        self.socket = socket.create_connection(self.address, PATIENCE, source and (source, 0))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.transcript = [] if transcript is None else transcript
        self.reported, self.notifications, self.errors, self.greeting = {}, [], [], []
        self._buffer = bytearray()
        self._password = unquote(parts.password or "")
        parameters = {"user": unquote(parts.username), "database": parts.path[1:], **parameters}
        self._user = parameters["user"]
        pairs = "".join(f"{name}\0{value}\0" for name, value in parameters.items()).encode(errors="surrogateescape")
        self.startup = opening(version, pairs + b"\0")
        if login:
            self.log_in()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def log_in(self):
        self.send(self.startup)
        scram = ScramClient(["SCRAM-SHA-256"], "ignored", self._password)
        while (reply := self.read())[0] != "Z":
            kind, body = reply
            if kind == "E":
                self.socket.close()
                raise self.errors[-1]
            if kind == "K":
                self.key = body
            elif kind != "R":
                self.greeting.append(reply)
            elif body[3] == 3:
                self.send(frame(b"p", self._password))
            elif body[3] == 5:
                stored = md5((self._password + self._user).encode()).hexdigest().encode()
                self.send(frame(b"p", "md5" + md5(stored + body[4:]).hexdigest()))
            elif body[3] == 10:
                first = scram.get_client_first().encode()
                self.send(frame(b"p", "SCRAM-SHA-256", struct.pack("!i", len(first)), first))
            elif body[3] == 11:
                scram.set_server_first(body[4:].decode())
                self.send(frame(b"p", scram.get_client_final().encode()))
            elif body[3] == 12:
                scram.set_server_final(body[4:].decode())

    def send(self, *messages):
        self.socket.sendall(b"".join(messages))

    def read(self):
        while len(self._buffer) < 5 or len(self._buffer) <= (size := struct.unpack_from("!i", self._buffer, 1)[0]):
            more = self.socket.recv(1 << 18)
            if not more:
                raise ConnectionResetError("closed")
            self._buffer += more
        kind, body = chr(self._buffer[0]), bytes(self._buffer[5 : size + 1])
        del self._buffer[: size + 1]
        if kind == "S":
            name, value, _ = body.decode(errors="backslashreplace").split("\0")
            self.reported[name] = value
        elif kind == "A":
            self.notifications.append(tuple(body[4:-1].split(b"\0")))
        elif kind == "E":
            self.errors.append(ServerError(body))
        return kind, body

    def until(self, kinds):
        """Record replies up to one of `kinds`, and return them."""
        replies = []
        while not replies or replies[-1][0] not in kinds:
            kind, body = self.read()
            if kind not in "SA":
                replies.append((kind, body))
                self.transcript.append(summary(kind, body))
        return replies

    def talk(self, *messages):
        """Send requests, and read the replies to all of them that the server does not skip."""
        data = b"".join(messages)
        self.send(data)
        replies, skipping, at = [], False, 0
        while at < len(data):
            request = chr(data[at])
            at += 1 + struct.unpack_from("!i", data, at + 1)[0]
            skipping &= request != "S"
            if request in LAST_REPLIES and not skipping:
                replies += self.until(LAST_REPLIES[request] + ("" if request in "SQF" else "E"))
                skipping = replies[-1][0] == "E"
        return replies

    def sql(self, *statements):
        """Each is a simple query of its own. Errors are only recorded."""
        for statement in statements:
            self.talk(query(statement))

    def rows(self, sql):
        replies = self.talk(query(sql))
        if any(kind == "E" for kind, _ in replies):
            raise self.errors[-1]
        return [values_of(body) for kind, body in replies if kind == "D"]

    def table(self, sql):
        """Rows by their columns' names."""
        replies = self.talk(query(sql))
        assert replies[0][0] == "T", self.errors
        names = [name.decode() for name, _ in summary(*replies[0])[1]]
        return [dict(zip(names, values_of(body), strict=True)) for kind, body in replies if kind == "D"]

    def failure(self, sql):
        assert any(kind == "E" for kind, _ in self.talk(query(sql))), f"{sql} did not fail"
        return self.errors[-1]

    def warnings(self, sql):
        replies = self.talk(query(sql))
        assert not any(kind == "E" for kind, _ in replies), self.errors
        return [ServerError(body).text for kind, body in replies if kind == "N"]

    def value(self, sql):
        return self.rows(sql)[-1][0]

    def wait_for_notifications(self, count):
        """Returns each one's channel and payload, and forgets them."""
        while len(self.notifications) < count:
            self.read()
        taken, self.notifications = self.notifications, []
        return taken

    def has_reply(self):
        return bool(self._buffer or select.select([self.socket], [], [], 0)[0])

    def last_words(self):
        """Read until the connection closes. Returns the last error."""
        try:
            while True:
                self.read()
        except ConnectionResetError:
            return self.errors[-1]

    def cancel(self, key=None):
        with socket.create_connection(self.address, PATIENCE) as line:
            line.sendall(opening(80877102, key or self.key))
            assert line.recv(1) == b""
