"""One call's state, and the only place that decides whether to retry.

Every driver is the same loop:

    while advance():          # settle the last attempt, wait, get permits
        with run:             # enter the scope, and catch
            run.value = ...
    return run.outcome()
"""

import enum
import functools
import math
import sys
from collections.abc import Callable, Mapping
from contextvars import Token
from time import monotonic
from types import TracebackType
from typing import Any

from . import _loops, _report, _safety, _scope, _streams, _tracebacks, _validate
from ._ambient import ambient, log_callback_error
from ._backoff import Backoff
from ._classify import probe, responses
from ._classify.verdict import Verdict
from ._clock import REAL
from ._durable.book import Lease
from ._durable.journal import Journal
from ._durable.ledger import UNKNOWN
from ._errors import CircuitOpenError, LedgerError, LimitError, RetryPolicyError
from ._events import Applied, Attempt, Call, Failure, Reason
from ._guards.permits import Permits
from ._options import Plan
from ._scope import Issued, Scope, active
from ._target import Args, Kwargs, Target
from ._waiting import Mode, start_timeout

KEPT_ATTEMPTS = 100
_EXHAUSTED = ("max_tries", "max_time", "max_retry_after", "budget", "exhausted")
_HOPELESS = ("final", "unsafe", "spent_argument")  # no fallback, and no replay


class Phase(enum.Enum):
    NEW = enum.auto()
    OPEN = enum.auto()  # has its key and its record, but no permits
    READY = enum.auto()
    TRIED = enum.auto()
    WAITING = enum.auto()
    DONE = enum.auto()


NEW, OPEN, READY, TRIED, WAITING, DONE = Phase


