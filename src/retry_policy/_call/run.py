"""One call, and every transition that it makes.

    From        By          When                                                       To
    NEW         _open       it has its key, and is written down if it is durable       ADMITTING
                            an earlier call with this key left a doubt                 REVIEWING
    ADMITTING   _admit      it has its permits and leases, and its uploads are rewound READY
    READY       the driver  calls the function, inside `with run:`                     RUNNING, then TRIED
                _inject     a test's fault takes the function's place                  TRIED
    TRIED       settle      the decision is to retry, or to verify after the backoff   WAITING
                            the decision is to verify at once                          REVIEWING
                postpone    the function only returned a coroutine or generator        ADMITTING
    WAITING     _rest       the failed attempt has been let go of                      SLEEPING
    SLEEPING    the driver  has slept, or has left that to `advance`                   REVIEWING
    REVIEWING   _review     `verify` has answered, and the decision is still to retry  RETRYING
    RETRYING    _get_ready  `before_retry` has returned                                ADMITTING

Any step may lead to DONE instead: by `_succeed`, by `_give_up`, or by `abandon` if the call is cancelled or
interrupted. Whether to retry, verify or stop is for `decide` to say. Every driver is the same loop:

    while run.proceed():      # or `await run.advance()`
        with run:
            run.attempt.value = fn(*args, **kwargs)
    return run.outcome()
"""

import enum
import functools
import importlib
import math
import sys
from collections.abc import Callable, Mapping
from types import TracebackType
from typing import TYPE_CHECKING, Any

from .. import _scope
from .._backoff import Backoff
from .._callables.parameters import Args, Kwargs
from .._callables.target import Target
from .._classify import errors, responses
from .._classify.verdict import LOST, NOT_APPLIED, Verdict
from .._errors import RetryPolicyError, SpentStream, StoreError, UnmatchedWrite
from .._events import Applied, Attempt, Call, Failure
from .._guards.base import Report
from .._guards.permits import Admission, Gate, Permits
from .._options.plan import Plan
from .._runtime import chains, interrupts, loops
from .._runtime.ambient import ambient
from .._runtime.waiting import Mode, complete
from .._scope import Scope, active
from . import endings, fallbacks, report, uploads, verify, waits
from .attempt import NO_ATTEMPT, POSTPONED, AttemptState
from .decide import UNMATCHED_WRITE, Answer, Decision, Facts, danger_in, decide, stop_for
from .faults import Fault, next_fault
from .safety import Safety

if TYPE_CHECKING:
    from .._durable.leases import Lease
    from .._durable.recorder import Recorder


class Phase(enum.Enum):
    """Where a call stands. See the table above."""

    NEW = enum.auto()
    ADMITTING = enum.auto()
    READY = enum.auto()
    RUNNING = enum.auto()
    TRIED = enum.auto()
    WAITING = enum.auto()
    SLEEPING = enum.auto()
    REVIEWING = enum.auto()
    RETRYING = enum.auto()
    DONE = enum.auto()


NEW, ADMITTING, READY, RUNNING, TRIED, WAITING, SLEEPING, REVIEWING, RETRYING, DONE = Phase

_HOPELESS = ("final", "unsafe", "spent_argument", "hook_failed")  # no fallback, and no replay
_LEFT_BEHIND = "the call was not retried, as a task that its failed attempt left running has begun an unsafe call"
_OUTER_RECORD_LOST = "this call was not sent, as the record of a pending call around it could not be kept up"
_LEAST_ALLOWANCE = 0.02
_ROUNDING = 1e-6


@functools.cache
def _module(name: str) -> Any:
    """Keys and records need hashing and JSON, which other programs should not have to load."""
    return importlib.import_module(name, "retry_policy")


def load_for(plan: Plan) -> None:
    """Import now what its calls will need. A child that is forked in the middle of an import waits for it for ever."""
    if plan.idempotency_key is not None or plan.durable:
        _module("._call.keys")
    if plan.durable:
        _module("._durable.recorder")


def call_of(scope: Scope) -> Call:
    return Call(scope.target.name, functools.partial(scope.target.arguments, scope.args, scope.kwargs))


