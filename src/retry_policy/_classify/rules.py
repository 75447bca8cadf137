"""The user's rules, and the order in which they are applied."""

import enum
import re
from collections.abc import Callable, Collection, Iterable
from typing import Any

from .. import _validate
from .._errors import CallParked
from .._runtime import chains
from .._runtime.clock import Clock
from .._runtime.logs import log_callback_error
from . import errors, responses, writes
from .verdict import NOT_APPLIED, Verdict, Write


class Preset(enum.Enum):
    """Rules that come with the package."""

    TRANSIENT = enum.auto()

    def __repr__(self) -> str:
        return self.name


TRANSIENT = Preset.TRANSIENT
"""The default rule: transient failures, for every known client."""

Rule = type[BaseException] | int | str | Callable[[Any], object] | Preset
RuleSet = Rule | Collection[Rule]


class Rules:
    """The value of `retry_on` or `never_on`, sorted by kind of rule."""

    __slots__ = ("classes", "exact", "option", "predicates", "statuses", "transient")

    def __init__(self, option: str, given: object) -> None:
        self.option = option
        self.transient = False
        self.classes: tuple[type, ...] = ()
        self.predicates: tuple[Callable[[Any], object], ...] = ()
        self.exact: set[int] = set()
        self.statuses: set[int] = set()
        for rule in given if is_collection(given) else [given]:  # type: ignore[attr-defined]
            self._add(rule)
        self.statuses |= self.exact

    def _add(self, rule: object) -> None:
        option = self.option
        if rule is TRANSIENT:
            self.transient = True
        elif isinstance(rule, type):
            if not issubclass(rule, BaseException):
                raise TypeError(f"{option}: {rule.__name__} is not an exception class")
            if option == "retry_on" and not issubclass(rule, Exception) and rule is not BaseException:
                raise ValueError(f"retry_on: {rule.__name__} is not an Exception, so it always passes through")
            self.classes += (rule,)
        elif isinstance(rule, int):
            self.exact.add(_validate.count(f"a status in {option}", rule, 100, 599))
        elif isinstance(rule, str):
            if not (match := re.fullmatch(r"([1-5])xx", rule.strip().lower())):
                raise ValueError(f"{option}: {rule!r} is not a status class such as '5xx'; give one status as an int")
            self.statuses.update(range(int(match[1]) * 100, int(match[1]) * 100 + 100))
        elif callable(rule):
            self.predicates += (_validate.plain_function(f"a predicate in {option}", rule),)
        else:
            raise _validate.wrong_type(option, "exception classes, statuses, predicates or TRANSIENT", rule)

    def match(self, error: BaseException | None, verdict: Verdict) -> bool:
        return (
            (self.transient and verdict.transient)
            or isinstance(error, self.classes)
            or verdict.status in self.statuses
            or self.ask(error)
        )

    def ask(self, error: BaseException | None) -> bool:
        for predicate in self.predicates if error is not None else ():
            try:
                if predicate(error):
                    return True
            except Exception as problem:
                log_callback_error(f"a predicate in {self.option}", problem)
        return False


def is_collection(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | type)


class Classifier:
    """Turns what an attempt raised or returned into a `Verdict`, under one policy's rules."""

    __slots__ = ("_bare_verdicts", "never_on", "retry_if_result", "retry_on", "sees_every_result")

    def __init__(
        self, retry_on: Rules, never_on: Rules | None, retry_if_result: Callable[[Any], object] | None
    ) -> None:
        self.retry_on = retry_on
        self.never_on = never_on
        self.retry_if_result = retry_if_result
        self.sees_every_result = retry_if_result is not None or min(retry_on.statuses, default=400) < 400

        has_predicates = retry_on.predicates or (never_on and never_on.predicates)
        self._bare_verdicts: dict[tuple[type, int], Verdict] | None = None if has_predicates else {}

    def bare_error(self, error: BaseException, clock: Clock) -> Verdict | None:
        """The verdict on a built-in error with only its class and errno to go by. It is shared: do not change it."""
        known, kind = self._bare_verdicts, type(error)
        if known is None or kind.__module__ != "builtins" or kind is ExceptionGroup:
            return None
        if error.__dict__ or error.__cause__ is not None or error.__context__ is not None:
            return None
        errno = getattr(error, "errno", None) or 0
        if (
            type(errno) is not int
            or getattr(error, "filename", None) is not None
            or writes.went_through_a_client(error)
        ):
            return None
        if (verdict := known.get((kind, errno))) is None:
            verdict = known[kind, errno] = self.error([error], None, clock)
        return verdict

    def _barred(self, chain: list[BaseException], verdict: Verdict) -> bool:
        """`chain` is empty for a returned value."""
        for link in chain:
            if isinstance(link, CallParked):
                return True
        error = chain[0] if chain else None
        if self.never_on is not None and self.never_on.match(error, verdict):
            return True
        return (
            verdict.status in (400, 401) and verdict.status not in self.retry_on.exact and not self.retry_on.ask(error)
        )

    def error(self, chain: list[BaseException], boundary: BaseException | None, clock: Clock) -> Verdict:
        error = chain[0]
        if isinstance(error, BaseExceptionGroup) and (leaves := chains.leaves(error)) != [error]:
            verdict = self._group(error, leaves, boundary, clock)
            errors.add_lost_writes(chain[1:], boundary, clock, verdict)  # what was being handled when it was raised
            return verdict
        verdict = errors.read(error, chain, boundary, clock)
        verdict.retry = not self._barred(chain, verdict) and self.retry_on.match(error, verdict)
        return verdict

    def _group(
        self, group: BaseException, leaves: list[BaseException], boundary: BaseException | None, clock: Clock
    ) -> Verdict:
        whole = Verdict()
        named = isinstance(group, self.retry_on.classes) or self.retry_on.ask(group)
        whole.retry = not self._barred([group], whole)
        whole.effect = NOT_APPLIED
        writes_seen: list[Write] = []
        for leaf in leaves:
            part = errors.read(leaf, chain := chains.chain(leaf, boundary), boundary, clock)
            allowed = not self._barred(chain, part)
            whole.retry = whole.retry and allowed and (named or self.retry_on.match(leaf, part))
            whole.effect = max(whole.effect, part.effect)
            whole.throttled |= part.throttled
            writes_seen.extend(part.writes)
            whole.hint = max(whole.hint or 0, part.hint or 0) or None
        whole.writes = tuple(writes_seen)
        return whole

    def result(self, value: Any, status: int | None, clock: Clock) -> Verdict | None:
        """The verdict on a returned value, or `None` if it is a success."""
        polled = self.retry_if_result is not None and bool(self.retry_if_result(value))
        if not polled and (status is None or (status < 400 and status not in self.retry_on.statuses)):
            return None
        verdict = Verdict()
        if status is not None:
            verdict.response = value
            responses.read(value, status, clock, verdict)
            writes.add_to(verdict, writes.answered_by(value), verdict)
        failed = status is not None and status >= 400
        matched = not self._barred([], verdict) and self.retry_on.match(None, verdict)
        verdict.retry = matched or (polled and not (self.never_on and self.never_on.match(None, verdict)))
        verdict.polling = verdict.retry and not (matched and failed)
        return verdict
