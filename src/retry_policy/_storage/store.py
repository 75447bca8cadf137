"""What a store is: text rows, changed by pure functions."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, Self, TypeVar

from .. import _validate
from .._errors import StoreError

T = TypeVar("T")

FORMAT = 1


class Space(NamedTuple):
    """A set of rows.

    Attributes:
        name: Any text.
        durable: A write must survive a power cut.
        indexed: Its rows have a `due` time, and can be scanned and counted.
    """

    name: str
    durable: bool = False
    indexed: bool = False


class Row(NamedTuple):
    """What a store keeps under one key.

    Attributes:
        value: Never empty.
        due: Epoch seconds or infinity, in an indexed space.
        ttl: Seconds after which the row reads as absent. Not in an indexed space.
    """

    value: str
    due: float | None = None
    ttl: float | None = None


class _Keep(enum.Enum):
    """The type of `KEEP`."""

    KEEP = enum.auto()


KEEP: Literal[_Keep.KEEP] = _Keep.KEEP
"""What a step returns to leave its row as it is."""

Change = Row | _Keep | None
Step = Callable[[str | None, float], tuple[Change, T]]


class Store(ABC):
    """Where limiters, breakers, queues and ledgers keep what they share.

    A subclass is used from several threads, and after a fork. It reports any failure as a `StoreError`.

    Attributes:
        address: Says which store this is, and is safe to print.
    """

    address: str
    _is_instant = False  # it never waits, so an event loop may call it

    @abstractmethod
    def update_many(self, space: Space, steps: Mapping[str, Step[Any]]) -> Mapping[str, Any]:
        """Apply each key's `step(value, now)` to its row, in as few commits and round trips as can be.

        A step is given `None` for a row that is absent, and returns `(change, result)`. The change is a `Row`, `None`
        to delete the row, or `KEEP`. Nothing else may change a row between the read and the write, but a step may be
        run again if something did. Returns each key's result, or a `StoreError` if that row alone was refused.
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

    def update(self, space: Space, key: str, step: Step[T]) -> T:
        """`update_many`, for one row."""
        if isinstance(result := self.update_many(space, {key: step})[key], StoreError):
            raise result
        return result  # type: ignore[no-any-return]

    def close(self) -> None:  # noqa: B027
        """Let go of connections. The store opens them again if it is used later."""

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
