"""Every database that pgweir serves, each with its pool."""

import hmac
import secrets

from pgweir.auth import scram
from pgweir.cluster.admission import Admission
from pgweir.cluster.budget import Budget
from pgweir.cluster.driver import ServerDriver
from pgweir.cluster.listener import SharedListener
from pgweir.config.address import Address
from pgweir.config.model import Config, Database
from pgweir.session.state import Commons


class Service:
    """One entry of `databases`."""

    def __init__(self, name: str, settings: Database, budget: Budget) -> None:
        self.name = name
        self.settings = settings
        self.admission = Admission()
        self.commons = Commons(settings)
        self.driver = ServerDriver(name, settings, budget, self.admission.server_reports)
        self.pool = self.driver.pool
        self.listener = SharedListener(name, settings, budget)
        self.clients = 0


class Cluster:
    def __init__(self, config: Config) -> None:
        limit = None if config.max_server_connections == "auto" else config.max_server_connections
        self.budgets: dict[Address, Budget] = {}
        self.services: dict[bytes, Service] = {}
        self._salt_key = secrets.token_bytes(32)
        self._verifiers: dict[tuple[bytes, bytes], scram.Verifier] = {}
        self._any_verifier: dict[bytes, scram.Verifier] = {}
        for name, database in config.databases.items():
            url = database.url
            budget = self.budgets.setdefault(url.address.server, Budget(limit))
            self.services[name.encode()] = Service(name, database, budget)
            verifier = scram.make_verifier(url.password, self._salt(url.user))
            self._verifiers[name.encode(), url.user] = verifier
            self._any_verifier.setdefault(url.user, verifier)

    def verifier(self, database: bytes, user: bytes) -> scram.Verifier:
        """For an unknown database any known user may log in, only to be told that it does not exist."""
        known = self._verifiers.get((database, user)) if database in self.services else self._any_verifier.get(user)
        return known or scram.decoy_verifier(self._salt(user))

    def _salt(self, user: bytes) -> bytes:
        """The same whether or not the user exists."""
        return hmac.digest(self._salt_key, user, "sha256")[:16]
