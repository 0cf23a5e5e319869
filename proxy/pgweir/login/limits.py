"""How many clients and unfinished logins there may be."""

import contextlib
import logging
import resource
from collections import Counter, OrderedDict
from typing import Final

from pgweir.config.model import Config
from pgweir.login.startup import PendingLogin
from pgweir.wire.errors import TOO_MANY_CONNECTIONS, PgError, own_error

log: Final = logging.getLogger("pgweir")

KEPT_FILES: Final = 4096  # for server connections and pgweir's own files, or a quarter of the limit if that is less
KEPT_FOR_LOGINS: Final = 128  # so that cancels and refusals work while every seat is taken

ClientSlot = tuple[bytes, bytes]  # a user and a database


class ClientLimits:
    def __init__(self, config: Config, workers: int = 1) -> None:
        self._workers = workers
        self.pending: OrderedDict[PendingLogin, None] = OrderedDict()
        self.clients = 0
        self.of_user: Counter[bytes] = Counter()
        self.of_database: Counter[bytes] = Counter()
        self.configure(config)

    def configure(self, config: Config) -> None:
        files = _raise_file_limit(config.max_client_connections + config.max_pending_logins + KEPT_FILES)
        self._config = config
        self._sockets = files - min(files // 4, KEPT_FILES)
        self.max_clients = min(config.max_client_connections, self._sockets - min(self._sockets // 4, KEPT_FOR_LOGINS))
        self._cause = f"max_client_connections is {self.max_clients}"
        if self.max_clients < config.max_client_connections:
            self._cause = f"the limit of {files} open files leaves room for {self.max_clients}"
            log.warning("%s clients, not for max_client_connections. Raise it (ulimit -Hn)", self._cause)

    def max_for_user(self, user: bytes) -> int:
        return self._config.limit_of(user, "max_user_clients")

    def begin_login(self, pending: PendingLogin) -> None:
        """The oldest makes way. Refusing the newest would let peers that only stall keep everyone out."""
        most = min(self._config.max_pending_logins // self._workers, self._sockets - self.clients)
        while self.pending and len(self.pending) >= most:
            oldest, _ = self.pending.popitem(last=False)
            oldest.evicted = True
            if not oldest.deadline.expired():
                oldest.deadline.reschedule(0)
        self.pending[pending] = None

    def end_login(self, pending: PendingLogin) -> None:
        self.pending.pop(pending, None)

    def check_total(self) -> None:
        if self.clients >= self.max_clients:
            error = own_error(TOO_MANY_CONNECTIONS, f"sorry, too many clients already ({self._cause})")
            raise error.or_for_pgbouncer("no more connections allowed (max_client_conn)")

    def check_own_limits(self, user: bytes, database: bytes, max_for_database: int) -> None:
        if 0 < (most := self.max_for_user(user)) <= self.of_user[user]:
            raise _too_many(b'role "%b" (max_user_clients is %d)' % (user, most), "user")
        if 0 < max_for_database <= self.of_database[database]:
            raise _too_many(b'database "%b" (max_database_clients is %d)' % (database, max_for_database), "db")

    def acquire(self, user: bytes, database: bytes, max_for_database: int) -> ClientSlot:
        self.check_total()
        self.check_own_limits(user, database, max_for_database)
        self.clients += 1
        self.count(user, database, 1)
        return user, database

    def release(self, seat: ClientSlot) -> None:
        self.clients -= 1
        self.count(*seat, -1)

    def count(self, user: bytes, database: bytes, change: int) -> None:
        for counts, name in ((self.of_user, user), (self.of_database, database)):
            counts[name] += change
            if not counts[name]:
                del counts[name]


def _too_many(whose: bytes, kind: str) -> PgError:
    error = PgError(TOO_MANY_CONNECTIONS, b"pgweir: too many connections for " + whose)
    return error.or_for_pgbouncer(f"client connections exceeded (max_{kind}_client_connections)")


def _raise_file_limit(wanted: int) -> int:
    """Each client is a file descriptor, and the usual soft limit is only 1,024. Returns how many can be had."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return wanted
    wanted = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    with contextlib.suppress(ValueError, OSError):  # macOS has a ceiling below its hard limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
