"""Asking the user's `verify` whether work took effect."""

from collections.abc import Sequence

from .. import _scope
from .._events import Applied, Call
from .._runtime.logs import log_callback_error, logger
from .._runtime.waiting import Mode
from .._scope import Link, Scope
from .decide import Answer


async def ask(scopes: Sequence[Scope], call: Call, mode: Mode) -> Applied | Answer:
    """It sees the call's key and deadline. It only looks, so the calls that it makes are not held against anyone."""
    own, holder = scopes[0], _scope.key_holder(scopes)
    link: Link = [None, None]
    deadline = own.clock.monotonic() + _scope.remaining(scopes)
    link[1] = scope = Scope(link, own.plan, own.target, own.args, own.kwargs, own.clock, deadline)
    scope.key = holder.key if holder else None
    token = _scope.active.set(link)
    try:
        answer = await mode.resolve(own.plan.verify(call))
    except Exception as problem:
        log_callback_error("verify", problem)
        return Answer.UNKNOWN
    finally:
        scope.close()
        _scope.active.reset(token)
    if answer is None:
        return Answer.NO
    if not isinstance(answer, Applied):
        logger.error("verify must return Applied(value) or None, not %s", type(answer).__name__)
        return Answer.UNKNOWN
    return answer