class Run:
    """A call's state, from its first attempt to its last. Only its own methods change it."""

    __slots__ = (
        "_call", "_error", "_fault", "_gate", "_handling", "_permits", "_safety", "_uploads", "_value", "attempt",
        "attempts", "began", "mode", "number", "on_failure", "phase", "plan", "replayed", "scope", "wait",
    )  # fmt: skip

    def __init__(self, scope: Scope, mode: Mode, began: float, gate: Gate | None) -> None:
        self.scope = scope
        self.plan: Plan = scope.plan
        self.mode = mode
        self.phase = NEW
        self.number = 0  # of attempts so far
        self.attempt = NO_ATTEMPT  # the latest
        self.wait = 0.0  # the latest
        self.replayed: Lease | None = None  # the record, if this call comes from the pending queue
        self.on_failure: Callable[[Failure], object] | None = None

        outer = scope.link[0]
        self._safety = Safety((scope,) if outer is None else (scope, *_scope.enclosing(outer)))
        self.began = began
        self._gate = gate
        self.attempts: tuple[Attempt, ...] = ()
        self._call: Call | None = None
        self._handling: BaseException | None = None  # what the caller was handling already is none of our business
        self._value: Any = None  # what the call comes to
        self._error: BaseException | None = None

        # Each of these exists only if the call needs it.
        self._permits: Permits | None = None
        self._uploads: uploads.Uploads | None = None
        self._fault: Fault | None = None  # that a test has injected into this attempt

    @classmethod
    def start(
        cls, plan: Plan, target: Target, args: Args, kwargs: Kwargs, mode: Mode, gate: Gate | None = None
    ) -> "Run":
        clock = plan.clock or ambient.clock
        link: _scope.Link = [active.get(), None]
        began = clock.monotonic()
        link[1] = scope = Scope(link, plan, target, args, kwargs, clock, plan.deadline_from(began))
        return cls(scope, mode, began, gate)

    def take_over(self, value: Any, admission: Admission | None) -> None:
        """The first attempt was made without a `Run`, and has just ended."""
        self.attempt, self.phase, self.number = AttemptState(self.began), TRIED, 1
        self.attempt.value = value
        self._safety.begin(key_repeats=True, inner_key=None)
        if admission is not None:
            self._permits = Permits(self.plan.guards, self.call, self.scope.clock, self._gate, admission)

    @property
    def target(self) -> Target:
        return self.scope.target  # type: ignore[no-any-return]

    @property
    def call(self) -> Call:
        if self._call is None:
            self._call = call_of(self.scope)
        return self._call

    @property
    def _recorder(self) -> "Recorder | None":
        return self.scope.recorder  # type: ignore[no-any-return]

    # What drivers use.

    def proceed(self) -> bool:
        """`advance`, for sync drivers. Running a coroutine costs as much as a step that has nothing to wait for."""
        self._handling = sys.exception()
        if self.plan.nothing_to_await and self.attempt.error is None and not (ambient.on_attempt or ambient.injections):
            if self.phase is NEW and len(self._safety.scopes) == 1:
                self._prepare()
                self.phase = READY
                return True
            if self.phase is TRIED and type(self.attempt.value) in responses.plain_types:
                self._end_in_success(self.attempt.value)
                return False
        return complete(self.advance())

    async def advance(self, sleep: bool = True) -> bool:
        """Do all that comes before the next attempt. False if there is none.

        Without `sleep`, stop in the phase SLEEPING: the driver sleeps for `wait`, and calls again.
        """
        self._handling = sys.exception()
        try:
            while True:
                if self.phase is NEW:
                    self.phase = await self._open()
                elif self.phase is TRIED:
                    await self.settle()
                if self.phase is WAITING:
                    self.phase = await self._rest()
                    if self.phase is SLEEPING:
                        if not sleep:
                            return True
                        await self.mode.sleep(self.scope.clock, self.wait)
                if self.phase is SLEEPING:
                    self.phase = self._wake()
                if self.phase is REVIEWING:
                    self.phase = await self._review()
                if self.phase is RETRYING:
                    self.phase = await self._get_ready()
                if self.phase is ADMITTING:
                    self.phase = await self._admit()
                if not (ambient.injections and self.phase is READY and self._inject()):
                    return self.phase is READY
        except BaseException as error:
            self.abandon(error)
            raise

    def __enter__(self) -> None:
        scope = self.scope
        self.number += 1
        if self.attempt is POSTPONED:
            self._safety.set_running(True)
        else:
            scope.next_attempt()
        self.attempt = attempt = AttemptState(scope.clock.monotonic())
        self.phase = RUNNING  # only now, or an interrupt would be written on a stand-in that all calls share
        if scope.recorder is not None:
            scope.recorder.sending()
        if self.mode.is_async and self.number > 1 and (loop := loops.current()):
            attempt.cancellations = loop.cancellations()
        if self.plan.attempt_timeout is not None:
            attempt.start_timeout(scope.clock, self.plan.attempt_timeout)
        attempt.token = active.set(scope.link)

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> bool:
        attempt = self.attempt
        try:
            active.reset(attempt.token)  # type: ignore[arg-type]
        except ValueError:  # the collector is closing a coroutine, from another context
            pass
        attempt.token = None
        if self.plan.attempt_timeout is not None:
            try:
                error = attempt.end_timeout(error, self.plan.attempt_timeout)
            except BaseException as rest:  # trio took its own cancellation out of a group
                if not self.catch(rest):
                    raise
                return True
        if self._fault is not None and error is None and not responses.is_deferred(attempt.value):
            fault, self._fault = self._fault, None
            error = fault.after_the_function(self.scope)
        return self.catch(error)

    def catch(self, error: BaseException | None) -> bool:
        """End an attempt. False if the error must pass through at once."""
        self.phase, self.attempt.error = TRIED, error
        if error is None or not interrupts.passes_through(error):
            return True
        self.abandon(error)
        return False

    def postpone(self, mode: Mode) -> None:
        """The function only returned a coroutine or a generator, so the attempt has yet to happen."""
        self.phase, self.attempt = ADMITTING, POSTPONED
        self.number -= 1
        self._safety.set_running(False)  # its coroutine may never be started
        if self._recorder is not None:
            self._recorder.not_sent()
        if self._permits is not None:
            self._permits.release(self.mode)
        self.mode = mode

    def outcome(self, keep_scope: bool = False) -> Any:
        """Return or raise what the call came to. The run lets go of the error, whose traceback holds the run."""
        value, error = self._value, self._error
        self._value = self._error = self._handling = None
        self.attempt = NO_ATTEMPT
        if error is not None or not keep_scope:
            self.scope.close()
        if error is None:
            return value
        context = error.__context__
        try:
            raise error
        finally:
            if context is not None:  # raising it again has put there whatever the caller is handling
                BaseException.__setattr__(error, "__context__", context)
            del error, context

    def ends_with(self, error: BaseException | None) -> bool:
        return error is not None and self._error is error

    # The steps. Each returns the next phase.

    async def _open(self) -> Phase:
        key_may_repeat = False
        try:
            key_may_repeat = self._prepare()
        except (SpentStream, UnmatchedWrite) as refusal:
            self._error = refusal.with_traceback(None)
        if self._error is not None:
            decision = UNMATCHED_WRITE if isinstance(self._error, UnmatchedWrite) else stop_for("spent_argument")
            return await self._give_up(decision, self._error)
        for outer, standing in self._safety.calls_at_risk():
            if not await outer.recorder.expect(self.mode, standing):
                raise StoreError(_OUTER_RECORD_LOST)  # a fallback must not answer, as this call is not kept either
        return await self._write_down(key_may_repeat) if self.plan.durable else ADMITTING

    def _prepare(self) -> bool:
        """All that can be refused before anything is sent or stored. Returns whether another call may get this key."""
        plan, scope, may_repeat = self.plan, self.scope, False
        target, around = scope.target, self._safety.scopes[1:]
        provider = target.provider(plan.idempotency_key, scope.args, around)
        if provider is None and not plan.durable:
            self._safety.begin(key_repeats=True, inner_key=None)
        else:
            keys = _module("._call.keys")
            if self.replayed:
                choice = keys.Choice(self.replayed.record["key"], repeats=True)
            else:
                choice = keys.choose(scope, around, self.call, provider)
            scope.key = self.call.key = choice.key
            scope.args, scope.kwargs = target.with_key(scope.args, scope.kwargs, choice.key)
            self._safety.begin(choice.repeats, choice.derived)
            may_repeat = choice.repeats or provider not in (None, keys.random_key)
        if plan.rewind or target.is_request:
            self._uploads = uploads.before_first_attempt(target, scope.args, scope.kwargs)
        if self._uploads is not None and around:
            self._uploads.refuse_if_left_spent(around)
        if plan.guards:
            self._permits = Permits(plan.guards, self.call, scope.clock, self._gate)
        return may_repeat

    async def _write_down(self, key_may_repeat: bool) -> Phase:
        scope = self.scope
        recorder: Recorder = _module("._durable.recorder").Recorder(self.call, scope, self.replayed)
        scope.recorder = recorder
        if done := await recorder.open(self.mode, self._safety.scopes, key_may_repeat, self._deadline()):
            return await self._succeed(done.value)
        if not (recorder.doubt or recorder.inner):
            return ADMITTING
        _scope.hear([scope], recorder.inner)
        # An earlier call, or a process that died, may have done the work. That is like a lost reply.
        self.attempt = AttemptState(self.began)
        self.attempt.error = recorder.unknown_outcome()
        self.attempt.facts = facts = self._safety.weigh(Verdict(), ())
        facts.retryable = True
        if recorder.key_is_stale and facts.idempotent is None:
            facts.idempotent = False
        return REVIEWING

    async def _admit(self) -> Phase:
        allowance = 0.0  # for a slow store. It grows, so that the call is sure to get through in the end
        while True:
            if (refusal := await self._get_permits()) is not None:
                return await self._give_up(stop_for(refusal._reason), refusal)
            if (recorder := self._recorder) is None:
                break
            admitted, allowance = self.scope.clock.monotonic(), max(allowance, recorder.usual_delay)
            if not await recorder.begin(self.mode):
                return await self._lose_the_lease()
            delay = self.scope.clock.monotonic() - admitted
            if self._permits is None or not self._permits.expire(delay - allowance):
                break
            # Permits that waited for the store together would all be used at once.
            allowance = 2 * allowance + _LEAST_ALLOWANCE
            if not await recorder.rest(self.mode, 0.0, recorder.inner):
                return await self._lose_the_lease()
        if self.number == 0:  # the rest is only for a retry
            return READY
        # A task that the failed attempt left behind may have begun unsafe work since the decision.
        if self.scope.heard is not None and (danger := self._safety.inner_danger()):
            failure_is_gone = self.attempt is NO_ATTEMPT
            return await self._give_up(danger, RetryPolicyError(_LEFT_BEHIND) if failure_is_gone else None)
        if self._uploads is not None and not self._uploads.rewind():
            return await self._give_up(stop_for("spent_argument"))
        return READY

    async def _get_permits(self) -> RetryPolicyError | None:
        """The refusal is returned rather than raised, so that it is no other error's context."""
        try:
            if self._permits is not None:
                await self._permits.admit(self.mode, self._deadline(), self.plan.max_retry_after)
        except RetryPolicyError as error:
            return error.with_traceback(None)
        return None

    async def _lose_the_lease(self) -> Phase:
        decision = stop_for("lease_lost")
        return await self._give_up(decision, None if self.number else StoreError(f"nothing was sent: {decision.why}"))

    async def settle(self) -> None:
        """Judge the attempt that has just ended, tell all who need to know, and move on."""
        plan, attempt, clock = self.plan, self.attempt, self.scope.clock
        duration = clock.monotonic() - attempt.started
        failed_with = attempt.judge(plan.classifier, self._handling, clock)
        if (verdict := attempt.verdict) is None:
            self.phase = await self._succeed(attempt.value, duration)
            return
        attempt.facts = facts = self._safety.weigh(verdict, attempt.carriers(failed_with))
        if (recorder := self._recorder) is not None:
            recorder.tried(facts.effect is not NOT_APPLIED or danger_in(facts) is not None)
            if not facts.retryable and (reason := recorder.reason_to_park(verdict, failed_with)):
                facts.retryable, facts.park_for = True, reason
        if len(failed_with) > 1:
            attempt.raise_buried_interrupt(verdict, failed_with)
        if duration >= plan.reset_after and not attempt.timed_out:
            self.number, self.wait = 1, 0.0
        record = self._record(duration)
        self._add_limits(facts, verdict)
        problem = self._add_wait(facts, verdict, record)
        decision, refusal = decide(facts), None

        if problem is not None and decision.action != "stop":
            await report.tell_of_attempt(plan, record, attempt, self.call, self.mode)
            self.phase = await self._give_up(stop_for("hook_failed"), problem)
            return
        if self._permits is not None:
            news = Report(verdict, duration, facts.wait, decision.reason is None, plan.max_tries - self.number)
            if veto := await self._permits.report(self.mode, news):
                facts.veto, refusal = veto
                decision = decide(facts)
        record.wait = facts.wait if decision.reason is None else None
        if plan.on_attempt is not None or ambient.on_attempt:
            await report.tell_of_attempt(plan, record, attempt, self.call, self.mode)
            facts.time_left = _scope.remaining(self._safety.scopes)  # a hook may be slow
            decision = decide(facts)
            record.wait = facts.wait if decision.reason is None else None

        if decision.action == "stop":
            self.phase = await self._give_up(decision, refusal if decision.reason == facts.veto else None)
        elif decision.action == "verify_at_once":
            self.phase = REVIEWING
        else:
            report.log_wait(plan.logger, record, facts.wait, "verifying" if decision.action == "verify" else "retrying")
            self.phase, self.wait = WAITING, facts.wait

    async def _rest(self) -> Phase:
        plan, attempt = self.plan, self.attempt
        assert attempt.facts is not None and attempt.verdict is not None
        if self._recorder is not None and not await self._recorder.rest(self.mode, self.wait, self.scope.worst_heard()):
            return await self._lose_the_lease()
        if plan.verify is not None and decide(attempt.facts).reason is not None:
            return SLEEPING  # no retry will follow, so this failure may be the call's answer, and stays whole
        if attempt.verdict.response is not None:
            await attempt.release_response(self.mode)
        if plan.before_retry is not None:
            return SLEEPING  # it will be shown the error as it is
        may_yet_stop = plan.guards or plan.durable or plan.verify or self._uploads or self.scope.heard
        if not may_yet_stop and attempt.facts.time_left == math.inf:
            self.attempt = NO_ATTEMPT  # thousands of calls may be waiting, so each keeps only what it is likely to need
        elif attempt.error is not None:
            chains.free_locals(chains.chain(attempt.error, self._handling))
        return SLEEPING

    def _wake(self) -> Phase:
        if (facts := self.attempt.facts) is None:  # nothing that it rested on can have changed
            return ADMITTING
        facts.wait, facts.time_left = 0.0, _scope.remaining(self._safety.scopes) + _ROUNDING
        return REVIEWING

    async def _review(self) -> Phase:
        facts = self.attempt.facts
        assert facts is not None
        facts.inner = self.scope.worst_heard()
        decision = decide(facts)
        if decision.action in ("verify", "verify_at_once"):
            answer = await verify.ask(self._safety.scopes, self.call, self.mode)
            if isinstance(answer, Applied):
                self._safety.verified(applied=True)
                await self.attempt.release_response(self.mode)
                return await self._succeed(answer.value)
            facts.verify = Answer.TOO_SOON if answer is Answer.NO and decision.action == "verify_at_once" else answer
            if facts.verify is Answer.NO:
                self._safety.verified(applied=False)
                facts.inner = self.scope.worst_heard()
                if self._recorder is not None:
                    self._recorder.doubt = danger_in(facts) is not None
                    self._recorder.inner = min(self._recorder.inner, facts.inner)
            if self.number and decision.action == "verify":  # verify may be slow
                facts.time_left = _scope.remaining(self._safety.scopes) + _ROUNDING
            decision = decide(facts)
        if decision.action == "stop":
            return await self._give_up(decision)
        return RETRYING if self.number and self.plan.before_retry is not None else ADMITTING

    async def _get_ready(self) -> Phase:
        """This comes before the permits, so that a slow hook holds no slot and does not bunch requests together."""
        problem = await report.before_retry(self.plan, self.attempts[-1], self.attempt, self.call, self.mode)
        if problem is not None:
            return await self._give_up(stop_for("hook_failed"), problem)
        if _scope.remaining(self._safety.scopes) + _ROUNDING < 0:
            return await self._give_up(stop_for("max_time"))
        return ADMITTING

    def _inject(self) -> bool:
        """True if a test's fault has taken the place of this attempt."""
        if self.attempt is not POSTPONED:
            self._fault = next_fault(self.scope)
        if self._fault is None or self._fault.runs_the_function:
            return False
        fault, self._fault = self._fault, None
        with self:
            self.attempt.value = fault.in_place_of_the_function(self.scope)
        return True

    # What the steps have in common.

    def _add_limits(self, facts: Facts, verdict: Verdict) -> None:
        plan, scope = self.plan, self.scope
        facts.conflict = verdict.conflict and not plan.retry_on.conflict
        facts.overruled, facts.quota_spent = verdict.overruled, verdict.quota_spent
        facts.tries_left = self.number < plan.max_tries and not ambient.no_retries
        facts.hint, facts.max_retry_after = verdict.hint or 0.0, plan.max_retry_after
        facts.time_left = _scope.remaining(self._safety.scopes)
        if verdict.retry and facts.tries_left and (plan.rewind or scope.target.is_request):
            if len(self.attempts) == 1:
                self._uploads = uploads.after_first_failure(self._uploads, scope.target, scope.args, scope.kwargs)
            facts.spent_argument = self._uploads is not None and self._uploads.are_spent()

    def _add_wait(self, facts: Facts, verdict: Verdict, record: Attempt) -> Exception | None:
        """Returns the error of the user's backoff function, if it raises one."""
        plan, is_users = self.plan, type(self.plan.backoff) is not Backoff
        try:
            if is_users:
                record._show(self.attempt.error, self.attempt.value, self.call)
            facts.wait = waits.after(record, verdict, plan, self.scope.clock, self.wait, facts.time_left)
        except Exception as problem:
            interrupts.do_not_swallow(problem)
            return problem
        finally:
            if is_users:
                record._hide()
        return None

    def _record(self, duration: float) -> Attempt:
        labels: Mapping[str, Any] = report.NO_LABELS
        if self.plan.labels is not None:
            labels = self.attempts[-1].labels if self.attempts else report.labels_of(self.plan, self.call)
        record = report.describe(self.attempt, self.number, duration, self.scope, labels)
        self.attempts = (*self.attempts[1 - report.KEPT_ATTEMPTS :], record)
        return record

    def _deadline(self) -> float:
        return self.scope.clock.monotonic() + _scope.remaining(self._safety.scopes)

    # The ways out.

    async def _succeed(self, value: Any, duration: float | None = None) -> Phase:
        """`duration` is that of the attempt, unless the value comes from the ledger or from `verify`."""
        self._end_in_success(value)
        if self._recorder is not None:
            await self._recorder.succeed(self.mode, value)
        if duration is not None and self._permits is not None:
            await self._permits.report(self.mode, Report(None, duration, value=value))
        if duration is not None and (self.plan.on_attempt is not None or ambient.on_attempt):
            await report.tell_of_attempt(self.plan, self._record(duration), self.attempt, self.call, self.mode)
        return DONE

    def _end_in_success(self, value: Any) -> None:
        self.phase, self._value = DONE, value
        if len(self._safety.scopes) > 1:
            if responses.status_of(value) is not None:
                self._safety.see_response(value)
            self._tell_of_streams(failed=False)
        self._safety.end(succeeded=True)

    async def _give_up(self, decision: Decision, refusal: BaseException | None = None) -> Phase:
        """End with the last error or result, or else with the refusal, which keeps the last error as its cause."""
        plan, attempt, reason = self.plan, self.attempt, decision.reason
        assert reason is not None
        self.phase, self._value, self._error = DONE, attempt.value, attempt.error
        if self._permits is not None:
            self._permits.release(self.mode)
        if refusal is not None:
            self._error = refusal
            if reason != "hook_failed":
                refusal.__cause__ = attempt.error
            elif refusal.__context__ is None and refusal is not attempt.error:
                BaseException.__setattr__(refusal, "__context__", attempt.error)
        hint = refusal.retry_after if isinstance(refusal, RetryPolicyError) else None
        hint = hint or (attempt.verdict.hint if attempt.verdict else None)
        summary = plan.name or self.target.name, reason, self.attempts, hint, self.scope.key
        failure = Failure(*summary, self._error, attempt.value, self.call)

        may_pass = reason not in _HOPELESS
        may_park = may_pass or (reason == "hook_failed" and refusal is not None and self._outlasts(refusal))
        if reason == "unsafe":
            self._safety.ends_as_unsafe()
        if self._recorder is not None and (parked := await self._recorder.fail(self.mode, failure, may_park)):
            parked.__cause__, self._error = self._error, parked
        # Unlike other fallbacks it can't hide anything, so it also serves what may have been applied.
        is_loud = plan.fallback is fallbacks.raise_failure
        keeps_value = is_loud and self._error is None and not self.replayed
        if keeps_value and reason != "final":
            self._error = fallbacks.error_for(failure)
        self._tell_of_streams(failed=True)
        carriers = attempt.carriers(self._errors_behind(self._error))
        told: Failure | None = Failure(*summary)
        if reason == "final" and self.number <= 1:  # this policy did nothing, so an inner one has more to say
            told = next((inner.failure for inner in endings.of_inner_calls(carriers[:1], self.scope)), None) or told
        self._safety.mark_ending(carriers, told, self._safety.end(parked=self._is_parked()))
        report.gave_up(plan.logger, failure, decision, self._error, self.scope.clock.monotonic() - self.began)
        if self.on_failure is not None:
            self.on_failure(failure)
        if plan.on_give_up is not None or ambient.on_give_up:
            await report.tell(plan, "on_give_up", failure, self.mode)
        if may_pass and plan.fallback is not None and not (is_loud or self.replayed):
            self._value, self._error = await self.mode.resolve(plan.fallback(failure)), None
        is_dropped = self._error is not None or self.replayed or self._value is not attempt.value
        if attempt.value is not None and is_dropped and not keeps_value:
            await attempt.release_response(self.mode)
        return DONE

    def abandon(self, error: BaseException | None) -> None:
        """End without waiting, as the call was cancelled or interrupted, or a callback failed."""
        if self._permits is not None:
            self._permits.release(self.mode)
        if not self.scope.is_live:  # it has been abandoned already
            return
        attempt, unsettled = self.attempt, self.phase in (RUNNING, TRIED)
        if unsettled and attempt.facts is None:  # cut off, so its reply is lost
            chain = [] if attempt.error is None else chains.chain(attempt.error, self._handling)
            verdict = errors.read(chain[0], chain, self._handling, self.scope.clock) if chain else Verdict()
            verdict.effect = LOST
            attempt.facts = self._safety.weigh(verdict, chain)
        if self.phase is not DONE and self.plan.ledger is not None and self._safety.inner_danger():
            self._safety.ends_as_unsafe()
        if self._recorder is not None:
            self._recorder.abandon(self.mode, error, self._safety.allows_a_replay(attempt.facts))
        self._tell_of_streams(failed=True)
        standing = self._safety.end(parked=self._is_parked())
        if unsettled and len(self._safety.scopes) > 1:  # an outer timeout may be behind this, and will find this error
            self._safety.mark_ending(self._errors_behind(error), None, standing)
        self.phase, self.attempt = DONE, NO_ATTEMPT
        self._value = self._error = self._handling = None
        self.scope.close()

    def _outlasts(self, hooks_error: BaseException) -> bool:
        """Whether a pending call is kept for a replay. A hook may mean to end a call, but not by a transient error."""
        is_transient = errors.read(hooks_error, [hooks_error], None, self.scope.clock).transient
        return (is_transient or self.replayed is not None) and self._safety.allows_a_replay(self.attempt.facts)

    def _tell_of_streams(self, failed: bool) -> None:
        if self._uploads is not None and self.number:
            self._uploads.tell_outer_calls(self._safety.scopes[1:], failed)

    def _errors_behind(self, error: BaseException | None) -> list[BaseException]:
        return [] if error is None else chains.with_leaves(chains.chain(error, self._handling), self._handling)

    def _is_parked(self) -> bool:
        return self._recorder is not None and self._recorder.may_be_sent_later
