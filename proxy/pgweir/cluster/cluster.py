"""Every pool that pgweir has. Most are made when a client needs them, and closed when none does."""

import asyncio
from typing import Final

from pgweir.access.desk import Desk, Desks
from pgweir.access.files import Files
from pgweir.access.realm import Realm, Register
from pgweir.cluster.allowance import Allowance
from pgweir.cluster.bank import Agent
from pgweir.cluster.budget import Budget
from pgweir.cluster.caps import Caps
from pgweir.cluster.catalogs import Catalogs
from pgweir.cluster.loan import Loan
from pgweir.cluster.rooms import KeptRoom, LentRoom
from pgweir.cluster.service import Allowances, Key, Service
from pgweir.cluster.shared_file import SharedFile
from pgweir.cluster.switches import Positions, Switches
from pgweir.config.address import Address
from pgweir.config.model import Config
from pgweir.config.sections import ANY_DATABASE
from pgweir.config.values import as_name
from pgweir.hosts.view import UNSEEN, Views, rank_for_logins
from pgweir.net.shared_times import SharedTimes
from pgweir.net.tasks import spawn
from pgweir.pool.slot import Reason
from pgweir.wire.errors import TOO_MANY_CONNECTIONS, PgError, own_error

CLOSING_PAUSE: Final = 0.05


