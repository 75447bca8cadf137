"""Which request failed, whether it was a write, and what key it carried.

Most clients leave the request off some or all of their errors, but the traceback still holds their frames.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from .._runtime import chains
from . import probe, tables
from .responses import host_of
from .verdict import FAILED, LOST, Effect, Verdict, Write

# Where a response, or an object that is reading one, keeps its request's method.
_METHOD_PATHS = (("_method",), ("_original_response", "_method"), ("fp", "_method"))
# What process pools leave of a traceback.
_REMOTE_TRACEBACKS = ("_RemoteTraceback", "RemoteTraceback")


class Request:
    """What could be seen of one request, in all the hops of its redirects."""

    def __init__(self, source: object) -> None:
        self.source = id(source)
        self.sdk: str | None = None  # the package that made it, unless a plain client did
        self.methods: set[str] = set()
        self.key: str | None = None
        self.renews_key = False
        self.host: str | None = None
        self.redirected = False
        self.answered = False  # by a redirect that may say "done, look over there", unlike a 307 or 308
        self.was_sent_by_a_client = False  # rather than made up, as the errors in a unit test are

    def see(self, method: Any, headers: Any = None, url: Any = None) -> None:
        if isinstance(method, str):
            self.methods.add(method.upper())
        if headers is not None:
            self.key = self.key or key_in(headers)
        self.host = self.host or probe.host(url)

    def see_request(self, request: Any) -> None:
        if request is not None:
            method = probe.get(request, "method")
            if method is None and probe.package(type(request).__module__) == "urllib":
                method = request.get_method()  # POST if it has data
            self.see(method, probe.get(request, "headers"), probe.get(request, "url"))

    def see_response(self, response: Any) -> None:
        self.see_request(probe.first(response, tables.REQUEST_PATHS))
        self.see(probe.first(response, _METHOD_PATHS))
        history = probe.get(response, "history") or probe.get(response, "retries", "history")
        for hop in history if type(history) in (list, tuple) else ():
            if probe.get(hop, "redirect_location") or probe.get(hop, "headers") is not None:
                self.redirected = True
                self.answered |= (probe.get(hop, "status_code") or probe.get(hop, "status")) in (301, 302, 303)
                self.see("POST" if probe.get(hop, "status") == 303 else probe.get(hop, "method"))  # as in `see_frame`
                self.see_request(probe.first(hop, tables.REQUEST_PATHS))
        if probe.get(response, "redirect_count"):  # curl does not say how the method fared
            self.redirected = True
            self.see("GET")

    def see_frame(self, frame: FrameType) -> None:
        names = dict(frame.f_locals)
        owner = names.get("self")
        self.see(names.get("method"), names.get("headers"), names.get("url"))
        self.see_response(owner)
        self.see(probe.first(names, _METHOD_PATHS))
        self.see_request(names.get("request"))
        self.see_request(names.get("req"))
        if type(history := names.get("history")) is list and history:
            self.redirected = True
            self.see_request(probe.first(history[0], tables.REQUEST_PATHS))
        elif frame.f_code.co_name in tables.REDIRECT_FUNCTIONS or names.get("redirect_location"):
            self.redirected = True
            if (
                probe.get(names, "response", "status") == 303
            ):  # urllib3 forgets the first method, but 303 answers writes
                self.see("POST")

    def is_write(self, failure: Verdict) -> bool:
        if self.methods:
            return not self.methods.isdisjoint(tables.WRITE_METHODS)
        return self.was_sent_by_a_client and failure.transient

    def effect(self, failure: Verdict) -> Effect:
        """A failure describes only the last hop. An earlier one was answered, so it may have been applied."""
        if self.sdk == "stripe" and (failure.status or 0) >= 500:  # Stripe says that the outcome is unknown
            return LOST
        if not self.redirected:
            return failure.effect
        became_a_read = len(self.methods) > 1
        passed_on = failure.status is not None and not (self.answered or became_a_read)
        return max(failure.effect, FAILED) if passed_on else LOST


def key_in(headers: Any) -> str | None:
    """The values of the known key headers, if there are any."""
    found = probe.headers(headers)
    return " ".join(found[name] for name in tables.KEY_HEADERS if found.get(name)) or None


def add_to(verdict: Verdict, request: Request | None, failure: Verdict) -> None:
    """Add a request to an attempt's verdict, given how that request failed."""
    if request is not None:
        effect = request.effect(failure)
        if request.is_write(failure):
            verdict.writes += (Write(effect, request.key, request.renews_key, request.source),)
        verdict.effect = max(verdict.effect, effect)
        verdict.host = verdict.host or request.host


def answered_by(response: Any) -> Request | None:
    """The request behind a returned response, unless it is from an SDK that makes no writes."""
    request, client = Request(response), _client_of(response)
    if client == "slack_sdk":
        request.see(probe.get(response, "http_verb") or "POST")  # a webhook's has no verb
    elif client in tables.SDKS:
        return None
    else:
        request.see_response(response)
    return request


def went_through_a_client(error: BaseException) -> bool:
    trace = chains.traceback_of(error)
    while trace is not None and _author(trace.tb_frame.f_globals.get("__name__")) not in tables.CLIENTS:
        trace = trace.tb_next
    return trace is not None


def requests_in(chain: list[BaseException]) -> Iterator[tuple[BaseException, Request]]:
    """Each request that shows in a chain of errors, with the outermost error that its failure caused."""
    for errors in _split(chain) if len(chain) != 1 else (chain,):
        if (request := _request_behind(errors)) is not None:
            yield errors[0], request


