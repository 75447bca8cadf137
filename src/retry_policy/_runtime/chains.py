"""Walking the errors that led to an error, safely: a chain may loop, and a subclass may hide its links."""

import gc
import sys
from collections.abc import Iterator
from types import FrameType

MAX_LINKS = 32

# The interpreter's own fields, whatever a subclass has put in front of them.
cause_of, context_of, traceback_of = (
    vars(BaseException)[f"__{name}__"].__get__ for name in ("cause", "context", "traceback")
)
_members_of = vars(BaseExceptionGroup)["exceptions"].__get__


def chain(error: BaseException, boundary: BaseException | None) -> list[BaseException]:
    """The error and all that led to it, short of the exception that the caller was already handling."""
    links = [error]
    if cause_of(error) is None and context_of(error) is None:
        return links
    for link in links:
        for earlier in (cause_of(link), context_of(link)):
            if earlier is None or earlier is boundary or len(links) >= MAX_LINKS:
                continue
            if id(earlier) not in map(id, links):
                links.append(earlier)
    return links


def leaves(error: BaseException) -> list[BaseException]:
    """The errors in a group, at any depth. Any other error is its own only leaf."""
    found, stack, seen = [], [error], set()
    while stack:
        if id(error := stack.pop()) not in seen:
            seen.add(id(error))
            if issubclass(type(error), BaseExceptionGroup):
                stack.extend(_members_of(error))
            else:
                found.append(error)
    return found


def with_leaves(links: list[BaseException], boundary: BaseException | None) -> list[BaseException]:
    """A chain, and the chains of the errors in any group that is part of it."""
    found = links
    for link in links:
        if isinstance(link, BaseExceptionGroup):
            found = found + [each for leaf in leaves(link) for each in chain(leaf, boundary)]
    return found


def frames(error: BaseException) -> Iterator[FrameType]:
    """From the frame that caught the error to the one that raised it."""
    trace = traceback_of(error)
    while trace is not None:
        yield trace.tb_frame
        trace = trace.tb_next


def free_locals(links: list[BaseException]) -> None:
    """Keep the tracebacks, but not the variables of the frames that have ended."""
    for link in links:
        for frame in frames(link):
            try:
                # Before 3.13, clear() would close another task's suspended coroutine. Only ended frames are tracked.
                if sys.version_info >= (3, 13) or gc.is_tracked(frame):
                    frame.clear()
            except RuntimeError:  # still running
                pass
