"""Reads a user list as PgBouncer does: as bytes, and only up to the first entry that it cannot parse."""

import codecs
import logging
import re
from pathlib import Path
from typing import Final

from pgweir.config.document import ConfigError
from pgweir.config.secrets import MAX_PASSWORD, Password, Secret, read_secret
from pgweir.config.text_file import MAX_BYTES, read_bytes
from pgweir.config.user_list import UserList
from pgweir.config.values import MAX_NAME

log: Final = logging.getLogger("pgweir")

LONGEST_NAME: Final = 127
_SKIPPED: Final = re.compile(rb"(?:\s++|[;#][^\n]*+)*+")  # PgBouncer stops at a #, but pgweir's format has it
_ENTRY: Final = re.compile(rb'"((?:[^"]|"")*+)"[^"]*+"((?:[^"]|"")*+)"[^\n]*+')
_HASH: Final = re.compile(rb"md5[0-9a-f]{32}|SCRAM-SHA-256\$.*\$[^:]{44}:[^:]{44}", re.DOTALL)

_ever_read: Final[set[Path]] = set()


def read_bouncer_user_list(path: Path) -> UserList:
    """A file that has never been readable counts as empty. Later that is an error, which leaves its users in force."""
    try:
        content = read_bytes(path, MAX_BYTES)
    except ConfigError as error:
        if path in _ever_read:
            raise
        log.warning("%s. It counts as empty, as in PgBouncer", error.problems[0])
        return {}
    _ever_read.add(path)
    users, broken_line = parse_bouncer_user_list(content)
    if broken_line:
        problem = 'not "name" "secret" or a comment, or too long. As in PgBouncer, no user is read from here on'
        log.warning("%s:%d: %s", path, broken_line, problem)
    return users


def parse_bouncer_user_list(content: bytes) -> tuple[UserList, int]:
    """The users, and the number of the line at which reading had to stop, or 0."""
    users: UserList = {}
    content, at = content.partition(b"\0")[0].removeprefix(codecs.BOM_UTF8), 0
    while (skipped := _SKIPPED.match(content, at)) and (at := skipped.end()) < len(content):
        entry = _ENTRY.match(content, at)
        if entry is None or len(entry[1]) > LONGEST_NAME or len(entry[2]) > MAX_PASSWORD:
            return users, content.count(b"\n", 0, at) + 1
        name, secret = (part.replace(b'""', b'"') for part in entry.groups())
        if name:
            users[name[:MAX_NAME]] = _secret(name, secret)
        at = entry.end()
    return users, 0


def _secret(user: bytes, text: bytes) -> Secret | None:
    """Whatever does not have the exact form of a hash is a plain password."""
    if not _HASH.fullmatch(text):
        if text.startswith(b"SCRAM-SHA-256$"):
            log.warning("user %r: the SCRAM secret is incomplete, so its text is the password, as in PgBouncer", user)
        return Password(text) if text else None
    try:
        return read_secret(text)
    except ValueError as error:
        log.warning("user %r cannot log in with a password: %s", user, error)
        return None
