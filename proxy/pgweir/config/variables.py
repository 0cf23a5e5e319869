"""Expands ${NAME} and ${NAME:-default} in the values of a YAML file."""

import re
from collections.abc import Mapping
from typing import Final
from urllib.parse import quote

_REFERENCE: Final = re.compile(r"\$\$\{|\$\{(?:(?P<name>[A-Za-z_]\w*)(?::-(?P<default>[^{}]*))?\})?")
_CREDENTIALS: Final = re.compile(r"://[^@/]*@|[?&](?:user|password|sslpassword)=[^&]*")


def substitute(text: str, environment: Mapping[str, str]) -> str:
    """Runs on one value after the file is parsed, so a variable cannot change the file's structure."""
    credentials = [found.span() for found in _CREDENTIALS.finditer(text)]
    unset = []

    def value_of(found: re.Match[str]) -> str:
        if found[0] == "$${":
            return "${"
        if found["name"] is None:
            raise ValueError("has a malformed variable. Write ${NAME} or ${NAME:-default}, or $${ for a literal ${")
        value = environment.get(found["name"])
        if not value and found["default"] is not None:
            return found["default"]
        if value is None:
            unset.append(found["name"])
            return ""
        if any(start <= found.start() < end for start, end in credentials):
            return quote(value, safe="", errors="surrogateescape")  # so that a password needs no escaping
        return value

    result = _REFERENCE.sub(value_of, text)
    if unset:
        raise ValueError(f"{', '.join(unset)} is not set. Export it, or write ${{{unset[0]}:-default}}")
    return result
