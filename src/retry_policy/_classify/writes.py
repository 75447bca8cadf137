"""Whether a failure cut off a write that had no idempotency key.

Most clients leave the request off some or all of their errors, but the traceback still holds their frames.
"""

from collections.abc import Iterator
from types import FrameType
from typing import Any

from . import probe, tables
from .responses import host_of
from .verdict import Verdict


def _requests(frame: FrameType, verdict: Verdict) -> Iterator[tuple[Any, Any, Any]]:
    """The method, headers and URL of each request that a client's frame knows about."""
    names = dict(frame.f_locals)
    owner, history = names.get("self"), names.get("history")
    yield names.get("method") or probe.get(owner, "_method"), names.get("headers"), names.get("url")
    for request in (names.get("request"), names.get("req"), probe.first(owner, tables.REQUEST_PATHS)):
        yield _describe(request)

    # "Never sent" describes only the last hop, and a redirect may have turned the write into a GET.
    if type(history) is list and history:
        verdict.applied = True
        yield _describe(probe.first(history[0], tables.REQUEST_PATHS))
    elif frame.f_code.co_name in tables.REDIRECT_FUNCTIONS or names.get("redirect_location"):
        verdict.applied = True
        if probe.get(names, "response", "status") == 303:  # urllib3 forgets the first method, but 303 answers writes
            yield "POST", None, None


def _describe(request: Any) -> tuple[Any, Any, Any]:
    return probe.get(request, "method"), probe.get(request, "headers"), probe.get(request, "url")


def read(chain: list[BaseException], verdict: Verdict) -> None:
    packages, requests = set(), []
    for link in chain:
        if (package := probe.package(type(link).__module__)) in tables.CLIENTS:
            packages.add(package)
            verdict.host = verdict.host or host_of(link)
            requests.append(_describe(probe.first(link, tables.REQUEST_PATHS)))
            verdict.applied = verdict.applied or bool(probe.get(link, "response", "redirect_count"))
        trace = probe.traceback_of(link)
        while trace is not None:
            frame, trace = trace.tb_frame, trace.tb_next
            if (package := probe.package(frame.f_globals.get("__name__"))) in tables.CLIENTS:
                packages.add(package)
                if package in tables.PLAIN_CLIENTS and verdict.status is None:
                    requests.extend(_requests(frame, verdict))
    if not packages:
        return

    verdict.host = verdict.host or next(filter(None, (probe.host(url) for _, _, url in requests)), None)
    if packages & tables.FRESH_KEY_SDKS:
        verdict.unkeyed_write = verdict.status >= 500 if verdict.status else verdict.applied
        verdict.applied = verdict.applied or verdict.unkeyed_write
    elif verdict.applied and verdict.status is None and not packages & tables.SDKS:
        verdict.unkeyed_write = any(
            isinstance(method, str) and method.upper() in tables.WRITE_METHODS for method, _, _ in requests
        ) and not any(probe.headers(headers).get("idempotency-key") for _, headers, _ in requests)
