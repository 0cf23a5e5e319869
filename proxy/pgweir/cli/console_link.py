"""Reading the console of a running pgweir."""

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
    pass


@dataclass
class ConsoleLink:
    address: str
    arguments: dict[str, Any] = field(repr=False)
    _connection: "asyncpg.Connection[asyncpg.Record] | None" = None

    async def show(self, table: str) -> Records:
        """Connects if it has to."""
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
    """An application's own URL will do: its database is replaced by the console."""
    try:
        url = read_url(text)
    except ValueError as error:
        raise ConsoleError(str(error)) from None
    name = url.database if url.database in CONSOLE_NAMES else CONSOLE_NAMES[0]
    return ConsoleLink(str(url.address), arguments_for(url) | {"database": name.decode()})


def link_from_settings(config: Config, loaded: LoadedConfig) -> ConsoleLink:
    """As the first listed user whose password the settings hold, or else with libpq's variables and files."""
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
