"""Plain HTTP clients, whose POSTs and PATCHes are writes.

Most leave the request off some or all of their errors, but the traceback still holds their frames.
"""

from collections.abc import Sequence
from types import FrameType
from typing import Any

from .._runtime import chains
from . import probe
from .family import Family, Frames
from .request import METHOD_PATHS, Request

_REMOTE_TRACEBACKS = ("_RemoteTraceback", "RemoteTraceback")  # what process pools leave of a traceback


class PlainClient(Family):
    """A client that sends whatever request it is given."""

    is_plain = True

    def describe(self, request: Request, errors: Sequence[BaseException], frames: Frames) -> None:
        for error in errors:
            self.describe_response(request, error)
            self.describe_response(request, probe.get(error, "response"))
        for family, frame in frames:
            family.see_frame(request, frame)
        # An error that went through no client's code was made up, as those in a unit test are, and is no request.
        was_sent = frames or any(type(chains.cause_of(error)).__name__ in _REMOTE_TRACEBACKS for error in errors)
        # A cancellation with no method in sight may have struck while a client was only being closed.
        request.write_if_cut_off = bool(was_sent) and all(isinstance(error, Exception) for error in errors)

    def describe_response(self, request: Request, response: Any) -> None:
        request.see_response(response)

    def see_frame(self, request: Request, frame: FrameType) -> None:
        names = dict(frame.f_locals)
        request.see(names.get("method"), names.get("headers"), names.get("url"))
        request.see(probe.first(names, METHOD_PATHS))
        self.describe_response(request, names.get("self"))
        request.see_request(names.get("request"))
        request.see_request(names.get("req"))
        if type(history := names.get("history")) is list and history:
            request.see_redirect()
            request.see_response(history[0])


ANY_PLAIN_CLIENT = PlainClient()
