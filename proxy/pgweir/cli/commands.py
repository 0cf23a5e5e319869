"""The subcommands of pgweir, with their flags and help."""

# ruff: noqa: PLC0415  # late imports spare the other commands asyncpg and rich

import asyncio
import logging
import os
import sys
from typing import Any

import click
import uvloop

from pgweir import app
from pgweir.cli.failure import fail
from pgweir.cli.summary import summary
from pgweir.cli.version import Command, version_option
from pgweir.config.load import FLAGGED, field_of, flag_of, variable_of
from pgweir.config.model import Config
from pgweir.config.source import ConfigSource
from pgweir.config.values import MAX_COUNT
from pgweir.credentials.loaded_config import LoadedConfig
from pgweir.runtime.escape import escape_controls
from pgweir.runtime.preload import load

COUNT = click.IntRange(1, MAX_COUNT)


def settings_options(command: Command) -> Command:
    """Add a flag for each setting. Values stay text, so that the model parses them as it does a file's."""
    for name in reversed(FLAGGED):
        field = field_of(name)
        default = "" if field.default is None or field.is_required else f"default: {str(field.default).lower()}; "
        text = f"{field.description}  [{default}{variable_of(name)}]"
        if field.type is bool:
            option = click.option(f"{flag_of(name)}/{flag_of('no_' + name)}", default=None, help=text)
        else:
            option = click.option(flag_of(name), metavar="VALUE", multiple=name == "listen", help=text)
        command = option(command)
    command = click.option(
        "--config", "-c", metavar="FILE", help="Configuration file: YAML or a pgbouncer.ini.  [PGWEIR_CONFIG]"
    )(command)
    return click.argument("url", required=False)(command)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@version_option()
def pgweir() -> None:
    """A PostgreSQL connection pooler."""


@pgweir.command()
@settings_options
def serve(**flags: Any) -> None:
    """Run the pooler for the database at URL (or PGWEIR_URL), or for those in a --config file.

    Clients log in with the URL's user, password and database name. If the URL has no password, each client's own
    password is passed to PostgreSQL to check. A flag overrides its environment variable, which overrides the file.
    Durations are in seconds, or take a unit: 500ms, 5m, 1h.
    """
    source = _open(flags)
    app.run(source, load(source.config))


@pgweir.command()
@settings_options
def check(**flags: Any) -> None:
    """Validate the settings that `serve` would use, without connecting. Prints every error, or else a summary."""
    source = _open(flags)
    LoadedConfig(source.config)
    lines = [*summary(source.config), *map(str, source.remarks), "The configuration is valid."]
    click.echo("\n".join(map(escape_controls, lines)))


@pgweir.command()
@click.argument("file")
def convert(file: str) -> None:
    """Convert the pgbouncer.ini in FILE to equivalent YAML, and print it. Passwords are not printed."""
    click.echo(ConfigSource.open({"config": file}, {}).as_yaml(), nl=False)


@pgweir.command()
@click.option("--processes", type=COUNT, help="For sizing advice: application processes that share one pgweir.")
@click.option("--threads", type=COUNT, help="For sizing advice: threads in each application process.")
@click.option(
    "--async-threads",
    type=click.IntRange(0, MAX_COUNT),
    help="For sizing advice: extra threads in each process that run asynchronous queries.",
)
@click.option(
    "--instances",
    type=COUNT,
    default=1,
    help="Number of pgweir instances, such as sidecars, that share the PostgreSQL server.  [default: 1]",
)
@click.option(
    "--console",
    metavar="URL",
    help="URL of a running pgweir to take measurements from, if it is not at the configured listen address.",
)
@settings_options
def doctor(console: str | None, instances: int, **flags: Any) -> None:
    """Test the settings that `serve` would use against PostgreSQL, and report problems and what to change.

    It checks that logins work and that the pools fit the server. If pgweir is running and the settings name a console
    user, the sizing advice is based on measured waits and peak use. The exit status is 1 if there is a problem.
    """
    from pgweir.cli.doctor import examine
    from pgweir.doctor.sizing import Application

    processes, threads, async_threads = counts = [flags.pop(key) for key in ("processes", "threads", "async_threads")]
    application = Application(processes or 1, threads or 1, async_threads or 0) if counts != [None] * 3 else None
    settings = None if (console or application) and not _has_settings(flags) else _load(flags)
    logging.disable()  # log lines would only repeat the report
    sys.exit(min(uvloop.run(examine(settings, flags["url"], console, application, instances)), 1))


@pgweir.command()
@click.argument("url", required=False)
@click.option("--config", "-c", metavar="FILE", help="Configuration file of the running pgweir.  [PGWEIR_CONFIG]")
@click.option(
    "--interval", type=click.FloatRange(0.1, 3600), default=1, show_default=True, help="Seconds between updates."
)
@click.option("--once", is_flag=True, help="Print one snapshot and exit. Implied if the output is not a terminal.")
def top(url: str | None, config: str | None, interval: float, once: bool) -> None:
    """Show a live view of a running pgweir.

    It lists the pools, the waiting clients, the clients that have held a server connection longest, and pinned clients.

    URL is pgweir's own address, with a user from its stats_users or admin_users. Without a URL, the address and the
    user are taken from the configuration file and environment variables that `serve` would use.
    """
    from pgweir.cli.console_link import ConsoleError, link_from_settings, link_to_url
    from pgweir.cli.top import watch

    if not _has_settings({"url": url, "config": config}):
        fail("pgweir: give pgweir's URL, such as postgresql://admin@127.0.0.1:6432, or its --config FILE")
    try:
        link = link_to_url(url) if url else link_from_settings(*_load({"config": config, "listen": ()}))
        asyncio.run(watch(link, interval, once))
    except ConsoleError as error:
        fail(f"pgweir: {error}")


@pgweir.command()
@click.option(
    "--processes",
    type=click.IntRange(1, 64),
    default=12,
    show_default=True,
    help="Number of application processes to simulate.",
)
@click.option(
    "--seconds", type=click.FloatRange(0.5, 600), default=5, show_default=True, help="Length of each of the two runs."
)
def demo(processes: int, seconds: float) -> None:
    """Run one workload on a throwaway PostgreSQL, directly and through pgweir, and compare the two."""
    from pgweir.demo.postgres import PostgresError
    from pgweir.demo.show import show

    try:
        show(processes, seconds)
    except PostgresError as error:
        fail(*f"pgweir: {error}".splitlines())


def _has_settings(flags: dict[str, Any]) -> bool:
    return any(flags[key] or os.environ.get(variable_of(key)) for key in ("url", "config"))


def _open(flags: dict[str, Any]) -> ConfigSource:
    return ConfigSource.open({**flags, "listen": ",".join(flags["listen"]) or None}, os.environ)


def _load(flags: dict[str, Any]) -> tuple[Config, LoadedConfig]:
    config = _open(flags).config
    return config, LoadedConfig(config)
