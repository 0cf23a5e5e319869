"""A user with two secrets: which exchange can check both, and which of them a credential belongs to."""

from collections.abc import Sequence

from pgweir.auth.md5 import md5_secret
from pgweir.auth.scram import Keys
from pgweir.config.secrets import Md5Secret, Password, ScramSecret, Secret


def needs_md5(secrets: Sequence[Secret]) -> bool:
    """Whether one is an MD5 hash, and MD5 can check the first too, which is the current one."""
    return not isinstance(secrets[0], ScramSecret) and any(isinstance(each, Md5Secret) for each in secrets)


def scram_salting(secrets: Sequence[Secret]) -> tuple[bytes, int] | None:
    """The salt goes out before the client's proof comes in. A plain password suits any, so a verifier's is chosen."""
    return next(((each.salt, each.iterations) for each in secrets if isinstance(each, ScramSecret)), None)


def is_of(credential: Password | Md5Secret | Keys | None, secret: Secret | None, user: bytes) -> bool:
    """Whether a login that was checked against `secret` could have produced `credential`."""
    if isinstance(credential, Keys):
        return credential.secret == secret
    if isinstance(credential, Password) and isinstance(secret, Md5Secret):
        return md5_secret(user, credential) == secret
    return credential is not None and credential == secret
