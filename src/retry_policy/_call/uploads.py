"""The streams among one call's arguments, from attempt to attempt."""

import weakref
from collections.abc import Hashable, Sequence
from typing import Any

from .._callables import bookmarks, streams
from .._callables.bookmarks import Bookmark
from .._callables.parameters import Args, Kwargs
from .._callables.target import Target
from .._errors import SpentStream
from .._runtime import interrupts
from .._scope import Scope


class SpentStreams:
    """Where inner calls have left the streams that they used up, which their outer call may not know of."""

    def __init__(self) -> None:
        self.current: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self.earlier: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def next_attempt(self) -> None:
        self.earlier.update(self.current)
        self.current.clear()


class Uploads:
    """A bookmark for each stream that was passed, and the files that the other arguments or the function hold."""

    __slots__ = ("_bookmarks", "_held")

    def __init__(self, marked: dict[int, Bookmark], held: list[Any]) -> None:
        self._bookmarks = marked
        self._held = held

    def are_spent(self) -> bool:
        """Whether the failed attempt has used up something that the next one would need. It moves nothing."""
        return not self._all("usable") or any(map(bookmarks.is_used_up, self._held))

    def rewind(self) -> bool:
        """Put everything back, once the retry is certain. False if that fails."""
        return self._all("rewind")

    def tell_outer_calls(self, around: Sequence[Scope], failed: bool) -> None:
        """A call that succeeded has used up only what it read to the end: it may have sent one part of many."""
        for bookmark in self._bookmarks.values() if around else ():
            source = bookmark.source
            try:
                if source is not None and bookmark.has_moved() and (failed or bookmarks.is_used_up(source)):
                    for scope in around:
                        scope.spent_streams = scope.spent_streams or SpentStreams()
                        scope.spent_streams.current[source] = bookmarks.place_of(source)
            except Exception as error:  # closed, for instance, which a repeat will find out for itself
                interrupts.do_not_swallow(error)

    def refuse_if_left_spent(self, around: Sequence[Scope]) -> None:
        """An outer call that repeats this one must have put its streams back, or made new ones."""
        sources = [bookmark.source for bookmark in self._bookmarks.values() if isinstance(bookmark.source, Hashable)]
        for scope in around:
            if scope.spent_streams is None or not scope.plan.rewind:
                continue
            earlier = scope.spent_streams.earlier
            for source in sources:
                # Only its first use in the retry tells: later ones may rightly find it at its end again.
                if source in earlier and earlier.pop(source) == bookmarks.place_of(source):
                    earlier[source] = bookmarks.place_of(source)
                    raise SpentStream(
                        "this call was not made: an outer policy's last attempt has used up a stream among its "
                        "arguments. Open the stream inside the outer function, or pass it to that function"
                    )

    def _all(self, method: str) -> bool:
        try:
            return all(getattr(bookmark, method)() for bookmark in self._bookmarks.values())
        except Exception as error:  # closed, for instance
            interrupts.do_not_swallow(error)
            return False


def before_first_attempt(target: Target, args: Args, kwargs: Kwargs) -> Uploads | None:
    """Mark the streams that are in plain sight. Searching every container is too slow for calls that succeed."""
    found = target.streams(args, kwargs)
    return Uploads({id(stream): target.mark(stream, late=False) for stream in found}, []) if found else None


def after_first_failure(early: Uploads | None, target: Target, args: Args, kwargs: Kwargs) -> Uploads | None:
    """Add the streams that lie deeper: in containers, in attributes, and in the function's own variables."""
    marked = early._bookmarks if early else {}
    held = [] if target.is_request else streams.referred_to_by(target.fn)
    for value in target.values(args, kwargs):
        if type(value) in streams.SCALARS or id(value) in marked:
            continue
        if target.is_request or streams.is_stream(value):
            marked[id(value)] = target.mark(value, late=True)
        else:
            held.extend(streams.held_by(value))
    held = [stream for stream in held if id(stream) not in marked]
    return Uploads(marked, held) if marked or held else None
