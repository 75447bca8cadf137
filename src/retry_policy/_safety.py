"""Never twice by accident: choosing a call's key, and deciding whether a failed attempt may be repeated."""

from . import _report, _scope, _validate
from ._classify import probe
from ._classify.verdict import Verdict
from ._events import Call
from ._keys import KeyFromArgs, random_key
from ._scope import Issued, Scope
from ._target import Args, Kind, Kwargs, Provider, Target


def make_key(
    provider: Provider | None, target: Target, args: Args, kwargs: Kwargs, call: Call, scope: Scope
) -> tuple[str, Issued | None, bool]:
    """The key, its entry with the outer calls, and whether a repeat by one of them might get another key."""

    def provide() -> str:
        return _validate.text("the key from the idempotency_key provider", (provider or random_key)(call))

    if isinstance(provider, KeyFromArgs):
        return provide(), None, False
    parent = scope.parent
    under_key = _scope.keyed(parent) is not None
    # Blocks have no arguments to tell them apart, only their order, which just a keyed outer call keeps whole.
    if parent is None or not parent.live or (target.kind in (Kind.BLOCK, Kind.ASYNC_BLOCK) and not under_key):
        return provide(), None, True
    derive = under_key and provider in (None, random_key)
    issued = _scope.issue(parent, target.identity(args, kwargs), None if derive else provide)
    return issued.key, issued, False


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
        if not _report.endings(causes, since):
            return False
    return True


def inner_endings(chain: list[BaseException], verdict: Verdict, since: float) -> list[_report.Ending]:
    things: list[object] = [*chain, verdict.response] if verdict.response is not None else [*chain]
    if chain and isinstance(chain[0], BaseExceptionGroup):
        things += (link for leaf in probe.leaves(chain[0]) for link in probe.chain(leaf, None))
    return _report.endings(things, since)
