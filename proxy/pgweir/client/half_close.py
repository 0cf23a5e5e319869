"""Telling a client that has closed only its sending side from one that has gone.

TCP shows both as the same end of input. Only writing finds the difference: a closed socket answers with a reset.
"""

import asyncio
from collections.abc import Callable
from typing import Final

from pgweir.net.link import Link

FIRST_PROBE: Final = 0.1  # seconds; a request that is answered sooner needs none
LONGEST_PAUSE: Final = 5.0
RESET_WAIT: Final = 0.02


async def watch_half_closed(link: Link, probe: Callable[[], None], at_once: bool) -> None:
    """Abort the link once its peer has gone. `probe` writes a message that the client can ignore."""
    pause = 0.0 if at_once else FIRST_PROBE
    while not link.peer_gone():
        await asyncio.sleep(pause)
        probe()
        if not link.peer_gone():
            await asyncio.sleep(RESET_WAIT)
        pause = min(max(pause * 2, FIRST_PROBE), LONGEST_PAUSE)
    link.abort()
