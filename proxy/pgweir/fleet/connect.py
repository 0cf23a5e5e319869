"""Opening the fleet's own connections to PostgreSQL, which belong to no pool."""

import ssl

from pgweir.config.model import Config
from pgweir.config.secrets import Password, Secret
from pgweir.config.url import ServerUrl
from pgweir.credentials.loaded_config import LoadedConfig
from pgweir.fleet.control import ControlConnection
from pgweir.net.tls import context_for_server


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
    """None unless TLS is required: given a context asyncpg insists on TLS, so in other modes it makes its own."""
    if not url.tls.required:
        return None
    context = context_for_server(url.tls, config.server_tls_directory).value
    context.check_hostname = url.tls.mode == "verify-full"
    return context


def url_for_server(config: Config, server: str) -> ServerUrl | None:
    """A configured URL with which to log in to `server`, which is not the home server."""
    urls = (each.url.at(address) for each in config.databases.values() for address in each.url.addresses)
    return next((url for url in urls if str(url.address.server) == server and url.user and url.database != b"*"), None)
