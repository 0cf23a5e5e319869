"""Letting PostgreSQL judge a client's password, by logging in with it."""

import hmac
import secrets
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Final

from pgweir.access.desk import Desk
from pgweir.auth import scram
from pgweir.auth.recent import remember
from pgweir.config.model import Database
from pgweir.config.secrets import Password
from pgweir.server.credentials import FOR_CLIENTS, Keyring
from pgweir.server.login import Account
from pgweir.server.route import Route
from pgweir.wire.errors import INVALID_AUTHORIZATION, own_error

REMEMBERED: Final = 10_000
UNJUDGED: Final = own_error(
    INVALID_AUTHORIZATION,
    "the server lets this user in without a password, so it cannot judge the one given",
    "Require a password in the server's pg_hba.conf, give pgweir a user list, or set allow_server_trust.",
)


class Guess(Keyring):
    async def keys(self, password: Password, salt: bytes, iterations: int) -> scram.Keys:
        return await FOR_CLIENTS.derive(password, salt, iterations)


class Passthrough:
    def __init__(self, settings: Database, route: Route, desk: Desk) -> None:
        self._settings = settings
        self._route = route
        self._desk = desk
        self._key = secrets.token_bytes(32)
        self._accepted_at: OrderedDict[bytes, float] = OrderedDict()

    async def judge(self, database: bytes, user: bytes, password: Password, check_wanted: Callable[[], None]) -> float:
        """Returns when the server last accepted it, or raises the server's refusal."""
        mark = hmac.digest(self._key, b"\0".join([database, user, password.text]), "sha256")
        oldest = time.monotonic() - self._settings.auth_cache_ttl

        def cached() -> float | None:
            accepted_at = self._accepted_at.get(mark)
            return accepted_at if accepted_at is not None and accepted_at > oldest else None

        async def job() -> float:
            check_wanted()
            return cached() or await self._try(mark, Account(self._route, user, database, Guess(password)))

        return cached() or await self._desk.run(job, mark in self._accepted_at)

    async def _try(self, mark: bytes, account: Account) -> float:
        self._accepted_at.pop(mark, None)
        began = time.monotonic()
        login = await self._desk.connect(account)
        await self._desk.close()
        if not login.challenged and not self._settings.allow_server_trust:
            raise UNJUDGED.anew()
        remember(self._accepted_at, mark, began, REMEMBERED)
        return began
