"""curl-cffi."""

import re
from typing import Any

from .. import probe
from ..family import CUT_OFF, REJECTED, UNSENT, ErrorKind, tunnel_refused
from ..plain import PlainClient
from ..request import Request

_CODES = {5: UNSENT, 7: UNSENT, 16: CUT_OFF, 92: CUT_OFF}
_TLS_CONNECT = 35  # both for a dropped handshake and for TLS spoken to a plain port
_DROPPED = r"(?i)SSL_ERROR_SYSCALL|closed abruptly|reset by peer|unexpected eof"
_TUNNEL = r"CONNECT tunnel failed, response ([0-9]{3})"


class Curl(PlainClient):
    """Its errors have libcurl's codes, and never wrap a socket's."""

    packages = ("curl_cffi",)
    client_classes = ("BaseSession",)
    errors = {
        CUT_OFF: "ConnectionError Timeout IncompleteRead",
        UNSENT: "DNSError",
        REJECTED: "SSLError InvalidSchema InvalidURL",
    }

    def kind_of(self, error: Any, by_class: ErrorKind | None) -> ErrorKind | None:
        code = probe.get(error, "code")
        if tunnel := re.search(_TUNNEL, str(error)):
            return tunnel_refused(int(tunnel[1]))
        if code == _TLS_CONNECT and re.search(_DROPPED, str(error)):
            return UNSENT
        return _CODES.get(code, by_class)

    def describe_response(self, request: Request, response: Any) -> None:
        super().describe_response(request, response)
        if probe.get(response, "redirect_count"):  # it does not say of what kind
            request.see_redirect(303)
