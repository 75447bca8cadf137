"""Choosing a call's idempotency key."""

from collections.abc import Sequence
from typing import NamedTuple

from .. import _scope, _validate
from .._callables.target import Provider
from .._errors import LedgerError
from .._events import Call
from .._keys import KeyFromArgs, random_key
from .._scope import Scope
from . import inner_keys
from .inner_keys import InnerKey


class Choice(NamedTuple):
    """A key, and whether a repeat of its call is sure to get it again."""

    key: str
    repeats: bool
    derived: InnerKey | None = None


def choose(scope: Scope, around: Sequence[Scope], call: Call, provider: Provider | None) -> Choice:
    """Raises `UnmatchedWrite` if the key is to be derived, and that can't be done safely."""
    ledger = scope.plan.ledger
    if (key := scope.target.callers_key(scope.args, scope.kwargs)) is not None:
        choice = Choice(_validate.text("the idempotency_key argument", key), repeats=True)
    elif provider is None and ledger:
        raise TypeError("ledger needs a key that is the same for a repeat: set idempotency_key=key_from_args(...)")
    elif provider is not None and provider is not random_key:
        key = _validate.text("the key from the idempotency_key provider", provider(call))
        # Nothing is known of the user's own provider, except that a ledger needs one that repeats.
        choice = Choice(key, repeats=type(provider) is KeyFromArgs or ledger is not None)
    elif _scope.key_holder(around) is None:
        choice = Choice(random_key(call), repeats=False)
    else:
        derived = inner_keys.derive(scope, around)
        choice = Choice(derived.key, repeats=True, derived=derived)

    if ledger and any(outer.plan.ledger is ledger and outer.key == choice.key for outer in around):
        raise LedgerError("this call is inside another with the same key, and would wait for it for ever")
    return choice
