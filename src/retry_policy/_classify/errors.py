"""What a raised error says."""

import functools
import re
from typing import Any

from .._errors import RetryPolicyError, TryAgain
from .._runtime import chains, interrupts
from .._runtime.clock import Clock
from . import hints, probe, responses, tables, writes
from .tables import ErrorKind
from .verdict import FAILED, LOST, NOT_APPLIED, Verdict


@functools.lru_cache(1024)
def _row(cls: type) -> tuple[ErrorKind | None, str]:
    for base in cls.__mro__:
        package = probe.package(base.__module__)
        if (package, base.__name__) == ("urllib", "HTTPError"):  # a response, though it descends from URLError
            break
        if kind := tables.ERRORS.get((package, base.__name__)):
            return kind, package
    return None, probe.package(cls.__module__)


def _kind(error: BaseException) -> ErrorKind | None:
    kind, package = _row(type(error))  # type: ignore[arg-type]
    if package == "builtins" and isinstance(error, OSError):
        return tables.FINAL if error.filename is not None and kind else kind or tables.ERRNOS.get(error.errno or 0)
    if package == "curl_cffi":
        code = probe.get(error, "code")
        if code == 35 and re.search(tables.CURL_DROPPED_HANDSHAKE, str(error)):
            return tables.UNSENT
        return tables.CURL_CODES.get(code, kind)
    return kind


def read(error: BaseException, chain: list[BaseException], boundary: BaseException | None, clock: Clock) -> Verdict:
    verdict = Verdict()
    try:
        if isinstance(error, TryAgain):
            # The user asks for the retry, but the error that they were handling still tells what became of the work.
            if len(chain) > 1:
                _walk(chain[1], boundary, clock, verdict)
            if not (verdict.transient or verdict.status):
                verdict.effect = NOT_APPLIED
            _read_writes(chain[1:], boundary, clock, verdict, only_lost=verdict.effect is NOT_APPLIED)
            verdict.transient, verdict.status, verdict.hint = True, None, error.after or verdict.hint
        else:
            _walk(error, boundary, clock, verdict)
            _read_writes(chain, boundary, clock, verdict, only_lost=False)
        for link in chain[1:]:
            if isinstance(link, BaseExceptionGroup):
                _read_earlier_group(link, boundary, clock, verdict, asked_for=isinstance(error, TryAgain))
    except Exception as problem:  # a hostile attribute: go by what was learnt up to it
        interrupts.do_not_swallow(problem)
    return verdict


def _read_earlier_group(
    group: BaseException, boundary: BaseException | None, clock: Clock, verdict: Verdict, asked_for: bool
) -> None:
    """The errors in a group that led to the failure count as they would have alone."""
    for leaf in chains.leaves(group):
        chain = [link for link in chains.chain(leaf, boundary) if not isinstance(link, BaseExceptionGroup)]
        _walk(leaf, boundary, clock, own := Verdict())
        if asked_for and (own.transient or own.status):
            verdict.effect = max(verdict.effect, own.effect)
        add_lost_writes(chain, boundary, clock, verdict)


def add_lost_writes(chain: list[BaseException], boundary: BaseException | None, clock: Clock, verdict: Verdict) -> None:
    _read_writes(chain, boundary, clock, verdict, only_lost=True)


def _read_writes(
    chain: list[BaseException], boundary: BaseException | None, clock: Clock, verdict: Verdict, only_lost: bool
) -> None:
    """Judge each request in the chain by itself, so that one's method, key or client says nothing about another.

    The first is the one that failed. The program has dealt with the rest, and they matter only if a write's reply was
    lost, as a retry would send that write again too.
    """
    for first_error, request in writes.requests_in(chain):
        own = Verdict()
        _walk(first_error, boundary, clock, own)
        cut_off = own.transient or not isinstance(first_error, Exception)
        if not only_lost or (cut_off and request.is_write(own) and request.effect(own) is LOST):
            writes.add_to(verdict, request, own)
        only_lost = True


