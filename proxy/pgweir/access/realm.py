"""Who may log in to one entry of `databases`, and with what pgweir then logs in to its server."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from pgweir.access.auth_query import AuthQuery
from pgweir.access.desk import Desk
from pgweir.access.files import Files
from pgweir.access.passthrough import Passthrough
from pgweir.auth.decoy import decoy_for
from pgweir.config.model import ANY_DATABASE, Config
from pgweir.config.secrets import Md5Secret, Password, Secret
from pgweir.config.values import MAX_NAME, as_name
from pgweir.server.credentials import Credential, Keyring
from pgweir.server.login import Account


@dataclass(frozen=True)
class Known:
    secret: Secret
    as_of: float
    genuine: bool = True  # not a decoy
    role: bytes | None = None
    may_log_in: bool = True


@dataclass(frozen=True)
class Proof:
    """What a client's login has shown."""

    credential: Credential | None
    as_of: float
    role: bytes | None  # the OID that the user's name stood for, if the server was asked


class Realm:
    def __init__(self, name: str, config: Config, files: Files, desk: Desk) -> None:
        self.name = name
        self.settings = settings = config.databases[name]
        self.route = files.routes[name]
        self.target = settings.target(name)
        self.server = settings.url.address.server
        self.serves_any = name == ANY_DATABASE
        self.asks_server = config.asks_server(settings)
        url = settings.url
        self.connection_traits = (url.address, url.parameters, url.tls, settings.max_prepared_statements)
        self.url_user = settings.url.user[:MAX_NAME]
        self.passthrough = Passthrough(settings, self.route, desk) if config.passes_through(settings) else None
        self._directory = files.directory
        self._url_password = files.passwords[name]
        self.auth_query: AuthQuery | None = None
        if settings.auth_query is not None:
            # Never a database of the client's choosing, whose owner could answer the query as they liked.
            database = as_name(settings.auth_database or "") or self.target or b"postgres"
            account = Account(self.route, self.url_user, database, PoolKeyring(self, self.url_user))
            self.auth_query = AuthQuery(name, settings, account, desk)

    def pool_name(self, database: bytes) -> bytes:
        """Every name that leads to one database of the server's is one name to the pools and the limits."""
        return as_name(self.name) if self.target else database

    def server_user(self, user: bytes) -> bytes:
        return self.url_user if self.settings.server_user == "url" else user

    async def secret_of(self, user: bytes, check_wanted: Callable[[], None]) -> Known:
        """What a client is checked against. `check_wanted` raises if it is no longer worth a query."""
        as_of, role, may_log_in = time.monotonic(), None, True
        secret = await self._directory.secret_of(user)
        if secret is None and user == self.url_user and self._url_password is not None:
            secret = await self._url_password.get()
        if secret is None and self.auth_query is not None:
            result = await self.auth_query.look_up(user, check_wanted)
            secret, as_of, role, may_log_in = result.secret, result.asked_at, result.role, result.may_log_in
        if secret is not None:
            return Known(secret, as_of, True, role)
        models = self.auth_query.models if self.auth_query else self._directory.models or [Password(b"")]
        return Known(decoy_for(user, models), as_of, False, role, may_log_in)

    async def listed_secret(self, user: bytes) -> Known | None:
        secret = await self._directory.secret_of(user)
        return None if secret is None else Known(secret, time.monotonic())

    async def server_secret(self, user: bytes) -> Secret | None:
        if user == self.url_user and self._url_password is not None:
            return await self._url_password.get()
        return None if self.passthrough else await self._directory.secret_of(user)

    def doubt(self, user: bytes) -> float:
        """A login as `user` has failed, perhaps because the password has changed. Seconds until a newer may be had."""
        if self.auth_query is not None:
            self.auth_query.doubt(user)
        own = self._url_password.doubt() if user == self.url_user and self._url_password is not None else math.inf
        return min(self._directory.doubt(user), own)


class PoolKeyring(Keyring):
    """A configured password if there is one, and else the newest credential that a client has proved."""

    def __init__(self, realm: Realm, user: bytes) -> None:
        super().__init__(None)
        self._realm = realm
        self._user = user
        self._as_of = -math.inf
        self._role: bytes | None = None

    def moved_to(self, realm: Realm, user: bytes) -> "PoolKeyring":
        """Connected clients do not log in again after a reload, so what they proved is kept."""
        moved = PoolKeyring(realm, user)
        if user == self._user:
            moved._credential, moved._as_of = self._credential, self._as_of
            moved._role = self._role if realm.route.url.address == self._realm.route.url.address else None
        return moved

    def is_other_role(self, proof: Proof) -> bool:
        """Whether the name has passed from one role to another between this proof and the last."""
        return None not in (proof.role, self._role) and proof.role != self._role

    def learn(self, proof: Proof) -> bool:
        """False if a newer proof is known."""
        if proof.as_of < self._as_of:
            return False
        self._as_of = proof.as_of
        self._credential, self._role = proof.credential or self._credential, proof.role or self._role
        return True

    async def credential(self) -> Credential | None:
        secret = await self._realm.server_secret(self._user)
        if isinstance(secret, Password) or (
            isinstance(secret, Md5Secret) and not isinstance(self._credential, Password)
        ):
            return secret
        return self._credential

    def doubt(self) -> float:
        return self._realm.doubt(self._user)
