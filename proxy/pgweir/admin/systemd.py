"""Telling a service manager how far pgweir is, by the protocol of sd_notify(3)."""

import logging
import os
import socket
from typing import Final

log: Final = logging.getLogger("pgweir")


def notify(*states: str) -> None:
    if not (path := os.environ.get("NOTIFY_SOCKET")):
        return
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
            sock.setblocking(False)
            sock.sendto("\n".join(states).encode(), "\0" + path[1:] if path.startswith("@") else path)
    except OSError as error:
        log.warning("cannot write to NOTIFY_SOCKET: %s", error.strerror)