def _walk(error: Any, boundary: BaseException | None, clock: Clock, verdict: Verdict) -> None:
    """Follow the chain to the first error that settles the matter.

    A client's wrapper is followed through its context too. Any other error is followed only to an explicit cause,
    because a bug that happened while a reset was being handled is still a bug.
    """
    wrapped, explicit = False, True
    for _ in range(chains.MAX_LINKS):
        kind = _kind(error)
        # A broken download may carry its 200, which says less than the error's class does.
        if (kind is None or kind.judged_by_status) and _read_status(error, 400 if kind else 100, clock, verdict):
            return
        if kind:
            verdict.transient = kind.transient
            if not kind.sent:
                verdict.effect = NOT_APPLIED
            if not kind.wraps:
                if isinstance(error, RetryPolicyError):
                    verdict.hint, verdict.refusal = error.retry_after, True
                return
            wrapped = True
        elif isinstance(error, tables.BUGS):
            verdict.transient = verdict.transient and not explicit
            return
        cause = _cause(error, tables.INNER_ERROR_ATTRIBUTES if kind else ())
        explicit = cause is not None
        error = cause if explicit or not wrapped else chains.context_of(error)
        if error is None or error is boundary or (not explicit and writes.was_caught_by_the_program(error)):
            return


def _cause(error: BaseException, attributes: tuple[str, ...]) -> BaseException | None:
    inner = (probe.get(error, name) for name in ("__cause__", *attributes))
    return next((item for item in inner if isinstance(item, BaseException)), None)


def _read_status(error: Any, lowest: int, clock: Clock, verdict: Verdict) -> bool:
    """False if the error carries no status, or one below `lowest`."""
    if type(error).__module__ == "builtins" and not vars(error):
        return False
    package = _row(type(error))[1]  # type: ignore[arg-type]
    if package == "grpc" or (package == "google" and probe.get(error, "grpc_status_code") is not None):
        call = error if package == "grpc" else probe.get(error, "response")
        if callable(probe.get(call, "code")):
            _read_grpc(call, verdict)
            return True
    status = next(filter(None, (probe.as_status(probe.get(error, *path)) for path in tables.STATUS_PATHS)), None)
    if package == "google":
        status = status or probe.as_status(probe.get(error, "code"))
    elif package == "openai" and (status or 200) == 200:
        status = tables.STREAM_ERRORS.get(probe.get(error, "type"), status)
    elif package == "urllib3" and (match := re.fullmatch(tables.STATUS_IN_TEXT, str(error))):
        status = int(match[1])
    if status is None or status < lowest:
        return False
    verdict.response = error if package == "urllib" else probe.get(error, "response")
    responses.read(error, status, clock, verdict)
    unparsable = package == "aiohttp" and type(chains.cause_of(error)).__module__ == "aiohttp.http_exceptions"
    if unparsable or (package == "google" and status == 503):  # aiohttp makes up a 400 for a reply that it can't read
        verdict.effect = LOST
    return True


def _read_grpc(call: Any, verdict: Verdict) -> None:
    verdict.status = status = tables.GRPC_STATUSES.get(call.code().name, 0) or None
    details = call.details() or ""
    final = status is None or re.search(tables.GRPC_FINAL_DETAILS, details)
    verdict.transient = not final and (status == 429 or (status or 0) >= 500)
    verdict.throttled = verdict.transient and status == 429
    if re.search(tables.GRPC_NOT_SENT, details) or (400 <= (status or 0) < 500 and not final):
        verdict.effect = NOT_APPLIED
    else:  # UNAVAILABLE also covers a break after the request was sent, and a reply may be refused as too large
        verdict.effect = FAILED if status == 500 else LOST
    trailers = probe.headers(tuple(call.trailing_metadata() or ()))
    if "grpc-retry-pushback-ms" in trailers:
        pushback = hints.parse_retry_after(trailers["grpc-retry-pushback-ms"].strip() + "ms")
        verdict.transient = verdict.transient and pushback is not None
        verdict.hint = pushback or None
