"""httpx and httpx2, which have the same names."""

import re
from typing import Any

from ..._runtime import chains
from .. import probe
from ..family import CONNECTING, CUT_OFF, FINAL, REJECTED, SUSPECT, UNSENT, ErrorKind, tunnel_refused
from ..plain import PlainClient

_REFUSED_STREAM = 7  # RFC 9113, section 8.7


class Httpx(PlainClient):
    """Each error has a twin in httpcore as its cause."""

    packages = ("httpx", "httpx2", "httpcore", "httpcore2")
    client_classes = ("BaseClient",)
    errors = {
        CUT_OFF: "TimeoutException NetworkError RemoteProtocolError",
        UNSENT: "ConnectTimeout PoolTimeout",
        CONNECTING: "ConnectError",
        SUSPECT: "ProxyError",
        REJECTED: "UnsupportedProtocol InvalidURL",
        FINAL: "LocalProtocolError",
    }

    def kind_of(self, error: Any, by_class: ErrorKind | None) -> ErrorKind | None:
        if type(error).__name__ == "ProxyError" and (tunnel := re.match(r"[0-9]{3}\b", str(error))):
            return tunnel_refused(int(tunnel[0]))
        if type(error).__name__ == "RemoteProtocolError" and _stream_was_refused(chains.cause_of(error) or error):
            return UNSENT
        return by_class


def _stream_was_refused(error: BaseException) -> bool:
    """HTTP/2 says so by resetting the stream, or by closing the connection short of it."""
    event = error.args[0] if error.args else None
    if type(event).__name__ == "StreamReset":
        return bool(probe.get(event, "error_code") == _REFUSED_STREAM)
    last = probe.get(event, "last_stream_id")
    ours = [frame.f_locals.get("stream_id") for frame in chains.frames(error)]
    return isinstance(last, int) and any(isinstance(stream, int) and stream > last for stream in ours)
