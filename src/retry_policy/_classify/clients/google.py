"""Google's clients: api-core and all that is built on it, the discovery client, google-auth and google-genai."""

import re
from typing import Any

from .. import probe
from ..family import SUSPECT, UNSENT, ErrorKind, Family
from ..verdict import LOST, Verdict
from .grpc import Grpc

_GRPC = Grpc()
_GATEWAY_PAGE = r"(?i)\b50[0234]\b|bad gateway"


def _grpc_call(error: Any) -> Any:
    call = probe.get(error, "response")
    return call if callable(probe.get(call, "trailing_metadata")) else None


class Google(Family):
    """api-core turns a gRPC error into one of its own, and keeps the failed call as its `response`."""

    packages = ("google", "googleapiclient", "google_auth_httplib2")
    client_classes = ("Client",)
    errors = {SUSPECT: "RetryError TransportError"}
    status_paths = (("code",),)
    header_paths = (("resp",),)

    def kind_of(self, error: Any, by_class: ErrorKind | None) -> ErrorKind | None:
        if type(error).__name__ != "RefreshError":
            return by_class
        # No token could be had, so the request itself was never sent. A gateway's page comes as the only argument.
        from_a_gateway = len(error.args) == 1 and re.search(_GATEWAY_PAGE, probe.as_text(error.args[0]))
        return UNSENT if probe.get(error, "retryable") or from_a_gateway else SUSPECT

    def status_of(self, error: Any) -> int | None:
        call = _grpc_call(error)
        return super().status_of(error) if call is None else _GRPC.status_of(call)

    def headers_of(self, source: Any) -> dict[str, str]:
        call = _grpc_call(source)
        return super().headers_of(source) if call is None else _GRPC.headers_of(call)

    def body_of(self, source: Any) -> str:
        if (call := _grpc_call(source)) is not None:
            return _GRPC.body_of(call)
        details = probe.get(source, "details")
        if type(details) is list:  # protocol buffers, or dicts
            details = [each if type(each) is dict else str(each) for each in details[:16]]
        return f"{super().body_of(source)} {probe.as_text(details)}"

    def amend(self, error: Any, verdict: Verdict) -> None:
        if (call := _grpc_call(error)) is not None:
            _GRPC.amend(call, verdict)
        elif verdict.status == 503:  # UNAVAILABLE is not always safe for writes
            verdict.effect = LOST
        else:
            verdict.conflict = type(error).__name__ == "Aborted"
