"""Dealings with the chain of a failed attempt's exception."""

import gc
import sys

from .. import _loops
from .._classify import probe


def timeout(cancellation: BaseException | None, seconds: float | None) -> TimeoutError:
    error = TimeoutError(f"the attempt took longer than attempt_timeout ({seconds:g} s)")
    error.__cause__ = cancellation
    return error


def raise_buried_interrupt(chain: list[BaseException], cancellations: int) -> None:
    """If clean-up raised while the call was being cancelled or interrupted, carry on with that instead of retrying."""
    buried: BaseException | None = next(
        (link for link in chain if isinstance(link, KeyboardInterrupt | SystemExit)), None
    )
    if buried is None and (loop := _loops.current()):
        buried = loop.buried_cancellation(chain, cancellations)
    if buried is not None:
        try:
            raise buried
        finally:
            del buried, chain


def free_locals(chain: list[BaseException]) -> None:
    """Keep the tracebacks, but not the variables of the frames that have ended."""
    for link in chain:
        trace = probe.traceback_of(link)
        while trace is not None:
            frame, trace = trace.tb_frame, trace.tb_next
            try:
                # Before 3.13, clear() would close another task's suspended coroutine. Only ended frames are tracked.
                if sys.version_info >= (3, 13) or gc.is_tracked(frame):
                    frame.clear()
            except RuntimeError:  # still running
                pass
