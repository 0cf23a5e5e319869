"""One database and user: its pools, and all that their clients share."""

import time
from collections.abc import Callable
from dataclasses import replace

from pgweir.access.realm import PoolKeyring, Realm
from pgweir.catalog.cache import CatalogCache
from pgweir.cluster.admission import Admission, Admitted, AskAround
from pgweir.cluster.allowance import Allowance
from pgweir.cluster.catalogs import Catalogs, CatalogUse
from pgweir.cluster.drift import Drift
from pgweir.cluster.driver import ServerDriver
from pgweir.cluster.listener import SharedListener
from pgweir.cluster.pools import Pools, Ways
from pgweir.cluster.shared_file import SharedFile
from pgweir.cluster.site import Owner, Site
from pgweir.cluster.trial import Trial
from pgweir.config.address import Address
from pgweir.hosts.view import Duty, Views
from pgweir.pool.pool import Pool
from pgweir.pool.slot import Reason, Slot
from pgweir.server.connection import ServerConnection
from pgweir.server.login import Account
from pgweir.session.settings import NO_SETTINGS, reported_of
from pgweir.session.state import IN_HOT_STANDBY, Commons, defaults_time
from pgweir.sql.effects import EVERY
from pgweir.wire.startup import Pairs

Key = tuple[bytes, bytes]  # the database, and the clients' user unless all of them share the URL's
Allowances = Callable[[Address], Allowance]


