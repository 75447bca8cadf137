"""One call's dealings with all of its policy's guards."""

from collections.abc import Sequence
from typing import Any

from .._errors import LimitError
from .._events import Call
from .._runtime.clock import Clock
from .._runtime.waiting import Mode
from .base import Guard, Permit, Report, Shortcut, Terms, Veto

Admission = list[Any]  # the time, and then each guard's ticket


class Gate:
    """The shortcuts of all the guards, for a first attempt that none of them makes wait."""

    __slots__ = ("_admits", "_cancels", "_monotonic", "_on_success")

    def __init__(self, shortcuts: Sequence[Shortcut], clock: Clock) -> None:
        self._monotonic = clock.monotonic
        self._admits = [each.admit for each in shortcuts]
        self._cancels = [each.cancel for each in shortcuts]
        self._on_success = [(each.succeeded, place) for place, each in enumerate(shortcuts, 1) if each.succeeded]

    def enter(self) -> Admission | None:
        admission = [now := self._monotonic()]
        for admit in self._admits:
            if (ticket := admit(now)) is None:
                for cancel, earlier in zip(self._cancels, admission[1:], strict=False):
                    if cancel is not None:
                        cancel(earlier)
                return None
            admission.append(ticket)
        return admission

    def succeeded(self, admission: Admission) -> None:
        for succeeded, place in self._on_success:
            succeeded(admission[0], admission[place])


def gate_for(guards: Sequence[Guard], clock: Clock) -> Gate | None:
    shortcuts = [shortcut for guard in guards if (shortcut := guard.shortcut(clock))]
    return Gate(shortcuts, clock) if shortcuts and len(shortcuts) == len(guards) else None


class Permits:
    """A `Permit` for each guard, in order. With a gate, they are made only if the call has to wait, or fails."""

    __slots__ = ("_admission", "_call", "_clock", "_gate", "_guards", "_permits")

    def __init__(
        self, guards: Sequence[Guard], call: Call, clock: Clock, gate: Gate | None, admission: Admission | None = None
    ) -> None:
        self._guards, self._call, self._clock, self._gate, self._admission = guards, call, clock, gate, admission
        self._permits: list[Permit] = []
        if gate is None:
            self._make_permits()

    def _make_permits(self) -> None:
        tickets = self._admission[1:] if self._admission else [None] * len(self._guards)
        self._gate = self._admission = None
        for guard, ticket in zip(self._guards, tickets, strict=True):
            self._permits.append(guard.permit(self._call, self._clock, ticket))

    async def admit(self, mode: Mode, deadline: float, patience: float) -> None:
        """Get all that the next attempt needs, or raise the refusal. `report` or `release` must follow."""
        if self._gate is not None:
            self._admission = self._gate.enter()
            if self._admission is not None:
                return
            self._make_permits()
        terms, waited = Terms(mode, deadline, patience, self._check), False
        for permit in self._permits:
            waited |= await permit.admit(terms)
        if not waited:
            return
        if self._clock.monotonic() > deadline:
            raise LimitError("the wait for a permit used up max_time")
        for permit in self._permits:  # the breaker may have opened meanwhile
            await permit.admit(terms)

    def expire(self, late: float) -> bool:
        """Whether `admit` is needed again, as the attempt has been held up for this long."""
        if self._admission is not None:
            self._make_permits()
        return any([permit.expire(late) for permit in self._permits])  # noqa: C419 - each must hear of it

    def _check(self) -> None:
        for permit in self._permits:
            permit.check()

    async def report(self, mode: Mode, report: Report) -> Veto | None:
        """Returns the first veto against the retry."""
        if self._gate is not None and self._admission is not None:
            if report.verdict is None:
                self._gate.succeeded(self._admission)
                self._admission = None
                return None
            self._make_permits()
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
        if self._admission is not None:
            self._make_permits()
        for permit in self._permits:
            permit.release(mode)
