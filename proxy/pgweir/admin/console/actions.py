"""The console's commands that change something."""

import asyncio
from collections.abc import Callable
from typing import Final, Protocol

from pgweir.admin import census
from pgweir.admin.instance import Instance
from pgweir.admin.terminal import decoded
from pgweir.client.roster import dismiss
from pgweir.cluster.service import Service
from pgweir.config.document import ConfigError
from pgweir.config.values import MAX_NAME
from pgweir.pool.slot import Reason, Slot
from pgweir.wire import errors
from pgweir.wire.errors import PgError, Style, own_error, printable

KILLED: Final = own_error(
    errors.ADMIN_SHUTDOWN, "terminating connection due to administrator command"
).or_for_pgbouncer("admin forced disconnect")


class Operator(Protocol):
    def warn(self, text: str) -> None: ...

    async def until(self, condition: Callable[[], bool]) -> None:
        """Raises if the operator cancels the wait, or leaves."""

    def dismiss_visitor(self, number: int, error: PgError) -> bool:
        """Whether the console has a client of that number."""


class Actions:
    """Each method is named after its command."""

    def __init__(self, instance: Instance, operator: Operator) -> None:
        self._instance = instance
        self._cluster = instance.cluster
        self._roster = instance.reception.roster
        self._operator = operator

    async def pause(self, name: bytes | None) -> None:
        database = self._database(name)
        self._cluster.pause(database, True)
        await self._cluster.close_desks()

        def services() -> list[Service]:
            return self._cluster.with_connections(database)

        def resumed() -> bool:
            switches = self._cluster.switches
            return not (switches.all_paused if database is None else switches.is_paused(database))

        await self._operator.until(lambda: resumed() or all(_stays(s, slot) for s in services() for slot in s.slots))
        if resumed():
            raise own_error(errors.WRONG_STATE, "RESUME came before the pause was complete")
        if left := sum(len(service.slots) for service in services()):
            self._operator.warn(f"server connections that stay open for pinned or listening clients: {left}")

    async def resume(self, name: bytes | None) -> None:
        database, switches = self._database(name), self._cluster.switches
        if database is not None and switches.all_paused:
            raise own_error(errors.WRONG_STATE, "every database is paused", "Run RESUME with no name.")
        if not (switches.all_paused or switches.paused if database is None else database in switches.paused):
            text = f"{f'database {decoded(name)}' if name else 'pooler'} is not paused"
            raise own_error(errors.WRONG_STATE, text).or_for_pgbouncer(text if name else f"{text}/suspended")
        self._cluster.pause(database, False)

    async def disable(self, name: bytes) -> None:
        self._cluster.switches.disabled.add(self._named(name))

    async def enable(self, name: bytes) -> None:
        self._cluster.switches.disabled.discard(self._named(name))

    async def reconnect(self, name: bytes | None) -> None:
        for service in self._cluster.in_use(self._database(name)):
            service.retire_all(Reason.COMMANDED)
            service.pool.start_afresh(Reason.COMMANDED)
            service.admission.forget()
        await self._cluster.close_desks()

    async def wait_close(self, name: bytes | None) -> None:
        database, services = self._database(name), self._cluster.with_connections

        def closed(service: Service) -> bool:
            return all(not slot.retired or service.listener.uses(slot) for slot in service.slots)

        await self._operator.until(lambda: all(map(closed, services(database))))

    async def kill(self, name: bytes | None) -> None:
        database = self._database(name)
        self._cluster.pause(database, True)
        services = {*self._cluster.in_use(database)}
        dismiss([client for client in self._roster.everyone() if client.service in services], KILLED)
        await self.reconnect(name)

    async def kill_client(self, number: bytes) -> None:
        wanted = int(number)
        found = [client for client in self._roster.everyone() if client.visit.line.number == wanted]
        if not found and not self._operator.dismiss_visitor(wanted, KILLED):
            raise own_error(errors.NO_SUCH_OBJECT, f"client not found: {wanted}").or_for_pgbouncer("client not found")
        dismiss(found, KILLED)

    async def reload(self, _: None) -> None:
        try:
            warnings = await self._instance.reloader.reload()
        except ConfigError as error:
            words = "RELOAD failed, see logs for additional details"
            refusal = _refusal(errors.CONFIG_FILE_ERROR, b"the reload has changed nothing", error)
            raise refusal.or_for_pgbouncer(words, True, errors.CONFIG_FILE_ERROR) from None
        for warning in warnings:
            self._operator.warn(warning)

    async def set(self, key: str, value: bytes) -> None:
        try:
            warnings = await self._instance.reloader.change(key, value.decode())
        except UnicodeDecodeError:
            raise own_error(errors.INVALID_VALUE, "the value is not UTF-8 text") from None
        except ConfigError as error:
            raise _refusal(errors.INVALID_VALUE, b"nothing was set", error).or_for_pgbouncer(
                "SET failed", True
            ) from None
        for warning in warnings:
            self._operator.warn(warning)

    async def shutdown(self, how: bytes | None) -> None:
        shutdown = self._instance.shutdown
        ways = {b"": shutdown.stop, b"WAIT_FOR_CLIENTS": shutdown.drain, b"WAIT_FOR_SERVERS": shutdown.wait_for_servers}
        asyncio.get_running_loop().call_soon(ways[(how or b"").upper()])  # after the reply
        if how is None and Style.pgbouncer:  # its scripts take the end of the connection for the end of the process
            await self._operator.until(lambda: False)

    def _database(self, name: bytes | None) -> bytes | None:
        return None if name is None else self._named(name)

    def _named(self, name: bytes) -> bytes:
        """As the pools know it. One that a reload has removed can still be acted on."""
        cluster, name = self._cluster, name[:MAX_NAME]
        if cluster.in_use(name) or name in cluster.switches.paused or name in cluster.switches.disabled:
            return name
        realm = cluster.realm_of(name)
        if realm is None or not name or (name == b"*" and not realm.target):
            text = f"no such database: {decoded(name)}"
            raise own_error(errors.NO_SUCH_DATABASE, text).or_for_pgbouncer(text)
        return realm.pool_name(name)


def _refusal(code: str, outcome: bytes, error: ConfigError) -> PgError:
    first, *more = (printable(str(mistake)) for mistake in error.mistakes)
    return PgError(code, b"pgweir: %b: %b" % (outcome, first), b"D" + b"\n".join(more) + b"\0" if more else b"")


def _stays(service: Service, slot: Slot) -> bool:
    """A pause does not wait for a connection that may never be given back. A session's is, when it ends."""
    client = census.holder_of(slot)
    if client is None:
        return service.listener.uses(slot)
    return client.session.pin is not None and client.between_transactions
