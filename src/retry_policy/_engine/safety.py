"""Never twice by accident: choosing a call's key, and deciding whether a failed attempt may be repeated."""

import functools
from typing import Any

from .. import _scope, _validate
from .._classify import probe, writes
from .._classify.verdict import Verdict
from .._errors import LedgerError
from .._events import Call
from .._keys import KeyFromArgs, random_key
from .._scope import Scope
from .._target import Args, Kind, Kwargs, Provider, Target
from . import repeats, report
from .state import State


def give_key(run: State, provider: Provider | None) -> None:
    plan, target, call = run.plan, run.target, run.call
    if run.replayed:
        key = run.replayed.record["key"]
    elif (key := target.callers_key(run.args, run.kwargs)) is not None:
        key = _validate.text("the idempotency_key argument", key)
    elif provider is None and plan.ledger:
        raise TypeError("ledger needs a key that is the same for a repeat: set idempotency_key=key_from_args(...)")
    else:
        key = _make_key(run, provider or random_key)
    if plan.ledger:
        if any(outer.ledger is plan.ledger and outer.key == key for outer in _scope.enclosing(run.scope.parent)):
            raise LedgerError("this call is inside another with the same key, and would wait for it for ever")
        run.scope.ledger = plan.ledger
    run.scope.key = call.key = key
    run.scope.keys_requests = plan.provider is not None and plan.idempotent is not False
    run.args, run.kwargs = target.with_key(run.args, run.kwargs, key) or (run.args, run.kwargs)


def _provide(provider: Provider, call: Call) -> str:
    return _validate.text("the key from the idempotency_key provider", provider(call))


def _make_key(run: State, provider: Provider) -> str:
    parent = run.scope.parent
    if type(provider) is KeyFromArgs:
        return provider(run.call)
    under_key = _scope.keyed(parent) is not None
    # Blocks have no arguments to tell them apart, only their order, which just a keyed outer call keeps whole.
    if parent is None or not parent.live or (run.target.kind in (Kind.BLOCK, Kind.ASYNC_BLOCK) and not under_key):
        run.forgets_key = True
        return _provide(provider, run.call)
    fresh = None if under_key and provider is random_key else functools.partial(_provide, provider, run.call)
    run.issued = repeats.issue(parent, run.target.fn, run.target.identity(run.args, run.kwargs), fresh)
    return run.issued.key


def has_key(target: Target, args: Args, kwargs: Kwargs, scope: Scope, since: float) -> bool:
    """Whether the function received a key or read one. Under an outer call's key, it must have been in this attempt."""
    if target.callers_key(args, kwargs) is not None:
        return True
    if (holder := _scope.keyed(scope)) is None:
        return False
    passed = any(type(value) is str and value == holder.key for value in (*args, *kwargs.values()))
    return passed or holder.key_read_at >= since


def vouched_for(error: BaseException | None, since: float) -> bool:
    """Whether inner policies, which knew more about their own calls, found this failure safe to repeat."""
    for leaf in probe.leaves(error) if error is not None else ():
        causes = [leaf]
        while (cause := probe.get(causes[-1], "__cause__")) is not None and len(causes) < probe.MAX_LINKS:
            causes.append(cause)
        if not report.endings(causes, since):
            return False
    return True


def inner_endings(chain: list[BaseException], verdict: Verdict, since: float) -> list[report.Ending]:
    things: list[Any] = chain if verdict.response is None else [*chain, verdict.response]
    if chain and isinstance(chain[0], BaseExceptionGroup):
        things = things + [link for leaf in probe.leaves(chain[0]) for link in probe.chain(leaf, None)]
    return report.endings(things, since)


def warn_outer_calls(run: State, hazard: bool) -> None:
    """Tell them whether this call, whatever task or thread it is in, makes their attempts unsafe to repeat."""
    for scope in _scope.enclosing(run.scope.parent):
        hazards = vars(scope).setdefault("hazards", set())
        hazards.add(run.scope) if hazard else hazards.discard(run.scope)


def cut_off_a_write(run: State, error: BaseException) -> bool:
    """Whether a cancellation came in the middle of work that is unsafe to repeat."""
    if (idempotent := run.target.idempotent(run.args, run.plan.idempotent)) is not None:
        return not idempotent
    writes.read(probe.chain(error, None), verdict := Verdict())
    return verdict.unkeyed_write and not has_key(run.target, run.args, run.kwargs, run.scope, run.stamp)
