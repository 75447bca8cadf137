"""The functions that a queue's records can be sent through, and under which policy."""

import functools
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

from .._callables.parameters import Args, Kwargs
from .._callables.target import Target
from .._runtime.names import full_name, loaded_module, module_name
from .._storage import codec
from .leases import Lease
from .records import Record

_MOST_POLICIES = 16  # of one function
_SAFEGUARDS = ("idempotency_key", "ledger", "verify")
_BY_CAUTION = (True, None, False)  # the values of `idempotent`


class NotHere(Exception):
    """This process can't send a record, though another may. The message says what to do about it."""


class Sender(NamedTuple):
    """A function under one policy."""

    target: Target
    policy: Record  # its `summary`
    resend: Callable[[Args, Kwargs, Lease, bool | None], Any]  # the last is the value for `idempotent`


_summaries: weakref.WeakKeyDictionary[Any, Record] = weakref.WeakKeyDictionary()


def summary(plan: Any) -> Record:
    """What a record keeps of its policy: enough to find it again, and to be no less careful under another."""
    if (known := _summaries.get(plan)) is None:
        known = _summaries[plan] = {
            "id": codec.digest(plan.name or {name: _outline(value) for name, value in plan.options.items()})[:8],
            "idempotent": plan.idempotent,
            "needs": [name for name in _SAFEGUARDS if getattr(plan, name) is not None],
        }
    return known


def _outline(value: object) -> object:
    """The same in every process."""
    if isinstance(value, tuple):
        return [_outline(each) for each in value]
    is_plain = isinstance(value, str | int | float | None) or type(value).__module__.startswith("retry_policy.")
    return repr(value) if is_plain else full_name(value)


class Senders:
    """Those of one queue. A record runs nothing else, so a store can't make a process call what it likes."""

    def __init__(self) -> None:
        self._by_function: dict[str, dict[str, Sender]] = {}  # and then by policy, the latest last

    def __bool__(self) -> bool:
        return bool(self._by_function)

    def check(self, target: Target) -> None:
        """A record names its function, so that name must stand for one thing only."""
        fn, name = target.fn, full_name(target.fn, ":")
        if isinstance(fn, functools.partial) or name.endswith("<lambda>"):
            raise TypeError("pending needs a named function, as a replay can't find a lambda or a partial again")
        old = senders[-1].target.fn if (senders := self.of(name)) else fn
        if old != fn and (
            type(fn) is not FunctionType or (fn.__closure__ and fn.__code__ is getattr(old, "__code__", 0))
        ):
            raise TypeError(
                f"pending already has another {target.name}, and a replay could not tell the two apart: "
                "decorate the function where it is defined, and pass what differs as arguments"
            )

    def add(self, sender: Sender) -> None:
        name, id = full_name(sender.target.fn, ":"), sender.policy["id"]
        others = [each for each in self.of(name) if each.policy["id"] != id and each.target.fn == sender.target.fn]
        self._by_function[name] = {each.policy["id"]: each for each in [*others[1 - _MOST_POLICIES :], sender]}

    def of(self, function: str) -> list[Sender]:
        return list(self._by_function.get(function, {}).values())

    def for_record(self, function: str, policy: Record | None) -> tuple[Sender, bool | None]:
        """Its own policy if that is still here, or else the most careful one. And the value for `idempotent`."""
        policy = policy or {"id": None, "idempotent": True, "needs": []}
        senders = [each for each in self.of(function) if set(policy["needs"]) <= set(each.policy["needs"])]
        if not senders:
            needs = " and ".join(policy["needs"])
            raise NotHere(f"it was parked by a policy with {needs}; restore that, or requeue the call to do without")

        def rank(sender: Sender) -> tuple[bool, int, int]:
            own = sender.policy
            return own["id"] == policy["id"], _BY_CAUTION.index(own["idempotent"]), len(own["needs"])

        best = max(reversed(senders), key=rank)
        return best, max(best.policy["idempotent"], policy["idempotent"], key=_BY_CAUTION.index)


def name_here(function: str) -> str:
    """A script that parked a call may now be imported as part of a package."""
    name, _, qualified = function.partition(":")
    module = loaded_module(name)
    return f"{module_name(module.__name__)}:{qualified}" if module else function
