"""Mock authentication: secrets for unknown users, so that their logins fail exactly as a wrong password does."""

import hashlib
import secrets
from collections.abc import Sequence
from typing import Final

from pgweir.auth.scram import ITERATIONS, SALT_SIZE
from pgweir.config.secrets import Md5Secret, Password, ScramSecret, Secret

DEFAULT_MODEL: Final = ScramSecret(bytes(SALT_SIZE), ITERATIONS, b"", b"")
KEY: Final = bytearray(secrets.token_bytes(32))  # workers copy the parent's, so that all give the same salts


def salt_for(user: bytes, size: int = SALT_SIZE) -> bytes:
    return (_secret_bytes(b"salt", user) * (size // 32 + 1))[:size]


def mock_secret_for(user: bytes, models: Sequence[Secret]) -> Secret:
    """A secret of the same kind as one of `models`, always the same for one name, that no client can match."""
    model = models[int.from_bytes(_secret_bytes(b"model", user)) % len(models)] if models else DEFAULT_MODEL
    if isinstance(model, ScramSecret):
        return mock_scram_secret(user, model)
    unknown = _secret_bytes(b"secret", user)[:16].hex().encode()
    return Md5Secret(unknown) if isinstance(model, Md5Secret) else Password(unknown)


def mock_scram_secret(user: bytes, model: ScramSecret = DEFAULT_MODEL) -> ScramSecret:
    unknown = _secret_bytes(b"secret", user)
    return ScramSecret(salt_for(user, len(model.salt)), model.iterations, unknown, unknown)


def _secret_bytes(purpose: bytes, user: bytes) -> bytes:
    return hashlib.blake2s(purpose + b"\0" + user, key=KEY).digest()
