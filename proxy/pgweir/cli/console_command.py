"""The `pgweir console` command, for where there is no psql."""

from collections.abc import Iterable

import click

from pgweir.cli.console_link import ConsoleLink, Records
from pgweir.runtime.escape import escape_controls


async def run_commands(link: ConsoleLink, commands: Iterable[str]) -> None:
    """Raises ConsoleError at the first command that fails."""
    link.notify = lambda text: click.echo("\n".join(map(escape_controls, text.splitlines())), err=True)
    try:
        for command in commands:
            records = await link.run(command, patient=True)
            is_show = command.upper().split()[:1] == ["SHOW"]
            click.echo("\n".join(_table(records)) if records else "(no rows)" if is_show else "done")
    finally:
        link.close()


def _table(records: Records) -> list[str]:
    rows = [list(records[0]), *([_cell(value) for value in record.values()] for record in records)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [" | ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _cell(value: object) -> str:
    return "" if value is None else escape_controls(str(round(value, 3) if isinstance(value, float) else value))
