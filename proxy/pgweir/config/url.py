"""Connection URLs, in libpq's syntax. No message here quotes a value, since any part may be a misplaced password."""

import os
import re
from dataclasses import dataclass, field, replace
from typing import Final, Literal
from urllib.parse import unquote_to_bytes

from pgweir.config.address import Address, read_host
from pgweir.config.postgresql_settings import postgresql_hint

EXAMPLE: Final = "postgresql://user:password@host:5432/database"
PARAMETERS: Final = """host port user password dbname connect_timeout application_name options ssl sslmode sslrootcert
    sslcrl sslcert sslkey sslpassword sslsni sslnegotiation channel_binding ssl_min_protocol_version
    ssl_max_protocol_version ssl_ciphers target_session_attrs""".split()
SSL_MODES: Final = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")
TLS_VERSIONS: Final = ("tlsv1.2", "tlsv1.3")
SYSTEM_ROOTS: Final = "system"
CONNECT_TIMEOUT: Final = 10
MAX_HOSTS: Final = 32

_URL: Final = re.compile(
    r"(?i:postgres(?:ql)?(?:\+\w+)?)://"  # SQLAlchemy's URLs name a driver too
    r"(?:(?P<user>[^:@/]*)(?::(?P<password>[^@/]*))?@)?"
    r"(?P<place>[^/?]*)(?:/(?P<dbname>[^?]*))?(?:\?(?P<query>.*))?"
)
_HOST_PORT: Final = re.compile(r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<host>[^:\[\]]*))(?::(?P<port>.*))?")
_BAD_ESCAPE: Final = re.compile(r"%(?![0-9A-Fa-f]{2})|%00|\x00")
_USERINFO: Final = re.compile(r"(:/+(?!user:password@)[^:@/\s]*:).*@|(password=)\S*", re.IGNORECASE)
_TLS_FILES: Final = ("rootcert", "crl", "cert", "key")
_ENCODE_IT: Final = "In a password or a name, write @ as %40, / as %2F and % as %25"


@dataclass(frozen=True)
class TlsOptions:
    """The TLS parameters of a URL. A file that is not named is looked for under libpq's default name."""

    mode: str
    channel_binding: str
    direct: bool
    sni: bool
    root: str
    crl: str
    certificate: str
    key: str
    key_password: bytes = field(repr=False)
    min_version: str
    max_version: str
    ciphers: str

    @property
    def required(self) -> bool:
        return self.mode not in ("disable", "allow", "prefer")


@dataclass(frozen=True)
class ServerUrl:
    """A parsed connection URL. The user, the password and the database are empty if the URL leaves them out."""

    addresses: tuple[Address, ...]
    user: bytes
    password: bytes = field(repr=False)
    database: bytes
    connect_timeout: float
    parameters: tuple[tuple[bytes, bytes], ...]  # for the start-up packet
    tls: TlsOptions
    wanted_role: Literal["", "any", "primary"]  # target_session_attrs

    @property
    def address(self) -> Address:
        return self.addresses[0]

    @property
    def is_multi_host(self) -> bool:
        return len(self.addresses) > 1

    @property
    def servers(self) -> frozenset[Address]:
        return frozenset(address.server for address in self.addresses)

    @property
    def host_list(self) -> str:
        return ",".join(map(str, self.addresses))

    def at(self, address: Address) -> "ServerUrl":
        """This URL with `address` as its only host."""
        tls = replace(self.tls, mode="disable") if address.is_unix else self.tls  # as libpq does
        return replace(self, addresses=(address,), tls=tls)


def redact(text: str) -> str:
    return _USERINFO.sub(lambda found: f"{found[1]}***@" if found[1] else f"{found[2]}***", text)


def read_url(text: str) -> ServerUrl:
    parts = _parts(text)
    addresses = _addresses(parts)
    if "password" in parts and "user" not in parts:
        raise ValueError(f"the URL has a password but no user. Write {EXAMPLE}")
    return ServerUrl(
        addresses=addresses,
        user=parts.get("user", b""),
        password=parts.get("password", b""),
        database=parts.get("dbname", b""),
        connect_timeout=_number("connect_timeout", parts.get("connect_timeout"), CONNECT_TIMEOUT, r"(\.[0-9]*)?"),
        parameters=tuple((name.encode(), parts[name]) for name in ("application_name", "options") if name in parts),
        tls=_tls_options(parts, all(address.is_unix for address in addresses)),
        wanted_role=_wanted_role(parts.get("target_session_attrs", b"").lower()),
    )


def _addresses(parts: dict[str, bytes]) -> tuple[Address, ...]:
    hosts, ports = (parts.get(name, b"").split(b",") for name in ("host", "port"))
    if len(hosts) > MAX_HOSTS:
        raise ValueError(f"the URL has too many hosts. Name {MAX_HOSTS} at most")
    if len(ports) not in (1, len(hosts)):
        raise ValueError("the URL's ports do not match its hosts. Give one port, or one for each host")
    if len(hosts) > 1 and not all(host.strip() for host in hosts):
        raise ValueError("the URL's list of hosts has a gap. Remove the comma")
    addresses = []
    for host, digits in zip(hosts, ports * len(hosts), strict=False):
        if not 0 < (port := int(_number("port", digits, 5432))) < 65536:
            raise ValueError("the port is out of range. Use 1 to 65535")
        addresses.append(Address(read_host(host.strip().decode(errors="replace") or "localhost"), port))
    if len({address.server for address in addresses}) < len(addresses):
        raise ValueError("the URL names one server twice. Name each once")
    return tuple(addresses)


