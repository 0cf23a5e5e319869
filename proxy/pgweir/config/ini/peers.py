"""Translates peer_id and the lines of [peers] into settings."""

from pgweir.config.address import DEFAULT_PORT
from pgweir.config.document import ConfigProblem
from pgweir.config.ini.main_section import MainSection
from pgweir.config.ini.syntax import Entry, read_pairs, unquoted


def put_peers(main: MainSection, entries: dict[str, Entry]) -> None:
    """As in PgBouncer, a process skips its own line, and has no peers without a peer_id."""
    own = main.read("peer_id", _peer_id)
    for name, entry in entries.items():
        try:
            number, settings = _peer_id(name), _peer(entry, main.text("default_pool_size"))
        except ValueError as error:
            main.document.problems.append(ConfigProblem(entry.origin, name, str(error)))
            continue
        if not own:
            main.document.remarks.append(ConfigProblem(entry.origin, name, "is not used, since there is no peer_id"))
        for key, value in settings.items() if own and number != own else ():
            main.put(("peers", str(number), key), value, name, entry.origin)


def _peer_id(text: str) -> int:
    if not text.isdecimal() or len(text) > 5:
        raise ValueError("is not a peer's number. Write it like 1")
    return int(text)


def _peer(entry: Entry, default_size: str) -> dict[str, str]:
    pairs = read_pairs(unquoted(entry.text).strip(), ["host", "port", "pool_size"])
    host, port, size = pairs.get("host"), pairs.get("port", DEFAULT_PORT), pairs.get("pool_size", default_size)
    if not host:
        raise ValueError("has no host. Add host=")
    address = f"{host}/.s.PGSQL.{port}" if host[0] in "/@" else f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    return {"address": address} | ({} if size in ("0", "-1") else {"pool_size": size})
