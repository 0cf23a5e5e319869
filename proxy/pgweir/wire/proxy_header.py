"""The header by which a load balancer names the real client: the PROXY protocol, versions 1 and 2."""

import re
import struct
from ipaddress import IPv4Address, IPv6Address
from typing import Final

from pgweir.wire.framing import ProtocolError

V1_START: Final = b"PROXY "
V2_START: Final = b"\r\n\r\n\0\r\nQUIT\n"
V1_MAX_SIZE: Final = 107
V2_FIXED_SIZE: Final = 16
V2_MAX_SIZE: Final = 4096  # the rest is extensions, which are skipped
_V1: Final = re.compile(rb"PROXY (?:UNKNOWN[^\r\n]*|TCP([46]) ([\da-fA-F.:]+) [\da-fA-F.:]+ (\d{1,5}) \d{1,5})\r\n")
_LOCAL, _PROXY = 0x20, 0x21  # version 2, and a command
_ADDRESSES: Final = {0x11: struct.Struct("!4s4xH2x"), 0x21: struct.Struct("!16s16xH2x")}  # TCP over IPv4 and IPv6
_MALFORMED: Final = "the PROXY header is malformed"


def missing_bytes(start: bytes) -> int:
    """The most bytes that the header which begins with `start` may lack. Version 1 ends at its newline."""
    if not start:
        return 1
    if V1_START.startswith(start[: len(V1_START)]):
        if len(start) >= V1_MAX_SIZE and not start.endswith(b"\n"):
            raise ProtocolError(_MALFORMED)
        return 0 if start.endswith(b"\n") else V1_MAX_SIZE - len(start)
    if not V2_START.startswith(start[: len(V2_START)]):
        raise ProtocolError(_MALFORMED)
    size = V2_FIXED_SIZE + (int.from_bytes(start[14:16]) if len(start) >= V2_FIXED_SIZE else 0)
    if size > V2_MAX_SIZE:
        raise ProtocolError(f"the PROXY header is longer than {V2_MAX_SIZE} bytes")
    return size - len(start)


def read_source(header: bytes) -> tuple[str, int] | None:
    """The client's address and port. None if the header names none, as for the load balancer's own health check."""
    if header.startswith(V2_START):
        return _read_v2(header)
    found = _V1.fullmatch(header)
    if found is None or int(found[3] or 0) > 65535:
        raise ProtocolError(_MALFORMED)
    if found[1] is None:
        return None
    try:
        return str((IPv4Address if found[1] == b"4" else IPv6Address)(found[2].decode())), int(found[3])
    except ValueError:
        raise ProtocolError(_MALFORMED) from None


def _read_v2(header: bytes) -> tuple[str, int] | None:
    command, layout = header[12], _ADDRESSES.get(header[13])
    if command == _LOCAL or (command == _PROXY and layout is None):
        return None
    if command != _PROXY or layout is None or len(header) < V2_FIXED_SIZE + layout.size:
        raise ProtocolError(_MALFORMED)
    packed, port = layout.unpack_from(header, V2_FIXED_SIZE)
    if len(packed) == 4:
        return str(IPv4Address(packed)), port
    return str(IPv6Address(packed)), port