def _wanted_role(word: bytes) -> Literal["", "any", "primary"]:
    if word in (b"read-write", b"primary"):
        return "primary"
    if word not in (b"", b"any"):
        raise ValueError("target_session_attrs may be read-write, primary or any. For standbys, set standby_only")
    return "any" if word else ""


def _tls_options(parts: dict[str, bytes], unix: bool) -> TlsOptions:
    def choice(name: str, default: str, choices: tuple[str, ...]) -> str:
        word = parts.get(name, default.encode()).decode(errors="replace").lower()
        if word not in choices:
            raise ValueError(f'URL parameter "{name}" has an unknown value. Write one of: {", ".join(choices)}')
        return word

    root, revoked, certificate, key = (os.fsdecode(parts.get(f"ssl{name}", b"")) for name in _TLS_FILES)
    # JDBC writes ssl=true, and SQLAlchemy's asyncpg dialect writes the mode there.
    ssl_value = choice("ssl", "verify-full" if root == SYSTEM_ROOTS else "prefer", ("true", *SSL_MODES))
    options = TlsOptions(
        mode=choice("sslmode", "require" if ssl_value == "true" else ssl_value, SSL_MODES),
        channel_binding=choice("channel_binding", "prefer", ("disable", "prefer", "require")),
        direct=choice("sslnegotiation", "postgres", ("postgres", "direct")) == "direct",
        sni=choice("sslsni", "1", ("0", "1")) == "1",
        root=root,
        crl=revoked,
        certificate=certificate,
        key=key,
        key_password=parts.get("sslpassword", b""),
        min_version=choice("ssl_min_protocol_version", TLS_VERSIONS[0], TLS_VERSIONS),
        max_version=choice("ssl_max_protocol_version", TLS_VERSIONS[-1], TLS_VERSIONS),
        ciphers=parts.get("ssl_ciphers", b"").decode(errors="replace"),
    )
    if options.min_version > options.max_version:
        raise ValueError("ssl_min_protocol_version is above ssl_max_protocol_version. Remove one of the two")
    if "ssl" in parts and ssl_value not in ("disable", "allow", "prefer") and not options.required:
        raise ValueError('URL parameters "ssl" and "sslmode" disagree. Remove "ssl"')
    if root == SYSTEM_ROOTS and options.mode != "verify-full":
        raise ValueError("sslrootcert=system trusts anyone's certificate unless the name is checked. Use verify-full")
    if options.direct and not options.required:
        raise ValueError("sslnegotiation=direct needs TLS. Add sslmode=require, or a stricter one")
    if options.channel_binding == "require" and (unix or options.mode == "disable"):
        raise ValueError("channel_binding=require needs TLS. Connect over TCP, and remove sslmode=disable")
    return replace(options, mode="disable") if unix else options  # as libpq does


def _parts(text: str) -> dict[str, bytes]:
    url = _URL.fullmatch(text)
    if not url:
        raise ValueError(f"not a PostgreSQL URL. Write {EXAMPLE}")
    if "@" in url["place"] + (url["dbname"] or "") or (url["user"] is None and _has_stray_at(url["query"] or "")):
        raise ValueError(f"the URL has an @ out of place. {_ENCODE_IT}")
    if _BAD_ESCAPE.search(text):
        raise ValueError(f"the URL has an invalid percent-escape. {_ENCODE_IT}")
    hosts, ports = zip(*map(split_host_port, url["place"].split(",")), strict=True)
    parts = {name: url[name] for name in ("user", "password", "dbname")}
    parts |= {"host": ",".join(hosts), "port": ",".join(ports)}
    for pair in filter(None, (url["query"] or "").split("&")):
        name, equals, value = pair.partition("=")
        if not equals:
            raise ValueError("a URL parameter has no value. Write name=value, and & as %26 inside a value")
        if hint := postgresql_hint(name):
            raise ValueError(f'URL parameter "{name}" {hint}')
        if name not in PARAMETERS:
            raise ValueError(f'URL parameter "{name}" is not supported. Remove it; these are: {", ".join(PARAMETERS)}')
        parts[name] = value
    return {name: unquote_to_bytes(value.encode(errors="surrogateescape")) for name, value in parts.items() if value}


def split_host_port(text: str) -> tuple[str, str]:
    """The port is empty if `text` has none."""
    found = _HOST_PORT.fullmatch(text.strip())
    if not found:
        raise ValueError("the host is malformed. Put an IPv6 address in brackets, like [::1]:5432")
    return found["ipv6"] or found["host"], found["port"] or ""


def _has_stray_at(query: str) -> bool:
    """A password with a / or a ? in it moves the @ into the query."""
    return any("@" in pair and pair.partition("=")[0] not in PARAMETERS for pair in query.split("&"))


def _number(name: str, digits: bytes | None, default: int, fraction: str = "") -> float:
    if digits and not re.fullmatch(b"[0-9]{1,9}" + fraction.encode(), digits):
        raise ValueError(f"the URL's {name} is not a whole number. Write {EXAMPLE}?connect_timeout=10")
    return float(digits or default)
