"""One call's dealings with all of its policy's guards."""

from collections.abc import Sequence
from typing import Any

from .._errors import LimitError
from .._events import Call
from .._runtime.clock import Clock
from .._runtime.waiting import Mode
from .base import Guard, Report, Terms, Veto


class Permits:
    """A `Permit` for each guard, in order."""

    __slots__ = ("_clock", "_permits")

    def __init__(self, guards: Sequence[Guard], call: Call, clock: Clock, tickets: Sequence[Any] = ()) -> None:
        self._clock = clock
        tickets = tickets or [None] * len(guards)
        self._permits = [guard.permit(call, clock, ticket) for guard, ticket in zip(guards, tickets, strict=True)]

    async def admit(self, mode: Mode, deadline: float, patience: float) -> None:
        """Get all that the next attempt needs, or raise the refusal. `report` or `release` must follow."""
        terms, waited = Terms(mode, deadline, patience, self._check), False
        for permit in self._permits:
            waited |= await permit.admit(terms)
        if not waited:
            return
        if self._clock.monotonic() > deadline:
            raise LimitError("the wait for a permit used up max_time")
        for permit in self._permits:  # the breaker may have opened meanwhile
            await permit.admit(terms)

    def _check(self) -> None:
        for permit in self._permits:
            permit.check()

    async def report(self, mode: Mode, report: Report) -> Veto | None:
        """Returns the first veto against the retry."""
        first = None
        try:
            for permit in self._permits:
                if (veto := await permit.report(mode, report)) is not None and report.retrying:
                    first, report = veto, report._replace(retrying=False)
            return first
        finally:
            # Only now: a limiter must pause before a slot is freed, or the next caller meets the same throttle.
            self.release(mode)

    def release(self, mode: Mode) -> None:
        for permit in self._permits:
            permit.release(mode)
