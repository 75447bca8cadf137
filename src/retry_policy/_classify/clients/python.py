"""Python's own errors, those of this package, and the libraries that clients are built on."""

import errno
import re
from typing import Any

from ..family import CUT_OFF, FINAL, REJECTED, UNSENT, ErrorKind, Family, tunnel_refused

_UNREACHABLE = (errno.ENETUNREACH, errno.EHOSTUNREACH, errno.ENETDOWN, errno.EHOSTDOWN, errno.ENETRESET)
_TUNNEL = r"Tunnel connection failed: ([0-9]{3})"


class Python(Family):
    """The standard library belongs here too, unless another family claims a part of it."""

    packages = (
        "aiohappyeyeballs",
        "anyio",
        "greenlet",
        "h11",
        "h2",
        "outcome",
        "retry_policy",
        "trio",
        "uvloop",
        "wrapt",
    )
    makes_requests = False
    errors = {
        CUT_OFF: "ConnectionError TimeoutError IncompleteReadError TooSlowError "
        "SSLEOFError SSLZeroReturnError SSLSyscallError SSLWantReadError SSLWantWriteError",
        UNSENT: "ConnectionRefusedError gaierror UnmatchedWrite",
        REJECTED: "SSLCertVerificationError CircuitOpenError LimitError SpentStream",
        FINAL: "SSLError RetryPolicyError",
    }

    def kind_of(self, error: Any, by_class: ErrorKind | None) -> ErrorKind | None:
        if not isinstance(error, OSError):
            return by_class
        if error.filename is not None:  # a local file
            return by_class and FINAL
        if "BAD_RECORD_MAC" in str(getattr(error, "reason", "")):  # a TLS record was corrupted on its way
            return CUT_OFF
        if type(error) is OSError and (tunnel := re.match(_TUNNEL, str(error))):
            return tunnel_refused(int(tunnel[1]))
        return by_class or (CUT_OFF if error.errno in _UNREACHABLE else None)
