"""A client of a running pgweir's admin console, for `pgweir top` and `pgweir doctor`."""

import os
from dataclasses import dataclass, field
from typing import Any, Final

import asyncpg

from pgweir.config.model import CONSOLE_NAMES, Config
from pgweir.config.url import read_url
from pgweir.config.values import as_name
from pgweir.credentials.loaded_config import LoadedConfig
from pgweir.net.asyncpg_client import FAILURES, arguments_for, explain

DEADLINE: Final = 10.0
NO_CONSOLE_USERS: Final = "nobody may use the console. Set stats_users or admin_users"

Records = list[dict[str, Any]]


class ConsoleError(Exception):
    """The console cannot be read. The message is fit to show to the user."""


@dataclass
class ConsoleLink:
    """A connection to the console, opened on first use and again after a failure."""

    address: str
    arguments: dict[str, Any] = field(repr=False)
    _connection: "asyncpg.Connection[asyncpg.Record] | None" = None

    async def show(self, table: str) -> Records:
        try:
            if self._connection is None:
                self._connection = await asyncpg.connect(**self.arguments, timeout=DEADLINE, command_timeout=DEADLINE)
            return [dict(record.items()) for record in await self._connection.fetch(f"SHOW {table}")]
        except FAILURES as error:
            self.close()
            raise ConsoleError(f"cannot read the console at {self.address}: {explain(error)}") from None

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
    return ConsoleLink(str(url.address), arguments_for(url) | {"database": name.decode()})


def link_from_settings(config: Config, loaded: LoadedConfig) -> ConsoleLink:
    """Log in as the first console user who has a plain password in the settings.

    If there is none, libpq's variables and files apply: PGUSER, PGPASSWORD and .pgpass.
    """
    users = config.stats_users + config.admin_users
    if not users:
        raise ConsoleError(NO_CONSOLE_USERS)
    passwords = {user: password.text.decode(errors="replace") for user, password in reversed(loaded.plain_passwords())}
    user = next((user for user in users if as_name(user) in passwords), None) or os.environ.get("PGUSER") or users[0]
    address = config.listen_addresses()[0].for_connecting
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
