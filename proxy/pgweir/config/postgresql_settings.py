"""PostgreSQL's own settings that people look for in a pooler."""

import re
from typing import Final

_OF_POSTGRESQL: Final = re.compile(
    r"(statement|lock|idle_in_transaction_session|idle_session|deadlock)_timeout|search_path|timezone|datestyle"
    r"|(maintenance_)?work_mem|default_transaction_\w+|synchronous_commit|client_(encoding|min_messages)|jit|role"
    r"|log_statement|log_min_duration_statement|enable_\w+",
    re.IGNORECASE,
)


def postgresql_hint(key: str) -> str:
    """What to say if `key` is the name of one of PostgreSQL's settings."""
    if not _OF_POSTGRESQL.fullmatch(key):
        return ""
    example = f"?options=-c%20{key.lower()}%3DVALUE"
    return f"is a setting of PostgreSQL. Put it in options in the database's URL, as in {example}"
