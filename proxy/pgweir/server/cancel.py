"""Asking PostgreSQL to cancel what a connection is running."""

import asyncio
from typing import Final

from pgweir.server.dialer import Endpoint
from pgweir.wire.startup import CANCEL_REQUEST, packet

DEADLINE: Final = 10.0


async def send_cancel(endpoint: Endpoint, key: bytes, deadline: float = DEADLINE) -> bool:
    """Returns True once the backend has been signalled, which the server shows by closing the socket."""
    try:
        async with asyncio.timeout(deadline):
            stream, _ = await endpoint.dialer.connect(endpoint.address, endpoint.tls, endpoint.tls)
            try:
                stream.link.write(packet(CANCEL_REQUEST, key))
                await stream.until_ended()
            finally:
                stream.link.abort()
    except OSError:
        return False
    return True