class Service(Owner):
    def __init__(
        self, key: Key, realm: Realm, allowances: Allowances, shared: SharedFile | None, catalogs: Catalogs
    ) -> None:
        self.key = key
        self._catalogs = catalogs
        self._catalog_uses: dict[Address, CatalogUse] = {}
        self._defaults_as_of = time.monotonic()
        self.former = False  # no new client is given it
        self.paused = False
        self.realm = realm
        self.made_at = time.monotonic()
        self.keyring = PoolKeyring(realm, realm.server_user(key[1]))
        self.settings = realm.settings_for(key[1])
        self.admission = Admission()
        self.commons = Commons(self.settings, catalogs.times, key)
        self.commons.hold_pins = None if shared is None else shared.pins_of(key)
        self.pools = Pools(self, self.name, self.settings, self._ways(allowances))
        self.drift = Drift(self.pools, self.admission, self.settings)
        self.listener = SharedListener(self.name, self.settings, self.account, self.pools.main.driver.allowance)
        self.clients = 0
        self.holders = 0  # its clients, and logins that are about to be
        self.permanent = False
        self._listens_at = self._place_to_listen()
        self._follow_account()

    @property
    def name(self) -> str:
        return self.key[0].decode(errors="backslashreplace") + (" (former)" if self.former else "")

    @property
    def account(self) -> Account:
        return self.pools.main.driver.account

    @property
    def user(self) -> str:
        return self.account.user.decode(errors="backslashreplace")

    @property
    def drivers(self) -> list[ServerDriver]:
        return [*self.pools.drivers, self.listener.driver]

    @property
    def client_pools(self) -> list[Pool]:
        return [driver.pool for driver in self.pools.drivers]

    @property
    def slots(self) -> list[Slot]:
        return [slot for driver in self.drivers for slot in driver.pool.slots]

    def can_follow(self, realm: Realm) -> bool:
        """Whether its clients would have been given this pool, had they logged in to `realm`."""
        name, was = self.key[0], self.realm
        naming = realm.pool_name(name) == name and (name != b"*" or bool(realm.target) == bool(was.target))
        return naming and realm.settings.server_user == was.settings.server_user

    def leads_where(self, realm: Realm, database: bytes) -> bool:
        """Whether it leads where a new client of `realm` that asks for `database` would go."""
        return self.realm.routes.keys() == realm.routes.keys() and self.account.database == (realm.target or database)

    def follow(self, realm: Realm, allowances: Allowances) -> None:
        """Take a reloaded entry's settings. `follow_hosts` must come next."""
        was, before, listened_under = self.realm, self.account, self.listener.driver.allowance.budgets
        self.realm = realm
        self.keyring = self.keyring.moved_to(realm, realm.server_user(self.key[1]))
        self.settings = self.drift.settings = realm.settings_for(self.key[1])
        ways = self._ways(allowances)
        after, allowance = ways.get(before.route.url.address.server) or next(iter(ways.values()))
        elsewhere = allowance.budgets != listened_under or after.database != before.database
        retire = (after.database, after.user) != (before.database, before.user)
        retire = retire or realm.connection_traits != was.connection_traits
        moved = elsewhere or after.route.url.address != before.route.url.address
        if elsewhere:
            self.listener.hang_up(Reason.RECONFIGURED)
        if retire or moved:
            self.admission.forget(realm.settings.connect_query != was.settings.connect_query)
        self.commons.configure(self.settings)
        self.pools.configure(self.settings, ways, retire)
        self._follow_account()
        if self._place_to_listen() is not self._listens_at:
            self.listener.hang_up(Reason.RECONFIGURED)
        self._move_listener(retire or moved)

    def follow_hosts(self, views: Views) -> None:
        self.pools.follow(views)
        if self._place_to_listen() is not self._listens_at:
            self.listener.hang_up(Reason.FAILOVER)
            self._move_listener(True)
        self.pause(self.paused)

    async def admit(self, parameters: Pairs, ask_around: AskAround) -> Admitted:
        """Drivers with target_session_attrs go by what a login reports, so that says whether writes are possible."""
        settings, pools = self.settings, self.pools
        self.follow_defaults()
        if not settings.url.several:
            await self.drift.check_role()
        elif not pools.has_home and pools.for_logins() is pools.home:
            await Trial(b"", NO_SETTINGS, False, pools.for_logins).run()
        admitted = await self.admission.admit(pools.for_logins, parameters, ask_around)
        if not pools.has_home and IN_HOT_STANDBY in admitted.reported:
            return replace(admitted, reported=reported_of(admitted.reported | {IN_HOT_STANDBY: b"on"}))
        return admitted

    def follow_defaults(self) -> None:
        """ALTER ROLE and ALTER DATABASE ... SET take effect only on new connections, and a login must see them."""
        if max(each.latest() for each in self._defaults_times) > self._defaults_as_of:
            self._defaults_as_of = time.monotonic()
            self.admission.forget(True)
            for pool in self.client_pools:
                pool.retire_all(Reason.DEFAULTS_ALTERED)

    def catalog_on(self, account: Account) -> CatalogCache:
        use = self._catalog_uses[account.route.url.address.server] = self._catalogs.use(account, self.settings)
        return use.cache

    def logged_in(self, site: Site, server: ServerConnection) -> None:
        if not self.settings.url.several:
            self.drift.logged_in(server)
        if not server.slot.flavor and (site is self.pools.main or self.admission.known(()) is None):
            self.admission.server_reports(server.backend.reported, server.login.settings)

    def met_standby(self) -> None:
        self.drift.write_refused()

    def retire_all(self, reason: Reason) -> None:
        self.listener.hang_up(reason)
        for driver in self.drivers:
            driver.pool.retire_all(reason)

    def pause(self, paused: bool) -> None:
        self.paused = paused
        wanted = {site.pool: paused for site in self.pools.sites}
        wanted[self.listener.driver.pool] = paused or self._listens_at is None
        for pool, stops in wanted.items():
            if pool.paused != stops:
                pool.pause(stops)

    def _follow_account(self) -> None:
        names = (self.account.user, self.account.database, EVERY)
        self._defaults_times = [defaults_time(self.commons.times, name) for name in names]
        self._catalog_uses = {server: use for server, use in self._catalog_uses.items() if server in self.realm.routes}

    def _place_to_listen(self) -> Site | None:
        main = self.pools.main
        return None if main.view.detached or main.view.duty is Duty.GONE else main

    def _move_listener(self, retire: bool) -> None:
        self._listens_at, main = self._place_to_listen(), self.pools.main
        self.listener.configure(self.settings, main.driver.account, main.driver.allowance, retire)

    def _ways(self, allowances: Allowances) -> Ways:
        realm = self.realm
        user, database = realm.server_user(self.key[1]), realm.target or self.key[0]
        return {
            server: (Account(route, user, database, self.keyring, self.settings), allowances(server))
            for server, route in realm.routes.items()
        }
