"""PostgreSQL's MD5 password exchange."""

import hashlib


def md5_answer(user: bytes, password: bytes, salt: bytes) -> bytes:
    stored = hashlib.md5(password + user).hexdigest().encode()
    return b"md5" + hashlib.md5(stored + salt).hexdigest().encode()
