"""What can be seen of the request or operation that failed."""

from typing import Any

from . import probe
from .verdict import FAILED, LOST, Effect, Verdict

_WRITE_METHODS = frozenset({"POST", "PATCH"})
KEY_HEADERS = (
    "idempotency-key",
    "x-idempotency-key",  # Open Banking
    "paypal-request-id",
    "x-payout-idempotency",  # Razorpay
    "repeatability-request-id",  # OASIS Repeatable Requests
)
_REQUEST_PATHS = (("request",), ("request_info",), ("response", "request"))
# Where a response, or an object that is reading one, keeps its request's method.
METHOD_PATHS = (("_method",), ("_original_response", "_method"), ("fp", "_method"))


class Request:
    """One request, in all the hops of its redirects."""

    def __init__(self, source: object) -> None:
        self.source = id(source)  # of the error or response that shows it
        self.methods: set[str] = set()
        self.write_if_cut_off = False  # no method is known, so it counts as a write if its reply is lost
        self.key: str | None = None
        self.ignores_our_key = False
        self.host: str | None = None
        self.redirected = False
        self.answered = False  # by a redirect that may say "done, look over there", unlike a 307 or 308
        self.known_effect: Effect | None = None  # if where it failed says more than its error does
        self.to_a_service = False

    def see(self, method: Any, headers: Any = None, url: Any = None) -> None:
        if isinstance(method, str):
            self.methods.add(method.upper())
        if headers is not None:
            self.key = self.key or key_in(headers)
        self.host = self.host or probe.host(url)

    def see_request(self, request: Any) -> None:
        if request is not None:
            self.see(probe.get(request, "method"), probe.get(request, "headers"), probe.get(request, "url"))

    def see_response(self, response: Any) -> None:
        self.see_request(probe.first(response, _REQUEST_PATHS))
        self.see(probe.first(response, METHOD_PATHS))
        history = probe.get(response, "history")
        for hop in history if type(history) in (list, tuple) else ():
            if probe.get(hop, "headers") is not None:
                self.see_redirect(probe.get(hop, "status_code") or probe.get(hop, "status"))
                self.see_request(probe.first(hop, _REQUEST_PATHS))

    def see_redirect(self, status: object = None) -> None:
        self.redirected = True
        self.answered |= status in (301, 302, 303)

    def is_write(self, failure: Verdict) -> bool:
        if self.methods:
            return not self.methods.isdisjoint(_WRITE_METHODS)
        return self.write_if_cut_off and failure.cut_off

    def effect(self, failure: Verdict) -> Effect:
        """A failure describes only the last hop. An earlier one was answered, so it may have been applied."""
        if not self.redirected:
            return self.known_effect if self.known_effect is not None and failure.cut_off else failure.effect
        became_a_read = len(self.methods) > 1
        passed_on = failure.status is not None and not (self.answered or became_a_read)
        return max(failure.effect, FAILED) if passed_on else LOST


def key_in(headers: Any, names: tuple[str, ...] = KEY_HEADERS) -> str | None:
    """The values of the key headers, if there are any."""
    found = probe.headers(headers)
    return " ".join(found[name] for name in names if found.get(name)) or None


def host_of(source: Any) -> str | None:
    return probe.host(probe.get(probe.first(source, _REQUEST_PATHS), "url") or probe.get(source, "url"))
