"""The servers that a fleet's member can connect to by itself."""

import ssl

from pgweir.config.model import Config
from pgweir.config.secrets import Password, Secret
from pgweir.config.url import ServerUrl
from pgweir.credentials.loaded_config import LoadedConfig
from pgweir.fleet.control import ControlConnection
from pgweir.net.tls import context_for_server


async def open_control(config: Config, loaded: LoadedConfig, url: ServerUrl, as_member: bool) -> ControlConnection:
    """A URL with no password has that of its database's entry, or of the listed user."""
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
    try:
        return await ControlConnection.open(
            url,
            secret.text if isinstance(secret, Password) else b"",
            _context(config, url),
            config.fleet.name,
            as_member,
        )
    except Exception:
        if source is not None:
            source.invalidate()
        raise


def _context(config: Config, url: ServerUrl) -> ssl.SSLContext | None:
    """Given one, asyncpg insists on TLS, so for the other modes it makes its own."""
    if not url.tls.required:
        return None
    context = context_for_server(url.tls, config.server_tls_directory).value
    context.check_hostname = url.tls.mode == "verify-full"
    return context


def url_for_server(config: Config, server: str) -> ServerUrl | None:
    """A URL for a server other than the one on which the fleet meets."""
    urls = (each.url.at(address) for each in config.databases.values() for address in each.url.addresses)
    return next((url for url in urls if str(url.address.server) == server and url.user and url.database != b"*"), None)
