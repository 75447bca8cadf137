"""The streams among one call's arguments, from attempt to attempt."""

from typing import Any

from .._callables import bookmarks, streams
from .._callables.bookmarks import Bookmark
from .._callables.parameters import Args, Kwargs
from .._callables.target import Target
from .._runtime import interrupts


class Uploads:
    """A bookmark for each stream that was passed, and the files that the other arguments hold."""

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
    """Add the streams that lie deeper, in containers and in attributes."""
    marked = early._bookmarks if early else {}
    held: list[Any] = []
    for value in target.values(args, kwargs):
        if type(value) in streams.SCALARS or id(value) in marked:
            continue
        if target.is_request or streams.is_stream(value):
            marked[id(value)] = target.mark(value, late=True)
        else:
            held.extend(streams.held_by(value))
    held = [stream for stream in held if id(stream) not in marked]
    return Uploads(marked, held) if marked or held else None
