"""urllib3, and its fork for niquests."""

import re
from types import FrameType
from typing import Any

from .. import probe
from ..family import CUT_OFF, REJECTED, SUSPECT, UNSENT, WRAPPER
from ..plain import PlainClient
from ..request import Request

_STATUS_IN_TEXT = r"too many ([45][0-9][0-9]) error responses"  # all that is kept when its own retries run out


class Urllib3(PlainClient):
    """After a 303 it forgets the first method, but a 303 is the answer to a write."""

    packages = ("urllib3", "urllib3_future")
    client_classes = ("PoolManager",)
    errors = {
        CUT_OFF: "TimeoutError ProtocolError IncompleteRead",
        UNSENT: "ConnectTimeoutError EmptyPoolError",
        WRAPPER: "MaxRetryError ProxyError",
        SUSPECT: "SSLError",
        REJECTED: "LocationValueError",
    }

    def status_of(self, error: Any) -> int | None:
        in_text = isinstance(error, Exception) and re.fullmatch(_STATUS_IN_TEXT, str(error))
        return int(in_text[1]) if in_text else super().status_of(error)

    def describe_response(self, request: Request, response: Any) -> None:
        super().describe_response(request, response)
        history = probe.get(response, "retries", "history")
        for hop in history if type(history) is tuple else ():
            if hop.redirect_location:
                request.see_redirect(hop.status)
                request.see("POST" if hop.status == 303 else hop.method)

    def see_frame(self, request: Request, frame: FrameType) -> None:
        super().see_frame(request, frame)
        if frame.f_locals.get("redirect_location"):
            request.see_redirect()
            if probe.get(frame.f_locals.get("response"), "status") == 303:
                request.see("POST")
