"""One host's pool, for one database and user."""

from __future__ import annotations

import math

from mypy_extensions import mypyc_attr

from pgweir.catalog.cache import CatalogCache
from pgweir.cluster.allowance import Allowance
from pgweir.cluster.driver import Overseer, ServerDriver
from pgweir.config.address import Address
from pgweir.config.sections import Database
from pgweir.hosts.view import UNSEEN, Duty, HostView, Role
from pgweir.pool.slot import Reason, State
from pgweir.server.connection import ServerConnection
from pgweir.server.login import Account, Login
from pgweir.session.state import IN_HOT_STANDBY
from pgweir.wire.errors import ADMIN_SHUTDOWN, CONNECTION_FAILURE, UNDECIDED, PgError, own_error


@mypyc_attr(allow_interpreted_subclasses=True)
class Owner:
    def logged_in(self, site: Site, server: ServerConnection) -> None:
        raise NotImplementedError

    def catalog_on(self, account: Account) -> CatalogCache:
        raise NotImplementedError

    def met_standby(self) -> None:
        """A server whose role no probe follows has refused a write."""
        raise NotImplementedError


class Site(Overseer):
    def __init__(self, owner: Owner, name: str, settings: Database, account: Account, allowance: Allowance) -> None:
        super().__init__()
        self.catalog = owner.catalog_on(account)
        self.view = UNSEEN
        self.reads = 0
        self.lost_one = False  # since a connection was last opened
        self.turn = 0.0  # of the standbys, the one with the lowest gets the next read
        self.driver = ServerDriver(name, settings, account, allowance, self)
        self.pool = self.driver.pool
        self._owner = owner
        self._settings = settings
        self.weight = settings.host(self.address).weight

    @property
    def address(self) -> Address:
        return self.driver.account.route.url.address

    @property
    def name(self) -> str:
        return self._settings.host_name(self.address)

    def configure(self, settings: Database, account: Account, allowance: Allowance, retire: bool) -> None:
        self._settings = settings
        catalog = self._owner.catalog_on(account)
        if catalog is not self.catalog:  # its connections go on with the old one until they are closed
            self.catalog, retire = catalog, True
        self.driver.configure(settings, account, allowance, retire)
        self.weight = settings.host(self.address).weight

    def follow(self, before: HostView) -> None:
        """Its view has been replaced."""
        view = self.view
        if view is not UNSEEN:
            self.catalog.replayed_until = view.fresh_as_of if view.role is Role.STANDBY else math.inf
        if view.epoch != before.epoch and before is not UNSEEN:
            self.pool.start_afresh(Reason.FAILOVER)
        if view.duty is before.duty:
            return
        if view.duty is Duty.WRITES or view.duty is Duty.READS:
            self.pool.forget_failures()
        elif view.duty is Duty.DRAINS:
            self.drain(Reason.DETACHED if view.detached else Reason.FAILOVER, view.trouble or "it is detached")
        elif view.duty is Duty.GONE:
            self.pool.start_afresh(Reason.FAILOVER)
            error = own_error(CONNECTION_FAILURE, f"host {self.name} is down: {view.trouble}", UNDECIDED)
            for server in self._in_use():
                server.abandon(error)

    def drain(self, reason: Reason, why: str) -> None:
        """Transactions may end, but no client keeps its connection past that."""
        self.pool.start_afresh(reason)
        error = own_error(ADMIN_SHUTDOWN, f"terminating connection, whose session is on host {self.name}: {why}")
        for server in self._in_use():
            if server.borrower is not None:
                server.borrower.recall(error)

    def objection(self, login: Login) -> PgError | None:
        url, standby = self._settings.url, login.reported.get(IN_HOT_STANDBY) == b"on"
        if standby and (self.view.duty is Duty.WRITES if url.several else url.wanted_role == "primary"):
            return own_error(CONNECTION_FAILURE, f"{self.name} is a standby, and not the primary")
        if standby and url.several and not self._settings.standby_only:
            login.reported[IN_HOT_STANDBY] = b"off"  # its clients can write, whichever host answers a read
        return None

    def logged_in(self, server: ServerConnection) -> None:
        backend, self.lost_one = server.backend, False
        backend.stray = not self._settings.url.several and backend.reported.get(IN_HOT_STANDBY) == b"on"
        self._owner.logged_in(self, server)

    def has_fallback(self) -> bool:
        return self.view.duty is Duty.READS and not self._settings.standby_only

    def closing(self, reason: Reason) -> None:
        self.lost_one = self.lost_one or reason is Reason.LOST
        if reason is Reason.WRITE_REFUSED:
            self._owner.met_standby()

    def _in_use(self) -> list[ServerConnection]:
        lent = [slot for slot in self.pool.slots if slot.state is State.LENT or slot.state is State.PINGING]
        return [slot.connection for slot in lent if isinstance(slot.connection, ServerConnection)]
