"""Python's own errors, those of this package, and the libraries that clients are built on."""

import errno
import re
from typing import Any

from ..._runtime import chains
from ..family import CUT_OFF, FINAL, REJECTED, UNSENT, ErrorKind, Family, tunnel_refused

_UNREACHABLE = (errno.ENETUNREACH, errno.EHOSTUNREACH, errno.ENETDOWN, errno.EHOSTDOWN, errno.ENETRESET)
_TUNNEL = r"Tunnel connection failed: ([0-9]{3})"
_BAD_RECORD = r"(?i)\[SSL.*(bad.record.mac|record.layer.failure)"  # OpenSSL before 3.2, and since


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
        if _is_a_corrupt_record(error):
            return CUT_OFF
        if type(error) is OSError and (tunnel := re.match(_TUNNEL, str(error))):
            return tunnel_refused(int(tunnel[1]))
        return by_class or (CUT_OFF if error.errno in _UNREACHABLE else None)


def _is_a_corrupt_record(error: OSError) -> bool:
    """In a handshake, OpenSSL says the same of a port that does not speak TLS, which no retry will mend."""
    if not re.match(_BAD_RECORD, str(error.strerror)):
        return False
    return all(frame.f_code.co_name != "do_handshake" for frame in chains.frames(error))
