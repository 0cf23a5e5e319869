"""Opening the fleet's own connections to PostgreSQL, which belong to no pool."""

import asyncpg

from pgweir.config.model import Config
from pgweir.config.secrets import Password, Secret
from pgweir.config.url import ServerUrl
from pgweir.credentials.loaded_config import LoadedConfig
from pgweir.fleet.control import ControlConnection
from pgweir.net.asyncpg_client import by_sslmode


async def open_control(config: Config, loaded: LoadedConfig, url: ServerUrl, as_member: bool) -> ControlConnection:
    """If `url` has no password, that of a matching database entry is used, or else that of the listed user."""
    assert config.fleet is not None
    entries = [
        name
        for name, database in config.databases.items()
        if url.address in database.url.addresses and database.url.user == url.user
    ]
    source = next(filter(None, (loaded.passwords[name] for name in entries)), None)
    secret: Secret | None
    if url.password:
        secret = Password(url.password)
    else:
        secret = await (source.get() if source else loaded.directory.secret_of(url.user))
    name, previous = config.fleet.name, config.user_named(url.user).previous_password

    async def open_with(secret: Secret | None) -> ControlConnection:
        password = secret.text if isinstance(secret, Password) else b""
        return await by_sslmode(
            url, config.server_tls_directory, lambda tls: ControlConnection.open(url, password, tls, name, as_member)
        )

    try:
        try:
            return await open_with(secret)
        except asyncpg.InvalidPasswordError:
            if not isinstance(previous, Password):
                raise
        return await open_with(previous)
    except Exception:
        if source is not None:
            source.invalidate()
        raise


def url_for_server(config: Config, server: str) -> ServerUrl | None:
    """A configured URL with which to log in to `server`, which is not the home server."""
    urls = (each.url.at(address) for each in config.databases.values() for address in each.url.addresses)
    usable = (url for url in urls if url.user and url.database != b"*")
    return next((url for url in usable if server in (str(url.address.server), str(url.address.machine))), None)
