"""What a family of clients tells the classifier. Each file in `clients` has one family, and imports no client."""

from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

from . import probe
from .request import Request
from .verdict import LOST, NOT_APPLIED, Effect, Verdict


class ErrorKind(NamedTuple):
    """What an error says of a failure, apart from any status."""

    transient: bool
    effect: Effect = LOST
    wraps: bool = False  # an error further down the chain may know better
    judged_by_status: bool = True  # an error status that it carries knows better
    conflict: bool = False  # its transaction was rolled back, and may succeed if it is run again
    aftermath: bool = False  # clean-up met a broken connection, so the error before it is the real failure


FINAL = ErrorKind(False)
REJECTED = ErrorKind(False, NOT_APPLIED)  # a bad URL, header or certificate
CUT_OFF = ErrorKind(True)  # timed out, reset, dropped or truncated
UNSENT = ErrorKind(True, NOT_APPLIED)  # no connection could be made, or the answer was "try later"
CONNECTING = ErrorKind(True, NOT_APPLIED, wraps=True)  # unsent, unless what it wraps is final
WRAPPER = ErrorKind(True, wraps=True)  # transient, unless what it wraps is final
SUSPECT = ErrorKind(False, wraps=True)  # final, unless what it wraps is transient
OWN_ANSWER = ErrorKind(False, judged_by_status=False)  # a web route's reply to its own caller
CONFLICT = ErrorKind(False, NOT_APPLIED, conflict=True)
AFTERMATH = ErrorKind(False, aftermath=True)

Path = tuple[str, ...]  # from an error or response to a fact. A step is an attribute or, in a dict, a key
Frames = Sequence[tuple["Family", FrameType]]  # outermost first


class Family:
    """Set `packages`, and override whatever these clients do in a way of their own."""

    packages: tuple[str, ...] = ()  # top-level names, or names of two parts
    errors: Mapping[ErrorKind, str] = {}  # class names, separated by spaces. The nearest in an error's MRO decides
    client_classes: tuple[str, ...] = ()  # these say how a call is made, so a new one does not make a new call

    status_paths: tuple[Path, ...] = ()  # tried before the usual ones
    header_paths: tuple[Path, ...] = ()
    body_paths: tuple[Path, ...] = ()

    makes_requests = True  # False for what clients are built on, and for web frameworks
    is_plain = False  # it sends whatever request it is given, for the program or for an SDK
    is_service = False  # a database or the like, which a function often turns to after its real work
    serves = False  # its responses go out rather than come in

    def kind_of(self, error: Any, by_class: ErrorKind | None) -> ErrorKind | None:
        return by_class

    def status_of(self, error: Any) -> int | None:
        """The HTTP status that the error carries, or stands for."""
        return self.carried_status(error)

    def carried_status(self, error: Any) -> int | None:
        found = (probe.as_status(probe.get(error, *path)) for path in (*self.status_paths, *_STATUS_PATHS))
        return next(filter(None, found), None)

    def headers_of(self, source: Any) -> dict[str, str]:
        for path in (*self.header_paths, ("headers",), ("response", "headers")):
            if headers := probe.headers(probe.get(source, *path)):
                return headers
        return {}

    def body_of(self, source: Any) -> str:
        """The start of whatever body or error code the client has already loaded."""
        return " ".join([probe.body(source), *(probe.as_text(probe.get(source, *path)) for path in self.body_paths)])

    def response_of(self, error: Any) -> Any:
        """What to release if the call goes on without it."""
        return probe.get(error, "response")

    def amend(self, error: Any, verdict: Verdict) -> None:
        """Have the last word on an error that has been judged by its status."""

    def describe(self, request: Request, errors: Sequence[BaseException], frames: Frames) -> None:
        """Say whether the operation that failed was a write. By default it was not, as its maker would retry it."""

    def describe_response(self, request: Request, response: Any) -> None:
        """The same, for a response that was returned."""

    def see_frame(self, request: Request, frame: FrameType) -> None:
        """For plain clients: add what one of their frames shows."""


_STATUS_PATHS = (("status_code",), ("status",), ("response", "status_code"), ("response", "status"))


def variables(frames: Frames, family: Family) -> list[dict[str, Any]]:
    """Those of each frame of one family, outermost first."""
    return [dict(frame.f_locals) for author, frame in frames if author is family]


def functions(frames: Frames) -> set[str]:
    return {frame.f_code.co_name for _, frame in frames}


def tunnel_refused(status: int) -> ErrorKind:
    """A proxy has answered CONNECT with this status, so the request itself was never sent."""
    return (UNSENT if status in (408, 429) or status >= 500 else REJECTED)._replace(judged_by_status=False)
