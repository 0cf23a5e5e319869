"""TLS errors, and their descriptions."""

import ssl


class TlsError(OSError):
    """The two ends could not agree, as opposed to one of them hanging up."""


def describe_tls_failure(error: ssl.SSLError) -> str:
    """Empty if the peer only hung up."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"certificate verify failed: {error.verify_message}"
    reason = str(error.reason or "").lower().replace("_", " ")
    return "" if "eof" in reason else reason
