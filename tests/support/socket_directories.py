"""Servers that differ only in their socket directory."""

from support.logins import url_of


def directory_of(rig, server, name):
    """A directory in which `server` has the port number of the rig's server."""
    directory = rig.directory / f"project:region:{name}"
    directory.mkdir()
    (directory / f".s.PGSQL.{rig.postgres.port}").symlink_to(server.directory / f".s.PGSQL.{server.port}")
    return directory


def entry(rig, host, database=None):
    url = url_of(rig.postgres.port, database or rig.name, "postgres", rig.postgres.password, host)
    return {"url": url, "pool_timeout": 2}
