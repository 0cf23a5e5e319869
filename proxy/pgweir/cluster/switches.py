"""Which databases an operator has paused or disabled. A reload leaves that as it is."""

import asyncio


class Switches:
    def __init__(self) -> None:
        self.all_paused = False
        self.paused: set[bytes] = set()
        self.disabled: set[bytes] = set()
        self._changed = asyncio.Event()

    def is_paused(self, database: bytes) -> bool:
        return self.all_paused or database in self.paused

    def set_paused(self, database: bytes | None, paused: bool) -> None:
        """None stands for every database."""
        if database is None:
            self.all_paused = paused
            self.paused.clear()
        elif paused:
            self.paused.add(database)
        else:
            self.paused.discard(database)
        self._changed.set()
        self._changed.clear()

    async def until_resumed(self, database: bytes) -> None:
        while self.is_paused(database):
            await self._changed.wait()
