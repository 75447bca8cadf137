"""What a raised error says."""

from typing import Any

from .._errors import RetryPolicyError, TryAgain
from .._runtime import chains, interrupts
from .._runtime.clock import Clock
from . import clients, probe, statuses, writes
from .family import CUT_OFF, ErrorKind, Family
from .verdict import LOST, NOT_APPLIED, Verdict, Write

# Where a wrapper keeps the original when it is not the cause.
_INNER_ERROR_ATTRIBUTES = ("inner_exception", "reason", "cause")
# Raised from a network error, these are still the program's own mistakes.
_BUGS = (ArithmeticError, AssertionError, AttributeError, LookupError, NameError, TypeError, ValueError)


def read(error: BaseException, chain: list[BaseException], boundary: BaseException | None, clock: Clock) -> Verdict:
    verdict = Verdict()
    try:
        if isinstance(error, TryAgain):
            # The user asks for the retry, but the error that they were handling still tells what became of the work.
            if len(chain) > 1:
                _walk(chain[1], boundary, clock, verdict)
            if not (verdict.transient or verdict.status):
                verdict.effect = NOT_APPLIED
            _read_writes(chain[1:], boundary, clock, verdict, only_lost=verdict.effect is NOT_APPLIED)
            verdict.transient, verdict.status = True, None
        else:
            while len(chain) > 1 and (kind := _classify(chain[0])[1]) and kind.aftermath:
                chain = chain[1:]
            _walk(chain[0], boundary, clock, verdict)
            _read_writes(chain, boundary, clock, verdict, only_lost=False)
        for link in chain[1:]:
            if isinstance(link, BaseExceptionGroup):
                _read_earlier_group(link, boundary, clock, verdict, asked_for=isinstance(error, TryAgain))
        if isinstance(error, TryAgain):
            take_advice(error, verdict, error)
    except Exception as problem:  # a hostile attribute: go by what was learnt up to it
        interrupts.do_not_swallow(problem)
    return verdict


def _read_earlier_group(
    group: BaseException, boundary: BaseException | None, clock: Clock, verdict: Verdict, asked_for: bool
) -> None:
    """The errors in a group that led to the failure count as they would have alone."""
    for leaf in chains.leaves(group):
        chain = [link for link in chains.chain(leaf, boundary) if not isinstance(link, BaseExceptionGroup)]
        _walk(leaf, boundary, clock, own := Verdict())
        if asked_for and (own.transient or own.status):
            verdict.effect = max(verdict.effect, own.effect)
        add_lost_writes(chain, boundary, clock, verdict)


def add_lost_writes(chain: list[BaseException], boundary: BaseException | None, clock: Clock, verdict: Verdict) -> None:
    _read_writes(chain, boundary, clock, verdict, only_lost=True)


def _read_writes(
    chain: list[BaseException], boundary: BaseException | None, clock: Clock, verdict: Verdict, only_lost: bool
) -> None:
    """Judge each request in the chain by itself, so that one's method, key or client says nothing about another.

    The first is the one that failed. The program has dealt with the rest, and they matter only if a write's reply was
    lost, as a retry would send that write again too.
    """
    for first_error, request in writes.requests_in(chain):
        own = Verdict()
        _walk(first_error, boundary, clock, own)
        own.cancelled = not isinstance(first_error, Exception)
        if not only_lost or (own.cut_off and request.is_write(own) and request.effect(own) is LOST):
            writes.add_to(verdict, request, own)
        only_lost = True


def _walk(error: Any, boundary: BaseException | None, clock: Clock, verdict: Verdict) -> None:
    """Follow the chain to the first error that settles the matter.

    A client's wrapper is followed through its context too. Any other error is followed only to an explicit cause,
    because a bug that happened while a reset was being handled is still a bug.
    """
    wrapped, explicit = False, True
    for _ in range(chains.MAX_LINKS):
        family, kind = _classify(error)
        # A broken download may carry its 200, which says less than the error's class does.
        lowest = 400 if kind else 100
        if (kind is None or kind.judged_by_status) and _read_status(error, family, lowest, clock, verdict):
            return
        if kind:
            verdict.transient, verdict.conflict = kind.transient, kind.conflict
            verdict.effect = min(verdict.effect, kind.effect)
            if not kind.wraps:
                if isinstance(error, RetryPolicyError):
                    verdict.hint, verdict.refusal = error.retry_after, True
                return
            wrapped = True
        elif isinstance(error, _BUGS):
            verdict.transient = verdict.transient and not explicit
            return
        else:
            verdict.hint = verdict.hint or statuses.wait_on(error)
        cause = _cause(error, is_wrapper=kind is not None)
        explicit = cause is not None
        error = cause if explicit or not wrapped else chains.context_of(error)
        if error is None or error is boundary or (not explicit and writes.was_caught_by_the_program(error)):
            return


def _classify(error: BaseException) -> tuple[Family, ErrorKind | None]:
    family, kind = clients.classify(type(error))  # type: ignore[arg-type]
    if type(error) is EOFError and writes.went_through_a_client(error):  # its socket ended, rather than a file
        return family, CUT_OFF
    return family, family.kind_of(error, kind)


def _cause(error: BaseException, is_wrapper: bool) -> BaseException | None:
    inner = [probe.get(error, "__cause__")]
    if is_wrapper:
        inner += [*(probe.get(error, name) for name in _INNER_ERROR_ATTRIBUTES), *error.args[:1]]
    return next((item for item in inner if isinstance(item, BaseException)), None)


def _read_status(error: Any, family: Family, lowest: int, clock: Clock, verdict: Verdict) -> bool:
    """False if the error carries no status, or one below `lowest`."""
    if type(error).__module__ == "builtins" and not vars(error):
        return False
    if (status := family.status_of(error)) is None or status < lowest:
        return False
    verdict.response = family.response_of(error)
    statuses.read(error, status, family, clock, verdict)
    family.amend(error, verdict)
    return True


def take_advice(advice: TryAgain, verdict: Verdict, source: object) -> None:
    """Add what the user says of a failure to what the library has made of it."""
    verdict.hint, verdict.quota_spent = advice.after or verdict.hint, False
    verdict.throttled |= advice.throttled
    lost_a_write = any(write.effect is LOST for write in verdict.writes)
    if advice.applied:
        verdict.effect = LOST
        keyed = [Write(LOST, write.key, write.ignores_our_key, write.source) for write in verdict.writes]
        verdict.writes = tuple(keyed or [Write(LOST, None, source=id(source))])
    elif advice.applied is False or (advice.throttled and not lost_a_write):
        verdict.effect, verdict.writes, verdict.in_a_service = NOT_APPLIED, (), False
