"""The store protocol: text rows, changed one at a time by pure functions."""

import enum
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self, TypeVar

from .. import _validate
from .._errors import StoreError

if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor

T = TypeVar("T")

FORMAT = 1


class Space(NamedTuple):
    """A set of rows."""

    name: str
    durable: bool = False  # a write must survive a power cut
    indexed: bool = False  # its rows have a `due` time, and can be scanned and counted


class Row(NamedTuple):
    """What a store keeps under one key."""

    value: str  # never empty
    due: float | None = None
    ttl: float | None = None  # seconds after which the store may forget the row


class _Keep(enum.Enum):
    """The type of `KEEP`, which leaves a row as it is."""

    KEEP = enum.auto()


KEEP: Literal[_Keep.KEEP] = _Keep.KEEP
Change = Row | _Keep | None
Step = Callable[[str | None, float], tuple[Change, T]]


class Store(ABC):
    """Where limiters, breakers, queues and ledgers keep what they share. Any failure is a `StoreError`."""

    address: str  # safe to print
    _workers: "tuple[int, ThreadPoolExecutor] | None" = None

    @abstractmethod
    def update(self, space: Space, key: str, step: Step[T]) -> T:
        """Atomically apply `step(value, now)` to one row, and return the second half of what it returns.

        The first half is the new row, `None` to delete it, or `KEEP`. `step` may be run more than once,
        first on a guess at the value, so it must accept `None` and do nothing else.
        """

    @abstractmethod
    def scan(self, space: Space, after: str, limit: int) -> list[tuple[str, float]]:
        """The keys after the given one, in order, each with its `due` time."""

    @abstractmethod
    def count(self, space: Space) -> int:
        """The number of rows whose `due` time is finite."""

    @abstractmethod
    def now(self) -> float:
        """Epoch seconds, by a clock that all users of the store share."""

    def close(self) -> None:  # noqa: B027
        """Let go of connections. The store opens them again if it is used later."""

    def _submit(self, job: Callable[[], Any]) -> "Future[Any]":
        # Threads of its own: a stuck store then holds up nobody else, and the user's pools can't starve it.
        if self._workers is None or self._workers[0] != os.getpid():
            from concurrent.futures import ThreadPoolExecutor

            self._workers = os.getpid(), ThreadPoolExecutor(8, "retry_policy-store")
        return self._workers[1].submit(job)

    def _check_format(self, version: int) -> None:
        if version > FORMAT:
            raise StoreError(f"{self!r} has format {version}, newer than this release's {FORMAT}: upgrade retry-policy")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.address!r})"


def checked(store: object) -> Store:
    if not isinstance(store, Store):
        raise _validate.wrong_type("store", "a store such as SQLiteStore(path) or RedisStore(url)", store)
    return store
