"""Threads for blocking work.

The standard executors refuse work once the main thread has ended, though other threads may run on for days.
"""

import atexit
import contextvars
import queue
import threading
import time
from collections.abc import Callable
from concurrent import futures
from typing import Any, TypeVar

from .ambient import after_fork

T = TypeVar("T")
_Task = tuple[Callable[[], Any], futures.Future[Any]]

_LINGER = 1.0  # seconds for which an idle thread waits for more
_WAIT_AT_EXIT = 15.0

_idle: list[queue.SimpleQueue[_Task]] = []
_unfinished: set[futures.Future[Any]] = set()


def start(job: Callable[[], T]) -> futures.Future[T]:
    """Run the job in an idle thread, or in a new one."""
    future: futures.Future[T] = futures.Future()
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = queue.SimpleQueue()
        threading.Thread(
            target=contextvars.Context().run, args=(_work, inbox), name="retry_policy", daemon=True
        ).start()
    _unfinished.add(future)
    inbox.put((job, future))
    return future


def _work(inbox: queue.SimpleQueue[_Task]) -> None:
    while True:
        try:
            _run(*inbox.get(timeout=_LINGER), inbox)
        except queue.Empty:
            try:
                return _idle.remove(inbox)
            except ValueError:  # somebody has just chosen this thread
                pass


def _run(job: Callable[[], Any], future: futures.Future[Any], inbox: queue.SimpleQueue[_Task]) -> None:
    finish: Callable[[Any], None] = future.set_result
    try:
        outcome = job()
    except BaseException as error:
        finish, outcome = future.set_exception, error
    _unfinished.discard(future)
    _idle.append(inbox)
    finish(outcome)


@atexit.register
def _let_them_finish() -> None:
    """Calls that were cancelled a moment ago may still be on their way to the store."""
    deadline = time.monotonic() + _WAIT_AT_EXIT
    while _unfinished and (left := deadline - time.monotonic()) > 0:
        futures.wait(_unfinished.copy(), left)


@after_fork
def _forget_the_parents_threads() -> None:
    _idle.clear()
    _unfinished.clear()
