"""One pool, and all that its clients share."""

from pgweir.access.realm import PoolKeyring, Realm
from pgweir.cluster.admission import Admission
from pgweir.cluster.budget import Budget
from pgweir.cluster.driver import ServerDriver
from pgweir.cluster.listener import SharedListener
from pgweir.server.login import Account
from pgweir.session.state import Commons


class Service:
    def __init__(self, database: bytes, user: bytes, realm: Realm, budget: Budget) -> None:
        self.key = (database, user)
        self.name = database.decode(errors="backslashreplace")
        self.user = user.decode(errors="backslashreplace")
        self.settings = settings = realm.settings
        self.keyring = PoolKeyring(realm, user)
        account = Account(realm.route, user, realm.target or database, self.keyring)
        self.admission = Admission()
        self.commons = Commons(settings)
        self.driver = ServerDriver(self.name, settings, account, budget, self.admission.server_reports)
        self.pool = self.driver.pool
        self.listener = SharedListener(self.name, settings, account, budget)
        self.clients = 0
        self.holders = 0  # its clients, and logins that are about to be
        self.permanent = False
