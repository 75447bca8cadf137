"""A generator's failure after its first item. The call has ended by then, so all that is left is to report it."""

from .._events import Failure, Reason
from .._runtime import interrupts
from . import endings, report
from .attempt import AttemptState
from .decide import stop_for
from .run import Run


async def report_failure(run: Run, error: Exception) -> None:
    interrupts.do_not_swallow(error)
    plan, clock, attempt = run.plan, run.scope.clock, AttemptState(run.began)
    attempt.error = error
    attempt.judge(plan.classifier, None, clock)
    assert attempt.verdict is not None
    reason: Reason = "mid_stream" if attempt.verdict.retry else "final"

    elapsed = clock.monotonic() - run.began
    record = report.describe(attempt, run.number, elapsed, run.scope, report.labels_of(plan, run.call))
    attempts = (*(earlier for earlier in run.attempts if not earlier.ok), record)
    summary = record.name, reason, attempts, attempt.verdict.hint, run.scope.key
    failure = Failure(*summary, error, None, run.call)
    if endings.left_on(error) is None:  # or else an inner call has said more
        endings.leave_on(error, endings.Ending(Failure(*summary)))
        report.gave_up(plan.logger, failure, stop_for(reason), error, elapsed)
    await report.tell(plan, "on_give_up", failure, run.mode)
