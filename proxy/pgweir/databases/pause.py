"""Which databases and applications an operator has paused or disabled. A reload leaves that as it is."""

import asyncio
from typing import NamedTuple


class PauseState(NamedTuple):
    """What is paused or disabled, as a value that can be sent to workers."""

    all_paused: bool = False
    paused: frozenset[bytes] = frozenset()
    disabled: frozenset[bytes] = frozenset()
    applications: frozenset[bytes] = frozenset()  # names or patterns

    def with_paused(self, database: bytes | None, paused: bool) -> "PauseState":
        """None stands for every database."""
        if database is None:
            return self._replace(all_paused=paused, paused=frozenset())
        return self._replace(paused=self.paused | {database} if paused else self.paused - {database})

    def with_disabled(self, database: bytes, disabled: bool) -> "PauseState":
        return self._replace(disabled=self.disabled | {database} if disabled else self.disabled - {database})

    def with_application(self, name: bytes, paused: bool) -> "PauseState":
        return self._replace(applications=self.applications | {name} if paused else self.applications - {name})


class PauseControl:
    """This process's current `PauseState`, with a way to wait for RESUME."""

    def __init__(self) -> None:
        self._changed = asyncio.Event()
        self.set(PauseState())

    def set(self, pause_state: PauseState) -> None:
        self.all_paused, self.paused, self.disabled, self.applications = pause_state
        self._changed.set()
        self._changed.clear()

    def is_paused(self, database: bytes) -> bool:
        return self.all_paused or database in self.paused

    async def until_resumed(self, database: bytes) -> None:
        while self.is_paused(database):
            await self._changed.wait()
