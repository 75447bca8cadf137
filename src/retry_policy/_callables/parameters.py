"""Going between a call's arguments and its function's parameter names."""

import inspect
import weakref
from collections.abc import Mapping
from inspect import Parameter
from types import FunctionType, MethodType
from typing import Any

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

KEY_PARAMETER = "idempotency_key"


def takes_anything(*args: Any, **kwargs: Any) -> None: ...


class Parameters:
    """A signature, laid out so that an ordinary call is bound without `Signature.bind`, which is slow."""

    def __init__(self, fn: Any) -> None:
        try:
            self.signature = inspect.signature(fn)
        except (TypeError, ValueError):  # some built-ins have none
            self.signature = inspect.signature(takes_anything)
        every = self.signature.parameters.values()
        self.positional = tuple(p.name for p in every if p.kind <= Parameter.POSITIONAL_OR_KEYWORD)
        self.named = frozenset(p.name for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
        self.defaults = {p.name: p.default for p in every if p.default is not p.empty}
        self.defaults |= {p.name: () for p in every if p.kind is p.VAR_POSITIONAL}
        self.rest = next((p.name for p in every if p.kind is p.VAR_KEYWORD), "")

    def given(self, args: Args, kwargs: Kwargs) -> Kwargs:
        """The arguments that were passed, by name. `**kwargs` is spread out unless a name would clash."""
        values = dict(zip(self.positional, args, strict=False), **kwargs)
        if len(values) == len(args) + len(kwargs) and kwargs.keys() <= self.named and not self.rest:
            return values
        values = self.signature.bind_partial(*args, **kwargs).arguments
        if self.signature.parameters.keys().isdisjoint(values.get(self.rest, ())):
            values.update(values.pop(self.rest, ()))
        return values

    def spread(self, values: Mapping[str, Any]) -> tuple[Args, Kwargs]:
        """The reverse of `given`. Raises TypeError if the values no longer fit."""
        known = self.signature.parameters
        bound = inspect.BoundArguments(self.signature, {n: values[n] for n in known if n in values})
        args, kwargs = bound.args, bound.kwargs | {name: value for name, value in values.items() if name not in known}
        filled_later = {KEY_PARAMETER: None} if KEY_PARAMETER in self.named - values.keys() else {}
        self.signature.bind(*args, **kwargs, **filled_later)
        return args, kwargs


_of_functions: weakref.WeakKeyDictionary[FunctionType, Parameters] = weakref.WeakKeyDictionary()
_of_methods: weakref.WeakKeyDictionary[FunctionType, Parameters] = weakref.WeakKeyDictionary()


def parameters_of(fn: Any) -> Parameters:
    is_method = type(fn) is MethodType
    function = fn.__func__ if is_method else fn
    if type(function) is not FunctionType:
        return Parameters(fn)
    known = _of_methods if is_method else _of_functions
    if (found := known.get(function)) is None:
        found = known[function] = Parameters(fn)
    return found
