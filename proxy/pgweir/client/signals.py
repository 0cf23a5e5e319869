"""Finding a client by its login id, in any worker, and cancelling or terminating it. See `session/signals.py`."""

import contextlib
from collections.abc import Callable
from typing import Final

from pgweir.client.roster import Roster
from pgweir.client.siblings import Siblings
from pgweir.config.address import Address
from pgweir.net.channel import GoneError
from pgweir.net.tasks import spawn
from pgweir.session.signal_state import SignalPort, Signals
from pgweir.sql.set_forms import IDENTITY
from pgweir.wire.errors import ADMIN_SHUTDOWN, PgError

TERMINATED: Final = PgError(ADMIN_SHUTDOWN, b"terminating connection due to administrator command")


class ClientSignals(SignalPort):
    def __init__(self, roster: Roster, siblings: Siblings) -> None:
        self._roster = roster
        self._siblings = siblings

    def look_up(self, caller: int, login_ids: list[int], then: Callable[[dict[int, bytes]], None]) -> None:
        async def find() -> None:
            users = server_users(self._roster, login_ids, servers)
            with contextlib.suppress(GoneError):
                users |= await self._siblings.server_users(login_ids, servers) if len(users) < len(login_ids) else {}
            then(users)
            self._go_on(caller)

        servers = frozenset(self._roster.by_login_id[caller].service.realm.routes)
        spawn(find())

    def signal(self, caller: int, login_id: int, terminate: bool, then: Callable[[], None]) -> None:
        async def send() -> None:
            try:
                if login_id in self._roster.by_login_id:
                    await signal_client(self._roster, login_id, terminate)
                else:
                    await self._siblings.signal(login_id, terminate)
            finally:
                then()
                self._go_on(caller)

        spawn(send())

    def cancel_early(self, caller: int, login_id: int) -> None:
        client = self._roster.by_login_id[caller]
        session, user = client.session, client.service.account.user

        def looked_up(users: dict[int, bytes]) -> None:
            if client.waiting and users.get(login_id) == user:
                session.signals = session.signals or Signals()
                session.signals.sent_early = login_id
                self.signal(0, login_id, False, lambda: None)

        # PostgreSQL lets a role signal its own sessions, unless the function has been revoked.
        as_itself = not client.flavor and all(name not in IDENTITY for name, _ in session.settings.pairs)
        if as_itself and client.service.pools.main.catalog.analyser.stored.anyone_may_cancel:
            self.look_up(caller, [login_id], looked_up)

    def _go_on(self, caller: int) -> None:
        if (client := self._roster.by_login_id.get(caller)) is not None:
            client.go_on()


def server_users(roster: Roster, login_ids: list[int], servers: frozenset[Address]) -> dict[int, bytes]:
    """Whom each of these clients is on the server. Those of other servers are left out, as PostgreSQL would."""
    found = {each: roster.by_login_id[each].service for each in login_ids if each in roster.by_login_id}
    return {
        each: service.account.user for each, service in found.items() if not servers.isdisjoint(service.realm.routes)
    }


async def signal_client(roster: Roster, login_id: int, terminate: bool) -> None:
    client = roster.by_login_id.get(login_id)
    if client is not None and terminate:
        client.terminate(TERMINATED)
    elif client is not None:
        await roster.cancel(client.visit.cancel_key)
