"""The serve command, and a reader of its flags that spares a serving process the 2 MB of click."""

import os
from typing import Any

from pgweir import app
from pgweir.config.load import FLAGGED, field_of, flag_of
from pgweir.config.source import ConfigSource
from pgweir.runtime.preload import load


def run(flags: dict[str, Any]) -> None:
    source = open_source(flags)
    app.run(source, load(source.config))


def open_source(flags: dict[str, Any]) -> ConfigSource:
    return ConfigSource.open({**flags, "listen": ",".join(flags["listen"]) or None}, os.environ)


def read_flags(arguments: list[str]) -> dict[str, Any] | None:
    """The flags that are given, as click reads them. None leaves the rest to click: --help, rare forms and mistakes."""
    names = {flag_of(name): name for name in FLAGGED if field_of(name).type is not bool}
    names |= {"--config": "config", "-c": "config"}
    switches = {
        flag_of(prefix + name): {name: not prefix}
        for name in FLAGGED
        if field_of(name).type is bool
        for prefix in ("", "no_")
    }
    flags: dict[str, Any] = {"listen": ()}
    rest = iter(arguments)
    for argument in rest:
        flag, joined, text = argument.partition("=") if argument.startswith("--") else (argument, "", "")
        if argument in switches:
            flags |= switches[argument]
        elif flag in names and (value := text if joined else next(rest, None)) is not None:
            flags[names[flag]] = (*flags["listen"], value) if flag == "--listen" else value
        elif argument.startswith("-") or "url" in flags:
            return None
        else:
            flags["url"] = argument
    return flags
