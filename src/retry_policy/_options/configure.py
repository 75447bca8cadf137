"""An application's changes to named policies."""

import threading
import weakref
from typing import Any, Protocol, Unpack

from .. import _validate
from .._runtime.ambient import Handle, after_fork
from .._runtime.logs import logger
from .keywords import Options
from .plan import Plan, frozen


class User(Protocol):
    """Something that follows a named policy."""

    declared: Plan

    def check(self, plan: Plan) -> None: ...
    def bind(self, plan: Plan) -> None: ...


Users = weakref.WeakSet[User]

_lock = threading.RLock()
_layers: dict[str, list[dict[str, Any]]] = {}
_users: weakref.WeakValueDictionary[str, Users] = weakref.WeakValueDictionary()


def _effective(user: User, layers: list[dict[str, Any]]) -> Plan:
    options = dict(user.declared.options)
    for layer in layers:
        options |= layer
    plan = Plan(options) if layers else user.declared
    user.check(plan)
    return plan


def follow(user: User) -> Users | None:
    """The user must keep the result. A name is forgotten once nobody keeps its set of users."""
    name = user.declared.name
    if name is None:
        user.bind(_effective(user, []))
        return None
    with _lock:
        user.bind(_effective(user, _layers.get(name, [])))
        users = _users.setdefault(name, weakref.WeakSet())
        users.add(user)
        return users


def configure(name: str, /, **options: Unpack[Options]) -> Handle:
    """Change every policy with this `name`, whether it exists already or is made later.

    Later calls override earlier ones, option by option. Returns a handle that undoes the change.
    """
    _validate.text("name", name)
    if "name" in options:
        raise TypeError("configure can't change a policy's name")
    layer = frozen(options)
    Plan(layer)
    with _lock:
        layers = [*_layers.get(name, []), layer]
        # All are checked before any is changed.
        for user, plan in [(user, _effective(user, layers)) for user in list(_users.get(name, ()))]:
            user.bind(plan)
        _layers[name] = layers

    def undo() -> None:
        with _lock:
            if layers := [other for other in _layers.pop(name, []) if other is not layer]:
                _layers[name] = layers
            for user in list(_users.get(name, ())):
                try:
                    user.bind(_effective(user, layers))
                except (TypeError, ValueError) as error:  # what remains relied on this layer
                    logger.error("the policy %r keeps its last good options: %s", name, error)

    return Handle(undo)


@after_fork
def _new_lock() -> None:
    global _lock
    _lock = threading.RLock()
