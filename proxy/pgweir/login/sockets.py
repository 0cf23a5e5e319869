"""Sharing one process's file descriptors between clients and unfinished logins."""

import contextlib
import logging
import resource
from collections import OrderedDict
from typing import Final

from pgweir.config.model import Config
from pgweir.login.startup import PendingLogin
from pgweir.net.descriptors import MAX_RESERVE, in_reserve, reserve_size
from pgweir.wire.errors import TOO_MANY_CONNECTIONS, own_error

log: Final = logging.getLogger("pgweir")

RESERVED_LOGINS: Final = 4  # unfinished logins that may use reserved descriptors, since they may be cancels
RESERVED_FOR_LOGINS: Final = 128  # so that cancels and refusals work while max_client_connections is reached


class MaxClients:
    """max_client_connections, or as much of it as the limit on open files allows."""

    def __init__(self, config: Config) -> None:
        files = _raise_file_limit(config.max_client_connections + config.max_pending_logins + MAX_RESERVE)
        self.sockets = files - reserve_size(files)
        self.limit = min(config.max_client_connections, self.sockets - min(self.sockets // 4, RESERVED_FOR_LOGINS))
        self.cause = f"max_client_connections is {self.limit}"
        if self.limit < config.max_client_connections:
            self.cause = f"the limit of {files} open files leaves room for {self.limit}"

    def check(self, clients: int) -> None:
        if clients >= self.limit:
            error = own_error(TOO_MANY_CONNECTIONS, f"sorry, too many clients already ({self.cause})")
            raise error.or_for_pgbouncer("no more connections allowed (max_client_conn)")


class ClientSockets:
    """Tracks and limits one process's unfinished logins, which may use only the descriptors that clients leave."""

    def __init__(self, config: Config, workers: int) -> None:
        self._workers = workers
        self.pending: OrderedDict[PendingLogin, None] = OrderedDict()
        self.configure(config)

    def configure(self, config: Config) -> None:
        self.max_clients = MaxClients(config)
        self._max_pending = config.max_pending_logins // self._workers
        if self.max_clients.limit < config.max_client_connections:
            log.warning("%s clients, not for max_client_connections. Raise it (ulimit -Hn)", self.max_clients.cause)

    def is_half_full(self, others: int, clients: int) -> bool:
        """`others`: unfinished logins that are not in `pending`."""
        return 2 * (len(self.pending) + others + 1) > min(self._max_pending, self.max_clients.sockets - clients)

    def begin_login(self, pending: PendingLogin, clients: int) -> None:
        """At the limit, evicts the oldest login. Refusing the newest would let stalled peers keep everyone out."""
        limit = min(self._max_pending, self.max_clients.sockets - clients)
        if in_reserve(pending.stream.socket.fileno()):  # one makes way for each
            limit = min(limit, max(len(self.pending), RESERVED_LOGINS))
        while self.pending and len(self.pending) >= limit:
            oldest, _ = self.pending.popitem(last=False)
            oldest.evicted = True
            if not oldest.deadline.expired():
                oldest.deadline.reschedule(0)
        self.pending[pending] = None

    def end_login(self, pending: PendingLogin) -> None:
        self.pending.pop(pending, None)


def _raise_file_limit(wanted: int) -> int:
    """Each client is a file descriptor, and the usual soft limit is only 1,024. Returns how many can be had."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return wanted
    wanted = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    with contextlib.suppress(ValueError, OSError):  # macOS has a ceiling below its hard limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
