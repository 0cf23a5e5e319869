"""From the console's text to commands."""

import re
from dataclasses import dataclass
from typing import Final

from pgweir.admin.console.bouncer_tables import BOUNCER_TABLES
from pgweir.admin.console.own_tables import OWN_TABLES
from pgweir.admin.console.table import Table
from pgweir.wire.errors import FEATURE_NOT_SUPPORTED, SYNTAX_ERROR, PgError, own_error

TABLES: Final = BOUNCER_TABLES | OWN_TABLES
ACTIONS: Final = {  # an argument in brackets may be left out
    "PAUSE": "[database]",
    "RESUME": "[database]",
    "DISABLE": "database",
    "ENABLE": "database",
    "RECONNECT": "[database]",
    "WAIT_CLOSE": "[database]",
    "KILL": "[database]",
    "KILL_CLIENT": "id",
    "RELOAD": "",
    "SHUTDOWN": "[WAIT_FOR_CLIENTS]",
}
HELP: Final = "\n".join(
    [
        f"SHOW {'|'.join(['HELP', *BOUNCER_TABLES])}",
        f"SHOW {'|'.join(OWN_TABLES)}",
        *(f"{verb} {argument}".strip() for verb, argument in ACTIONS.items()),
    ]
)
# Drivers send these by themselves.
TRANSACTION_WORDS: Final = {"BEGIN": "BEGIN", "START": "BEGIN", "COMMIT": "COMMIT", "ROLLBACK": "ROLLBACK"}
DRIVERS_SETTINGS: Final = (b"application_name", b"extra_float_digits", b"datestyle")

_TOKEN: Final = re.compile(
    rb"""\s++|--[^\r\n]*+|/\*.*?\*/|(?P<end>;|\Z)|(?P<word>(?!/\*)[^\s;"'=]++|=)"""
    rb"""|(?P<quoted>"(?:[^"]|"")*+"|'(?:[^']|'')*+')""",
    re.DOTALL,
)


@dataclass(frozen=True)
class Command:
    verb: str  # which is also its tag
    argument: bytes | None = None
    table: Table | None = None


def read_commands(text: bytes) -> list[Command]:
    """A database's name keeps its letter case, with or without quotes, as it does in PgBouncer."""
    commands, words, at = [], [], 0
    while token := _TOKEN.match(text, at):
        at = token.end()
        if quoted := token["quoted"]:
            words.append(quoted[1:-1].replace(quoted[:1] * 2, quoted[:1]))
        elif token["word"]:
            words.append(token["word"])
        elif token["end"] is not None and words:
            commands.append(_command(words))
            words = []
        if token["end"] == b"":
            return commands
    raise own_error(SYNTAX_ERROR, "a quote or a comment is not closed")


def _command(words: list[bytes]) -> Command:
    verb, *rest = words
    name, subject = verb.decode("latin-1").upper(), b" ".join(rest).decode("latin-1").upper()
    if name == "SHOW" and (subject in TABLES or subject == "HELP"):
        return Command(name, table=TABLES.get(subject))
    if name in ACTIONS:
        usage = ACTIONS[name]
        if len(rest) > bool(usage) or (usage.isalpha() and not rest):
            raise _misused(name)
        if rest and (
            (usage == "id" and not re.fullmatch("[0-9]{1,18}", subject)) or (usage.isupper() and subject != usage[1:-1])
        ):
            raise _misused(name)
        return Command(name, rest[0] if rest else None)
    if name in TRANSACTION_WORDS and not subject.startswith("TO "):
        return Command(TRANSACTION_WORDS[name])
    if name == "DEALLOCATE" and len(rest) == 1:
        return Command("DEALLOCATE ALL") if subject == "ALL" else Command(name, rest[0])
    if name == "SET":
        if not (rest and rest[0].lower() in DRIVERS_SETTINGS) and not re.fullmatch(
            "CLIENT_ENCODING (=|TO) UTF-?8", subject
        ):
            raise own_error(FEATURE_NOT_SUPPORTED, "the console cannot set that", "Change the file, and run RELOAD.")
        return Command(name)
    # Only its opening is quoted, since SQL that was meant for a database may hold a password.
    opening = b" ".join(words[: 2 if name == "SHOW" else 1]).decode(errors="replace")[:50]
    raise own_error(SYNTAX_ERROR, f"invalid command '{opening}', use SHOW HELP;")


def _misused(verb: str) -> PgError:
    return own_error(SYNTAX_ERROR, f"write it like this: {verb} {ACTIONS[verb]}".strip())
