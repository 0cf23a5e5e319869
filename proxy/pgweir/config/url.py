"""Connection URLs, in libpq's syntax. No message here quotes a value, since any part may be a misplaced password."""

import re
from dataclasses import dataclass, field
from typing import Final
from urllib.parse import unquote_to_bytes

from pgweir.config.address import Address

EXAMPLE: Final = "postgresql://user:password@host:5432/database"
PARAMETERS: Final = "host port user password dbname connect_timeout application_name options sslmode".split()
CONNECT_TIMEOUT: Final = 10

_URL: Final = re.compile(
    r"(?i:postgres(?:ql)?(?:\+\w+)?)://"  # SQLAlchemy's URLs name a driver too
    r"(?:(?P<user>[^:@/]*)(?::(?P<password>[^@/]*))?@)?"
    r"(?P<place>[^/?]*)(?:/(?P<dbname>[^?]*))?(?:\?(?P<query>.*))?"
)
_PLACE: Final = re.compile(r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<host>[^:\[\]]*))(?::(?P<port>.*))?")
_HOST: Final = re.compile(r"/.*|[\w.:%-]+")
_BAD_ESCAPE: Final = re.compile(r"%(?![0-9A-Fa-f]{2})|%00|\x00")
_USERINFO: Final = re.compile(r"(:/+(?!user:password@)[^:@/\s]*:).*@|(password=)\S*", re.IGNORECASE)
_ENCODE_IT: Final = "In a password or a name, write @ as %40, / as %2F and % as %25"


@dataclass(frozen=True)
class ServerUrl:
    address: Address
    user: bytes
    password: bytes = field(repr=False)
    database: bytes
    connect_timeout: int
    parameters: tuple[tuple[bytes, bytes], ...]  # for the start-up packet


def redact(text: str) -> str:
    return _USERINFO.sub(lambda found: f"{found[1]}***@" if found[1] else f"{found[2]}***", text)


def read_url(text: str) -> ServerUrl:
    parts = _parts(text)
    host = parts.get("host", b"localhost").decode(errors="replace")
    if "," in host:
        raise ValueError("several hosts are not supported. Name one")
    if not _HOST.fullmatch(host):
        raise ValueError(f"the host is not a name, an IP address or a socket directory. Write {EXAMPLE}")
    if parts.get("sslmode", b"disable").lower() != b"disable":
        raise ValueError('URL parameter "sslmode" can only be "disable", as TLS is not supported. Remove it')
    port = _number(parts, "port", 5432)
    if not 0 < port < 65536:
        raise ValueError("the port is out of range. Use 1 to 65535")
    for name in ("user", "password"):
        if name not in parts:
            raise ValueError(f"the URL has no {name}, and clients need one to log in to pgweir. Write {EXAMPLE}")
    return ServerUrl(
        address=Address(host, port),
        user=parts["user"],
        password=parts["password"],
        database=parts.get("dbname", parts["user"]),
        connect_timeout=_number(parts, "connect_timeout", CONNECT_TIMEOUT),
        parameters=tuple((name.encode(), parts[name]) for name in ("application_name", "options") if name in parts),
    )


def _parts(text: str) -> dict[str, bytes]:
    url = _URL.fullmatch(text)
    if not url:
        raise ValueError(f"not a PostgreSQL URL. Write {EXAMPLE}")
    if "@" in url["place"] + (url["dbname"] or "") or (url["user"] is None and "@" in text and "user=" not in text):
        raise ValueError(f"the URL has an @ out of place. {_ENCODE_IT}")
    if _BAD_ESCAPE.search(text):
        raise ValueError(f"the URL has an invalid percent-escape. {_ENCODE_IT}")
    if "," in url["place"]:
        raise ValueError("several hosts are not supported. Name one")
    place = _PLACE.fullmatch(url["place"])
    if not place:
        raise ValueError("the host is malformed. Put an IPv6 address in brackets, like [::1]:5432")
    parts = {name: url[name] for name in ("user", "password", "dbname")}
    parts |= {"host": place["ipv6"] or place["host"], "port": place["port"]}
    for pair in filter(None, (url["query"] or "").split("&")):
        name, equals, value = pair.partition("=")
        if not equals:
            raise ValueError("a URL parameter has no value. Write name=value, and & as %26 inside a value")
        if name not in PARAMETERS:
            raise ValueError(f'URL parameter "{name}" is not supported. Remove it; these are: {", ".join(PARAMETERS)}')
        parts[name] = value
    return {name: unquote_to_bytes(value.encode(errors="surrogateescape")) for name, value in parts.items() if value}


def _number(parts: dict[str, bytes], name: str, default: int) -> int:
    digits = parts.get(name, b"%d" % default)
    if not digits.isdigit() or len(digits) > 9:
        raise ValueError(f"the URL's {name} is not a whole number. Write {EXAMPLE}?connect_timeout=10")
    return int(digits)
