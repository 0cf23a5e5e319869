"""Who may use the console, and who is using it."""

from typing import Final

from pgweir.admin.console.dialogue import Dialogue
from pgweir.admin.relay import Relay
from pgweir.client.arrival import Arrival
from pgweir.client.policy import is_owner
from pgweir.client.roster import cancel_key
from pgweir.client.siblings import SeatWanted
from pgweir.client.visit import Visit
from pgweir.config.values import as_name
from pgweir.net.peer import Peer
from pgweir.wire import backend as be
from pgweir.wire.errors import INVALID_AUTHORIZATION, NO_PRIVILEGE, TOO_MANY_CONNECTIONS, PgError, own_error
from pgweir.wire.startup import StartupMessage

MAX_PER_USER: Final = 20  # apart from max_client_connections, so that an administrator always gets in
REPORTED: Final = {
    b"server_version": b"14.0 (pgweir console)",  # drivers refuse a number that they take for an ancient server's
    b"server_encoding": b"UTF8",
    b"client_encoding": b"UTF8",
    b"DateStyle": b"ISO, MDY",
    b"TimeZone": b"UTC",
    b"integer_datetimes": b"on",
    b"standard_conforming_strings": b"on",
}
NOT_LISTED: Final = own_error(
    INVALID_AUTHORIZATION, "this user is not allowed in the console", "Add the name to admin_users or stats_users."
).or_for_pgbouncer("not allowed")
NOT_ADMIN: Final = own_error(NO_PRIVILEGE, "admin access needed", "Add this user to admin_users.").or_for_pgbouncer(
    "admin access needed"
)


class Lobby:
    def __init__(self, relay: Relay) -> None:
        self.relay = relay
        relay.visitors = relay.reception.console = self
        self._dialogues: dict[bytes, Dialogue] = {}  # by cancel key

    async def attend(self, arrival: Arrival, request: StartupMessage) -> None:
        user, peer, capacity = request.user, arrival.peer, self.relay.reception.capacity
        self.check(user, peer, False)
        if sum(each.visit.user == user for each in self._dialogues.values()) >= MAX_PER_USER:
            raise own_error(TOO_MANY_CONNECTIONS, f"a user may have {MAX_PER_USER} connections to the console")
        most = self.relay.cluster.config.defaults.max_database_clients
        seat = SeatWanted(user, request.database, most, exempt=self._is_admin(user, peer))
        if not seat.exempt:
            capacity.check_own_limits(user, request.database, most)
        await self.relay.reception.siblings.seat(seat)
        key, stream = cancel_key({each.login_id for each in self.visits()}), arrival.stream
        self._dialogues[key] = Dialogue(stream, Visit(user, request.database, stream.line, peer, key, seat), self)
        capacity.count(user, request.database, 1)
        stream.link.write(arrival.accepted + be.greeting(be.parameter_statuses(REPORTED), key))
        try:
            await self._dialogues[key].run()
        finally:
            del self._dialogues[key]
            capacity.count(user, request.database, -1)
            self.relay.reception.siblings.unseat(seat)

    def cancel(self, key: bytes) -> None:
        if key in self._dialogues:
            self._dialogues[key].cancelled = True

    def check(self, user: bytes, peer: Peer, changes_something: bool) -> None:
        """At each command, since a reload can take a right away."""
        config = self.relay.cluster.config
        if self._is_admin(user, peer):
            return
        if user not in map(as_name, config.stats_users) and config.auth_type != "any":
            raise NOT_LISTED.anew()
        if changes_something:
            raise NOT_ADMIN.anew()

    def _is_admin(self, user: bytes, peer: Peer) -> bool:
        return is_owner(user, peer) or user in map(as_name, self.relay.cluster.config.admin_users)

    def visits(self) -> list[Visit]:
        return [each.visit for each in self._dialogues.values()]

    def dismiss(self, error: PgError, number: int | None = None) -> bool:
        """End the client of that number, or all. Returns whether there was any."""
        found = [each for each in self._dialogues.values() if number in (None, each.visit.line.number)]
        for each in found:
            each.end(error)
        return bool(found)
