"""The registry of logged-in clients, and their cancel keys."""

import asyncio
import os
from collections.abc import Container, Iterable

from pgweir.client.connection import ClientConnection
from pgweir.sql.call_sites import FIRST_LOGIN_ID, LOGIN_ID_STEP, LOGIN_IDS
from pgweir.wire.errors import PgError


class ClientRegistry:
    """This worker's clients, by cancel key and by login id."""

    def __init__(self) -> None:
        self.by_key: dict[bytes, ClientConnection] = {}
        self.by_login_id: dict[int, ClientConnection] = {}

    def add(self, client: ClientConnection) -> None:
        self.by_key[client.info.cancel_key] = self.by_login_id[client.info.login_id] = client

    def remove(self, client: ClientConnection) -> None:
        del self.by_key[client.info.cancel_key], self.by_login_id[client.info.login_id]

    def all(self) -> list[ClientConnection]:
        return list(self.by_key.values())

    async def cancel(self, key: bytes) -> None:
        """Returns only once the server has the cancel, since the sender takes the close of its socket to mean that."""
        client = self.by_key.get(key)
        task = client.cancel() if client is not None else None
        if task is not None:
            await asyncio.shield(task)


def disconnect_all(clients: Iterable[ClientConnection], error: PgError) -> None:
    # Waiters go first, or they would be handed the connections of the others.
    for client in sorted(clients, key=lambda client: not client.waiting):
        client.disconnect(error)


def cancel_key(taken: Container[int], worker_index: int = 0, workers: int = 1) -> bytes:
    """A new cancel key. Clients read its first half as a process id, which each worker draws from its own series."""
    while True:
        random = os.urandom(10)
        drawn = int.from_bytes(random[4:]) % (LOGIN_IDS // workers)
        login_id = FIRST_LOGIN_ID + (drawn * workers + worker_index) * LOGIN_ID_STEP
        if login_id not in taken:
            return login_id.to_bytes(4) + random[:4]