def was_caught_by_the_program(error: BaseException) -> bool:
    """An error that a client caught is part of that client's failure. One that the program caught is not."""
    trace = chains.traceback_of(error)
    return trace is not None and _author(trace.tb_frame.f_globals.get("__name__")) == "program"


def _split(chain: list[BaseException]) -> list[list[BaseException]]:
    groups = [chain[:1]] if chain else []
    group_of = {id(link): groups[0] for link in chain[:1]}
    for link in chain:
        for earlier in (chains.cause_of(link), chains.context_of(link)):
            if id(earlier) not in group_of and id(earlier) in map(id, chain):
                group = group_of.get(id(link))
                if group is None or was_caught_by_the_program(earlier):
                    groups.append(group := [])
                group.append(earlier)
                group_of[id(earlier)] = group
    return groups


@functools.lru_cache(1024)
def _author(module: object) -> str:
    """A known client's package, `"plumbing"` or `"program"`."""
    if (package := probe.package(module)) in tables.CLIENTS:
        return package
    return "plumbing" if package in tables.PLUMBING or package in sys.stdlib_module_names else "program"


@functools.lru_cache(1024)
def _client_of_class(kind: type) -> str:
    packages = (probe.package(base.__module__) for base in kind.__mro__)
    return next((package for package in packages if package in tables.CLIENTS), "")


def _client_of(thing: object) -> str:
    """The known client that made this error or response, or else an empty string."""
    kind: type = type(thing)
    return _client_of_class(kind)


def _request_behind(errors: list[BaseException]) -> Request | None:
    frames: list[tuple[str, FrameType]] = []
    sdk, source = None, None
    for error in errors:
        client, caller, known = _client_of(error), None, len(frames)
        for frame in chains.frames(error):
            author = _author(frame.f_globals.get("__name__"))
            if author in tables.CLIENTS:
                frames.append((author, frame))
                # An SDK further out may only have called the program back, as Google's retry wrapper does.
                if author in tables.PLAIN_CLIENTS and caller in tables.SDKS:
                    sdk = sdk or caller
            if author != "plumbing":
                caller = author
        sdk = client if client in tables.SDKS and sdk is None else sdk
        if source is None and (client or len(frames) > known or _has_response(error)):
            source = error
    if source is None:
        return None

    request = Request(source)
    for error in errors:
        request.host = request.host or host_of(error)
        if error is source or _client_of(error):
            request.see_response(error)
            request.see_response(probe.get(error, "response"))
    for author, frame in frames:
        if author in tables.PLAIN_CLIENTS:
            request.see_frame(frame)
    if sdk is None:
        if not request.methods:
            request.see_response(_response_being_read(source, frames))
        remote = any(type(error).__name__ in _REMOTE_TRACEBACKS for error in errors)
        sent = remote or any(author in tables.PLAIN_CLIENTS for author, _ in frames)
        request.was_sent_by_a_client = sent and isinstance(source, Exception) and not _is_websocket(frames)
    else:
        request.sdk, request.methods, request.key = sdk, set(), None
        if reader := _SDK_READERS.get(sdk):
            variables = [dict(frame.f_locals) for author, frame in frames if author == sdk]
            reader(request, variables)
    return request


def _has_response(error: BaseException) -> bool:
    """Whether an error of the program's own, or of an unknown SDK, holds a plain client's response."""
    if type(error).__module__ == "builtins" and not vars(error):
        return False
    return _client_of(probe.get(error, "response")) in tables.PLAIN_CLIENTS


def _response_being_read(error: BaseException, frames: list[tuple[str, FrameType]]) -> Any:
    """aiohttp's stream of a body does not know its response, but the code that reads from it has both."""
    readers = [frame.f_locals["self"] for author, frame in frames if author == "aiohttp" and "self" in frame.f_locals]
    for frame in chains.frames(error) if readers else ():
        for value in list(frame.f_locals.values()):
            if _client_of(value) == "aiohttp" and any(probe.get(value, "content") is reader for reader in readers):
                return value
    return None


def _is_websocket(frames: list[tuple[str, FrameType]]) -> bool:
    return any(
        frame.f_globals["__name__"].startswith(("aiohttp.client_ws", "aiohttp._websocket")) for _, frame in frames
    )


# Each reader is given the variables of the SDK's frames, outermost first. It says "POST" for a write.


def _read_stripe(request: Request, frames: list[dict[str, Any]]) -> None:
    """Stripe makes a new key for each call, unless it is given one."""
    methods = [names["method"] for names in frames if isinstance(names.get("method"), str)]
    request.see(methods[-1] if methods else "POST")
    for names in frames:
        request.key = request.key or probe.get(names, "options", "idempotency_key")
        request.key = request.key or key_in(probe.get(names, "options", "headers") or {})
    request.renews_key = request.key is None


def _read_slack(request: Request, frames: list[dict[str, Any]]) -> None:
    """Slack sends everything as a POST, but its methods say which of them only read."""
    request.see(next((names["http_verb"] for names in frames if "http_verb" in names), "POST"))


def _read_botocore(request: Request, frames: list[dict[str, Any]]) -> None:
    """botocore fills in a new random token for each call of an operation that takes one, unless it is given one."""
    for names in frames:
        for member in probe.get(names, "operation_model", "idempotent_members") or ():
            request.see("POST")
            request.key = request.key or probe.get(names, "api_params", member)
            request.renews_key = request.key is None


_SDK_READERS: dict[str, Callable[[Request, list[dict[str, Any]]], None]] = {
    "botocore": _read_botocore,
    "slack_sdk": _read_slack,
    "stripe": _read_stripe,
}
