"""The built-in providers of idempotency keys."""

import os
from dataclasses import dataclass

from . import _validate
from ._events import Call
from ._storage import codec


def random_key(call: Call) -> str:
    """A key provider that gives each call a random UUID."""
    raw = bytearray(os.urandom(16))
    raw[6], raw[8] = raw[6] & 0x0F | 0x40, raw[8] & 0x3F | 0x80  # version 4, at a third of uuid.uuid4's cost
    return codec.as_uuid(raw)


@dataclass(frozen=True, slots=True, repr=False)
class KeyFromArgs:
    """The provider that `key_from_args` makes."""

    names: tuple[str, ...]
    namespace: str | None

    def __call__(self, call: Call) -> str:
        if self.namespace is None and call.name.endswith("<lambda>"):
            raise TypeError("a lambda has no name of its own: give key_from_args a namespace")
        arguments, values = call.arguments, []
        names = self.names or sorted(arguments.keys() - {"idempotency_key"})
        if not names:
            raise TypeError(f"key_from_args: {call.name} has no arguments, so every call would get the same key")
        for name in names:
            if name not in arguments:
                raise TypeError(f"key_from_args: {call.name} has no argument named {name!r}")
            try:
                value = codec.canonical(arguments[name])
            except (TypeError, ValueError) as error:
                raise type(error)(
                    f"key_from_args can't use {name!r}: {error}; name an argument such as an id"
                ) from None
            values.append(value if self.names else [name, value])
        return codec.digest([self.namespace or call.name, values])

    def __repr__(self) -> str:
        namespace = [f"namespace={self.namespace!r}"] if self.namespace else []
        return f"key_from_args({', '.join([*map(repr, self.names), *namespace])})"


def key_from_args(*names: str, namespace: str | None = None) -> KeyFromArgs:
    """A key provider that hashes the named arguments, or all of them if none is named.

    The key is the same in every process and release for the same namespace and values. The namespace defaults to the
    function's qualified name; set it if keys must outlive a rename.
    """
    for name in names:
        _validate.text("each name given to key_from_args", name)
    return KeyFromArgs(names, None if namespace is None else _validate.text("namespace", namespace))
