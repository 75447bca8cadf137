"""Tornado's HTTP client."""

import re
from collections.abc import Sequence
from typing import Any

from .. import probe
from ..family import CUT_OFF, UNSENT, ErrorKind, Frames, variables
from ..plain import PlainClient
from ..request import Request

_NO_ANSWER = 599  # not a status, but its word for a timeout or a drop


class Tornado(PlainClient):
    """The status is its error's `code`."""

    packages = ("tornado.httpclient", "tornado.simple_httpclient", "tornado.curl_httpclient", "tornado.iostream")
    client_classes = ("AsyncHTTPClient", "HTTPClient")
    status_paths = (("code",),)

    def kind_of(self, error: Any, by_class: ErrorKind | None) -> ErrorKind | None:
        if probe.get(error, "code") != _NO_ANSWER:
            return by_class
        unsent = re.search(r"while connecting|in request queue", str(error))
        return (UNSENT if unsent else CUT_OFF)._replace(judged_by_status=False)

    def describe(self, request: Request, errors: Sequence[BaseException], frames: Frames) -> None:
        super().describe(request, errors, frames)
        for names in variables(frames, self):
            if isinstance(names.get("request"), str):  # a URL, given to the sync client
                request.see(probe.get(names, "kwargs", "method") or "GET", probe.get(names, "kwargs", "headers"))
        # The async client hands its errors over in a future, so they may show neither a request nor a frame.
        request.write_if_cut_off = True
