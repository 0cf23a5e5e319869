"""Matching logins against the rules of pg_hba.conf and the maps of pg_ident.conf."""

import re
from collections.abc import Iterable, Iterator, Sequence

from pgweir.config.hba import Keyword, Name, Rule, UserMapping


def candidates(rules: Iterable[Rule], unix: bool, tls: bool, names: Sequence[bytes], user: bytes) -> Iterator[Rule]:
    """Yields, in order, the rules that match the connection type, the user and one of the database's `names`.

    The caller checks the address, since that may need a DNS look-up.
    """
    kinds = ("local",) if unix else ("host", "hostnogssenc", "hostssl" if tls else "hostnossl")
    for rule in rules:
        if rule.kind in kinds and _any_matches(rule.users, user):
            databases = [user if name is Keyword.SAME_USER else name for name in rule.databases]
            if any(_any_matches(databases, name) for name in names):
                yield rule


def host_name_matches(pattern: str, host_name: str) -> bool:
    return host_name.endswith(pattern) if pattern.startswith(".") else host_name == pattern


def ident_allows(mappings: Iterable[UserMapping], user_map: str, system_user: str, user: bytes) -> bool:
    """Whether the owner of a certificate or of a process may log in as `user`."""
    if not user_map:
        return system_user.encode(errors="surrogateescape") == user
    return any(_maps(each, system_user, user) for each in mappings if each.user_map == user_map)


def _maps(mapping: UserMapping, system_user: str, user: bytes) -> bool:
    if isinstance(mapping.system_user, str):
        return mapping.system_user == system_user and _matches(mapping.user, user)
    found = mapping.system_user.search(system_user)
    if found and isinstance(mapping.user, bytes) and b"\\1" in mapping.user:
        part = found[1]
        return part is not None and mapping.user.replace(b"\\1", part.encode(errors="surrogateescape"), 1) == user
    return found is not None and _matches(mapping.user, user)


def _any_matches(names: Iterable[Name], given: bytes) -> bool:
    return any(_matches(name, given) for name in names)


def _matches(name: Name, given: bytes) -> bool:
    if isinstance(name, re.Pattern):
        return name.search(given.decode(errors="surrogateescape")) is not None
    return name is Keyword.ALL or name == given
