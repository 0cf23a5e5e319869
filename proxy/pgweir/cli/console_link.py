"""A client of a running pgweir's admin console, for `pgweir top`, `doctor` and `console`."""

import asyncio
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Final

import asyncpg

from pgweir.cli.owner_link import OwnerConnection, full_text
from pgweir.config.model import CONSOLE_NAMES, Config
from pgweir.config.url import read_url
from pgweir.config.values import as_name
from pgweir.credentials.loaded_config import LoadedConfig
from pgweir.net import owner_socket
from pgweir.net.asyncpg_client import FAILURES, arguments_for, explain
from pgweir.wire.errors import PgError

DEADLINE: Final = 10.0
NOT_RUNNING: Final = (
    "this system user runs no pgweir here{}. Run the command as pgweir's user, or give a URL such as "
    "postgresql://admin@127.0.0.1:6432 with one of its stats_users or admin_users"
)

Records = list[dict[str, Any]]


class ConsoleError(Exception):
    """The console cannot be read. The message is fit to show to the user."""


@dataclass
class ConsoleLink:
    """A connection to the console, opened on first use and again after a failure."""

    address: str
    arguments: dict[str, Any] = field(repr=False)
    own_port: int | None = None  # where this user may run a pgweir, whose owner's socket then needs no `arguments`
    notify: Callable[[str], None] = field(default=lambda _: None, repr=False)  # is given each notice
    _connection: "asyncpg.Connection[asyncpg.Record] | OwnerConnection | None" = None
    _lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def show(self, table: str) -> Records:
        return await self.run(f"SHOW {table}")

    async def run(self, command: str, patient: bool = False) -> Records:
        """A `patient` call has no deadline, as for a PAUSE."""
        async with self._lock:
            connection = None
            try:
                async with asyncio.timeout(DEADLINE):
                    connection = self._connection = self._connection or await self._connect()
                async with asyncio.timeout(None if patient else DEADLINE):
                    return [dict(record.items()) for record in await connection.fetch(command)]
            except (*FAILURES, PgError, EOFError) as error:
                self.close()
                text = full_text(error).replace("\n", " ") if isinstance(error, PgError) else explain(error)
                refused = connection is not None and isinstance(error, PgError | asyncpg.PostgresError)
                raise ConsoleError(text if refused else f"cannot read the console at {self.address}: {text}") from None

    async def _connect(self) -> "asyncpg.Connection[asyncpg.Record] | OwnerConnection":
        own = next((each for each in owner_socket.running() if each.port == self.own_port), None)
        if own is None and not self.arguments:
            raise ConnectionError("pgweir is not running")
        try:
            if own is None or self.arguments.get("user"):
                connection: asyncpg.Connection[asyncpg.Record] = await asyncpg.connect(**self.arguments)
                connection.add_log_listener(lambda _, notice: self.notify(str(notice)))
                return connection
        except asyncpg.PostgresError as error:
            if own is None or "not allowed" not in str(error):  # an application's own URL names no console user
                raise
        return await OwnerConnection.open(own, self.notify)

    def close(self) -> None:
        if self._connection is not None:
            self._connection.terminate()
            self._connection = None


def link_to_url(text: str) -> ConsoleLink:
    """Accepts an application's own URL too: its database name is replaced by the console's."""
    try:
        url = read_url(text)
    except ValueError as error:
        raise ConsoleError(str(error)) from None
    name = url.database if url.database in CONSOLE_NAMES else CONSOLE_NAMES[0]
    own_port = url.address.port if url.address.is_local else None
    return ConsoleLink(str(url.address), arguments_for(url) | {"database": name.decode()}, own_port)


def link_to_own(port: int | None = None) -> ConsoleLink:
    """To this system user's pgweir on `port`, or else to the only one that it runs."""
    ports = sorted({each.port for each in owner_socket.running()})
    if not ports:
        raise ConsoleError(NOT_RUNNING.format(""))
    if port not in ports and len(ports) > 1:
        listed = ", ".join(map(str, ports))
        raise ConsoleError(f"pgweir runs on ports {listed}. Choose one with a URL: postgresql://127.0.0.1:{ports[0]}")
    port = port if port in ports else ports[0]
    return ConsoleLink(f"port {port}", {}, port)


def runs_own(config: Config) -> bool:
    return any(each.port == config.listen_addresses()[0].port for each in owner_socket.running())


def link_from_settings(config: Config, loaded: LoadedConfig) -> ConsoleLink:
    """Use the owner's socket, or else log in as the first console user who has a plain password in the settings.

    If there is none, libpq's variables and files apply: PGUSER, PGPASSWORD and .pgpass.
    """
    users, address = config.stats_users + config.admin_users, config.listen_addresses()[0].for_connecting
    if runs_own(config):
        return link_to_own(address.port)
    if not users:
        raise ConsoleError(NOT_RUNNING.format(f" on port {address.port}"))
    passwords = {user: password.text.decode(errors="replace") for user, password in reversed(loaded.plain_passwords())}
    user = next((user for user in users if as_name(user) in passwords), None) or os.environ.get("PGUSER") or users[0]
    return ConsoleLink(
        str(address),
        {
            "host": address.host,
            "port": address.port,
            "user": user,
            "password": passwords.get(as_name(user)),
            "database": next(map(bytes.decode, config.console_databases), ""),
        },
    )
