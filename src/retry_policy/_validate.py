"""Checks of option values. Each error names the option, and never echoes text that could be a secret."""

import inspect
from datetime import timedelta
from typing import Any

from ._runtime.names import without_partials

YEAR = 365 * 86400.0


def wrong_type(option: str, wanted: str, value: object) -> TypeError:
    return TypeError(f"{option} must be {wanted}, not {type(value).__name__}")


def number(option: str, value: object, low: float, high: float, unit: str = "") -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise wrong_type(option, f"a number{unit and ' of seconds or a timedelta'}", value)
    if not low <= value <= high:  # NaN fails both comparisons
        raise ValueError(f"{option} must be between {low:g} and {high:g}{unit}, not {value!r}")
    return float(value)


def seconds(option: str, value: object, low: float = 0.0, high: float = YEAR) -> float:
    return number(option, value.total_seconds() if isinstance(value, timedelta) else value, low, high, " seconds")


def period(option: str, value: object) -> float:
    """A length of time for which zero makes no sense."""
    return seconds(option, value, low=0.001)


def count(option: str, value: object, low: int = 1, high: int = 10**15) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise wrong_type(option, "a whole number", value)
    return int(number(option, value, low, high))


def flag(option: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise wrong_type(option, "True or False", value)
    return value


def text(option: str, value: object) -> str:
    if not isinstance(value, str):
        raise wrong_type(option, "a string", value)
    if not value.strip():
        raise ValueError(f"{option} must not be empty")
    return value


def function(option: str, value: object) -> Any:
    """Every callback takes one argument. A mismatch would otherwise show only once a call has failed."""
    if not callable(value):
        raise wrong_type(option, "callable", value)
    try:
        inspect.signature(value, follow_wrapped=False).bind(None)
    except ValueError:  # a built-in with no signature
        pass
    except TypeError:
        raise TypeError(f"{option} is called with one argument, and must accept that") from None
    return value


def plain_function(option: str, value: object) -> Any:
    """A callback whose answer is needed on the spot."""
    if is_async(function(option, value)):
        raise TypeError(f"{option} must be a plain function, not an async one")
    return value


def is_async(fn: object) -> bool:
    fn = without_partials(fn)
    return callable(fn) and (inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__))
