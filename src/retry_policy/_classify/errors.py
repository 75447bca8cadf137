"""What a raised error says."""

import functools
from typing import Any

from .._clock import Clock
from .._errors import RetryPolicyError, TryAgain
from . import hints, probe, responses, tables, writes
from .tables import Kind
from .verdict import Verdict


@functools.lru_cache(1024)
def _row(cls: type) -> tuple[Kind | None, str]:
    for base in cls.__mro__:
        package = probe.package(base.__module__)
        if (package, base.__name__) == ("urllib", "HTTPError"):  # a response, though it descends from URLError
            break
        if kind := tables.ERRORS.get((package, base.__name__)):
            return kind, package
    return None, probe.package(cls.__module__)


def _kind(error: BaseException) -> Kind | None:
    kind, package = _row(type(error))  # type: ignore[arg-type]
    if package == "builtins" and isinstance(error, OSError):
        return tables.FINAL if error.filename is not None and kind else kind or tables.ERRNOS.get(error.errno or 0)
    if package == "curl_cffi":
        code = probe.get(error, "code")
        if code == 35 and tables.CURL_DROPPED_HANDSHAKE.search(str(error)):
            return tables.UNSENT
        return tables.CURL_CODES.get(code, kind)
    return kind


def read(error: BaseException, chain: list[BaseException], boundary: BaseException | None, clock: Clock) -> Verdict:
    verdict = Verdict()
    try:
        if isinstance(error, TryAgain):
            # The user asks for the retry, but the error that they were handling still tells what became of the work.
            verdict.applied = len(chain) > 1
            if len(chain) > 1:
                _walk(chain[1], boundary, clock, verdict)
                verdict.applied = verdict.applied and (verdict.transient or verdict.status is not None)
                writes.read(chain, verdict)
            verdict.transient, verdict.status, verdict.hint = True, None, error.after or verdict.hint
        else:
            _walk(error, boundary, clock, verdict)
            writes.read(chain, verdict)
    except Exception:  # a hostile attribute: go by what was learnt up to it
        pass
    return verdict


def _walk(error: Any, boundary: BaseException | None, clock: Clock, verdict: Verdict) -> None:
    """Follow the chain to the first error that settles the matter.

    A client's wrapper is followed through its context too. Any other error is followed only to an explicit cause,
    because a bug that happened while a reset was being handled is still a bug.
    """
    wrapped, explicit = False, True
    for _ in range(probe.MAX_LINKS):
        if kind := _kind(error):
            verdict.transient = kind.transient
            verdict.applied = verdict.applied and kind.sent
            if not kind.wraps:
                if isinstance(error, RetryPolicyError):
                    verdict.hint, verdict.refusal = error.retry_after, True
                return
            wrapped = True
        elif _read_status(error, clock, verdict):
            return
        elif isinstance(error, tables.BUGS):
            verdict.transient = verdict.transient and not explicit
            return
        cause = _cause(error, tables.INNER_ERROR_ATTRIBUTES if kind else ())
        explicit = cause is not None
        error = cause if explicit or not wrapped else probe.get(error, "__context__")
        if error is None or error is boundary:
            return


def _cause(error: BaseException, attributes: tuple[str, ...]) -> BaseException | None:
    inner = (probe.get(error, name) for name in ("__cause__", *attributes))
    return next((item for item in inner if isinstance(item, BaseException)), None)


def _read_status(error: Any, clock: Clock, verdict: Verdict) -> bool:
    package = _row(type(error))[1]  # type: ignore[arg-type]
    if type(error).__module__ == "builtins" and not vars(error):
        return False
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
    elif package == "urllib3" and (match := tables.STATUS_IN_TEXT.fullmatch(str(error))):
        status = int(match[1])
    if status is None:
        return False
    verdict.response = error if package == "urllib" else probe.get(error, "response")
    responses.read(error, status, clock, verdict)
    return True


def _read_grpc(call: Any, verdict: Verdict) -> None:
    verdict.status = status = tables.GRPC_STATUSES.get(call.code().name, 0) or None
    final = status is None or tables.GRPC_FINAL_DETAILS.search(call.details() or "")
    verdict.transient = not final and (status == 429 or (status or 0) >= 500)
    verdict.throttled = verdict.transient and status == 429
    verdict.applied = not 400 <= (status or 0) < 500  # UNAVAILABLE also covers a break after the request was sent
    trailers = probe.headers(tuple(call.trailing_metadata() or ()))
    if "grpc-retry-pushback-ms" in trailers:
        pushback = hints.parse_retry_after(trailers["grpc-retry-pushback-ms"].strip() + "ms")
        verdict.transient = verdict.transient and pushback is not None
        verdict.hint = pushback or None
