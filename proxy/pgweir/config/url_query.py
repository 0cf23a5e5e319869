"""The part of a URL after the ?, which libpq and SQLAlchemy read differently.

A URL that names a driver is SQLAlchemy's. Any other is libpq's, though it may have the hosts that only SQLAlchemy can
connect to. Where a repeated host or port would lead the two to different servers, it is refused.
"""

import re
from typing import Final
from urllib.parse import unquote_to_bytes

from pgweir.config.url_parameters import check_parameter

_NAME_AND_PORT: Final = re.compile(rb"[A-Za-z0-9.-]*:[0-9]*")
_PLUS_FOR_SPACE: Final = re.compile(r"(?:^|%20| )-c\+|\+-[c-]")


def decoded(text: str) -> bytes:
    return unquote_to_bytes(text.encode(errors="surrogateescape"))


def read_query(query: str, names_driver: bool) -> dict[str, bytes]:
    """The parameters as libpq would be given them. An empty one cancels what the rest of the URL says."""
    given: dict[str, list[bytes]] = {}
    for pair in filter(None, query.split("&")):
        written, equals, text = pair.partition("=")
        if not equals:
            raise ValueError("a URL parameter has no value. Write name=value, and & as %26 inside a value")
        name = decoded(written).decode(errors="replace")
        value = decoded(text.replace("+", " ") if names_driver else text)
        check_parameter(name if name.isprintable() else written, value)
        if name == "options" and not names_driver and _PLUS_FOR_SPACE.search(text):
            raise ValueError(
                'URL parameter "options" has + for a space. Write %20, or begin with postgresql+psycopg://'
            )
        if name == "requiressl":  # libpq's old spelling
            name, value = "sslmode", b"require" if value.startswith(b"1") else b"prefer"
        if value or not names_driver:
            given.setdefault(name, []).append(value)
    place = _place(given.pop("host", []), given.pop("port", []), names_driver)
    for name, values in given.items():
        if names_driver and len(values) > 1:
            raise ValueError(f'URL parameter "{name}" is repeated. Give it once')
    return {name: values[-1] for name, values in given.items()} | place


def _place(hosts: list[bytes], ports: list[bytes], names_driver: bool) -> dict[str, bytes]:
    with_port = [host.count(b":") == 1 if len(hosts) > 1 else _NAME_AND_PORT.fullmatch(host) for host in hosts]
    if any(with_port):
        if ports:
            raise ValueError('URL parameters "host" and "port" both give a port. Remove one of the two')
        pairs = [host.split(b":") if split else [host, b""] for host, split in zip(hosts, with_port, strict=True)]
        hosts, ports = [host for host, _ in pairs], [port for _, port in pairs if port or len(pairs) > 1]
    elif not names_driver:
        for name, values in (("host", hosts), ("port", ports)):
            if len(values) > 1:
                raise ValueError(
                    f'URL parameter "{name}" is repeated: libpq would use the last, and SQLAlchemy all. '
                    "Give it once, with commas between several"
                )
    elif not ports and b"," in b",".join(hosts):
        ports = [b""]  # SQLAlchemy gives several hosts the default port, whatever comes before the ?
    return {name: b",".join(values) for name, values in (("host", hosts), ("port", ports)) if values}
