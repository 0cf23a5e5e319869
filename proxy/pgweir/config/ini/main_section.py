"""Access to the values of the [pgbouncer] section."""

import difflib
import os
from collections.abc import Callable, Collection
from typing import Any, Final, TypeVar

from pgweir.config.document import ConfigProblem, Document, KeyPath, Origin
from pgweir.config.ini.keys import KEYS, OLD_SPELLINGS, Support
from pgweir.config.ini.syntax import Entry, unquoted
from pgweir.config.values import read_duration

T = TypeVar("T")

_PROTOCOLS: Final = {"tlsv1.0": [], "tlsv1.1": [], "tlsv1.2": ["tlsv1.2"], "tlsv1.3": ["tlsv1.3"]}
_PROTOCOLS.update(dict.fromkeys(["all", "secure", "default", "legacy"], ["tlsv1.2", "tlsv1.3"]))  # noqa: RUF024


class MainSection:
    """The [pgbouncer] section, and the Document that the whole ini file is translated into."""

    def __init__(self, entries: dict[str, Entry], file_origin: Origin) -> None:
        self.document = Document(origins={(): file_origin})
        self._entries = {OLD_SPELLINGS.get(key, key): entry for key, entry in entries.items()}
        self._file_origin = file_origin
        for key in self._entries:
            self._check(key)

    def origin(self, key: str) -> Origin:
        return self._entries[key].origin if key in self._entries else self._file_origin

    def text(self, key: str) -> str:
        return unquoted(self._entries[key].text) if key in self._entries else KEYS[key].default

    def path(self, key: str) -> str:
        """The value as an absolute path. A relative one starts from the working directory, as in PgBouncer."""
        return self.text(key) and os.path.abspath(self.text(key))

    def read(self, key: str, reader: Callable[[str], T]) -> T:
        """Parse a value with `reader`. A bad one is reported, and the default is returned instead."""
        try:
            return reader(self.text(key))
        except ValueError as error:
            self.refuse(key, str(error))
            return reader(KEYS[key].default)

    def choice(self, key: str, choices: Collection[str]) -> str:
        def read(text: str) -> str:
            if text.lower() not in choices:
                raise ValueError(f"not one of the choices. Write one of: {', '.join(choices)}")
            return text.lower()

        return self.read(key, read)

    def protocols(self, key: str) -> list[str]:
        def read(text: str) -> list[str]:
            names = text.lower().replace(",", " ").replace(":", " ").split()
            if not set(names) <= _PROTOCOLS.keys() or not any(_PROTOCOLS[name] for name in names):
                raise ValueError("names no version that pgweir has. Write secure, tlsv1.2 or tlsv1.3")
            return sorted({version for name in names for version in _PROTOCOLS[name]})

        return self.read(key, read)

    def ciphers(self, key: str) -> str:
        text = self.text(key)
        if text.lower() in ("default", "secure", "fast", "normal"):
            return ""
        return "ALL" if text.lower() == "all" else text

    def refuse(self, key: str, problem: str) -> None:
        self.document.problems.append(ConfigProblem(self.origin(key), key, problem))

    def put(self, path: KeyPath, value: object, key: str, origin: Origin | None = None) -> None:
        """Store a setting in the document. Error messages about it will name the ini key `key`."""
        section: Any = self.document.data
        for name in path[:-1]:
            section = section.setdefault(name, {})
        section[path[-1]] = value
        self.document.origins[path] = origin or self.origin(key)
        self.document.source_keys[path] = key

    def _check(self, key: str) -> None:
        if key not in KEYS:
            close = difflib.get_close_matches(key[:100], KEYS, n=1)
            self.refuse(key, f"unknown key. Write {close[0]}" if close else "unknown key. Remove it")
        elif self.text(key) not in (KEYS[key].default, "<empty>") and KEYS[key].support is Support.REFUSED:
            self.refuse(key, f"is refused: {KEYS[key].note}. Remove it")
        elif KEYS[key].support is Support.NO_EFFECT:
            self.document.remarks.append(ConfigProblem(self.origin(key), key, f"has no effect: {KEYS[key].note}"))


def wait_limit(text: str) -> float:
    """Convert query_wait_timeout to pool_timeout. No limit is 0 in PgBouncer and -1 in pgweir."""
    return read_duration(text) or -1
