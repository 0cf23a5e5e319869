"""The password exchange with one client: SCRAM, MD5, cleartext or pass-through."""

import asyncio
import hmac
import itertools
import math
import secrets
import time
from collections.abc import Iterable, Sequence
from typing import Final

from pgweir.auth import scram
from pgweir.auth.md5 import md5_answer, md5_secret
from pgweir.auth.mock import mock_scram_secret, salt_for
from pgweir.auth.rotation import needs_md5, scram_salting
from pgweir.auth.throttle import Throttle
from pgweir.config.hba import Rule
from pgweir.config.ldap_options import LdapOptions
from pgweir.config.model import PASSWORDLESS
from pgweir.config.secrets import MAX_PASSWORD, Md5Secret, Password, ScramSecret, Secret
from pgweir.credentials.database_auth import AuthResult, DatabaseAuth, StoredSecret, UserListAuth
from pgweir.credentials.ldap import LdapUnavailableError
from pgweir.credentials.passthrough import Passthrough
from pgweir.login.failures import LoginFailure
from pgweir.login.startup import PendingLogin
from pgweir.server.credentials import FOR_CLIENTS, Credential
from pgweir.wire import backend as be
from pgweir.wire.errors import (
    CONNECTION_FAILURE,
    INVALID_AUTHORIZATION,
    INVALID_PASSWORD,
    MISCONFIGURED,
    TOO_MANY_CONNECTIONS,
    PgError,
    own_error,
)
from pgweir.wire.framing import ProtocolError
from pgweir.wire.startup import PHYSICAL, StartupMessage, read_sasl_opening

MAX_PRECOMPUTED: Final = 5000  # at about 1 ms each
ANYONE: Final = StoredSecret(Password(b""), 0.0)
UNKNOWN_USER: Final = {
    "trust": '"trust" authentication failed',
    "peer": "unix socket login rejected",
    "cert": "certificate authentication failed",
}
WRONG_PASSWORD: Final = "password authentication failed"
WRONG_PROOF: Final = "SASL authentication failed"
THROTTLED: Final = own_error(
    TOO_MANY_CONNECTIONS, "too many failed logins from this address (max_failed_logins)", "Try again in a minute."
)
PASSTHROUGH_NEEDS_TLS: Final = own_error(
    INVALID_AUTHORIZATION,
    "passwords are passed through only over TLS, a Unix socket or loopback",
    "Connect with sslmode=require.",
)
LDAP_FAILED: Final = "LDAP authentication failed"
NO_LDAP: Final = own_error(CONNECTION_FAILURE, "the LDAP server could not be asked; see pgweir's log").or_for_pgbouncer(
    LDAP_FAILED
)
NO_PAM: Final = own_error(INVALID_AUTHORIZATION, "PAM authentication is not supported").or_for_pgbouncer(
    "PAM authentication failed"
)


async def precompute_scram_keys(passwords: Iterable[tuple[bytes, Password]]) -> None:
    """Fill the key cache at start-up and reload, so that login timing does not reveal which users exist."""
    for user, password in itertools.islice(passwords, MAX_PRECOMPUTED):
        await FOR_CLIENTS.get_cached(password, salt_for(user), scram.ITERATIONS)


async def _as_scram(secret: Password | ScramSecret, salting: tuple[bytes, int]) -> ScramSecret:
    return secret if isinstance(secret, ScramSecret) else (await FOR_CLIENTS.get_cached(secret, *salting)).secret


