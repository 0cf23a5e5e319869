"""One pool, and all that its clients share."""

import time

from pgweir.access.realm import PoolKeyring, Realm
from pgweir.cluster.admission import Admission
from pgweir.cluster.allowance import Allowance
from pgweir.cluster.driver import ServerDriver
from pgweir.cluster.listener import SharedListener
from pgweir.pool.slot import Reason, Slot
from pgweir.server.login import Account
from pgweir.session.state import Commons

Key = tuple[bytes, bytes]  # the database, and the clients' user unless all of them share the URL's


class Service:
    def __init__(self, key: Key, realm: Realm, allowance: Allowance) -> None:
        self.key = key
        self.former = False  # no new client is given it
        self.realm = realm
        self.made_at = time.monotonic()
        self.keyring = PoolKeyring(realm, realm.server_user(key[1]))
        self.settings = realm.settings_for(key[1])
        account = self._account()
        self.admission = Admission()
        self.commons = Commons(self.settings)
        self.driver = ServerDriver(self.name, self.settings, account, allowance, self.admission.server_reports)
        self.pool = self.driver.pool
        self.listener = SharedListener(self.name, self.settings, account, allowance)
        self.clients = 0
        self.holders = 0  # its clients, and logins that are about to be
        self.permanent = False

    @property
    def name(self) -> str:
        return self.key[0].decode(errors="backslashreplace") + (" (former)" if self.former else "")

    @property
    def user(self) -> str:
        return self.driver.account.user.decode(errors="backslashreplace")

    @property
    def slots(self) -> list[Slot]:
        return [*self.pool.slots, *self.listener.driver.pool.slots]

    def can_follow(self, realm: Realm) -> bool:
        """Whether its clients would have been given this pool, had they logged in to `realm`."""
        name, was = self.key[0], self.realm
        naming = realm.pool_name(name) == name and (name != b"*" or bool(realm.target) == bool(was.target))
        return naming and realm.settings.server_user == was.settings.server_user

    def leads_where(self, realm: Realm, database: bytes) -> bool:
        """Whether it leads where a new client of `realm` that asks for `database` would go."""
        return (self.realm.server, self.driver.account.database) == (realm.server, realm.target or database)

    def follow(self, realm: Realm, allowance: Allowance) -> None:
        """Take a reloaded entry's settings."""
        was, before = self.realm, self.driver.account
        self.realm = realm
        self.keyring = self.keyring.moved_to(realm, realm.server_user(self.key[1]))
        self.settings = realm.settings_for(self.key[1])
        after = self._account()
        elsewhere = allowance.budgets != self.driver.allowance.budgets or after.database != before.database
        retire = elsewhere or after.user != before.user or realm.connection_traits != was.connection_traits
        if elsewhere:
            self.listener.hang_up(Reason.RECONFIGURED)
        if retire:
            self.admission.forget(realm.settings.connect_query != was.settings.connect_query)
        self.commons.configure(self.settings)
        self.driver.configure(self.settings, after, allowance, retire)
        self.listener.configure(self.settings, after, allowance, retire)

    def retire_all(self, reason: Reason) -> None:
        self.listener.hang_up(reason)
        self.listener.driver.pool.retire_all(reason)
        self.pool.retire_all(reason)

    def pause(self, paused: bool) -> None:
        for pool in (self.pool, self.listener.driver.pool):
            if pool.paused != paused:
                pool.pause(paused)

    def _account(self) -> Account:
        realm = self.realm
        user, database = realm.server_user(self.key[1]), realm.target or self.key[0]
        return Account(
            realm.route, user, database, self.keyring, self.settings if self.settings.connect_query else None
        )
