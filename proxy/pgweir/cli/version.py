"""The --version option. Naming the transport means testing the kernel, so the text is built only on request."""

import os
from collections.abc import Callable

import click

from pgweir.config.load import variable_of
from pgweir.runtime.instance import version

Command = Callable[..., None]


def version_option(*more_flags: str, prefix: str = "") -> Callable[[Command], Command]:
    def show(context: click.Context, _: click.Parameter, asked: bool) -> None:
        if asked:
            click.echo(prefix + version(os.environ.get(variable_of("transport"), "").strip().lower() or "auto"))
            context.exit()

    flags = (*more_flags, "--version")
    return click.option(
        *flags, is_flag=True, is_eager=True, expose_value=False, callback=show, help="Show the version."
    )
