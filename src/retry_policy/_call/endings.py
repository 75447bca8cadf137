"""The word that a call leaves on its error or response, for `failure_of` and for the calls around it."""

import dataclasses
import threading
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from .._classify import probe
from .._classify.verdict import NOT_APPLIED, Effect
from .._events import Failure
from .._runtime import loops
from .._scope import CLEAR, Link, Scope, Standing

_ATTRIBUTE = "_retry_policy_ending"


class _Place(NamedTuple):
    """Where code is running, as ids."""

    thread: int
    loop: int
    task: int


def _here() -> _Place:
    loop = loops.current()
    return _Place(threading.get_ident(), id(loop.key) if loop else 0, id(loop.task()) if loop else 0)


class Ending:
    """How a call ended.

    A call in a thread that did not inherit the context has no link to the calls around it. Its error or response is
    then all that reaches them, so it carries the call's `standing` for them to hear.
    """

    __slots__ = ("_around", "_place", "covers", "effect", "failure", "standing", "vouches")

    def __init__(
        self,
        failure: Failure | None,
        standing: Standing = CLEAR,
        covers: Iterable[object] = (),
        around: Iterable[Scope] = (),
        vouches: bool = False,
        effect: Effect = NOT_APPLIED,
    ) -> None:
        self.failure = failure  # without error, result or call, which would make a cycle and keep the arguments alive
        self.standing = standing
        self.covers: Collection[int] = [id(each) for each in covers]  # the errors whose writes the call has judged
        self.vouches = vouches  # it had a key or `idempotent`, so it knew more of those writes than errors show
        self.effect = effect  # the worst among its attempts
        self._around: list[Link] = [scope.link for scope in around]
        self._place = _here()

    def was_inside(self, scope: Scope) -> bool:
        return any(link is scope.link for link in self._around)

    def came_from_elsewhere(self) -> bool:
        """Code in this very thread or task would have had a link. Without one, an old error has been raised again."""
        theirs, ours = self._place, _here()
        return theirs.thread != ours.thread or (theirs.loop == ours.loop and theirs.task != ours.task)

    def __reduce__(self) -> tuple[Any, ...]:
        import pickle

        failure = self.failure
        try:
            pickle.dumps(failure)
        except Exception:
            assert failure is not None
            attempts = tuple(dataclasses.replace(attempt, labels={}) for attempt in failure.attempts)
            failure = dataclasses.replace(failure, attempts=attempts)
        return Ending, (failure,)


def leave_on(carrier: object, ending: Ending) -> None:
    if type(attributes := probe.get(carrier, "__dict__")) is dict:
        attributes[_ATTRIBUTE] = ending


def left_on(carrier: object) -> Ending | None:
    try:
        return carrier.__dict__.get(_ATTRIBUTE)
    except Exception:
        return None


def of_inner_calls(carriers: Iterable[object], scope: Scope) -> list[Ending]:
    found = []
    for carrier in carriers:
        if (ending := left_on(carrier)) is not None and (ending.was_inside(scope) or ending.came_from_elsewhere()):
            found.append(ending)
    return found


def failure_of(error: BaseException) -> Failure | None:
    """The `Failure` of the call that raised this error, or `None` if no policy gave up on it."""
    ending = left_on(error)
    if ending is None or ending.failure is None:
        return None
    return dataclasses.replace(ending.failure, error=error)
