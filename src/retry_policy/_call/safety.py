"""Whether a call, or a write in it, is safe to repeat, and telling the calls around it.

A call is safe to repeat from outside unless the first of these that applies says otherwise:

    it ended as `unsafe`                                not safe
    it has a ledger, and a key that a repeat gets too   safe
    idempotent=False                                    not safe
    idempotent=True                                     safe
    it has a key that a repeat may not get              not safe
    it made a write that a repeat would not key alike   not safe
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from .. import _scope
from .._classify import writes
from .._classify.verdict import FAILED, LOST, NOT_APPLIED, Verdict, Write
from .._events import Failure
from .._scope import APPLIED, CLEAR, IN_DOUBT, UNFINISHED, Scope, Standing
from . import endings, write_keys
from .decide import Answer, Decision, Facts, KeyProblem, danger_in
from .endings import Ending

if TYPE_CHECKING:
    from .inner_keys import InnerKey

_ALL_OUTER_CALLS = 1  # the place of the first of them, after the call's own scope
_EXHAUSTED = ("max_tries", "max_time", "max_retry_after", "budget", "exhausted")


class Safety:
    """What one call has learnt about the danger of a repeat, and has told the calls around it."""

    __slots__ = (
        "_counts_500s",
        "_first_warned",
        "_inner_key",
        "_may_be_applied",
        "_running",
        "_worst_effect",
        "scopes",
    )

    def __init__(self, scopes: tuple[Scope, ...]) -> None:
        self.scopes = scopes  # its own, and then those around it, outwards
        self._first_warned: int | None = None  # from this scope outwards, none may repeat this call
        self._inner_key: InnerKey | None = None
        self._running = True
        self._may_be_applied = False
        self._worst_effect = NOT_APPLIED  # of all its attempts
        # A 500 is retried under idempotent=None, so it counts as applied only for a call that is known to need care.
        self._counts_500s = False

    def begin(self, key_repeats: bool, inner_key: "InnerKey | None") -> None:
        """Warn the outer calls, if the options or the request show already that this call is not safe to repeat."""
        scope = self.scopes[0]
        plan = scope.plan
        if plan.idempotent:
            pass
        elif not key_repeats or (plan.idempotent is False and plan.ledger is None):
            self._warn(_ALL_OUTER_CALLS)
        elif (write := scope.target.write(scope.args)) is not None:
            self._warn(write_keys.first_that_must_not_repeat(write, self.scopes, key_used=False))
        self._inner_key = inner_key
        self._counts_500s = self._first_warned is not None or inner_key is not None

    def calls_at_risk(self) -> Iterator[tuple[Scope, Standing]]:
        """The outer calls whose replay could double this one, and what they must then assume of it."""
        standing = IN_DOUBT if self.scopes[0].plan.pending is None else UNFINISHED
        if standing is UNFINISHED and self._inner_key is not None:
            # Its key may come from an unsafe call in between. A replay would then not find its record again.
            yield from ((each, standing) for each in self.scopes[1:] if each.recorder and each.recorder.inner)
        for place, scope in enumerate(self.scopes[1:] if self._first_warned else (), 1):
            if standing is IN_DOUBT and scope.plan.idempotent:
                break
            if self._first_warned is not None and place >= self._first_warned and scope.recorder is not None:
                yield scope, standing
            if not scope.passes_on(standing):
                break

    def set_running(self, running: bool) -> None:
        """Take the warning back while the call's coroutine has yet to start, and give it again when that does."""
        if self._first_warned is not None and running != self._running:
            self._tell(self._first_warned, UNFINISHED, 1 if running else -1)
        self._running = running

    def weigh(self, verdict: Verdict, carriers: Sequence[object]) -> Facts:
        """The facts about a failure: what it says itself, and what inner calls have said."""
        scope = self.scopes[0]
        plan = scope.plan
        facts = Facts(verdict.retry, verdict.effect, scope.target.idempotent(scope.args, plan.idempotent))
        inner_endings = endings.of_inner_calls(carriers, scope) if carriers else []
        for ending in inner_endings:
            facts.effect = max(facts.effect, ending.effect)  # its last error says nothing of its earlier attempts
            if not ending.was_inside(scope):
                _scope.hear(self.scopes, ending.standing)
            if not plan.retry_exhausted and ending.failure and ending.failure.reason in _EXHAUSTED:
                facts.inner_exhausted = True
        if verdict.writes and facts.idempotent is None:
            facts.key_problem = self._learn_of(verdict.writes, inner_endings)
        if scope.heard is not None:
            facts.inner = scope.worst_heard()
        if plan.verify is not None:
            facts.verify = Answer.NOT_ASKED
        if facts.effect > self._worst_effect:
            self._worst_effect = facts.effect
        if facts.effect is LOST:
            self._may_be_applied = True
        elif self._counts_500s:
            # If the key was used and then a read was turned away, the key went out with an earlier request.
            read_failed = verdict.host is not None and not verdict.writes
            self._may_be_applied |= facts.effect is FAILED or (read_failed and write_keys.used_a_key(self.scopes))
        return facts

    def see_response(self, response: Any) -> None:
        """A response shows what was sent even if all went well, and outer calls must not send a write again."""
        scope = self.scopes[0]
        if scope.target.idempotent(scope.args, scope.plan.idempotent) is None:
            writes.add_to(seen := Verdict(), writes.answered_by(response), seen)
            self._learn_of(seen.writes, endings.of_inner_calls([response], scope), _ALL_OUTER_CALLS)
        self.mark_ending([response], None, CLEAR)

    def _learn_of(self, seen: Sequence[Write], inner_endings: list[Ending], start: int = 0) -> KeyProblem | None:
        """Warn the outer calls that must not repeat these writes. Returns why this call must not, if so."""
        problem: KeyProblem | None = None
        scope, key_used = self.scopes[0], write_keys.used_a_key(self.scopes)
        # An inner call has had its say on the writes that it saw. Without a link to this call it could not know what
        # this one was given, so then only its own options or key count.
        heeded = [ending for ending in inner_endings if ending.vouches or ending.was_inside(scope)]
        settled = {source for ending in heeded for source in ending.covers}
        for write in seen:
            if write.source in settled:
                continue
            first = write_keys.first_that_must_not_repeat(write, self.scopes, key_used, start)
            self._warn(first)
            if first == 0 and write.effect is LOST:
                problem = "new_key_each_time" if write.key else "no_key"
        return problem

    def verified(self, applied: bool) -> None:
        """`verify` has answered for this call, and so for the inner calls that were in doubt."""
        scope, self._may_be_applied = self.scopes[0], applied
        self._worst_effect = NOT_APPLIED
        if scope.heard is not None and (calls := scope.heard[IN_DOUBT]):
            _scope.hear(self.scopes, APPLIED if applied else CLEAR, calls)
            _scope.hear(self.scopes, IN_DOUBT, -calls)
        if scope.inner_keys is not None:
            scope.inner_keys.settle_doubts(applied)

    def inner_danger(self) -> Decision | None:
        scope = self.scopes[0]
        return danger_in(Facts(idempotent=scope.plan.idempotent, inner=scope.worst_heard()))

    def allows_a_replay(self, facts: Facts | None) -> bool:
        """A record holds only whether its call is in doubt. A replay would not know of any other danger."""
        plan, heard = self.scopes[0].plan, self.scopes[0].heard
        if plan.verify is not None:
            return heard is None or not (heard[UNFINISHED] or (heard[APPLIED] and not plan.idempotent))
        return self.inner_danger() is None and not (facts and facts.key_problem)

    def ends_as_unsafe(self) -> None:
        self._warn(_ALL_OUTER_CALLS)
        self._may_be_applied = True

    def end(self, succeeded: bool = False, parked: bool = False) -> Standing:
        """Tell the outer calls how this one has ended. Returns the worst that they have heard from it or inside it."""
        scope, standing = self.scopes[0], CLEAR
        if len(self.scopes) > 1 and (succeeded or self._worst_effect is not NOT_APPLIED):
            self._tell_records_of_a_key()
        if self._first_warned is None and self._inner_key is None and scope.heard is None:
            return CLEAR
        # Keys derived from this call's key would change with it.
        derived = CLEAR if scope.key is None or scope.inner_keys is None else scope.inner_keys.standing()
        if parked or derived is UNFINISHED:
            standing = UNFINISHED
        elif succeeded:
            standing = APPLIED
        elif self._may_be_applied or derived is IN_DOUBT:
            standing = IN_DOUBT
        first, inner_key, self._first_warned, self._inner_key = self._first_warned, self._inner_key, None, None
        if inner_key is not None:
            inner_key.ended(standing)
        if first is not None:
            self._tell(first, standing)
            self._tell(first, UNFINISHED, -1 if self._running else 0)
        inner = scope.worst_heard()
        return max(CLEAR if first is None else standing, inner if scope.passes_on(inner) else CLEAR)

    def _tell_records_of_a_key(self) -> None:
        """A key makes this call safe to repeat only for as long as the server remembers it."""
        scope = self.scopes[0]
        has_a_key = scope.key is not None or scope.target.write(scope.args) is not None
        if has_a_key and scope.plan.ledger is None and not scope.plan.idempotent:
            for outer in self.scopes[1:]:
                if outer.recorder is not None:
                    outer.recorder.keyed = True

    def mark_ending(self, carriers: Sequence[object], failure: Failure | None, standing: Standing) -> None:
        """On the error or response that the call ends with, which is the first of the carriers."""
        if carriers:
            scope = self.scopes[0]
            vouches = scope.plan.idempotent is not None or scope.key is not None
            endings.leave_on(
                carriers[0], Ending(failure, standing, carriers, self.scopes[1:], vouches, self._worst_effect)
            )

    def _warn(self, first: int) -> None:
        """This call is under way, and from `scopes[first]` outwards the calls around it must not repeat it."""
        earlier, first = self._first_warned, max(first, _ALL_OUTER_CALLS)
        if first != write_keys.NONE and (earlier is None or first < earlier):
            self._first_warned = first
            self._tell(first, UNFINISHED)
            if earlier is not None:
                self._tell(earlier, UNFINISHED, -1)

    def _tell(self, first: int, standing: Standing, calls: int = 1) -> None:
        if first < len(self.scopes) and all(scope.passes_on(standing) for scope in self.scopes[1:first]):
            _scope.hear(self.scopes[first:], standing, calls)
