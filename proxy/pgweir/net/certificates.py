"""Reading and making X.509 certificates. The library takes 8 MB, so the usual ones are read without it."""

# ruff: noqa: PLC0415

import base64
import hashlib
import ipaddress
import re
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Final

if TYPE_CHECKING:
    import datetime

# The usual signature algorithms, by their encoded OIDs: RSA (RFC 4055), then ECDSA (RFC 5758).
_SIGNATURE_HASHES: Final = {
    "06092a864886f70d01010b": "sha256",
    "06092a864886f70d01010c": "sha384",
    "06092a864886f70d01010d": "sha512",
    "06082a8648ce3d040302": "sha256",
    "06082a8648ce3d040303": "sha384",
    "06082a8648ce3d040304": "sha512",
}


@lru_cache(maxsize=64)
def end_point_hash(der: bytes) -> bytes:
    """What tls-server-end-point binds to (RFC 5929). Empty where the signature names no hash, as with Ed25519."""
    name = _SIGNATURE_HASHES.get(_signature_oid(der).hex()) or _unusual_signature_hash(der)
    return hashlib.new("sha256" if name in ("md5", "sha1") else name, der).digest() if name else b""


def _signature_oid(der: bytes) -> bytes:
    """A certificate holds what is signed, the algorithm and the signature. An algorithm begins with its OID."""
    signed, _ = _content(der, 0)
    _, algorithm = _content(der, signed)
    oid, _ = _content(der, algorithm)
    return der[oid : _content(der, oid)[1]]


def _content(der: bytes, at: int) -> tuple[int, int]:
    """Where the content of the DER element at `at` begins and ends."""
    size, start = int.from_bytes(der[at + 1 : at + 2]), at + 2
    if size > 0x80:  # the number of bytes that hold the size
        start += size - 0x80
        size = int.from_bytes(der[at + 2 : start])
    return start, start + size


def _unusual_signature_hash(der: bytes) -> str:
    from cryptography import exceptions, x509

    try:
        algorithm = x509.load_der_x509_certificate(der).signature_hash_algorithm
    except (ValueError, exceptions.UnsupportedAlgorithm):
        return ""
    return "" if algorithm is None else algorithm.name


def first_certificate(pem: bytes) -> bytes:
    """In DER. Raises ValueError."""
    if not (found := re.search(rb"-----BEGIN (?:X509 )?CERTIFICATE-----([^-]+)-----END ", pem)):
        raise ValueError("no certificate")
    return base64.b64decode(found[1])


def distinguished_name(der: bytes) -> str:
    """The certificate's subject, as RFC 2253 and OpenSSL write it."""
    from cryptography import x509

    short = {x509.NameOID.EMAIL_ADDRESS: "emailAddress", x509.NameOID.SERIAL_NUMBER: "serialNumber"}
    return x509.load_der_x509_certificate(der).subject.rfc4514_string(short)


def expiry(pem: bytes) -> "datetime.datetime":
    from cryptography import x509

    return x509.load_pem_x509_certificate(pem).not_valid_after_utc


def common_name(certificate: dict[str, Any]) -> str:
    """`certificate` is as the ssl module decodes it."""
    return next((value for part in certificate.get("subject", ()) for key, value in part if key == "commonName"), "")


def is_for_host(certificate: dict[str, Any], host: str) -> bool:
    """Whether the certificate matches `host` by libpq's rules. OpenSSL's never look for an address among the names."""
    alternatives = certificate.get("subjectAltName", ())
    names = [value for kind, value in alternatives if kind == "DNS"]
    addresses = [_address(value) for kind, value in alternatives if kind == "IP Address"]
    address = _address(host)
    if address is not None and address in addresses:
        return True
    if not (names if address is None else addresses):
        names.append(common_name(certificate))
    label, dot, domain = host.lower().partition(".")
    return any(name.lower() in (host.lower(), *([f"*.{domain}"] if label and dot and domain else [])) for name in names)


def _address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(text.strip())
    except ValueError:
        return None


def self_signed() -> tuple[bytes, bytes]:
    """A certificate and its key, in PEM."""
    import datetime

    from cryptography import x509
    from cryptography.hazmat.primitives import hashes
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "pgweir")])
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(
        name, name, key.public_key(), x509.random_serial_number(), now - day, now + 3650 * day
    )
    certificate = builder.sign(key, hashes.SHA256())
    return certificate.public_bytes(Encoding.PEM), key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
