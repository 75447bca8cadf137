"""Holding a fork back while a thread is inside a driver, whose locks the child would find taken for ever."""

import os
import threading
import weakref
from collections.abc import Callable

_forking = threading.RLock()
_locks: "weakref.WeakKeyDictionary[threading.RLock, Callable[[], object] | None]" = weakref.WeakKeyDictionary()
_held: "list[threading.RLock]" = []


def lock(before_fork: Callable[[], object] | None = None) -> "threading.RLock":
    """A lock that no other thread holds when the process forks. `before_fork` runs under it, and must not keep it."""
    with _forking:
        _locks[new := threading.RLock()] = before_fork
    return new


class _OfThisThread(threading.local):
    """A lock for each thread, for work that must hold a fork back but not other threads."""

    def __init__(self) -> None:
        self.lock = lock()


this_thread = _OfThisThread()


def _take_all() -> None:
    _forking.acquire()
    for each, before_fork in list(_locks.items()):
        each.acquire()
        _held.append(each)
        if before_fork is not None:
            before_fork()


def _release_all() -> None:
    while _held:
        _held.pop().release()
    _forking.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_take_all, after_in_parent=_release_all, after_in_child=_release_all)
