"""Errors that mean "stop now". They are never retried, and never swallowed."""

import functools

from . import chains

# Workers raise these into running code, mostly from a signal handler, when a job's time is up or the worker stops.
# Many are ordinary Exceptions, which clients catch and wrap. By top-level package and class name.
_WORKER_LIMITS = {
    "airflow": ("AirflowTaskTimeout", "AirflowTaskTerminated"),
    "billiard": ("SoftTimeLimitExceeded", "TimeLimitExceeded", "Terminated"),  # Celery's
    "celery": ("SoftTimeLimitExceeded", "TimeLimitExceeded"),
    "dramatiq": ("Interrupt",),
    "func_timeout": ("FunctionTimedOut",),
    "huey": ("TaskTimeout",),
    "procrastinate": ("JobAborted",),
    "rq": ("BaseTimeoutException",),
    "stopit": ("TimeoutException",),
    "timeout_decorator": ("TimeoutError",),
}


@functools.lru_cache(1024)
def is_interrupt(kind: type) -> bool:
    if issubclass(kind, KeyboardInterrupt | SystemExit):
        return True
    return any(base.__name__ in _WORKER_LIMITS.get(str(base.__module__).partition(".")[0], ()) for base in kind.__mro__)


def passes_through(error: BaseException) -> bool:
    """Whether the error ends a call without being judged, as a cancellation or an interrupt does."""
    kind: type = type(error)
    return is_interrupt(kind) or not issubclass(kind, Exception)


def raise_if_among(links: list[BaseException]) -> None:
    """Carry on with an interrupt that was caught and wrapped in another error."""
    try:
        for index in range(len(links)):
            if is_interrupt(type(links[index])):  # type: ignore[arg-type]
                raise links[index]
    finally:
        del links  # the interrupt's traceback holds this frame


def do_not_swallow(error: BaseException) -> None:
    """For code that is about to log or ignore an error: raise it again if it is, or wraps, an interrupt."""
    links = [error]
    while len(links) < chains.MAX_LINKS and (cause := chains.cause_of(links[-1])) is not None:
        links.append(cause)
    raise_if_among(links)
