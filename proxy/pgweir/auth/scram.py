"""SCRAM-SHA-256 (RFC 5802 and 7677), from both ends."""

import base64
import binascii
import hashlib
import hmac
import secrets
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Final

from scramp.utils import ScramException, saslprep

from pgweir.wire.framing import ProtocolError

MECHANISM: Final = b"SCRAM-SHA-256"
ITERATIONS: Final = 4096  # PostgreSQL's default
MAX_ITERATIONS: Final = 10_000_000  # more would tie up a thread for many seconds
_MALFORMED: Final = "malformed SCRAM message"


@dataclass(frozen=True)
class Verifier:
    salt: bytes
    iterations: int
    stored_key: bytes = field(repr=False)
    server_key: bytes = field(repr=False)


@lru_cache(maxsize=1024)
def derive_keys(password: bytes, salt: bytes, iterations: int) -> tuple[bytes, bytes]:
    """The client key and the server key. Slow by design."""
    try:
        prepared = saslprep(password.decode()).encode() or password
    except (UnicodeDecodeError, ScramException):
        prepared = password  # as PostgreSQL does
    salted = hashlib.pbkdf2_hmac("sha256", prepared, salt, iterations)
    return _mac(salted, b"Client Key"), _mac(salted, b"Server Key")


def make_verifier(password: bytes, salt: bytes) -> Verifier:
    client_key, server_key = derive_keys(password, salt, ITERATIONS)
    return Verifier(salt, ITERATIONS, hashlib.sha256(client_key).digest(), server_key)


def decoy_verifier(salt: bytes) -> Verifier:
    """One that no password matches, so that an unknown user looks like a wrong password."""
    return Verifier(salt, ITERATIONS, secrets.token_bytes(32), secrets.token_bytes(32))


class ServerExchange:
    def __init__(self, verifier: Verifier, client_first: bytes) -> None:
        binding, identity, bare = _split(client_first, 3)
        if binding not in (b"n", b"y") or identity:
            raise ProtocolError("SCRAM channel binding and authorization identities are not supported")
        self._verifier = verifier
        self._header = binding + b",,"
        self._nonce = _attribute(bare, b"r") + _nonce()
        self.challenge = b"r=%b,s=%b,i=%d" % (self._nonce, base64.b64encode(verifier.salt), verifier.iterations)
        self._said = bare + b"," + self.challenge

    def verify(self, client_final: bytes) -> bytes | None:
        """The server's final message, or None if the password is wrong."""
        unproven, _, proof = client_final.rpartition(b",p=")
        if _attribute(unproven, b"r") != self._nonce or _decode(_attribute(unproven, b"c")) != self._header:
            raise ProtocolError(_MALFORMED)
        said = self._said + b"," + unproven
        client_key = _xor(_decode(proof), _mac(self._verifier.stored_key, said))
        if not hmac.compare_digest(hashlib.sha256(client_key).digest(), self._verifier.stored_key):
            return None
        return b"v=" + base64.b64encode(_mac(self._verifier.server_key, said))


class ClientExchange:
    def __init__(self) -> None:
        self._nonce = _nonce()
        self._bare = b"n=,r=" + self._nonce
        self._signature = b""
        self.first = b"n,," + self._bare

    def answer(self, challenge: bytes, password: bytes) -> bytes:
        """Slow the first time that a salt is seen."""
        nonce, iterations = _attribute(challenge, b"r"), _attribute(challenge, b"i")
        if not nonce.startswith(self._nonce) or not iterations.isdigit() or not 0 < int(iterations) <= MAX_ITERATIONS:
            raise ProtocolError(_MALFORMED)
        client_key, server_key = derive_keys(password, _decode(_attribute(challenge, b"s")), int(iterations))
        unproven = b"c=biws,r=" + nonce
        said = b",".join([self._bare, challenge, unproven])
        self._signature = _mac(server_key, said)
        proof = _xor(client_key, _mac(hashlib.sha256(client_key).digest(), said))
        return unproven + b",p=" + base64.b64encode(proof)

    def verify(self, server_final: bytes) -> None:
        if not self._signature or not hmac.compare_digest(_decode(_attribute(server_final, b"v")), self._signature):
            raise ProtocolError("the server could not prove that it knows the password")


def _nonce() -> bytes:
    return base64.b64encode(secrets.token_bytes(18))


def _mac(key: bytes, text: bytes) -> bytes:
    return hmac.digest(key, text, "sha256")


def _xor(left: bytes, right: bytes) -> bytes:
    if len(left) != len(right):
        raise ProtocolError(_MALFORMED)
    return bytes(a ^ b for a, b in zip(left, right, strict=True))


def _split(text: bytes, count: int) -> list[bytes]:
    parts = text.split(b",", count - 1)
    if len(parts) != count:
        raise ProtocolError(_MALFORMED)
    return parts


def _attribute(text: bytes, name: bytes) -> bytes:
    for part in text.split(b","):
        if part.startswith(name + b"="):
            return part[2:]
    raise ProtocolError(_MALFORMED)


def _decode(text: bytes) -> bytes:
    try:
        return base64.b64decode(text, validate=True)
    except binascii.Error:
        raise ProtocolError(_MALFORMED) from None
