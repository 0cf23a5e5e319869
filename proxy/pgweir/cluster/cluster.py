"""Every pool that pgweir has. Most are made when a client needs them, and closed when none does."""

import asyncio
from typing import Final

from pgweir.access.desk import Desk
from pgweir.access.files import Files
from pgweir.access.realm import Realm
from pgweir.cluster.budget import Budget
from pgweir.cluster.service import Service
from pgweir.config.address import Address
from pgweir.config.model import ANY_DATABASE, Config
from pgweir.config.values import as_name
from pgweir.net.tasks import spawn
from pgweir.pool.slot import Reason
from pgweir.wire.errors import TOO_MANY_CONNECTIONS, own_error

CLOSING_PAUSE: Final = 0.05

Key = tuple[bytes, bytes]  # the database, and the server's user


class Cluster:
    def __init__(self, config: Config, files: Files) -> None:
        limit = None if config.max_server_connections == "auto" else config.max_server_connections
        self.budgets: dict[Address, Budget] = {}
        self.desks: dict[Address, Desk] = {}
        self.services: dict[Key, Service] = {}
        self._config = config
        self._realms: dict[bytes, Realm] = {}
        self._realm_of_user: dict[bytes, Realm] = {}
        self._unused: dict[Service, asyncio.TimerHandle | None] = {}  # the longest unused first
        self._closing: dict[Key, tuple[Service, asyncio.Task[None]]] = {}
        for name, database in config.databases.items():
            server = database.url.address.server
            budget = self.budgets.setdefault(server, Budget(limit))
            if config.asks_server(database):
                budget.reserve_for_logins()
            realm = self._realms[as_name(name)] = Realm(
                name, config, files, self.desks.setdefault(server, Desk(budget))
            )
            self._realm_of_user.setdefault(realm.url_user, realm)
            if realm.url_user and realm.target and (database.auth_query is None or database.server_user == "url"):
                self._add(realm, (as_name(name), realm.url_user)).permanent = True
        self._most_pools = config.max_pools + len(self.services)

    def realm_of(self, database: bytes) -> Realm | None:
        return self._realms.get(database) or self._realms.get(ANY_DATABASE.encode())

    def stand_in(self, user: bytes) -> Realm:
        """Only a client that can log in somewhere is told that its database does not exist."""
        return self._realm_of_user.get(user) or next(iter(self._realms.values()))

    def hold(self, realm: Realm, database: bytes, user: bytes) -> Service:
        """The pool for a client that has authenticated. It stays until `let_go`."""
        key = (database, realm.server_user(user))
        service = self.services.get(key)
        if service is None:
            self._make_room()
            service = self._add(realm, key)
        service.holders += 1
        if (timer := self._unused.pop(service, None)) is not None:
            timer.cancel()
        return service

    def let_go(self, service: Service) -> None:
        service.holders -= 1
        if service.holders or service.permanent:
            return
        if not service.driver.opened:  # its database or its user may not even exist
            self._close(service)
            return
        after = self._config.unused_pool_timeout
        self._unused[service] = asyncio.get_running_loop().call_later(after, self._close, service) if after else None

    def _add(self, realm: Realm, key: Key) -> Service:
        if key in self._closing:  # a new pool beside it could pass their limit
            service, closing = self._closing.pop(key)
            closing.cancel()
        else:
            service = Service(*key, realm, self.budgets[realm.settings.url.address.server])
        self.services[key] = service
        return service

    def _make_room(self) -> None:
        if len(self.services) < self._most_pools:
            return
        if not self._unused:
            text = f"too many databases and users are in use (max_pools is {self._config.max_pools})"
            raise own_error(TOO_MANY_CONNECTIONS, text)
        self._close(next(iter(self._unused)))

    def _close(self, service: Service) -> None:
        if (timer := self._unused.pop(service, None)) is not None:
            timer.cancel()
        del self.services[service.key]
        self._closing[service.key] = (service, spawn(self._see_out(service)))

    async def _see_out(self, service: Service) -> None:
        drivers = (service.driver, service.listener.driver)
        service.listener.driver.pool.withdraw(service.listener)
        while any(driver.pool.slots for driver in drivers):
            for driver in drivers:
                driver.pool.retire_all(Reason.POOL_UNUSED)
            await asyncio.sleep(CLOSING_PAUSE)
        del self._closing[service.key]
        service.listener.driver.budget.listeners.discard(service.listener)
        for driver in drivers:
            driver.stop()
