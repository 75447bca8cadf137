"""The websockets package."""

from typing import Any

from ..._runtime import chains
from .. import probe
from ..family import CUT_OFF, FINAL, UNSENT, ErrorKind, Family, tunnel_refused

_MAY_PASS = (1001, 1006, 1011, 1012, 1013, 1014)  # going away, dropped, an internal error, a restart, try later


class WebSockets(Family):
    """A dropped connection is retried: it is the connection that failed, rather than one write."""

    packages = ("websockets",)
    errors = {CUT_OFF: "ConnectionClosed"}

    def kind_of(self, error: Any, by_class: ErrorKind | None) -> ErrorKind | None:
        name = type(error).__name__
        if name == "InvalidMessage":
            return UNSENT if isinstance(chains.cause_of(error), EOFError | ConnectionError) else FINAL
        if name == "InvalidProxyStatus":
            return tunnel_refused(error.response.status_code)
        if by_class is CUT_OFF and (close := probe.get(error, "rcvd") or probe.get(error, "sent")) is not None:
            return CUT_OFF if close.code in _MAY_PASS else FINAL
        return by_class