class Cluster:
    def __init__(
        self, config: Config, files: Files, agent: Agent | None = None, shared: SharedFile | None = None
    ) -> None:
        """With an agent, room comes from the instance's ledger."""
        self._agent = agent
        self._shared = shared
        self._catalogs = Catalogs(SharedTimes() if shared is None else shared.times)
        self.views: Views = {}
        self.budgets: dict[Address, Budget] = {}
        self.desks = Desks(lambda server: rank_for_logins(self.views.get(server, UNSEEN)))
        self.realms: dict[bytes, Realm] = {}
        self.services: dict[Key, Service] = {}
        self.switches = Switches()
        self._database_caps = Caps("max_database_connections", self._most_for_database)
        self._user_caps = Caps("max_user_connections", lambda user: self.config.limit_of(user, "max_user_connections"))
        self._former: list[Service] = []  # their entry has gone, and they last as long as their clients
        self._realm_of_user: dict[bytes, Realm] = {}
        self._unused: dict[Service, asyncio.TimerHandle | None] = {}  # the longest unused first
        self._closing: dict[Service, asyncio.Task[None]] = {}
        self.configure(config, files)

    def configure(self, config: Config, files: Files) -> None:
        self.config = config
        self.directory = files.directory
        self._make_realms(config, files)
        # Backwards, so that a former pool gets its key again only if no newer one has it.
        services, self._former, self.services = self.in_use(), [], {}
        for service in reversed(services):
            self._follow_or_leave(service)
        self.services = dict(reversed(self.services.items()))
        self._database_caps.apply()
        self._user_caps.apply()
        wanted = {}
        for name, realm in self.realms.items():
            serves_url_user = realm.settings.auth_query is None or realm.settings.server_user == "url"
            if realm.url_user and realm.target and serves_url_user:
                wanted[_key(realm, name, realm.url_user)] = realm
        for key in wanted.keys() - self.services.keys():
            self._add(wanted[key], key)
        for service in self.in_use():
            service.permanent = service.key in wanted and not service.former
            self._keep(service)
            self._let_go_if_unused(service)
        self.most_pools = config.max_pools + len(wanted)
        named = {server for realm in self.realms.values() for server in realm.routes}
        for server, budget in list(self.budgets.items()):
            if server not in named and not (budget.pools or budget.used or self.desks[server].is_open):
                del self.budgets[server], self.desks[server]
        if self._agent is not None:
            self._agent.survey()

    def in_use(self, database: bytes | None = None) -> list[Service]:
        return [each for each in (*self._former, *self.services.values()) if database in (None, each.key[0])]

    def with_connections(self, database: bytes | None = None) -> list[Service]:
        """Those that are closing too."""
        return self.in_use(database) + [each for each in self._closing if database in (None, each.key[0])]

    def follow_hosts(self, views: Views) -> None:
        self.views = views
        for service in self.in_use():
            if service.settings.url.several:
                service.follow_hosts(views)

    def set_switches(self, positions: Positions) -> None:
        self.switches.set(positions)
        for service in self.in_use():
            service.pause(self.switches.is_paused(service.key[0]))

    async def close_desks(self) -> None:
        for desk in list(self.desks.values()):
            await desk.run(desk.close, True)

    def realm_of(self, database: bytes) -> Realm | None:
        return self.realms.get(database) or self.realms.get(ANY_DATABASE.encode())

    def stand_in(self, user: bytes) -> Register:
        """Who judges a login to the console, or to a database that does not exist."""
        if (named := self.config.console_logins or "auto") == "auto":
            return self._realm_of_user.get(user) or next(iter(self.realms.values()), self._listed)
        return self._listed if named == "listed" else self.realm_of(as_name(named)) or self._listed

    def hold(self, realm: Realm, database: bytes, user: bytes) -> Service:
        """The pool for a client that has authenticated. It stays until `let_go`."""
        key = _key(realm, database, user)
        service = self.services.get(key)
        if service is None:
            self._make_room()
            service = self._add(realm, key)
        service.holders += 1
        self._keep(service)
        return service

    def let_go(self, service: Service) -> None:
        service.holders -= 1
        self._let_go_if_unused(service)

    def _make_realms(self, config: Config, files: Files) -> None:
        self.realms, self._realm_of_user, self._listed = {}, {}, Register(config, files)
        for server in {each for database in config.databases.values() for each in database.url.servers} - {
            *self.budgets
        }:
            budget = self.budgets[server] = Budget(config.server_cap, subject=server)
            self.desks[server] = Desk(
                KeptRoom(budget) if self._agent is None else LentRoom(self._agent, server, budget)
            )
        for name in config.databases:
            realm = self.realms[as_name(name)] = Realm(name, config, files, self.desks)
            self._realm_of_user.setdefault(realm.url_user, realm)
        for server in self.budgets:
            if self._size_budget(server):
                spawn(self._close_desk_for_good(server))

    def _allowances(self, realm: Realm, key: Key) -> Allowances:
        def at(server: Address) -> Allowance:
            host, user = server if realm.settings.url.several else None, realm.server_user(key[1])
            budgets = [self.budgets[server], self._database_caps.of(key[0], host), self._user_caps.of(user, host)]
            if host is None and server in self.config.probed_servers:  # another entry has it among several
                budgets.append(self._user_caps.of(user, server))
            return (
                Allowance(*budgets) if self._agent is None else Loan(self._agent, server, (key, host), budgets, False)
            )

        return at

    def _follow(self, service: Service, realm: Realm) -> None:
        service.follow(realm, self._allowances(realm, service.key))
        service.follow_hosts(self.views)

    def _most_for_database(self, name: bytes) -> int:
        realm = self.realm_of(name) or next((each.realm for each in self.with_connections(name)), None)
        return 0 if realm is None else realm.settings.max_database_connections

    def _size_budget(self, server: Address) -> bool:
        """Returns whether room is kept for a desk that is no longer needed."""
        needed, probed = any(server in each.asked_servers for each in self.realms.values()), self.config.probed_servers
        self.budgets[server].configure(self.config.server_cap, needed or self.desks[server].is_open, server in probed)
        return self.desks[server].is_open and not needed

    async def _close_desk_for_good(self, server: Address) -> None:
        while server in self.desks and self._size_budget(server):
            await self.desks[server].run(self.desks[server].close, True)
            await asyncio.sleep(CLOSING_PAUSE)

    def _follow_or_leave(self, service: Service) -> None:
        realm = self.realm_of(service.key[0])
        service.former = realm is None or not service.can_follow(realm) or service.key in self.services
        if realm is None or service.former:
            self._former.append(service)
        else:
            self.services[service.key] = service
            self._follow(service, realm)

    def _keep(self, service: Service) -> None:
        if (timer := self._unused.pop(service, None)) is not None:
            timer.cancel()

    def _let_go_if_unused(self, service: Service) -> None:
        if service.holders or service.permanent:
            return
        # With no connection ever opened, its database or its user may not even exist.
        if not any(driver.opened for driver in service.pools.drivers) or service.former:
            self._close(service)
            return
        after = self.config.unused_pool_timeout
        self._unused[service] = asyncio.get_running_loop().call_later(after, self._close, service) if after else None

    def _add(self, realm: Realm, key: Key) -> Service:
        # A new pool beside one that is closing could pass their limit.
        service = next((each for each in self._closing if each.key == key and each.can_follow(realm)), None)
        if service is None:
            service = Service(key, realm, self._allowances(realm, key), self._shared, self._catalogs)
            service.follow_hosts(self.views)
        else:
            self._closing.pop(service).cancel()
            service.former = False
            self._follow(service, realm)
        service.pause(self.switches.is_paused(key[0]))
        self.services[key] = service
        return service

    def _make_room(self) -> None:
        if len(self.services) < self.most_pools:
            return
        if not self._unused:
            raise too_many_pools(self.config)
        self._close(next(iter(self._unused)))

    def _close(self, service: Service) -> None:
        self._keep(service)
        if service.former:
            self._former.remove(service)
        else:
            del self.services[service.key]
        service.retire_all(Reason.POOL_UNUSED)
        self._closing[service] = spawn(self._see_out(service))

    async def _see_out(self, service: Service) -> None:
        while service.slots:
            service.retire_all(Reason.POOL_UNUSED)
            await asyncio.sleep(CLOSING_PAUSE)
        del self._closing[service]
        for driver in service.drivers:
            driver.stop()
        self._database_caps.tidy()
        self._user_caps.tidy()


def too_many_pools(config: Config) -> PgError:
    return own_error(TOO_MANY_CONNECTIONS, f"too many databases and users are in use (max_pools is {config.max_pools})")


def _key(realm: Realm, database: bytes, user: bytes) -> Key:
    return database, b"" if realm.settings.server_user == "url" else user
