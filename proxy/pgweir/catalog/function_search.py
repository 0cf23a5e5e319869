"""Searches function sources on the server. A range whose fingerprint is unchanged is not searched again."""

import re
from typing import Final

from pgweir.catalog import queries
from pgweir.catalog.function_body import Function
from pgweir.catalog.queries import PAUSE, Queries, Range
from pgweir.sql.effects_parser import OPENING_WORDS
from pgweir.sql.literals import TIME_WORDS
from pgweir.sql.prefilter import KeywordFilter
from pgweir.sql.stock_functions import BUILT_IN
from pgweir.sql.stored import MAX_NAME

MAX_SEARCHED_NAMES: Final = 300  # with more, the server's regular expression is slower than sending every source
STEM: Final = 8  # characters of a built-in function's name; the time of a match grows with the pattern's length
_PLAIN_NAME: Final = re.compile(rb"[a-z_][a-z0-9_]{0,%d}" % (MAX_NAME - 5))
_ESCAPED_NAME: Final = b'u&"'  # a Unicode-escaped identifier can spell any name
# Patterns that match every source in which `EffectParser` can find effects. DECLARE matters only WITH HOLD.
_OWN_EFFECTS: Final = [
    b"|".join(sorted({name[:STEM] for name in BUILT_IN} | {b"set_conf", b"pg_setti", b"execute", _ESCAPED_NAME}))
    + rb"|(temp|temporary|hold)\M|'[^']*(%b)\M" % TIME_WORDS,
    rb"(^|;|\*/|--[^\n\r]*|begin|then|else|loop)\s*(%b)\M"
    % b"|".join(sorted(OPENING_WORDS - {b"declare"} | {b"create", b"alter"})),
]

Key = tuple[Range, bytes]  # a range, and the fingerprint of its functions


class FunctionSearch:
    """The source searches of one reading of the catalog. It reuses the results of the `last` reading."""

    def __init__(self, last: "FunctionSearch | None", version: int) -> None:
        self._last = last
        self._version = version
        self._own: dict[Key, list[Function]] = {}
        self._mentioning: dict[Key, dict[int, Function]] = {}  # by their first OID
        self._searched: set[bytes] = set()  # the names that `_mentioning` was searched for
        self._sources: dict[bytes, bytes] = {}  # interned, since many schemas may have the same source

    def with_own_effects(self, key: Key, stock_oids: list[int], suspects: frozenset[bytes]) -> Queries[list[Function]]:
        """The functions that may have effects of their own. `keep` narrows the list for the next reading."""
        if self._last is not None and key in self._last._own:
            return self._last._own[key]
        rows = yield queries.functions(key[0], self._version, _OWN_EFFECTS, stock_oids, suspects)
        return [Function.of_row(row) for row in rows]

    def keep(self, key: Key, functions: list[Function]) -> None:
        self._own[key] = [self._shared(each) for each in functions]

    def mentioning(self, keys: list[Key], names: set[bytes]) -> Queries[list[Function]]:
        """The functions whose source may have one of these names in it."""
        last, keyword_filter, found = self._last, KeywordFilter(frozenset(), frozenset(), False), []
        for name in names:
            keyword_filter.add(name)
            yield PAUSE
        fresh = names - self._searched
        missing = fresh if last is None else fresh - last._searched
        patterns = {True: _patterns(missing), False: _patterns(fresh)}
        for key in keys:
            earlier = None if last is None else last._mentioning.get(key)
            kept = self._mentioning.setdefault(key, {})
            candidates = {**(earlier or {}), **kept}
            if missing if earlier is not None else fresh:
                rows = yield queries.functions(key[0], self._version, patterns[earlier is not None], None, ())
                for row in rows:
                    if _catches(keyword_filter, row[5] or b""):
                        function = self._shared(Function.of_row(row))
                        candidates[function.oids[0]] = function
                    yield PAUSE
            for oid, function in candidates.items():
                if _catches(keyword_filter, function.source):
                    kept[oid] = function
                    found.append(function)
                yield PAUSE
        self._searched |= names
        return found

    def finish(self) -> None:
        self._last = None
        self._sources = {}

    def _shared(self, function: Function) -> Function:
        return function._replace(source=self._sources.setdefault(function.source, function.source))


def _catches(keyword_filter: KeywordFilter, source: bytes) -> bool:
    return keyword_filter.matches(source + b"\0", 0, len(source) + 1)


def _patterns(names: set[bytes]) -> list[bytes]:
    """Patterns for the names. Empty, which selects every source, if there are too many names or an unusual one."""
    if len(names) > MAX_SEARCHED_NAMES or not all(_PLAIN_NAME.fullmatch(name.lower()) for name in names):
        return []
    return [rb"(^|[^a-z_])(%b)($|[^a-z0-9_])|%b" % (b"|".join(sorted(names)), _ESCAPED_NAME)]
