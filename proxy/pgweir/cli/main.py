"""The pgweir command."""

import io
import os
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import click
import uvloop

from pgweir import app
from pgweir.access.files import Files
from pgweir.cli.summary import summary
from pgweir.cli.terminal import harmless, start_logging
from pgweir.config.document import ConfigError
from pgweir.config.load import FLAGGED, flag_of, load, variable_of
from pgweir.config.model import Config, PoolSettings
from pgweir.config.url import redact

Command = Callable[..., None]


def settings_options(command: Command) -> Command:
    """Values stay text here: the model reads them, just as it reads a file's."""
    fields = Config.model_fields | PoolSettings.model_fields
    for name in reversed(FLAGGED):
        field = fields[name]
        default = "" if field.default is None else f"default: {str(field.default).lower()}; "
        text = f"{field.description}  [{default}{variable_of(name)}]"
        if field.annotation is bool:
            option = click.option(f"{flag_of(name)}/{flag_of('no_' + name)}", default=None, help=text)
        else:
            option = click.option(flag_of(name), metavar="VALUE", multiple=name == "listen", help=text)
        command = option(command)
    command = click.option("--config", "-c", metavar="FILE", help="A YAML file of settings.  [PGWEIR_CONFIG]")(command)
    return click.argument("url", required=False)(command)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(app.version(), message="%(version)s")
def pgweir() -> None:
    """A PostgreSQL connection pooler."""


@pgweir.command()
@settings_options
def serve(**flags: Any) -> None:
    """Pool connections to URL (or PGWEIR_URL), or to the databases in a file.

    Clients log in with the URL's user, password and database name. If the URL has no password, PostgreSQL judges each
    client's own. A flag beats its variable, which beats the file.
    """
    config, files = _load(flags)
    start_logging(config.log_level)
    try:
        uvloop.run(app.serve(config, files))
    except app.StartError as error:
        _fail(f"pgweir: {error}")


@pgweir.command()
@settings_options
def check(**flags: Any) -> None:
    """Report every mistake in the settings that `serve` would use, or else show them. Connects to nothing."""
    config, _ = _load(flags)
    click.echo("\n".join(map(harmless, [*summary(config), "The configuration is valid."])))


@pgweir.command()
@click.option("--processes", type=click.IntRange(1, 64), default=12, show_default=True, help="Application processes.")
@click.option("--seconds", type=click.FloatRange(0.5, 600), default=5, show_default=True, help="Length of each run.")
def demo(processes: int, seconds: float) -> None:
    """Run one workload on a throwaway PostgreSQL, directly and through pgweir, and compare the two."""
    from pgweir.demo.postgres import PostgresError  # noqa: PLC0415  # `serve` should not carry a driver in memory
    from pgweir.demo.show import show  # noqa: PLC0415

    try:
        show(processes, seconds)
    except PostgresError as error:
        _fail(*f"pgweir: {error}".splitlines())


def main() -> None:
    try:
        pgweir(standalone_mode=False)
    except click.ClickException as error:
        shown = io.StringIO()
        error.show(shown)
        click.echo(redact(shown.getvalue()), err=True, nl=False)  # it may quote a misplaced URL
        sys.exit(error.exit_code)
    except click.Abort:
        sys.exit(130)


def _load(flags: dict[str, Any]) -> tuple[Config, Files]:
    try:
        config = load({**flags, "listen": ",".join(flags["listen"]) or None}, os.environ)
        return config, Files(config)
    except ConfigError as error:
        _fail(*map(str, error.mistakes))


def _fail(*lines: str) -> NoReturn:
    click.echo("\n".join(map(harmless, lines)), err=True)
    sys.exit(1)
