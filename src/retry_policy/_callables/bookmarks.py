"""Where a stream stood before an attempt, and whether the next attempt can have it the same way.

Nothing here truncates a file, or moves one that is seen to have been written to: other calls may be writing to it too.
"""

import inspect
import io
import itertools
import operator
import os
import sys
from collections.abc import Callable
from typing import Any

from . import streams


class Bookmark:
    """For a stream that can't be put back, but can tell whether it is still as it was."""

    source: Any = None  # the file or generator that is read from, if there is one

    def __init__(self, untouched: Callable[[], bool], source: Any = None) -> None:
        self._untouched = untouched
        self.source = source

    def has_moved(self) -> bool:
        """Whether something has been read from the source."""
        return not self.usable()

    def usable(self) -> bool:
        """Whether a retry is possible, asked when an attempt has failed. It changes nothing."""
        return self._untouched()

    def rewind(self) -> bool:
        """Put the stream back, just before the retry. False if that has become impossible during the wait."""
        return self.usable()


SPENT = Bookmark(lambda: False)
LEFT_ALONE = Bookmark(lambda: True)


class _Upload(Bookmark):
    """A seekable file with something to read."""

    def __init__(self, file: Any, writable: bool) -> None:
        self.source = self._file = file
        self._position = file.tell()
        self._version = _version(file) if writable else None

    def has_moved(self) -> bool:
        return bool(self._file.tell() != self._position)

    def usable(self) -> bool:
        if getattr(self._file, "closed", False) is True:
            return False
        if self._version is None:
            return True
        (size, stamp), (old_size, old_stamp) = _version(self._file), self._version
        moved_to_disk = type(stamp) is not type(old_stamp)  # clients do that to a spooled file, to learn its size
        return size == old_size and (moved_to_disk or stamp == old_stamp)

    def rewind(self) -> bool:
        if usable := self.usable():
            self._file.seek(self._position)
        return usable


class _Output(Bookmark):
    """A writable file with nothing to read from where it stands. What others write during the wait is no obstacle."""

    def __init__(self, file: Any) -> None:
        self.source = self._file = file  # a buffer that has been read to its end is taken for an output too
        self._position = file.tell()

    def has_moved(self) -> bool:
        return False

    def usable(self) -> bool:
        file = self._file
        if not file.readable():
            return bool(file.tell() == self._position)
        return bool(file.tell() <= self._position and _size(file) <= self._position)

    def _was_read_back(self) -> bool:
        """A function may go to the start of a buffer that it was given, and upload it."""
        file = self._file
        return bool(file.readable() and file.tell() < self._position == _size(file))

    def rewind(self) -> bool:
        if self._was_read_back():
            self._file.seek(self._position)
        self._position = self._file.tell()
        return True


def mark(stream: Any, late: bool) -> Bookmark:
    """Note where a stream stands. If an attempt has run already (`late`), only its very start can be trusted."""
    try:
        if type(stream).__module__ in streams.ITERATOR_MODULES:
            return _mark_iterator(stream, late)
        return _mark_file(streams.unwrapped(stream), late)
    except Exception:
        return SPENT


def _mark_iterator(iterator: Any, late: bool) -> Bookmark:
    if inspect.isgenerator(iterator):
        return Bookmark(lambda: inspect.getgeneratorstate(iterator) == inspect.GEN_CREATED, iterator)
    if inspect.isasyncgen(iterator):
        return Bookmark(lambda: _unstarted(iterator), iterator)
    left = operator.length_hint(iterator, -1)
    if left < 0 and type(iterator) is itertools.repeat:  # endless
        return LEFT_ALONE
    return SPENT if late or left < 0 else Bookmark(lambda: left == operator.length_hint(iterator))


def _unstarted(generator: Any) -> bool:
    frame = generator.ag_frame
    if hasattr(generator, "ag_suspended"):
        return frame is not None and not generator.ag_suspended and not generator.ag_running
    import dis  # Python 3.11 can only tell from the instruction that the frame stands at

    return frame is not None and dis.opname[frame.f_code.co_code[frame.f_lasti]] == "RETURN_GENERATOR"


def _mark_file(file: Any, late: bool) -> Bookmark:
    seekable = not inspect.iscoroutinefunction(file.seek) and getattr(file, "seekable", lambda: True)()
    if late or not seekable:
        if any(file is console for console in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)):
            return LEFT_ALONE
        if not seekable or file.tell():
            return SPENT
    writable = isinstance(file, io.IOBase) and file.writable()
    if writable and (not file.readable() or _at_end(file)):
        return _Output(file)
    return _Upload(file, writable)


def is_used_up(stream: Any) -> bool:
    """Whether this is a generator that has finished, or a readable file that stands at the end of its contents."""
    try:
        if inspect.isgenerator(stream):
            return inspect.getgeneratorstate(stream) == inspect.GEN_CLOSED
        file: Any = streams.unwrapped(stream)
        if not (isinstance(file, io.IOBase) and file.readable() and file.seekable()):
            return False
        if hasattr(file, "peek") and not file.writable():  # it may be compressed, or part of an archive
            return not file.peek(1) and file.tell() > 0
        return _at_end(file) and _size(file) > 0
    except Exception:
        return False


def place_of(source: Any) -> int:
    """Where a bookmark's source stands. A generator has no place to go back to, so it always stands at the same one."""
    return int(source.tell()) if hasattr(source, "tell") else 0


def _at_end(file: Any) -> bool:
    """Looks without moving a file that is at its end, where another thread may be about to write."""
    if isinstance(text := _backing(file), io.StringIO):  # its size can't be had without copying it or moving it
        position = text.tell()
        if not io.StringIO.read(text, 1):
            return True
        text.seek(position)
        return False
    return bool(_size(file) <= file.tell())


def _backing(file: Any) -> Any:
    """Asking a spooled file for its descriptor would move it to disk."""
    return file._file if type(file).__name__ == "SpooledTemporaryFile" else file


def _version(file: Any) -> tuple[int, object]:
    """The file's size, and something more that changes when it is overwritten in place."""
    file = _backing(file)
    file.flush()
    if isinstance(holder := getattr(file, "buffer", file), io.BytesIO | io.StringIO):
        contents = holder.getvalue()  # a BytesIO shares its buffer with this, until it is written to
        return len(contents), contents
    try:
        status = os.fstat(file.fileno())
    except (OSError, AttributeError):
        position = file.tell()
        size = file.seek(0, io.SEEK_END)
        file.seek(position)
        return size, None
    return status.st_size, status.st_mtime_ns


def _size(file: Any) -> int:
    return _version(file)[0]
