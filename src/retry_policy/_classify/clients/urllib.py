"""urllib and http.client, and httplib2, which is built on the latter."""

from types import FrameType
from typing import Any

from .. import probe
from ..family import CUT_OFF, REJECTED, SUSPECT, UNSENT, ErrorKind
from ..plain import PlainClient
from ..request import Request


class Urllib(PlainClient):
    """Its `HTTPError` is the response too."""

    packages = ("http.client", "httplib2", "urllib.error", "urllib.request", "urllib.response")
    errors = {
        CUT_OFF: "IncompleteRead BadStatusLine ContentTooShortError",
        UNSENT: "ServerNotFoundError",
        SUSPECT: "URLError",
        REJECTED: "InvalidURL",
    }

    def kind_of(self, error: Any, by_class: ErrorKind | None) -> ErrorKind | None:
        return None if hasattr(error, "hdrs") else by_class

    def response_of(self, error: Any) -> Any:
        return error

    def see_frame(self, request: Request, frame: FrameType) -> None:
        super().see_frame(request, frame)
        if callable(get_method := probe.get(frame.f_locals.get("req"), "get_method")):
            request.see(get_method())  # POST if it has data
        if frame.f_code.co_name == "http_error_302" or frame.f_locals.get("redirect_method"):
            request.see_redirect()
