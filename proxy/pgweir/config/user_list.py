"""Parses PgBouncer's auth_file (userlist.txt): a quoted name and a quoted secret on each line."""

import logging
import re
from pathlib import Path
from typing import Final

from pgweir.config.document import ConfigError, ConfigProblem, Origin
from pgweir.config.secrets import Secret, read_secret
from pgweir.config.text_file import lines_of, read_text
from pgweir.config.values import MAX_PROBLEMS, as_name

_ENTRY: Final = re.compile(r'"((?:[^"]|"")*+)"\s*+"((?:[^"]|"")*+)"(?:\s.*)?', re.DOTALL)  # the rest is ignored

UserList = dict[bytes, Secret | None]  # None: the user has no password


def read_user_list(path: Path) -> UserList:
    return parse_user_list(read_text(path), str(path))


def parse_user_list(text: str, source: str) -> UserList:
    users: UserList = {}
    problems: list[ConfigProblem] = []
    for number, line in enumerate(map(str.strip, lines_of(text)), 1):
        if not line or line.startswith((";", "#")):
            continue
        try:
            name, secret = _read_entry(line)
            if users.get(name, secret) != secret:
                logging.getLogger("pgweir").warning(
                    "%s:%d: this user is listed earlier too. This line holds", source, number
                )
            users[name] = secret
        except ValueError as error:
            problems.append(ConfigProblem(Origin(source, number), "", str(error)))
            if len(problems) == MAX_PROBLEMS:
                break
    if problems:
        raise ConfigError(problems)
    return users


def _read_entry(line: str) -> tuple[bytes, Secret | None]:
    found = _ENTRY.fullmatch(line)
    if not found or not found[1]:
        raise ValueError('not a user and a secret. Write "name" "secret" in straight double quotes, and "" for a quote')
    name, secret = (part.replace('""', '"') for part in found.groups())
    return as_name(name), read_secret(secret.encode()) if secret else None
