"""grpcio."""

import re
from typing import Any

from .. import hints, probe
from ..family import Family
from ..verdict import FAILED, LOST, NOT_APPLIED, Verdict

_STATUSES = {
    "INVALID_ARGUMENT": 400,
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "ABORTED": 409,
    "RESOURCE_EXHAUSTED": 429,
    "INTERNAL": 500,
    "UNAVAILABLE": 503,
    "DEADLINE_EXCEEDED": 504,
}
_FINAL = r"CERTIFICATE_VERIFY_FAILED|larger than max"
_NOT_SENT = (
    r"failed to connect to all addresses|DNS resolution failed|errors resolving|CLIENT: Sent message larger"
    r"|SERVER: Received message larger"
)
_DETAILS = "grpc-status-details-bin"
# The seconds and nanoseconds of a packed RetryInfo. Its class is in a package that grpcio does not bring.
_VARINT = rb"([\x80-\xff]{0,9}[\x00-\x7f])"
_RETRY_INFO = rb"(?s)google\.rpc\.RetryInfo\x12.\x0a.(?:\x08" + _VARINT + rb")?(?:\x10" + _VARINT + rb")?"


class Grpc(Family):
    """Each code is judged as the HTTP status that it stands for. The methods are given the failed call."""

    packages = ("grpc",)

    def status_of(self, error: Any) -> int | None:
        return _STATUSES.get(error.code().name) if callable(probe.get(error, "code")) else None

    def headers_of(self, source: Any) -> dict[str, str]:
        trailers = tuple(source.trailing_metadata() or ())
        headers = probe.headers(trailers)
        if delay := re.search(_RETRY_INFO, _details(source)):
            seconds, nanoseconds = (_number(varint or b"") for varint in delay.groups())
            headers["retry-after"] = f"{seconds + nanoseconds / 1e9:.9f}"
        return headers

    def body_of(self, source: Any) -> str:
        return probe.as_text([source.details(), _details(source)])

    def response_of(self, error: Any) -> Any:
        return None

    def amend(self, error: Any, verdict: Verdict) -> None:
        details, status = error.details() or "", verdict.status or 0
        if final := re.search(_FINAL, details):
            verdict.transient = verdict.throttled = False
        if re.search(_NOT_SENT, details) or (status < 500 and not final):
            verdict.effect = NOT_APPLIED
        else:  # UNAVAILABLE also covers a break after the request was sent, and a reply may be refused as too large
            verdict.effect = FAILED if status == 500 else LOST
        verdict.conflict = status == 409
        if (pushback := self.headers_of(error).get("grpc-retry-pushback-ms")) is not None:
            wait = hints.parse_retry_after(pushback.strip() + "ms")
            verdict.transient, verdict.hint = verdict.transient and wait is not None, wait or None


def _details(call: Any) -> bytes:
    return next((value for name, value in call.trailing_metadata() or () if name == _DETAILS), b"")


def _number(varint: bytes) -> int:
    return sum((byte & 0x7F) << 7 * place for place, byte in enumerate(varint))
