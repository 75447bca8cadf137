import functools
import logging
from datetime import timedelta
from typing import Any

from .. import _validate
from .._ambient import ambient, log_callback_error, logger
from .._clock import Clock
from .._errors import CircuitOpenError
from .._events import BreakerChange, BreakerState
from .._store import Store
from .._waiting import BLOCKING, Mode
from . import circuit
from .cell import Cell, PerClock, State, Step, T, identity

_STATES: tuple[BreakerState, ...] = ("closed", "open", "half_open")


def _watched(state: State, now: float, step: Step[T], *args: Any) -> tuple[State, tuple[T, int, int]]:
    after, result = step(state, now, *args)
    return after, (result, state[0], after[0])


class CircuitBreaker:
    """Stop calling a service that keeps failing, and send one probe after each cooldown until it is back.

    Args:
        failures: Open on this many failures in the window. By default, open on `failure_ratio` instead.
        window: How far back to look.
        cooldown: How long to stay open, and how long a probe may hang before another goes.
        failure_ratio: The share of the window's attempts that must have failed.
        min_attempts: How many attempts the window needs before the ratio counts.
        name: For logs and listeners, and to find shared state.
        store: Share the breaker with other processes.
    """

    def __init__(
        self,
        failures: int | None = None,
        window: float | timedelta = 60,
        cooldown: float | timedelta = 30,
        *,
        failure_ratio: float = 0.5,
        min_attempts: int = 10,
        name: str | None = None,
        store: Store | None = None,
    ) -> None:
        self._rule = rule = circuit.Circuit(
            None if failures is None else _validate.count("failures", failures, high=10_000),
            _validate.period("window", window),
            _validate.period("cooldown", cooldown),
            _validate.number("failure_ratio", failure_ratio, 0.0001, 1),
            _validate.count("min_attempts", min_attempts),
        )
        self.name, self._shared = _, shared = identity("breaker", name, store, rule.window + rule.cooldown)
        self._cells = PerClock(lambda clock: Cell(circuit.INITIAL, clock, shared))
        self._clock: Clock | None = None  # the `clock` option of the policy that used it last

    @property
    def state(self) -> BreakerState:
        """`"closed"`, `"open"` or `"half_open"`. With a store, reading it blocks, as do `trip` and `reset`."""
        return _STATES[self._by_hand(self._rule.look)]

    def trip(self) -> None:
        """Open the breaker for one cooldown."""
        self._by_hand(self._rule.trip)

    def reset(self) -> None:
        """Close the breaker and forget its failures."""
        self._by_hand(self._rule.reset)

    def _by_hand(self, step: Step[Any]) -> int:
        return int(self._announce(*self._cells.get(self._clock or ambient.clock).apply(_watched, step)))

    async def _admit(self, mode: Mode, clock: Clock, held: int) -> int:
        def undo(change: Any) -> None:
            self._give_back(BLOCKING, clock, change[0][0])

        ticket, wait = self._announce(
            *await self._cells.get(clock).run(mode, _watched, self._rule.admit, held, undo=undo)
        )
        if ticket == circuit.REFUSED:
            raise self._refusal(wait)
        return int(ticket)

    async def _record(self, mode: Mode, clock: Clock, ticket: int, outcome: int) -> float:
        change = await self._cells.get(clock).run(mode, _watched, self._rule.record, ticket, outcome)
        return float(self._announce(*change))

    def _give_back(self, mode: Mode, clock: Clock, ticket: int) -> None:
        job = functools.partial(self._cells.get(clock).apply, self._rule.record, ticket, circuit.NEITHER)
        mode.detach(self._shared.store._submit, job) if self._shared else job()

    def _refusal(self, wait: float) -> CircuitOpenError:
        return CircuitOpenError(f"{self!r} is open; try again in {wait:.3g} s", wait)

    def _announce(self, result: Any, old: int, new: int) -> Any:
        if old != new:
            level = logging.WARNING if new == circuit.OPEN else logging.INFO
            logger.log(level, "%r went from %s to %s", self, _STATES[old], _STATES[new])
            for listener in ambient.on_breaker_change:
                try:
                    listener(BreakerChange(self.name, _STATES[old], _STATES[new]))
                except Exception as error:
                    log_callback_error("on_breaker_change", error)
        return result

    def __repr__(self) -> str:
        rule = self._rule
        if self.name:
            return f"CircuitBreaker(name={self.name!r})"
        opens = f"failures={rule.failures}" if rule.failures else f"failure_ratio={rule.failure_ratio:g}"
        return f"CircuitBreaker({opens}, window={rule.window:g}, cooldown={rule.cooldown:g})"
