"""Metrics and span events for every policy in the process."""

import threading
from typing import Any, get_args

from opentelemetry import metrics, trace

from .._classify import clients, probe
from .._events import Attempt, BreakerChange, BreakerState, Failure
from .._runtime import chains
from .._runtime.ambient import Handle, add_listener
from .._runtime.names import full_name
from .._validate import wrong_type

__all__ = ["instrument"]

_MAX_VALUES = 200
_OTHER = "_OTHER"
_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 30, 60, 120)

_handles: list[Handle] = []


class _Bounded:
    """Lets the first values of a label through, and folds the rest into one."""

    def __init__(self) -> None:
        self._seen: set[str] = set()
        self._lock = threading.Lock()

    def __call__(self, value: str) -> str:
        if value not in self._seen:
            with self._lock:
                if len(self._seen) >= _MAX_VALUES:
                    return _OTHER
                self._seen.add(value)
        return value


class _Telemetry:
    """The instruments, and the listeners that feed them."""

    def __init__(self, meter: metrics.Meter) -> None:
        self.attempts = meter.create_counter("retry_policy.attempts", "{attempt}", "Attempts, first ones included.")
        self.give_ups = meter.create_counter("retry_policy.give_ups", "{call}", "Calls that ended badly.")
        self.changes = meter.create_counter("retry_policy.breaker.changes", "{change}", "Changes of a breaker's state.")
        self.state = meter.create_gauge("retry_policy.breaker.state", "", "1 for a breaker's state, 0 for the others.")
        self.duration, self.wait = (
            meter.create_histogram(
                f"retry_policy.{name}.duration", "s", text, explicit_bucket_boundaries_advisory=_BUCKETS
            )
            for name, text in (("attempt", "Time that attempts took."), ("wait", "Waits before retries."))
        )
        self.names, self.errors = _Bounded(), _Bounded()

    def on_attempt(self, attempt: Attempt) -> None:
        labels: dict[str, str | int | float] = {"retry_policy.name": self.names(attempt.name), **_status(attempt)}
        if attempt.error is not None:
            labels["error.type"] = self.errors(full_name(type(attempt.error)).removeprefix("builtins."))
        elif not attempt.ok:
            labels["error.type"] = self.errors(str(attempt.status or _OTHER))
        self.attempts.add(1, labels)
        self.duration.record(attempt.duration, labels)
        if attempt.wait is None:
            return
        self.wait.record(attempt.wait, labels)
        details = {"retry_policy.attempt": attempt.number, "retry_policy.wait": attempt.wait}
        _event("retry_policy.retry", labels | details | ({"server.address": attempt.host} if attempt.host else {}))

    def on_give_up(self, failure: Failure) -> None:
        labels = {"retry_policy.name": self.names(failure.name), "retry_policy.reason": failure.reason}
        self.give_ups.add(1, labels)
        _event(
            "retry_policy.give_up",
            labels | {"retry_policy.attempt": failure.attempts[-1].number if failure.attempts else 0},
        )

    def on_breaker_change(self, change: BreakerChange) -> None:
        name = {"retry_policy.breaker.name": self.names(change.name or "unnamed")}
        for state in get_args(BreakerState):
            self.state.set(int(state == change.new), name | {"retry_policy.breaker.state": state})
        self.changes.add(1, labels := name | {"retry_policy.breaker.state": change.new})
        _event("retry_policy.breaker.change", labels)


def _status(attempt: Attempt) -> dict[str, str | int]:
    """The status that the server really sent. An error's `Attempt.status` may be one that it only stands for."""
    if attempt.error is None:
        return {"http.response.status_code": attempt.status} if attempt.status else {}
    for error in chains.chain(attempt.error, None):
        for call in (error, probe.get(error, "response")):
            if callable(probe.get(call, "trailing_metadata")):
                return {"rpc.status_code": call.code().name}  # type: ignore[union-attr]
        if attempt.status and (status := clients.family_of(error).carried_status(error)):
            return {"http.response.status_code": status}
    return {}


def _event(name: str, attributes: Any) -> None:
    if (span := trace.get_current_span()).is_recording():
        span.add_event(name, attributes)


def instrument(meter_provider: metrics.MeterProvider | None = None) -> Handle:
    """Start reporting, to the global meter provider unless one is given. A second call replaces the first.

    Returns a handle whose `remove()` stops it.
    """
    if not isinstance(meter_provider, metrics.MeterProvider | None):
        raise wrong_type("meter_provider", "a MeterProvider", meter_provider)
    telemetry = _Telemetry(metrics.get_meter("retry_policy", meter_provider=meter_provider))
    while _handles:
        _handles.pop().remove()
    _handles.append(
        add_listener(
            on_attempt=telemetry.on_attempt,
            on_give_up=telemetry.on_give_up,
            on_breaker_change=telemetry.on_breaker_change,
        )
    )
    return _handles[0]
