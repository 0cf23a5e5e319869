"""The forms in which a user's password may be stored, as PostgreSQL writes them."""

import base64
import binascii
import re
from dataclasses import dataclass, field
from typing import Final

MAX_PASSWORD: Final = 65_535  # bytes; what PostgreSQL accepts at login, and a little more
MAX_ITERATIONS: Final = 10_000_000  # more would tie up a thread for many seconds
_MD5: Final = re.compile(rb"md5[0-9a-f]{32}")
_SCRAM: Final = re.compile(rb"SCRAM-SHA-256\$([0-9]{1,8}):([^$:]+)\$([^$:]+):([^$:]+)")


@dataclass(frozen=True)
class Password:
    """A plain-text password."""

    text: bytes = field(repr=False)


@dataclass(frozen=True)
class Md5Secret:
    """An MD5 password hash, as in pg_authid."""

    digest: bytes = field(repr=False)  # of the password and the user's name, in hexadecimal


@dataclass(frozen=True)
class ScramSecret:
    """A SCRAM-SHA-256 verifier, as in pg_authid."""

    salt: bytes = field(repr=False)
    iterations: int
    stored_key: bytes = field(repr=False)
    server_key: bytes = field(repr=False)


Secret = Password | Md5Secret | ScramSecret


def read_password(text: bytes) -> Password:
    if not text or b"\0" in text or len(text) > MAX_PASSWORD:
        raise ValueError(f"the password is empty, holds a zero byte, or is longer than {MAX_PASSWORD} bytes")
    return Password(text)


def read_secret(text: bytes) -> Secret:
    """Parse a stored secret. A damaged hash is refused: as a plain password, it would admit anyone who has seen it."""
    if _MD5.fullmatch(text.lower()):
        return Md5Secret(text[3:].lower())
    if not text.upper().startswith(b"SCRAM-SHA-256$"):
        return read_password(text)
    found = _SCRAM.fullmatch(text)
    try:
        parts = [base64.b64decode(part, validate=True) for part in found.groups()[1:]] if found else []
    except binascii.Error:
        parts = []
    if not found or [len(key) for key in parts[1:]] != [32, 32] or not 0 < int(found[1]) <= MAX_ITERATIONS:
        raise ValueError("the SCRAM secret is damaged. Copy all of it from pg_authid.rolpassword")
    return ScramSecret(parts[0], int(found[1]), parts[1], parts[2])


def only_line(text: str) -> bytes:
    """Extract the password from the text of a password file or the output of a password command."""
    lines = [line for line in re.split(r"[\r\n]", text) if line.strip()]
    if len(lines) != 1:
        raise ValueError(f"there are {len(lines)} lines of text. There must be one, with the password alone")
    if lines[0] != lines[0].strip():
        raise ValueError(
            "the line begins or ends with a space, which may or may not be part of the password. Remove it"
        )
    return lines[0].encode()
