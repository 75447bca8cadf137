"""What stores on a server have in common. Steps run here, so all that the server does is compare and set."""

import math
import time
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Any, NamedTuple

from .. import _validate
from .._errors import StoreBusy, StoreError
from .store import KEEP, Change, Space, Step, Store

_TIME_IS_FRESH = 5.0  # seconds for which the server's last word on the time is carried forward
_REMEMBERED = 2**22  # characters of rows, in all
_LARGEST_MESSAGE = 2**23


class Swap(NamedTuple):
    """Make the change if the row holds what is expected. An absent row holds the empty string."""

    key: str
    expected: str
    change: Change

    @property
    def after(self) -> str:
        return self.expected if self.change is KEEP else "" if self.change is None else self.change.value


# `None` if the swap was made, and otherwise what the row holds, or why the server refused it.
Answer = str | StoreError | None


class SwappingStore(Store):
    """Guesses that each row is as it was last seen. Without rivals, an update then takes one round trip."""

    def __init__(self, timeout: float | timedelta) -> None:
        self._timeout = _validate.period("timeout", timeout)
        self._seen: dict[tuple[str, str], str] = {}
        self._seen_size = 0
        self._time = (-math.inf, 0.0)  # our monotonic time, and the server's time then

    @abstractmethod
    def _swap(self, space: Space, swaps: list[Swap]) -> tuple[float, list[Answer]]:
        """Returns the server's time too."""

    @abstractmethod
    def _ask_the_time(self) -> float: ...

    def update_many(self, space: Space, steps: Mapping[str, Step[Any]]) -> Mapping[str, Any]:
        held = {key: self._seen.get((space.name, key), "") for key in steps}
        results: dict[str, Any] = {}
        guessing, give_up = True, time.monotonic() + self._timeout
        while held:
            now, swaps = self.now(), []
            for key, value in held.items():
                change, results[key] = steps[key](value or None, now)
                if guessing or change is not KEEP:
                    swaps.append(Swap(key, value, change))
            held = {}
            for swap, answer in self._answers(space, swaps):
                if isinstance(answer, StoreError):
                    results[swap.key] = answer
                    continue
                self._remember(space, swap.key, swap.after if answer is None else answer)
                if answer is not None and (guessing or time.monotonic() < give_up):
                    held[swap.key] = answer
                elif answer is not None:
                    results[swap.key] = StoreBusy(f"{self!r} is too busy: one row kept changing")
            guessing = False
        return results

    def _answers(self, space: Space, swaps: list[Swap]) -> Iterator[tuple[Swap, Answer]]:
        while swaps:
            count = size = 0
            while count < len(swaps) and size < _LARGEST_MESSAGE:
                count, size = count + 1, size + len(swaps[count].expected) + len(swaps[count].after)
            message, swaps = swaps[:count], swaps[count:]
            now, answers = self._swap(space, message)
            self._time = time.monotonic(), now
            yield from zip(message, answers, strict=True)

    def _remember(self, space: Space, key: str, value: str) -> None:
        self._seen_size -= len(self._seen.pop((space.name, key), ""))
        if self._seen_size > _REMEMBERED or len(self._seen) > _REMEMBERED // 256:
            self._seen, self._seen_size = {}, 0
        if 0 < len(value) <= _REMEMBERED:
            self._seen[space.name, key] = value
            self._seen_size += len(value)

    def now(self) -> float:
        """The server's time, so that the hosts' clocks need not agree."""
        if time.monotonic() - self._time[0] > _TIME_IS_FRESH:
            theirs = self._ask_the_time()
            self._time = time.monotonic(), theirs
        ours, theirs = self._time
        return theirs + (time.monotonic() - ours)
