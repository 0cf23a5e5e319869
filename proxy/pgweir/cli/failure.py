"""Turns a command's errors into a message and an exit status."""

import contextlib
import io
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Final, NoReturn

from pgweir.config.document import ConfigError
from pgweir.config.url import redact
from pgweir.runtime.daemon import StartError
from pgweir.runtime.escape import escape_controls

if TYPE_CHECKING:
    import click

INTERRUPTED: Final = 130


def run_command(command: "click.Command") -> None:
    import click  # noqa: PLC0415  # `serve` does without it

    try:
        with exiting_on_errors():
            command(standalone_mode=False)
    except click.ClickException as error:
        shown = io.StringIO()
        error.show(shown)
        click.echo(redact(shown.getvalue()), err=True, nl=False)  # it may quote a misplaced URL
        sys.exit(error.exit_code)
    except click.Abort:
        sys.exit(INTERRUPTED)


@contextlib.contextmanager
def exiting_on_errors() -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        fail(*map(str, error.problems))
    except StartError as error:
        fail(f"pgweir: {error}")
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)


def fail(*lines: str) -> NoReturn:
    print(*map(escape_controls, lines), sep="\n", file=sys.stderr, flush=True)
    sys.exit(1)