class Run:
    # Class-level defaults: a call pays, in time and memory, only for what it uses.
    phase = NEW
    number = 0
    value: Any = None
    error: BaseException | None = None
    wait = 0.0
    attempts: list[Attempt] | None = None
    verdict: Verdict | None = None
    reason: Reason | None = None  # set early if the call ends once `verify` has answered
    unsafe = False
    labels: Mapping[str, Any] | None = None
    rewinds: dict[int, _streams.Rewind] | None = None
    issued: Issued | None = None
    permits: Permits | None = None
    journal: Journal | None = None
    replayed: Lease | None = None
    doubt_before = False
    forgets_key = False
    end_timeout: Callable[[BaseException | None], bool] | None = None
    cancellations = 0  # of the task, before this attempt
    handling: BaseException | None = None  # what the caller was handling already, which is none of our business
    on_failure: Callable[[Failure], object] | None = None
    _call: Call | None = None
    token: Token[Scope | None] | None = None

    def __init__(
        self, plan: Plan, target: Target, args: Args, kwargs: Kwargs, mode: Mode, scope: Scope | None = None
    ) -> None:
        self.plan = plan
        self.target = target
        self.args = args
        self.kwargs = kwargs
        self.mode = mode
        self.clock = clock = plan.clock or ambient.clock
        self.began = self.started = self.stamp = clock.monotonic()
        if scope is None:
            scope = Scope()
            scope.parent = active.get()
            if plan.max_time != math.inf:
                scope.clock, scope.deadline = clock, self.began + plan.max_time
        self.scope = scope

    def adopt(self, started: float, ticket: int | None) -> None:
        """Take over from the fast path, whose first attempt has just ended."""
        self.clock, self.number = REAL, 1
        self.began = self.started = self.stamp = started
        if self.plan.guards:
            self.permits = Permits(self.plan.guards, self.call, REAL, ticket)

    @property
    def call(self) -> Call:
        if self._call is None:
            self._call = Call(self.target.name, functools.partial(self.target.arguments, self.args, self.kwargs))
        return self._call

    def _deadline(self) -> float:
        left = _scope.remaining(self.scope)
        return left if left == math.inf else self.clock.monotonic() + left

    # The attempt

    def __enter__(self) -> None:
        self.number += 1
        self.value = self.error = self.verdict = None
        self.started = self.clock.monotonic()
        self.stamp = self.started if self.clock is REAL else monotonic()
        if journal := self.journal:
            self.doubt_before, journal.doubt, journal.sent = journal.doubt, True, True
        if self.number > 1 and self.mode.is_async and (loop := _loops.current()):
            self.cancellations = loop.cancellations()
        if self.plan.attempt_timeout:
            self.end_timeout = start_timeout(self.clock, self.plan.attempt_timeout)
        self.token = active.set(self.scope)

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> bool:
        try:
            active.reset(self.token)  # type: ignore[arg-type]
        except ValueError:  # the collector is closing a coroutine, from another context
            pass
        self.token = None
        if self.end_timeout:
            end_timeout, self.end_timeout = self.end_timeout, None
            try:
                if end_timeout(error):
                    error = _tracebacks.timeout(error, self.plan.attempt_timeout)
            except BaseException as rest:  # trio took its own cancellation out of a group
                if not self.catch(rest):
                    raise
                return True
        return self.catch(error)

    def catch(self, error: BaseException | None) -> bool:
        """End an attempt. False if the error must pass through at once."""
        self.phase = TRIED
        if error is None or isinstance(error, Exception):
            self.error = error
            return True
        self.abandon(error)
        return False

    def postpone(self, mode: Mode) -> None:
        """The function only returned a coroutine or a generator, so the attempt has yet to happen."""
        self.number -= 1
        self.value, self.phase = None, OPEN
        if self.journal:
            self.journal.doubt = self.doubt_before
        if self.permits:
            self.permits.postpone(self.mode)
        self.mode = mode

    # Between attempts

    async def advance(self) -> bool:
        """Do all that comes before the next attempt. False if there is none."""
        self.handling = sys.exception()
        try:
            if self.phase is TRIED:
                await self.settle()
            if self.phase is WAITING:
                await self._before_wait()
            if self.phase is WAITING:
                await self.mode.sleep(self.clock, self.wait)
                await self._after_wait()
            elif self.phase is NEW:
                self._prepare()
                if self.journal:
                    await self._open_journal(self.journal)
            if self.phase is OPEN and self.permits:
                await self._get_permits(self.permits)
            if self.phase is OPEN and self.journal and self.number and not await self.journal.renew(self.mode, None):
                await self._give_up("lease_lost")
        except BaseException as error:
            self.abandon(error)
            raise
        if self.phase is DONE:
            return False
        self.phase = READY
        return True

    def _prepare(self) -> None:
        plan, target, scope = self.plan, self.target, self.scope
        self.phase = OPEN
        provider = target.provider(plan.provider, self.args, scope.parent)
        if provider or plan.durable:
            call = self.call
            if self.replayed:
                key = self.replayed.record["key"]
            elif (key := target.callers_key(self.args, self.kwargs)) is not None:
                key = _validate.text("the idempotency_key argument", key)
            elif provider is None and plan.ledger:
                raise TypeError(
                    "ledger needs a key that is the same for a repeat: set idempotency_key=key_from_args(...)"
                )
            else:
                key, self.issued, self.forgets_key = _safety.make_key(
                    provider, target, self.args, self.kwargs, call, scope
                )
            scope.key = call.key = key
            scope.keys_requests = plan.provider is not None and plan.idempotent is not False
            if plan.durable:
                self.journal = Journal(call, self.clock, self.replayed)
            self.args, self.kwargs = target.with_key(self.args, self.kwargs, key) or (self.args, self.kwargs)
        if uploads := target.uploads(self.args, self.kwargs, False):
            self.rewinds = {id(stream): target.mark(stream, False) for stream in uploads}
        if plan.guards:
            self.permits = Permits(plan.guards, self.call, self.clock)

    async def _open_journal(self, journal: Journal) -> None:
        plan = self.plan
        done = await journal.open(
            self.mode,
            plan.ledger,
            plan.pending,
            lambda queue: queue._describe(self.target, self.args, self.kwargs),
            self._deadline(),
            plan.verify is not None,
        )
        if done:
            await self._succeed(done.value)
        elif journal.doubt:  # left by an earlier call, or a process that died
            self.unsafe = plan.idempotent is False or (journal.stale and not plan.idempotent)
            unknown = (
                LedgerError(UNKNOWN) if plan.ledger else RetryPolicyError("an earlier attempt's outcome is unknown")
            )
            if plan.verify:
                await self._verify(plan.verify, unknown)
            elif self.unsafe:
                await self._give_up("unsafe", unknown)

    async def _get_permits(self, permits: Permits) -> None:
        try:
            return await permits.acquire(self.mode, self._deadline(), self.plan.max_retry_after)
        except (CircuitOpenError, LimitError) as error:
            refusal = error.with_traceback(None)
        return await self._give_up(refusal._reason if isinstance(refusal, LimitError) else "circuit_open", refusal)

    async def settle(self) -> None:
        """Judge the attempt that has just ended, and tell everyone who needs to know."""
        plan, now = self.plan, self.clock.monotonic()
        verdict, reason = self._judge()
        attempt = None
        if verdict or plan.on_attempt or ambient.on_attempt:
            attempt = self._record(verdict, now)
        if verdict is None or attempt is None:
            if self.journal:
                await self.journal.succeed(self.mode, self.value)
            if self.permits:
                await self.permits.finish(self.mode, None, now - self.started, 0)
            if attempt:
                await self._tell("on_attempt", attempt)
            return self._done()

        self.verdict = verdict
        backoff = self._backoff(attempt, verdict) if verdict.retry or verdict.throttled else 0.0
        left = _scope.remaining(self.scope)
        reason = reason or self._limit(verdict, backoff, left)
        wait = backoff if verdict.hint is None else max(verdict.hint, min(backoff, left, plan.max_retry_after))
        refusal = None
        if self.permits:
            refusal = await self.permits.finish(self.mode, verdict, now - self.started, wait)
            if reason is None and (refusal or not self.permits.may_retry()):
                reason = "circuit_open" if refusal else "budget"
        if reason is None:
            attempt.wait = wait
        if plan.on_attempt or ambient.on_attempt:
            await self._tell("on_attempt", attempt)
            if reason is None and wait > _scope.remaining(self.scope):  # a slow hook
                reason, attempt.wait = "max_time", None

        if reason is None or (
            self._must_verify(verdict) and reason != "final" and wait <= min(left, plan.max_retry_after)
        ):
            self.wait, self.reason, self.phase = wait, reason, WAITING
            return _report.log_wait(attempt, wait, "verifying" if self._must_verify(verdict) else "retrying")
        if self._must_verify(verdict) and reason != "final" and plan.verify:
            # There is no time for the backoff, so a write may still be on its way: only a yes can be trusted.
            self.reason = "unsafe" if self.unsafe else reason
            return await self._verify(plan.verify, trust_no=False)
        return await self._give_up(reason, refusal if reason == "circuit_open" else None)

    def _judge(self) -> tuple[Verdict | None, Reason | None]:
        """The verdict, `None` for a success, and the reason to stop if the failure itself gives one."""
        plan, error, chain = self.plan, self.error, []
        if error is None:
            verdict = plan.classifier.result(self.value, responses.status_of(self.value), self.clock)
            if verdict is None:
                return None, None
        else:
            chain = probe.chain(error, self.handling)
            verdict = plan.classifier.error(chain, self.handling, self.clock)
            if verdict.retry and len(chain) > 1:
                _tracebacks.raise_buried_interrupt(chain, self.cancellations)

        inner = _safety.inner_endings(chain, verdict, self.stamp)
        idempotent = self.target.idempotent(self.args, plan.idempotent)
        if _report.last_unsafe.get() >= self.stamp or (inner and any(ending.unsafe for ending in inner)):
            self.unsafe = verdict.applied = True
        elif idempotent is None and verdict.unkeyed_write:
            keyed = _safety.has_key(self.target, self.args, self.kwargs, self.scope, self.stamp)
            self.unsafe = not (keyed or _safety.vouched_for(error, self.stamp))
        else:
            self.unsafe = idempotent is False and verdict.applied
        if self.journal:
            self.journal.doubt = self.doubt_before or verdict.applied

        if not verdict.retry:
            return verdict, "final"
        if self.unsafe and not plan.verify:
            return verdict, "unsafe"
        if not plan.retry_exhausted and any(ending.failure.reason in _EXHAUSTED for ending in inner):
            return verdict, "exhausted"
        return verdict, None

    def _limit(self, verdict: Verdict, backoff: float, left: float) -> Reason | None:
        if self.number >= self.plan.max_tries or ambient.no_retries:
            return "max_tries"
        if (verdict.hint or 0) > self.plan.max_retry_after:
            return "max_retry_after"
        if (verdict.hint or backoff) > left:
            return "max_time"
        if self.number == 1:
            rewinds = self.rewinds or {}
            for stream in self.target.uploads(self.args, self.kwargs, True):
                rewinds[id(stream)] = rewinds.get(id(stream)) or self.target.mark(stream, True)
                self.rewinds = rewinds
        if self.rewinds and not all(rewind() for rewind in self.rewinds.values()):
            return "spent_argument"
        return None

    def _backoff(self, attempt: Attempt, verdict: Verdict) -> float:
        schedule, random = self.plan.backoff, ambient.random(self.clock)
        if verdict.hint:
            jitters = isinstance(schedule, Backoff) and schedule.jitter is not None
            return verdict.hint * (1 + 0.1 * random.random()) if jitters else verdict.hint
        if isinstance(schedule, Backoff):
            return schedule.wait(self.number, self.wait, random)
        if self.number >= self.plan.max_tries or not verdict.retry:  # the user's schedule need not reach this far
            return self.wait or 1.0
        try:
            return _validate.seconds("the result of backoff", schedule(attempt))
        except Exception as problem:
            raise problem from self.error

    def _record(self, verdict: Verdict | None, now: float) -> Attempt:
        plan, duration = self.plan, now - self.started
        if self.labels is None and plan.labels:
            try:
                self.labels = dict(plan.labels(self.call))
            except Exception as error:
                self.labels = {}
                log_callback_error("labels", error)
        name, started_at = plan.name or self.target.name, self.clock.time() - duration
        attempt = Attempt(name, self.number, started_at, duration, verdict is None, labels=self.labels or {})
        attempt.key = self.scope.key
        if verdict is None:
            if status := responses.status_of(self.value):
                attempt.status, attempt.host = status, responses.host_of(self.value)
        else:
            attempt.status, attempt.host, attempt.retry_after = verdict.status, verdict.host, verdict.hint
            attempt.error_type = None if self.error is None else type(self.error).__name__
        attempt.host = attempt.host or self.target.host(self.args)
        if self.attempts is None:
            self.attempts = [attempt]
        else:
            self.attempts.append(attempt)
            del self.attempts[:-KEPT_ATTEMPTS]
        return attempt

    async def _tell(self, option: str, event: object) -> None:
        for hook in (getattr(self.plan, option), *getattr(ambient, option)):
            try:
                if hook is not None and (answer := hook(event)) is not None:
                    await self.mode.resolve(answer)
            except Exception as error:
                log_callback_error(option, error)

    def _must_verify(self, verdict: Verdict | None) -> bool:
        return self.plan.verify is not None and verdict is not None and verdict.applied

    async def _before_wait(self) -> None:
        plan, verdict = self.plan, self.verdict
        if self.journal and not await self.journal.renew(self.mode, self.wait):
            return await self._give_up("lease_lost")
        if self.reason:  # the failure may yet be the call's answer, so it stays whole
            return None
        if verdict and verdict.response is not None:
            await responses.release(verdict.response, self.mode)
        if not (plan.guards or plan.durable or plan.verify) and _scope.remaining(self.scope) == math.inf:
            self.value = self.error = self.verdict = None
        elif self.error is not None:  # the call can still end without another attempt, and would then need its error
            _tracebacks.free_locals(probe.chain(self.error, self.handling))
        return None

    async def _after_wait(self) -> None:
        self.phase = OPEN
        if self.plan.verify and self._must_verify(self.verdict):
            await self._verify(self.plan.verify)
        if self.phase is OPEN and self.verdict and _scope.remaining(self.scope) < -1e-6:
            await self._give_up("max_time")
        elif self.scope.issued:
            _scope.next_attempt(self.scope)

    async def _verify(
        self, verify: Callable[[Call], Any], unknown: Exception | None = None, trust_no: bool = True
    ) -> None:
        token = active.set(self.scope)
        try:
            answer = await self.mode.resolve(verify(self.call))
        except Exception as error:
            answer = False
            log_callback_error("verify", error)
        finally:
            active.reset(token)
        if isinstance(answer, Applied):
            if self.verdict and self.verdict.response is not None:
                await responses.release(self.verdict.response, self.mode)
            return await self._succeed(answer.value)
        if answer is not None:
            return await self._give_up("unsafe" if self.unsafe else "unverified", unknown)
        if trust_no:
            self.unsafe = False
            if self.journal:
                self.journal.doubt = False
        if self.reason:
            await self._give_up(self.reason)
        return None

    # The end

    async def _succeed(self, value: Any) -> None:
        self.value, self.error = value, None
        if self.journal:
            await self.journal.succeed(self.mode, value)
        self._done()

    def _done(self) -> None:
        self.phase = DONE
        if self.issued or (self.scope.key and self.scope.issued):
            _scope.succeeded(self.scope, self.issued)

    async def _give_up(self, reason: Reason, refusal: Exception | None = None) -> None:
        plan, verdict = self.plan, self.verdict
        self.phase = DONE
        if self.permits:
            self.permits.give_back(self.mode)
        if refusal:
            refusal.__cause__, self.error = self.error, refusal
        hint = getattr(refusal, "retry_after", None) or (verdict.hint if verdict else None)
        facts = plan.name or self.target.name, reason, tuple(self.attempts or ()), hint, self.scope.key
        failure = Failure(*facts, self.error, self.value, self.call)
        passing = reason not in _HOPELESS and not (self.unsafe and reason != "lease_lost")
        if self.journal and (parked := await self.journal.fail(self.mode, failure, passing)):
            parked.__cause__, self.error = self.error, parked

        # An outer policy may repeat this call only if the repeat is harmless, or will get the same key.
        unsafe = self.unsafe or bool(self.forgets_key and verdict and verdict.applied)
        ending = _report.Ending(Failure(*facts), monotonic(), unsafe)
        if unsafe and verdict and (verdict.retry or verdict.transient):
            _report.last_unsafe.set(ending.stamp)
        if self.error is None:
            _report.mark(verdict and verdict.response, ending)
        elif reason != "final" or self.number > 1 or not _report.endings([self.error], self.stamp):
            _report.mark(self.error, ending)
        _report.give_up(failure, self.error, self.number, self.clock.monotonic() - self.began)

        if self.on_failure:
            self.on_failure(failure)
        if plan.on_give_up or ambient.on_give_up:
            await self._tell("on_give_up", failure)
        if passing and plan.fallback and not self.replayed:
            self.value, self.error = await self.mode.resolve(plan.fallback(failure)), None
        discarded = self.error is not None or self.replayed or self.value is not failure.result
        if discarded and verdict and verdict.response is not None and failure.result is not None:
            await responses.release(verdict.response, self.mode)

    def abandon(self, error: BaseException | None) -> None:
        """End the call without waiting, as it was cancelled or a callback failed."""
        if self.permits:
            self.permits.give_back(self.mode)
        if self.journal:
            self.journal.abandon(self.mode, error)
        if self.phase is TRIED and self.target.idempotent(self.args, self.plan.idempotent) is False:
            # An outer timeout cut the work short, and the outer policy must not start it again.
            ending = _report.Ending(Failure(self.target.name, "unsafe", ()), monotonic(), True)
            _report.mark(error, ending)
        self.phase = DONE
        self.value = self.error = self.verdict = self.handling = None
        self.scope.close()

    def outcome(self, keep_scope: bool = False) -> Any:
        """Return or raise what the call came to. The run lets go of the error, whose traceback holds the run."""
        value, error = self.value, self.error
        self.value = self.error = self.verdict = self.handling = None
        if error is not None or not keep_scope:
            self.scope.close()
        if error is None:
            return value
        context = error.__context__
        try:
            raise error
        finally:
            # Raising again would replace the context with whatever the caller is handling.
            if context is not None:
                BaseException.__setattr__(error, "__context__", context)
            del error, context
