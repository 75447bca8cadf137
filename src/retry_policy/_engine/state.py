"""What is known about one call."""

import enum
import functools
import math
from collections.abc import Callable, Mapping
from contextvars import Token
from typing import Any

from .._ambient import ambient
from .._classify.verdict import Verdict
from .._durable.book import Lease
from .._durable.journal import Journal
from .._events import Attempt, Call, Failure, Reason
from .._guards.permits import Permits
from .._options import Plan
from .._scope import Issued, Scope, active, remaining
from .._streams import Rewind
from .._target import Args, Kwargs, Target
from .._waiting import Mode


class Phase(enum.Enum):
    NEW = enum.auto()
    OPEN = enum.auto()  # has its key and its record, but no permits
    READY = enum.auto()
    TRIED = enum.auto()
    WAITING = enum.auto()
    RESTED = enum.auto()  # the wait is over, or the driver has been left to do it
    DONE = enum.auto()


NEW, OPEN, READY, TRIED, WAITING, RESTED, DONE = Phase


class State:
    __slots__ = (
        "_call", "args", "attempts", "began", "cancellations", "clock", "end_timeout", "error", "forgets_key",
        "handling", "issued", "journal", "kwargs", "labels", "mode", "number", "on_failure", "permits", "phase", "plan",
        "reason", "replayed", "rewinds", "scope", "stamp", "started", "target", "token", "unsafe", "value", "verdict",
        "wait",
    )  # fmt: skip

    def __init__(
        self, plan: Plan, target: Target, args: Args, kwargs: Kwargs, mode: Mode, scope: Scope | None = None
    ) -> None:
        self.plan = plan
        self.target = target
        self.args = args
        self.kwargs = kwargs
        self.mode = mode
        self.clock = clock = plan.clock or ambient.clock
        self.began = now = clock.monotonic()
        if scope is None:
            scope = Scope()
            scope.parent, scope.live = active.get(), True
            if plan.max_time != math.inf:
                scope.clock, scope.deadline = clock, now + plan.max_time
        self.scope = scope
        self.phase = NEW
        self.attempts: list[Attempt] | None = None
        self.labels: Mapping[str, Any] | None = None
        self._call: Call | None = None
        self.rewinds: dict[int, Rewind] | None = None
        self.issued: Issued | None = None
        self.forgets_key = False  # an outer policy's repeat of this call might get another key
        self.permits: Permits | None = None
        self.journal: Journal | None = None
        self.replayed: Lease | None = None
        self.on_failure: Callable[[Failure], object] | None = None
        self.handling: BaseException | None = None  # what the caller was handling already is none of our business

        # The latest attempt
        self.number = 0
        self.started = now
        self.stamp = now  # the same moment in real time, which tells this attempt's inner calls from older ones
        self.token: Token[Scope | None] | None = None
        self.end_timeout: Callable[[BaseException | None], bool] | None = None
        self.cancellations = 0  # of the task, beforehand
        self.value: Any = None
        self.error: BaseException | None = None
        self.verdict: Verdict | None = None
        self.unsafe = False
        self.wait = 0.0
        self.reason: Reason | None = None  # set if the call is to end once `verify` has answered

    @property
    def call(self) -> Call:
        if self._call is None:
            self._call = Call(self.target.name, functools.partial(self.target.arguments, self.args, self.kwargs))
        return self._call

    def deadline(self) -> float:
        left = remaining(self.scope)
        return left if left == math.inf else self.clock.monotonic() + left
