"""Which application a client belongs to, by the `applications` section or by its name, and which are paused."""

import fnmatch
import re
from collections.abc import Callable, Hashable, Iterable
from functools import lru_cache
from typing import Final

from pgweir.config.model import Config
from pgweir.config.sections import ApplicationSettings
from pgweir.config.values import MAX_NAME, as_name
from pgweir.pool.application import Quota

NO_NAME: Final = b"(no name)"
UNLISTED: Final = b" (unlisted)"
_NUMBERED_WORD: Final = re.compile(rb"(?<![a-z\d])(?:\d|[a-z]++\d[a-z]*+\d)", re.IGNORECASE)
_LEADING_LETTERS: Final = re.compile(rb"(?![a-f]*\d)[a-z]*|", re.IGNORECASE)  # none of a hexadecimal number
_NO_WILDCARDS: Final = bytes.maketrans(b"*?", b"__")
_SEPARATORS: Final = bytes(byte for byte in range(128) if not chr(byte).isalnum())

QuotaFactory = Callable[[Hashable, int, str], Quota]  # takes a key that is the same in every worker


@lru_cache(maxsize=1024)
def stem_of(name: bytes) -> bytes:
    """A name without its process id, host or other number: worker-12 and worker-3f9a are both worker."""
    # An operator must be able to type the result, and it must not be a pattern for other applications.
    name = name[:MAX_NAME].decode(errors="ignore").encode().translate(_NO_WILDCARDS)
    number = _NUMBERED_WORD.search(name)
    if number is None:
        return name or NO_NAME
    letters = _LEADING_LETTERS.match(name, number.start())
    return name[: number.start()].rstrip(_SEPARATORS) or (letters and letters[0]) or NO_NAME


def _unlisted(stem: bytes) -> bytes:
    return stem[: MAX_NAME - len(UNLISTED)].decode(errors="ignore").encode() + UNLISTED


def matches(patterns: Iterable[bytes], name: bytes) -> bool:
    """Only * and ? are special, since names often have brackets."""
    return any(fnmatch.fnmatchcase(name, pattern.replace(b"[", b"[[]")) for pattern in patterns)


class Entry:
    """One entry of `applications`."""

    def __init__(self, name: str, settings: ApplicationSettings) -> None:
        self.name = as_name(name)
        self.settings = settings
        self._names = [as_name(each) for each in settings.application_name]
        self._users = {as_name(each) for each in settings.user}
        self._databases = {as_name(each) for each in settings.database}

    def applies_to(self, database: bytes, user: bytes | None) -> bool:
        """A user of None stands for any."""
        of_user = user is None or not self._users or user in self._users
        return of_user and (not self._databases or database in self._databases)

    def has_name(self, name: bytes) -> bool:
        if self._names or self._users:
            return not self._names or matches(self._names, name)
        return self.name in (stem_of(name), _unlisted(stem_of(name))) or matches([self.name], name)


class Quotas:
    """Quotas by key. One outlasts a reload that keeps its key, and with it the count of what its clients hold."""

    def __init__(self, make: QuotaFactory) -> None:
        self.make = make
        self._quotas: dict[Hashable, Quota] = {}
        self._former: dict[Hashable, Quota] = {}

    def of(self, key: Hashable, limit: int, obstacle: str) -> Quota:
        quota = self._quotas.get(key) or self._former.pop(key, None) or self.make(key, limit, obstacle)
        if quota.limit != limit:
            quota.obstacle = obstacle
            quota.set_limit(limit)
        self._quotas[key] = quota
        return quota

    def begin_reload(self) -> None:
        self._former, self._quotas = self._former | self._quotas, {}

    def end_reload(self) -> None:
        """Close those that no client has come under since `begin_reload`."""
        while self._former:
            self._former.popitem()[1].close()


class ApplicationRules:
    """One process's entries, paused applications, and the quotas that span its pools."""

    def __init__(self, make_quota: QuotaFactory) -> None:
        self.entries: list[Entry] = []
        self.paused: frozenset[bytes] = frozenset()
        self.quotas = Quotas(make_quota)

    def configure(self, config: Config) -> None:
        self.entries = [Entry(name, settings) for name, settings in config.applications.items()]
        self.quotas.begin_reload()

    def entry_for(self, database: bytes, user: bytes, name: bytes) -> Entry | None:
        return next((each for each in self.entries if each.applies_to(database, user) and each.has_name(name)), None)

    def label_of_unlisted(self, name: bytes) -> bytes:
        """For a client that matches no entry. It differs from every entry's, or a command would miss the client."""
        stem = stem_of(name)
        return _unlisted(stem) if any(each.name == stem for each in self.entries) else stem


def is_named(wanted: Iterable[bytes], label: bytes, name: bytes) -> bool:
    """Whether an operator's words stand for a client of the application `label`, which logged in as `name`."""
    return any(each == label or matches([each], name) for each in wanted)
