"""The user's rules, and the order in which they are applied."""

import enum
import re
from collections.abc import Callable, Collection, Iterable
from typing import Any

from .. import _validate
from .._errors import CallParked, TryAgain
from .._runtime import chains, interrupts
from .._runtime.clock import Clock
from .._runtime.logs import log_callback_error
from . import clients, errors, statuses, writes
from .verdict import FAILED, NOT_APPLIED, Verdict


class Preset(enum.Enum):
    """Rules that come with the package."""

    TRANSIENT = enum.auto()
    TRANSACTION_CONFLICT = enum.auto()

    def __repr__(self) -> str:
        return self.name


TRANSIENT = Preset.TRANSIENT
"""The default rule: transient failures, for every known client."""

TRANSACTION_CONFLICT = Preset.TRANSACTION_CONFLICT
"""Deadlocks, serialization failures and lock timeouts. Only for a function that owns its whole transaction."""

Rule = type[BaseException] | int | str | Callable[[Any], object] | Preset
RuleSet = Rule | Collection[Rule]


class Rules:
    """The value of `retry_on` or `never_on`, sorted by kind of rule."""

    __slots__ = ("classes", "conflict", "exact", "option", "predicates", "statuses", "transient")

    def __init__(self, option: str, given: object) -> None:
        self.option = option
        self.transient = self.conflict = False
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
        elif rule is TRANSACTION_CONFLICT:
            self.conflict = True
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
        """Whether any rule but a predicate matches."""
        return (
            (self.transient and verdict.transient)
            or (self.conflict and verdict.conflict)
            or isinstance(error, self.classes)
            or verdict.status in self.statuses
        )

    def names(self, error: BaseException) -> bool:
        return any(isinstance(error, kind) and kind not in (Exception, BaseException) for kind in self.classes)

    def ask(self, error: BaseException | None, needed: bool = True) -> object:
        """The first true answer of a predicate. If another rule has matched already, one that fails is no news."""
        for predicate in self.predicates if error is not None else ():
            try:
                if answer := predicate(error):
                    return answer
            except Exception as problem:
                if needed:
                    log_callback_error(f"a predicate in {self.option}", problem)
                interrupts.do_not_swallow(problem)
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
        if known is None or kind.__module__ != "builtins" or kind in (ExceptionGroup, OSError):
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

    def error(self, chain: list[BaseException], boundary: BaseException | None, clock: Clock) -> Verdict:
        error = chain[0]
        if isinstance(error, BaseExceptionGroup) and (leaves := chains.leaves(error)) != [error]:
            verdict = self._group(error, leaves, boundary, clock)
            errors.add_lost_writes(chain[1:], boundary, clock, verdict)  # what was being handled when it was raised
            return verdict
        return self._single(chain, boundary, clock, matched=False)

    def _single(
        self, chain: list[BaseException], boundary: BaseException | None, clock: Clock, matched: bool
    ) -> Verdict:
        error, rules = chain[0], self.retry_on
        verdict = errors.read(error, chain, boundary, clock)
        answer: object = False
        if not self._is_barred(chain, verdict):
            matched = (matched or rules.match(error, verdict)) and not self._overrule(verdict)
            # A predicate is asked even then, as it may know more than the library does.
            answer = rules.ask(error, needed=not matched)
            verdict.retry = matched or bool(answer)
        if verdict.conflict and rules.conflict:
            # Only the transaction's own writes are rolled back. Those that were seen before it still count.
            verdict.writes = verdict.writes[1:] if verdict.in_a_service and verdict.transient else verdict.writes
            verdict.effect = max((write.effect for write in verdict.writes), default=NOT_APPLIED)
        elif verdict.in_a_service and not (answer or rules.names(error)):
            verdict.effect = max(verdict.effect, FAILED)  # the function's real work may have come before it
        if isinstance(answer, TryAgain):
            errors.take_advice(answer, verdict, error)
        return verdict

    def _is_barred(self, chain: list[BaseException], verdict: Verdict) -> bool:
        """`chain` is empty for a returned value."""
        for link in chain:
            if isinstance(link, CallParked):
                return True
        error, never_on = chain[0] if chain else None, self.never_on
        return never_on is not None and bool(never_on.match(error, verdict) or never_on.ask(error))

    def _overrule(self, verdict: Verdict) -> bool:
        """For a failure that a rule has matched. Only its exact number, or a predicate, retries a 400 or 401."""
        if verdict.status in (400, 401) and verdict.status not in self.retry_on.exact and not verdict.quota_spent:
            verdict.overruled = True
        return verdict.overruled

    def _group(
        self, group: BaseException, leaves: list[BaseException], boundary: BaseException | None, clock: Clock
    ) -> Verdict:
        whole = Verdict()
        named = isinstance(group, self.retry_on.classes) or bool(self.retry_on.ask(group))
        whole.retry = not self._is_barred([group], whole)
        parts = [self._single(chains.chain(leaf, boundary), boundary, clock, named) for leaf in leaves]
        whole.retry = whole.retry and all(part.retry for part in parts)
        whole.effect = max(part.effect for part in parts)
        whole.writes = tuple(write for part in parts for write in part.writes)
        whole.hint = max(part.hint or 0 for part in parts) or None
        whole.throttled = any(part.throttled for part in parts)
        whole.quota_spent = any(part.quota_spent for part in parts)
        whole.conflict = any(part.conflict for part in parts)
        whole.overruled = any(part.overruled for part in parts)
        whole.callers_fault = all(part.callers_fault for part in parts)
        return whole

    def result(self, value: Any, status: int | None, clock: Clock) -> Verdict | None:
        """The verdict on a returned value, or `None` if it is a success."""
        failed = status is not None and status >= 400
        listed = status in self.retry_on.statuses
        if not (failed or listed or self.retry_if_result):
            return None
        verdict, family = Verdict(), clients.family_of(value)
        if status is not None:
            verdict.response = value
            statuses.read(value, status, family, clock, verdict)
        barred = self._is_barred([], verdict)
        matched = not barred and self.retry_on.match(None, verdict) and not self._overrule(verdict)
        # The predicate is spared what is retried anyway, such as a gateway's page where it expects JSON.
        answer = not matched and self.retry_if_result is not None and self.retry_if_result(value)
        if matched and verdict.quota_spent:
            answer = self._advice_on(value)
        if not (failed or listed or answer):
            return None
        verdict.retry = matched or (bool(answer) and not barred)
        if answer and status is not None and not failed:
            statuses.read_unaccepted(value, family, clock, verdict)
        if status is not None:
            writes.add_to(verdict, writes.answered_by(value), verdict)
        if isinstance(answer, TryAgain):
            errors.take_advice(answer, verdict, value)
        verdict.polling = verdict.retry and not (matched and failed) and not verdict.throttled
        return verdict

    def _advice_on(self, response: Any) -> TryAgain | None:
        """A predicate may ask to wait for a spent quota. Most are written for good responses, and may fail on it."""
        try:
            answer = self.retry_if_result(response) if self.retry_if_result else None
        except Exception as problem:
            interrupts.do_not_swallow(problem)
            return None
        return answer if isinstance(answer, TryAgain) else None