class ClientAuthenticator:
    """Authenticates one client by the method of its HBA rule, subject to max_failed_logins."""

    def __init__(self, pending: PendingLogin, request: StartupMessage, throttle: Throttle, console: bool) -> None:
        self._console = console
        self._physical = request.replication == PHYSICAL
        self._pending = pending
        self._user = request.user
        self._database = b"postgres" if console else request.database
        self._throttle = throttle
        self.checked_against: StoredSecret | None = None
        self._proved: Secret | None = None  # which of the user's secrets the client has matched
        self.scram_keys: ScramSecret | None = None  # if that was by SCRAM
        self._sasl_final = b""  # held back until the throttle has passed, since it reveals success

    def abort_if_unneeded(self) -> None:
        """Raises if the client has gone or is now refused, so that its queued look-up on the server is skipped."""
        if self._pending.stream.ended:
            raise ConnectionResetError
        self.check_throttle()

    def check_throttle(self) -> float:
        """Returns the seconds for which max_failed_logins delays this login. Raises if it refuses the login."""
        delay = self._throttle.delay(self._pending.peer.origin, self._user, time.monotonic())
        if delay == math.inf:
            raise self._pending.refusal(LoginFailure.TOO_MANY_FAILURES, THROTTLED)
        return delay

    async def run(self, auth: UserListAuth, rule: Rule) -> AuthResult:
        try:
            auth_result = await self._authenticate(auth, rule)
        except PgError as error:
            await self._await_throttle()
            if error.code in (INVALID_PASSWORD, INVALID_AUTHORIZATION):
                self._throttle.record(self._pending.peer.origin, self._user, False, time.monotonic())
            raise
        self._pending.check_all_sent_again()
        await self._await_throttle()
        self._throttle.record(self._pending.peer.origin, self._user, True, time.monotonic())
        self._pending.auth_ok_messages = self._sasl_final + be.authentication(be.AUTH_OK)
        return auth_result

    async def still_valid_for(self, auth: UserListAuth) -> bool:
        """After a reload: whether `auth` still accepts the secret that the client was checked against."""
        if self.checked_against is ANYONE:
            return True
        if self.checked_against is None:
            return auth.passthrough is not None
        stored = await auth.secret_of(self._user, self._database, self.abort_if_unneeded)
        before = self.checked_against
        same_kind = (stored.is_real, stored.exists) == (before.is_real, before.exists)
        return same_kind and (not stored.is_real or self._proved in auth.accepted_secrets(self._user, stored))

    async def _await_throttle(self) -> None:
        """Runs just before success or failure is revealed, so that concurrent guesses are counted one by one."""
        while delay := self.check_throttle():
            await asyncio.sleep(delay + 0.002)  # the event loop's timers have a resolution of 1 ms

    async def _authenticate(self, auth: UserListAuth, rule: Rule) -> AuthResult:
        method = rule.method
        if method == "pam":
            raise NO_PAM.copy()
        if method == "ldap":
            return await self._by_ldap(auth, rule.ldap)
        if method == "any":
            self.checked_against = ANYONE
            return AuthResult(None, time.monotonic(), None)
        if auth.passthrough is not None:
            return await self._pass_through(auth, auth.passthrough, method)
        stored = await auth.secret_of(self._user, self._database, self.abort_if_unneeded)
        return AuthResult(await self._verify(auth, stored, method), stored.as_of, stored.role)

    async def _verify(self, auth: UserListAuth, stored: StoredSecret, method: str) -> Credential | None:
        secret, self.checked_against, self._proved = stored.secret, stored, stored.secret
        if method in PASSWORDLESS and not stored.may_log_in:
            raise PgError(INVALID_AUTHORIZATION, b'role "%b" is not permitted to log in' % self._user)
        if method in PASSWORDLESS and auth.config.known_users_only and not stored.exists:
            error = PgError(
                INVALID_AUTHORIZATION, b'%b authentication failed for user "%b"' % (method.encode(), self._user)
            )
            self._pending.log_detail = "the user is unknown (known_users_only)"
            raise error.or_for_pgbouncer("no such user" if auth.auth_query else UNKNOWN_USER[method])
        if method in PASSWORDLESS:
            return secret if stored.is_real and not isinstance(secret, ScramSecret) else None
        log_detail = "the password is wrong" if stored.is_real else "the user is unknown, or has no valid password"
        if isinstance(secret, Password) and method != "md5" and not stored.is_real:
            secret = mock_scram_secret(self._user)  # as fast as for a real user, whose keys are precomputed
        credential: Credential | None
        in_pgbouncer = WRONG_PASSWORD
        accepted = auth.accepted_secrets(self._user, stored) if stored.is_real else [secret]
        all_plain = all(isinstance(each, Password) for each in accepted)
        if method == "password":
            credential = await self._by_password(accepted)
        elif method != "scram-sha-256" and (needs_md5(accepted) or (all_plain and method == "md5")):
            credential = await self._by_md5(accepted)
        else:
            if isinstance(secret, Md5Secret) and stored.is_real:
                log_detail = "the user has only an MD5 secret"
            credential, in_pgbouncer = await self._by_scram(accepted), WRONG_PROOF
        if credential is None or not stored.is_real:
            self._pending.log_detail = log_detail
            auth.invalidate(self._user, self._database)
            raise self._wrong_password(self._pgbouncers_refusal(auth, stored, method) or in_pgbouncer)
        return credential

    def _pgbouncers_refusal(self, auth: UserListAuth, stored: StoredSecret, method: str) -> str:
        """PgBouncer's words for a user who has no secret, where they are not those for a wrong password."""
        if auth.auth_query and not stored.exists:
            return "no such user"
        has_entry = self._console or isinstance(auth, DatabaseAuth)
        if auth.config.defaults.auth_user and has_entry and not stored.exists:  # nowhere to run auth_query
            return MISCONFIGURED
        return WRONG_PASSWORD if method == "md5" and not stored.is_real else ""

    async def _by_scram(self, accepted: list[Secret]) -> Credential | None:
        pending = self._pending
        offered = [scram.MECHANISM_PLUS, scram.MECHANISM] if pending.binding else [scram.MECHANISM]
        mechanism, first = read_sasl_opening(await self._ask(be.AUTH_SASL, b"\0".join(offered) + b"\0\0"))
        if first is None:
            first = await self._ask(be.AUTH_SASL_CONTINUE, b"")
        exchange = scram.ServerExchange(mechanism, first, pending.binding)
        usable = [each for each in accepted if not isinstance(each, Md5Secret)] or [mock_scram_secret(self._user)]
        salting = self._salting(usable)
        final = await self._ask(be.AUTH_SASL_CONTINUE, exchange.challenge(*salting, pending.nonce or scram.new_nonce()))
        for secret in usable:
            keys = await _as_scram(secret, salting)
            if (verified := exchange.verify(final, keys)) is not None:
                self._proved, self.scram_keys = secret, keys
                self._sasl_final = be.authentication(be.AUTH_SASL_FINAL, verified[0])
                return secret if isinstance(secret, Password) else scram.Keys(*salting, verified[1], keys.server_key)
        return None

    async def _by_md5(self, accepted: list[Secret]) -> Credential | None:
        salt = secrets.token_bytes(4)
        answer = await self._ask(be.AUTH_MD5, salt)
        for secret in accepted:
            if not isinstance(secret, ScramSecret) and hmac.compare_digest(
                answer, md5_answer(self._user, secret, salt) + b"\0"
            ):
                self._proved = secret
                return secret
        return None

    async def _by_password(self, accepted: list[Secret]) -> Credential | None:
        given = await self._ask_for_password()
        for secret in accepted:
            if (credential := await self._compare(given, secret)) is not None:
                self._proved = secret
                return credential
        return None

    async def _compare(self, given: Password, secret: Secret) -> Credential | None:
        if isinstance(secret, Md5Secret):
            return given if hmac.compare_digest(md5_secret(self._user, given).digest, secret.digest) else None
        # A plaintext secret is also compared as SCRAM keys, for SASLprep and so that the timing is the same.
        keys = await FOR_CLIENTS.derive(given, *(salting := self._salting([secret])))
        if not hmac.compare_digest(keys.secret.stored_key, (await _as_scram(secret, salting)).stored_key):
            return None
        return secret if isinstance(secret, Password) else keys

    async def _by_ldap(self, auth: UserListAuth, options: LdapOptions | None) -> AuthResult:
        if options is None:
            self._pending.log_detail = "the rule's LDAP options are unusable"
            raise NO_LDAP.copy()
        if auth.config.hba_syntax == "pgbouncer" and auth.has_own_auth_user:
            self._pending.log_detail = "as in PgBouncer, LDAP cannot be used for a database with its own auth_user"
            raise NO_LDAP.copy()
        password, began = await self._ask_for_password(), time.monotonic()
        try:
            refusal = await auth.ldap.refusal(options, self._user, password, self.abort_if_unneeded)
        except LdapUnavailableError as error:
            self._pending.log_detail = str(error)
            raise NO_LDAP.copy() from None
        if refusal is not None:
            self._pending.log_detail = refusal
            failure = PgError(INVALID_AUTHORIZATION, b'LDAP authentication failed for user "%b"' % self._user)
            raise self._pending.refusal(LoginFailure.PASSWORD, failure.or_for_pgbouncer(LDAP_FAILED))
        self.checked_against = ANYONE  # no secret of pgweir's was used, so only a changed rule can void this
        return AuthResult(password, began, None, False)

    async def _pass_through(self, auth: UserListAuth, passthrough: Passthrough, method: str) -> AuthResult:
        if method not in ("auto", "password"):
            text = f"this database passes passwords through, but the rule for this login says {method}"
            raise own_error(INVALID_AUTHORIZATION, text, "Use the method password, or turn password_passthrough off.")
        if self._pending.stream.tls is None and not self._pending.peer.is_local:
            raise PASSTHROUGH_NEEDS_TLS.copy()
        # A listed user's console login is checked locally, since the console is needed most when the server is down.
        if self._console and (listed := await auth.listed_secret(self._user)) is not None:
            return AuthResult(await self._verify(auth, listed, "password"), listed.as_of, None)
        password = await self._ask_for_password()
        if auth.url_user not in (b"", self._user):
            self._pending.log_detail = "the URL names another user"
            raise self._wrong_password()
        try:
            acceptance = await passthrough.verify(
                auth.target or self._database, self._user, password, self.abort_if_unneeded, self._physical
            )
        except PgError as error:
            raise (self._wrong_password() if error.code == INVALID_PASSWORD else error) from None
        return AuthResult(password, acceptance.at, acceptance.role)

    async def _ask_for_password(self) -> Password:
        answer = await self._ask(be.AUTH_CLEARTEXT, b"", MAX_PASSWORD + 1)
        if answer.find(b"\0") != len(answer) - 1 or not answer:
            raise ProtocolError("invalid password packet size")
        self.check_throttle()  # before the costly key derivation or server login
        if answer == b"\0":
            raise PgError(INVALID_PASSWORD, b"empty password returned by client")
        return Password(answer[:-1])

    async def _ask(self, code: int, payload: bytes, max_size: int = scram.MAX_MESSAGE) -> bytes:
        self._pending.send(be.authentication(code, payload))
        return await self._pending.read_password_message(max_size)

    def _salting(self, accepted: Sequence[Secret]) -> tuple[bytes, int]:
        return scram_salting(accepted) or (salt_for(self._user), scram.ITERATIONS)

    def _wrong_password(self, in_pgbouncer: str = WRONG_PASSWORD) -> PgError:
        error = PgError(INVALID_PASSWORD, b'password authentication failed for user "%b"' % self._user)
        return error.or_for_pgbouncer(in_pgbouncer)
