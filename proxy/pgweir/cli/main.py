"""The pgweir command."""

# ruff: noqa: PLC0415  # a well-formed `serve` runs without click and the other commands

import gc
import sys


def main() -> None:
    gc.disable()  # imports make many objects and hardly any garbage, so none of them is ever scanned
    from pgweir.cli import failure, serve

    gc.freeze()
    gc.enable()
    if sys.argv[1:2] == ["serve"] and (flags := serve.read_flags(sys.argv[2:])) is not None:
        with failure.exiting_on_errors():
            serve.run(flags)
    else:
        from pgweir.cli.commands import pgweir

        failure.run_command(pgweir)
