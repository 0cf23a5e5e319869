"""Keeping a pool's connections past pool_recycle while it has no password with which to replace them.

A pool that has only a client's password cannot log in once that has changed, until a client brings the new one. So
before a connection is recycled, the password is checked on the auth connection, which needs no room in the pool.
"""

import logging
import math
import time
from typing import Final

from pgweir.credentials.database_auth import PoolCredentials
from pgweir.databases.group import PoolGroup
from pgweir.net.tasks import spawn
from pgweir.pool.connector import RECYCLE_ON_TIME, RecycleGuard
from pgweir.server.credentials import Credential

log: Final = logging.getLogger("pgweir")

MAX_OVERDUE: Final = 24 * 3600.0  # seconds past its age at which a connection is closed regardless
CHECK_DEADLINE: Final = 10.0  # after which a connection is recycled without waiting for the check
CHECK_POLL: Final = 0.02
ACCEPTED_FOR: Final = 1.0  # seconds for which a good check also covers connections that fall due after it
REFUSED_FOR: Final = 60.0  # seconds until a refused password is tried again
REFUSED_POLL: Final = 1.0


def watch_password(group: PoolGroup) -> None:
    for pool in group.client_pools:
        if pool.recycle_guard is RECYCLE_ON_TIME:
            pool.recycle_guard = PasswordWatch(group)


class PasswordWatch(RecycleGuard):
    """Postpones one pool's recycling while the server refuses the password that its clients logged in with."""

    def __init__(self, group: PoolGroup) -> None:
        super().__init__()
        self._group = group
        self._refused: Credential | None = None
        self._checked_at = -math.inf
        self._checking_since: float | None = None

    def delay(self, overdue: float) -> float:
        credentials, now = self._group.credentials, time.monotonic()
        credential = credentials.from_clients_only()
        if credential is None or not self._group.clients or overdue >= MAX_OVERDUE:
            return 0.0
        refused = credential == self._refused
        if self._refused is None and now - self._checked_at <= overdue + ACCEPTED_FOR:
            return 0.0
        if self._checking_since is None and not (refused and now - self._checked_at < REFUSED_FOR):
            self._checking_since = now
            spawn(self._check(credentials, credential))
        if refused:
            return REFUSED_POLL
        return CHECK_POLL if now - (self._checking_since or now) < CHECK_DEADLINE else 0.0

    async def _check(self, credentials: PoolCredentials, credential: Credential) -> None:
        group = self._group
        try:
            refused = await credentials.is_outdated(credential, group.key[0])
        finally:
            self._checking_since, self._checked_at = None, time.monotonic()
        if refused and credential != self._refused:
            log.warning(
                "database %s: the server no longer accepts the password that the clients of user %s logged in with. "
                "Their connections are kept past pool_recycle, for up to %d hours, until one logs in with the new one",
                group.name,
                group.user,
                MAX_OVERDUE // 3600,
            )
        self._refused = credential if refused else None
