"""Reading the head of an HTTP/1 request. Headers and any body are ignored, since the connection is used once."""

import re
from typing import Final

from pgweir.net.stream import Stream

MAX_HEAD: Final = 1 << 14
BAD_REQUEST: Final = "400 Bad Request"
TOO_LARGE: Final = "431 Request Header Fields Too Large"
_REQUEST_LINE: Final = re.compile(rb"([!-~]+) ([!-~]+) HTTP/[0-9]\.[0-9]\r?\n")


class RequestError(Exception):
    """What has come is not an HTTP request. The text is the status to answer with."""


async def read_request(stream: Stream) -> tuple[bytes, bytes]:
    """Returns the method, and the path without its query."""
    head = await stream.read_some()
    if head[0] <= ord(" "):  # a PostgreSQL or TLS client, which would wait for an answer
        raise RequestError(BAD_REQUEST)
    while b"\n\r\n" not in head and b"\n\n" not in head:
        if len(head) > MAX_HEAD:
            raise RequestError(TOO_LARGE)
        head += await stream.read_some()
    if not (line := _REQUEST_LINE.match(head)):
        raise RequestError(BAD_REQUEST)
    return line[1], line[2].partition(b"?")[0]
